"""Who a hub's certificate names, and what the apiserver lets that user do."""

from __future__ import annotations

import asyncio
import ssl
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from kubewire.api.resources import EVENTS, Resource
from kubewire.client.apiclient import ApiClient
from kubewire.errors import PEER_ERRORS, ApiError, describe, forbidden, suppress_codes, too_many_requests, unavailable
from kubewire.runtime.recent import remember
from kubewire.runtime.tasks import SingleFlight, now

_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
_REUSE_SECONDS = 10.0
_ANSWER_SECONDS = 10.0
_MOST_ANSWERS = 10_000
_AT_ONCE = 32
MOST_WAITING = 256
"""The limit on one user's waiting reviews. Without it a user could starve all reviews, and so keep revoked access."""


@dataclass(frozen=True, slots=True)
class Peer:
    """The Kubernetes user and groups that a hub's client certificate names, and when that certificate expires."""

    user: str
    groups: tuple[str, ...]
    expires: float

    @classmethod
    def of(cls, certificate: Any) -> Peer:
        """Reads a verified certificate, as `SSLObject.getpeercert` returns it, by the apiserver's rules."""
        subject = [pair for name in certificate["subject"] for pair in name]
        names = [value for kind, value in subject if kind == "commonName"]
        groups = [value for kind, value in subject if kind == "organizationName"]
        expires = ssl.cert_time_to_seconds(certificate["notAfter"])
        return cls(names[-1] if names else "", (*groups, "system:authenticated"), expires)

    def require_valid(self) -> None:
        if not self.user or self.expires <= time.time():
            raise ApiError(401, "Unauthorized", f"the certificate {'has expired' if self.user else 'names no user'}")


class AccessReviews:
    """Authorizes subscriptions with SubjectAccessReviews, and caches the answers briefly."""

    def __init__(self, client: ApiClient, interval: float) -> None:
        self._client, self._interval = client, interval
        self._recent: dict[tuple[Peer, Resource], tuple[float, bool]] = {}
        self._flights: SingleFlight[bool] = SingleFlight()
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._waiting: Counter[str] = Counter()

    async def close(self) -> None:
        await self._flights.close()

    async def require(self, peer: Peer, resource: Resource) -> None:
        """Raises ApiError unless the apiserver says that the peer may list and watch all of the resource."""
        peer.require_valid()
        if resource.qualified_name in ("secrets", *EVENTS):
            raise forbidden(f"{resource.qualified_name} are never pool-scope")
        until, allowed = self._recent.get((peer, resource), (0, False))
        if now() >= until:
            allowed = await self._flights.join((peer, resource), lambda: self._begin(peer, resource))
        if not allowed:
            raise forbidden(f"{peer.user} may not list and watch {resource.qualified_name}")

    async def require_object(
        self, peer: Peer, resource: Resource, namespace: str, name: str, verb: str = "list"
    ) -> None:
        """Raises ApiError unless the apiserver says now that the peer may list, or else `verb`, that one object."""
        peer.require_valid()
        self._count(peer)
        async with self._reviewing(peer):
            allowed = await self._ask(peer, resource, verb, namespace=namespace, name=name)
        if not allowed:
            raise forbidden(f"{peer.user} may not {verb} that one of {resource.qualified_name}")

    async def until_revoked(self, peer: Peer, require: Callable[[], Awaitable[None]]) -> None:
        """Repeats a review periodically, and raises the ApiError once access is refused.

        A review that gets no answer ends nothing, just as an open watch at the apiserver would go on.
        """
        while True:
            await asyncio.sleep(max(min(self._interval, peer.expires - time.time()), 0.01))
            with suppress_codes(ApiError, 503):
                await require()

    def _begin(self, peer: Peer, resource: Resource) -> Coroutine[Any, Any, bool]:
        self._count(peer)
        return self._review(peer, resource)

    def _count(self, peer: Peer) -> None:
        if self._waiting[peer.user] >= MOST_WAITING:
            raise too_many_requests(f"{peer.user} already has {MOST_WAITING} reviews waiting")
        self._waiting[peer.user] += 1

    @asynccontextmanager
    async def _reviewing(self, peer: Peer) -> AsyncIterator[None]:
        """Gives a review that has been counted its turn, and its time."""
        try:
            async with self._client.within(_ANSWER_SECONDS), self._turns:
                yield
        except PEER_ERRORS as error:
            raise unavailable(f"the gateway cannot ask who may read it: {describe(error)}") from None
        finally:
            self._waiting -= Counter([peer.user])

    async def _review(self, peer: Peer, resource: Resource) -> bool:
        asked_at = now()
        async with self._reviewing(peer):
            allowed = await self._ask(peer, resource, "list") and await self._ask(peer, resource, "watch")
        until = asked_at + min(_REUSE_SECONDS, self._interval)
        remember(self._recent, (peer, resource), (until, allowed), _MOST_ANSWERS)
        return allowed

    async def _ask(self, peer: Peer, resource: Resource, verb: str, **which: str) -> bool:
        about = {"verb": verb, "group": resource.group, "version": resource.version, "resource": resource.name}
        review = {"spec": {"user": peer.user, "groups": peer.groups, "resourceAttributes": about | which}}
        status = (await self._client.call("POST", _REVIEWS, review)).get("status")
        return isinstance(status, dict) and status.get("allowed") is True
