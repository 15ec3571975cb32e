"""Answers reads of pool-scope resources from their mirrors, where that gives what the cloud would."""

from __future__ import annotations

from kubewire import web
from kubewire.errors import ApiError, forbidden, too_many_requests, unavailable
from kubewire.queries import Query
from kubewire.tasks import now
from yurthub import forward, routing
from yurthub.access import attributes_of
from yurthub.exchange import Exchange
from yurthub.filters.filtering import Filtering
from yurthub.identity import Caller
from yurthub.offline.overlay import Overlay
from yurthub.offline.warning import offline_warning
from yurthub.routing import Way
from yurthub.share import Share, Surroundings
from yurthub.shares import Shares

_PATIENCE = {Way.FILLING: 30.0, Way.LAGGING: 0.5}


class MirrorReads:
    def __init__(self, around: Surroundings, shares: Shares, overlay: Overlay, filtering: Filtering) -> None:
        self._around, self._shares, self._overlay, self.filtering = around, shares, overlay, filtering
        self._strict = around.settings.consistent_reads == "cloud"

    def wants_mirror(self, exchange: Exchange) -> bool:
        return bool(exchange.query and routing.wants_mirror(exchange.query, consistent_from_cloud=self._strict))

    async def answer(self, exchange: Exchange) -> web.StreamResponse | None:
        query = exchange.query
        if query and (share := await self._exact_mirror(exchange.caller, query)):
            return await self._serve(exchange, share, query)
        return None

    async def answer_offline(self, exchange: Exchange, problem: str) -> web.StreamResponse | None:
        query, resource, cache = exchange.query, exchange.api.resource, self._around.cache
        if not (query and resource):
            return None
        allowed = await self._around.access.allows_offline(exchange.caller, attributes_of(query))
        if allowed is False:
            raise forbidden(f"{resource.qualified_name} is forbidden: so the apiserver last said, and {problem}")
        share = self._shares.use(resource, start=resource in cache.mirrors) if allowed else None
        if share:
            await share.loaded.wait()
        if share and not (share.from_disk and cache.has_newer(exchange, share.served.mirror.version)):
            if routing.serves_offline(query, share.state(), consistent_from_cloud=self._strict):
                return await self._serve(exchange, share, query, offline_warning(exchange.request))
            if share.served.mirror.shape and self.is_mirrored(exchange):  # any other copy is older
                raise unavailable(f"this node has no copy of that for this caller, and {problem}")
        return None

    def allows_cached(self, exchange: Exchange) -> bool:
        return not (exchange.query and self._strict and exchange.query.options.version is None)

    async def _serve(self, exchange: Exchange, share: Share, query: Query, *warnings: str) -> web.StreamResponse:
        exchange.answered_by = "mirror"
        served, proven = share.served, share.proven  # the share can begin afresh while this waits
        await self._overlay.settled(served, proven=proven)
        view = await self.filtering.view(exchange, served, proven=proven) if self.filtering.concerns(exchange) else None
        return await served.serve(exchange.request, query, warnings, view)

    def parse_query(self, exchange: Exchange) -> None:
        request, api = exchange.request, exchange.api
        pool_scope = self._around.scope
        if routing.is_pool_scope_read(api, pool_scope, from_node=exchange.caller.is_node) and not forward.asks_upgrade(
            request
        ):
            try:
                exchange.query = Query(api, exchange.options(), exchange.accept)
            except ApiError as error:
                exchange.mistake = error

    async def _exact_mirror(self, caller: Caller, query: Query) -> Share | None:
        """The share whose mirror gives this caller what the cloud would."""
        resource, starts = query.request.resource, query.request.verb != "get"
        assert resource
        if not routing.wants_mirror(query, consistent_from_cloud=self._strict):
            return None
        if not (starts or resource in self._shares.running):
            return None
        if not await self._around.access.allows(caller, attributes_of(query)):
            return None
        share = self._shares.use(resource, start=starts)
        deadlines: dict[Way, float] = {}
        while share and not share.served.closed:
            way = routing.route(query, share.state()).way
            if way in (Way.MIRROR, Way.CLOUD):
                return share if way is Way.MIRROR else None
            left = deadlines.setdefault(way, now() + _PATIENCE[way]) - now()
            if left <= 0 and way is Way.FILLING:
                # As the apiserver says of its own cache. A second list would only halve the link's speed.
                raise too_many_requests(f"the mirror of {resource.qualified_name} is still being filled")
            if left <= 0:
                break
            await share.served.changed.wait(min(left, routing.EVENT_SECONDS))
        return None

    def is_mirrored(self, exchange: Exchange) -> bool:
        """Whether a mirror will answer this offline, so that a second copy would only be an older one."""
        query, resource = exchange.query, exchange.api.resource
        if not (query and resource and resource in self._shares.running) or self._shares.running[resource].declined:
            return False
        return routing.wants_mirror(query, consistent_from_cloud=False)
