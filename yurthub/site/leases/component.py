"""The proxy's back end for the Leases that live in the site. It loads the server only if there are any."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from kubewire.errors import ApiError, unavailable
from kubewire.runtime.tasks import Signal, now
from kubewire.server import web
from yurthub.authz.authorizer import DelegatingAuthorizer
from yurthub.component import Component, Loops
from yurthub.identity.component import NodeIdentity
from yurthub.pool.coordinators import Coordinators
from yurthub.request.context import RequestContext
from yurthub.site.leases.expiry import expire_watch
from yurthub.site.leases.routing import Target, is_site_version, needs_name, target_of
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link

if TYPE_CHECKING:
    from yurthub.site.leases.server import LeaseServer

MARGIN_SECONDS = 5.0
"""How much later than this hub another may hear that a Lease has moved."""
_LEARN_SECONDS = 3.0
_CHECK_SECONDS = 1.0
_NO_COORDINATOR = "this hub's pool has no coordinator"


class SiteLeases(Component):
    """Answers each request for a Lease that `pools.siteLeases` names, online or not. No such request goes on.

    When a Lease moves between the cloud and the site, its holder in the old home may act for one more duration. So for
    that long, and a margin, this hub lets nobody hold it in the new one.
    """

    def __init__(
        self,
        identity: NodeIdentity,
        coordinators: Coordinators | None,
        authorizer: DelegatingAuthorizer,
        cloud: CloudClient,
        link: Link,
    ) -> None:
        self._identity, self._homes, self._coordinators = identity, identity.lease_homes, coordinators
        self._authorizer, self._cloud, self._link = authorizer, cloud, link
        self._loaded: LeaseServer | None = None
        self._asked_for_health, self._started_at = Signal(), now()
        self.on_change: Callable[[], None] = lambda: None
        """Called when the patterns have changed."""
        self._homes.on_change = lambda: self.on_change()

    @property
    def _server(self) -> LeaseServer:
        if not self._loaded:
            from yurthub.site.leases.client import LeaseStoreClient
            from yurthub.site.leases.replica import LeaseReplica
            from yurthub.site.leases.rights import LeaseRights
            from yurthub.site.leases.server import LeaseServer

            pool = self._coordinators
            client = LeaseStoreClient(
                lambda: pool.clients if pool else (), lambda: pool.problem if pool else _NO_COORDINATOR
            )
            rights = LeaseRights(self._authorizer, self._link)
            self._loaded = LeaseServer(LeaseReplica(client), rights, self._guard, lambda: self._cloud.time)
        return self._loaded

    async def close(self) -> None:
        if self._loaded:
            await self._loaded.close()

    def loops(self) -> Loops:
        return {"the check of the site's Leases": self._check}

    def status(self) -> dict[str, Any]:
        if not self._homes.patterns:
            return {}
        replica = self._server.replica
        found = {
            "patterns": list(self._homes.patterns),
            "serving": bool(replica.mirror.shape) and not replica.problem,
            "leases": len(replica.mirror),
            "watchers": replica.watchers,
            "pendingReviews": self._server.rights.pending,
        }
        return {"siteLeases": found}

    def problems(self) -> Iterable[str]:
        self._asked_for_health.notify()
        return [self._server.replica.problem] if self._homes.patterns else []

    async def answer(self, context: RequestContext) -> web.StreamResponse | None:
        """Serves the request if it is the site's. Returns None if it may go on to the other back ends."""
        info, homes = context.info, self._homes
        if not (target := target_of(info)):
            return None
        if not homes.heard:
            await self._wait_for_patterns(context, target)
        readable = True
        if info.verb == "create" and not target.name and any(needs_name(each, target.namespace) for each in homes.all):
            name = await self._server.name_in_body(context)
            target, readable = target._replace(name=name or ""), name is not None
        # The cloud might find the name of one of the site's in a body that cannot be read here.
        if target.is_in(homes.patterns) or (not readable and needs_name(homes.patterns, target.namespace)):
            context.answered_by = "site"
            whole = Target(target.namespace, "").is_in(homes.patterns)
            return await self._server.answer(context, target, whole_namespace=whole)
        if info.verb in ("create", "update", "patch") and self._moved_at(target) is not None:
            self._hold_off(target, await self._server.holders_seconds(context, target))
            if target.is_in(homes.patterns):
                raise unavailable("this Lease has just moved to the site")
        if info.verb == "watch" and is_site_version(info.query.get("resourceVersion", "")):
            # The cloud would wait for that version for ever.
            return await expire_watch(context, "that resourceVersion is of a Lease that has left the site")
        return None

    def has_moved(self, watch: RequestContext) -> bool:
        """Whether an open watch is of a Lease whose home is now another."""
        target = target_of(watch.info)
        return target is not None and target.is_in(self._homes.patterns) != (watch.answered_by == "site")

    async def _wait_for_patterns(self, context: RequestContext, target: Target) -> None:
        """Gives a hub that has just started a moment to hear which Leases are the site's.

        One that remembers them delays only a write that is bound for the cloud: that Lease may have moved while the hub
        was off. One that has never known raises a 503 for any write.
        """
        homes, seconds = self._homes, _LEARN_SECONDS
        if homes.known:
            in_doubt = self._identity.pool and not (context.info.reads or target.is_in(homes.patterns))
            seconds = self._started_at + _LEARN_SECONDS - now() if in_doubt else 0
        if not self._link.down:
            await self._identity.changed.until(lambda: homes.heard, seconds)
        if not (homes.known or context.info.reads):
            why = self._link.problem or "the cloud has not yet told it"
            raise unavailable(f"this hub does not know yet whether that Lease lives in the site: {why}")

    def _moved_at(self, target: Target) -> float | None:
        is_here = target.is_in(self._homes.patterns)
        return max((until for each, until in self._homes.former.items() if target.is_in(each) != is_here), default=None)

    def _hold_off(self, target: Target, seconds: float) -> None:
        moved_at = self._moved_at(target)
        if seconds and moved_at is not None and (left := moved_at + seconds + MARGIN_SECONDS - now()) > 0:
            why = f"an earlier holder may act for {math.ceil(left)}s more"
            raise unavailable(f"this Lease has moved between the cloud and the site, and {why}")

    def _guard(self, target: Target, seconds: float) -> None:
        if not target.is_in(self._homes.patterns):
            raise unavailable("this Lease has just left the site")
        self._hold_off(target, seconds)

    async def _check(self) -> None:
        """Keeps the hub's health true while no client reads.

        It reads the store at the start, until a problem has passed, and each time that the health has been asked for.
        """
        while True:
            await self._identity.changed.until(lambda: self._homes.patterns)
            replica = self._server.replica
            with contextlib.suppress(ApiError):
                await replica.confirm()
            asked = self._asked_for_health.next(_CHECK_SECONDS if replica.problem else None)
            await asyncio.gather(asked, asyncio.sleep(_CHECK_SECONDS))
