"""Sends requests of kube-system's pods as the tenant's `default` service account, on a tenant's node.

The token is swapped as a request leaves for the cloud. To the rest of the hub the caller stays who it was, so the
offline cache needs no tenant's token, and none is written to disk.
"""

from __future__ import annotations

import base64
import dataclasses
import re
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from kubewire.client.messages import Request, Response
from kubewire.client.rest import Object, RestClient
from kubewire.errors import PEER_ERRORS, LinkError, describe
from kubewire.runtime.recent import remember
from kubewire.runtime.tasks import SingleFlight, now
from yurthub.request.caller import Caller, unverified_claims
from yurthub.upstream.token_review import user_of

GROUP_PREFIX = "openyurt:tenant:"
SECRET = "yurthub-tenant-token"
REUSE_SECONDS = 10.0
_TOKEN_SECONDS = 600.0
_MOST_VERDICTS = 1000
_SYSTEM = "system:serviceaccount:kube-system:"
_TOKEN_TYPE = "kubernetes.io/service-account-token"


class _Claims(msgspec.Struct):
    sub: str = ""


def _tenant_of(groups: Sequence[str]) -> str:
    """Returns the namespace of the first tenant among a certificate's groups, or "" if there is none."""
    tenant = next((each.removeprefix(GROUP_PREFIX) for each in groups if each.startswith(GROUP_PREFIX)), "")
    return "" if tenant == "kube-system" else tenant


def _claiming_system(caller: Caller) -> str:
    """Returns the caller's token if it claims to be a kube-system service account's, or else "".

    The claim is not verified here. It only spares other tokens a TokenReview.
    """
    if len(caller.authorization) != 1:
        return ""
    scheme, _, token = caller.authorization[0][1].decode(errors="replace").strip().partition(" ")
    token = token.partition(" ")[0]  # as the apiserver reads it
    claims = unverified_claims(token, _Claims)
    return token if scheme.lower() == "bearer" and claims.sub.startswith(_SYSTEM) else ""


def _default_token(secret: Object) -> bytes:
    account = (secret["metadata"].get("annotations") or {}).get("kubernetes.io/service-account.name")
    token = base64.b64decode((secret.get("data") or {}).get("token", ""))
    return (
        token if (secret.get("type"), account) == (_TOKEN_TYPE, "default") and re.fullmatch(rb"[!-~]+", token) else b""
    )


class TenantTokenSwapper:
    """Replaces the token of a kube-system service account with the tenant's, in requests that go to the cloud."""

    def __init__(self, groups: Sequence[str], cloud: RestClient) -> None:
        """If the node's certificate `groups` name no tenant, requests are left unchanged."""
        self._namespace, self._cloud = _tenant_of(groups), cloud
        self._verdicts: dict[bytes, tuple[float, bool]] = {}
        self._token, self._token_until = b"", 0.0
        self._flights: SingleFlight[None] = SingleFlight()
        self._missed_at = float("-inf")

    @property
    def problem(self) -> str:
        """Says that the tenant's token cannot be read, but only if a caller has needed it recently."""
        if self._token or now() > self._missed_at + _TOKEN_SECONDS:
            return ""
        return (
            f"the node can read no token of tenant {self._namespace}: "
            "make that namespace, then upgrade the chart with the tenant in join.organizations"
        )

    async def close(self) -> None:
        await self._flights.close()

    async def send(self, caller: Caller, request: Request, send: Callable[[Request], Awaitable[Response]]) -> Response:
        """Sends the request, with the tenant's token if a TokenReview confirms that the caller is kube-system's.

        Raises LinkError.
        """
        token = _claiming_system(caller) if self._namespace else ""
        try:
            confirmed = bool(token) and await self._confirmed(caller.credential, token)
            if confirmed and now() >= self._token_until:
                await self._flights.join(None, self._fetch)
        except PEER_ERRORS as error:
            raise LinkError(describe(error), sent=False) from None
        if not confirmed:
            return await send(request)
        if not self._token:
            self._missed_at = now()
            raise LinkError(self.problem, sent=False)
        headers = [each for each in request.headers if each[0] != b"authorization"]
        headers.append((b"authorization", b"Bearer " + self._token))
        reply = await send(dataclasses.replace(request, headers=headers))
        if reply.status == 401:
            self._token_until = 0
        return reply

    async def _confirmed(self, credential: bytes, token: str) -> bool:
        """Whether a recent TokenReview shows the token to be kube-system's.

        The cloud never sees a swapped token in a request, so only a new review can show that it has been revoked.
        """
        if now() >= self._verdicts.get(credential, (0, False))[0]:
            await self._flights.join(credential, lambda: self._review(credential, token))
        return self._verdicts.get(credential, (0, False))[1]

    async def _review(self, credential: bytes, token: str) -> None:
        asked_at = now()
        user = await user_of(self._cloud, token)
        confirmed = user is not None and user.username.startswith(_SYSTEM)
        remember(self._verdicts, credential, (asked_at + REUSE_SECONDS, confirmed), _MOST_VERDICTS)

    async def _fetch(self) -> None:
        """Reads the tenant's token from the chart's Secret.

        Failing that it lists the namespace's token Secrets, which works for a node that has OpenYurt's RBAC.
        """
        secrets = f"/api/v1/namespaces/{self._namespace}/secrets"
        named = await self._cloud.find(f"{secrets}/{SECRET}")
        token = _default_token(named) if named else b""
        if not token and (listed := await self._cloud.find(f"{secrets}?fieldSelector=type%3D{_TOKEN_TYPE}")):
            token = next(filter(None, map(_default_token, listed.get("items") or ())), b"")
        self._token, self._token_until = token, now() + (_TOKEN_SECONDS if token else 1)
