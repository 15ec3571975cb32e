"""Finds a credential with which to deliver an author's Events. Tokens are held in memory only.

It is always the author's own, so the cloud applies the author's rights as they are at delivery. In order of preference:

1. The token with which the author last made a request.
2. A new token for the author's pod, for which the node may ask as kubelet does.
3. If that pod has gone, either of those for another pod of the same service account on this node.
4. Any other token that the same user has shown.
"""

from __future__ import annotations

from collections.abc import Iterator
from urllib.parse import quote

import msgspec

from kubewire.errors import ApiError
from kubewire.runtime.recent import remember
from kubewire.runtime.tasks import Backoff, now
from yurthub.diskcache.cache import DiskCache
from yurthub.diskcache.keys import NODE
from yurthub.diskcache.tokens import caller_with
from yurthub.request.caller import NODE as NODE_CALLER
from yurthub.request.caller import Caller, unverified_claims
from yurthub.site.events.shares import Share
from yurthub.upstream.client import CloudClient

_TOKEN_SECONDS = 600  # the shortest that the apiserver issues
_ANSWER_SECONDS = 30.0
_MOST_HELD, _MOST_UNCONFIRMED = 1000, 32


class _Named(msgspec.Struct):
    name: str = ""


class _Binding(msgspec.Struct):
    pod: _Named = msgspec.field(default_factory=_Named)


class _Claims(msgspec.Struct):
    binding: _Binding = msgspec.field(default_factory=_Binding, name="kubernetes.io")


class _TokenStatus(msgspec.Struct):
    token: str


class _TokenRequest(msgspec.Struct):
    status: _TokenStatus


def pod_name_of(caller: Caller) -> str:
    """Returns the name of the pod to which a token is bound, or "". The cloud must have confirmed the token."""
    token = caller.authorization[0][1].decode(errors="replace") if caller.authorization else ""
    return unverified_claims(token, _Claims).binding.pod.name


class AuthorCredentials:
    """Remembers the tokens that authors show, and asks for new ones."""

    def __init__(self, cache: DiskCache, cloud: CloudClient) -> None:
        self._tokens, self._object_store, self._cloud = cache.tokens, cache.object_store, cloud
        self._held: dict[Share, Caller] = {}
        self._unconfirmed: dict[bytes, Caller] = {}
        """The latest tokens that were not known when they were shown. Their requests may have them confirmed."""
        self._arrivals: set[str] = set()
        self._refused: dict[str, tuple[float, Backoff]] = {}
        """For each pod that the node was refused a token for, when to ask again."""

    def heard_from(self, caller: Caller) -> Share | None:
        """Remembers a caller's token. Returns whose it is, if the cloud has confirmed that."""
        if not caller.authorization or caller.impersonation:
            return None
        if not (known := self._tokens.known(credential := caller.credential)):
            remember(self._unconfirmed, credential, caller, _MOST_UNCONFIRMED)
            return None
        if self._held.get(share := Share(known.owner, known.pod)) != caller:
            self._arrivals.add(known.owner)
        remember(self._held, share, caller, _MOST_HELD)
        return share

    def arrivals(self) -> set[str]:
        """Returns the authors that have shown a new token since the last call."""
        for credential in [each for each in self._unconfirmed if self._tokens.known(each)]:
            self.heard_from(self._unconfirmed.pop(credential))
        found, self._arrivals = self._arrivals, set()
        return found

    def rejected(self, caller: Caller) -> None:
        self._held = {share: each for share, each in self._held.items() if each != caller}

    async def find(self, share: Share, pod_name: str) -> Caller | None:
        """Returns the author as a caller, or None if it has no credential now. Raises one of PEER_ERRORS."""
        if share.author == NODE:
            return NODE_CALLER
        for uid, name in self._pods(share, pod_name) if share.source else ():
            own = Share(share.author, uid)
            if caller := self._held.get(own) or await self._request(own, name):
                return caller
        return next((caller for own, caller in reversed(self._held.items()) if own.author == share.author), None)

    def _pods(self, share: Share, pod_name: str) -> Iterator[tuple[str, str]]:
        """Yields the UID and name of the author's pod, and then of its service account's other pods on this node."""
        yield share.source, pod_name
        listed = self._object_store.pod_list()
        names = {held.uid: name.partition("/")[2] for name, held in listed.held.items()} if listed else {}
        for uid in sorted(self._tokens.pods_of(share.author) - {share.source}):
            yield uid, names.get(uid, "")

    async def _request(self, share: Share, pod_name: str) -> Caller | None:
        again_at, backoff = self._refused.get(share.source, (0.0, Backoff(30, 3600)))
        if not pod_name or now() < again_at or self._tokens.is_gone(share.source):
            return None
        namespace, account = (quote(each, safe="") for each in share.author.split(":")[-2:])
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        bound = {"apiVersion": "v1", "kind": "Pod", "name": pod_name, "uid": share.source}
        body = {"spec": {"expirationSeconds": _TOKEN_SECONDS, "boundObjectRef": bound}}
        try:
            issued = await self._cloud.call_as(_TokenRequest, "POST", path, body, seconds=_ANSWER_SECONDS)
        except ApiError as error:
            if error.code == 429 or error.code >= 500:
                raise
            # The pod has probably gone. But an apiserver that is starting refuses what it will soon allow.
            remember(self._refused, share.source, (now() + backoff.delay(), backoff), _MOST_HELD)
            return None
        return remember(self._held, share, caller_with(issued.status.token), _MOST_HELD)
