"""Answers reads of pool-scope resources from their mirrors, where that gives what the cloud would."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace

from kubewire.api.selectors import required_value
from kubewire.errors import ApiError, WireError, forbidden, too_many_requests, unavailable
from kubewire.reflector.consistency import Proof, Span
from kubewire.runtime.tasks import Owner, first_of, now
from kubewire.server import web
from kubewire.watchcache.cache_watcher import watch_seconds
from kubewire.watchcache.cacher import ServedMirror
from kubewire.watchcache.query import Query
from kubewire.watchcache.views import View
from yurthub.authz.authorizer import Access, attributes_of
from yurthub.config import Settings
from yurthub.diskcache.amendments import Amendments
from yurthub.diskcache.cache import Cache
from yurthub.filters.manager import Filtering
from yurthub.mirrors import routing
from yurthub.mirrors.controller import Share
from yurthub.mirrors.registry import Shares
from yurthub.mirrors.routing import Way
from yurthub.overlay.overlay import Overlay
from yurthub.request import replies
from yurthub.request.context import Exchange
from yurthub.request.replies import offline_warning
from yurthub.upstream.link import Link

_PATIENCE = {Way.FILLING: 30.0, Way.LAGGING: 0.5}
# How long a mirror that is known to lack a write is waited for. Past that the cloud answers.
_CATCH_UP_SECONDS, _GET_SECONDS = 3.0, 0.5
_LOOK_SECONDS = 0.25


class MirrorReads:
    def __init__(
        self,
        settings: Settings,
        link: Link,
        access: Access,
        cache: Cache,
        shares: Shares,
        overlay: Overlay,
        filtering: Filtering,
    ) -> None:
        self._link, self._access, self._cache = link, access, cache
        self._shares, self._overlay, self._filtering = shares, overlay, filtering
        self._strict = settings.consistent_reads == "cloud"

    def wants_mirror(self, exchange: Exchange) -> bool:
        """While the cloud works, an oddly spelt path is left to it."""
        if "%" in exchange.api.path or exchange.api.path.endswith("/"):
            return False
        return bool(exchange.query and routing.wants_mirror(exchange.query, consistent_from_cloud=self._strict))

    async def answer(self, exchange: Exchange) -> web.StreamResponse | None:
        """None unless a mirror can give this caller what the cloud would."""
        query, resource, arrived_at = exchange.query, exchange.api.resource, now()
        if not (query and resource and self.wants_mirror(exchange)):
            return None
        starts = query.request.verb != "get"
        if not (starts or resource in self._shares.running):
            return None
        if not await self._access.allows(exchange.caller, attributes := attributes_of(query)):
            return None
        share = self._shares.use(resource, start=starts)
        way = await self._wait_for_way(share, query) if share else Way.CLOUD
        # Asked again, because a restore that was noticed meanwhile has ended the first answer.
        if not share or way is Way.CLOUD or not await self._access.allows(exchange.caller, attributes):
            return None
        if way is Way.MIRROR or share.feed.listed_from_cloud_at > arrived_at:
            return await self._serve(exchange, share, query)
        proof = await share.prove(_span(query), _CATCH_UP_SECONDS if starts else _GET_SECONDS)
        return await self._serve(exchange, share, query, proof=proof) if proof else None

    async def _wait_for_way(self, share: Share, query: Query) -> Way:
        link, deadlines = self._link, dict[Way, float]()
        while not share.served.closed:
            way = routing.route(query, share.state())
            if way is not Way.FILLING and query.options.version is None and (link.down or link.unheard):
                break  # only the cloud can give a proof
            if way not in _PATIENCE:
                return way
            left = deadlines.setdefault(way, now() + _PATIENCE[way]) - now()
            if left <= 0 and way is Way.FILLING:
                # As the apiserver says of its own cache. A second list would only halve the link's speed.
                raise too_many_requests(f"the mirror of {share.resource.qualified_name} is still being filled")
            if left <= 0:
                break
            await share.served.changed.wait(min(left, _LOOK_SECONDS))
        return Way.CLOUD

    async def answer_offline(self, exchange: Exchange, problem: str) -> web.StreamResponse | None:
        """None if it is for the cache to answer. Raises ApiError if what the cache has is known to be older."""
        query, resource, cache = exchange.query, exchange.api.resource, self._cache
        if not (query and resource):
            return None
        allowed = await self._allows_offline(exchange, query)
        if allowed is False:
            raise forbidden(f"{resource.qualified_name} is forbidden: so the apiserver last said, and {problem}")
        if not (share := self._shares.use(resource, start=resource in cache.mirrors) if allowed else None):
            return None
        await share.loaded.wait()
        await cache.settled()
        served, mirror = share.served, share.served.mirror
        if not routing.serves_offline(query, mirror, consistent_from_cloud=self._strict):
            if mirror.shape and self._is_mirrored(exchange):
                cached_at = None if mirror.epoch_over else cache.version_for(exchange)
                if cached_at is None or (cached_at < mirror.version and not query.options.exact):
                    raise no_copy(problem)
            return None
        if not (amendments := self._amendments(exchange, query, share)):
            return await self._serve(exchange, share, query, offline_warning(exchange.request))
        if amendments.unusable(query):
            cached_at, lacks_a_write = cache.version_for(exchange), amendments.may_lack_a_write(query)
            if cached_at is not None and (lacks_a_write or cached_at > mirror.version):
                return None
            # kubelet must start, whatever another program has written as the node.
            if lacks_a_write and not exchange.caller.is_node:
                raise no_copy(problem)
        try:
            return await self._serve_amended(exchange, served, query, amendments)
        except WireError:
            raise no_copy(problem) from None

    async def _allows_offline(self, exchange: Exchange, query: Query) -> bool | None:
        """Whoever was allowed a list or a watch may also have a part of it."""
        access, asked = self._access, attributes_of(query)
        allowed = await access.allows_offline(exchange.caller, asked)
        if allowed is None and query.request.verb != "get":
            whole = {name: value for name, value in asked.items() if not name.endswith("Selector")} | {"name": ""}
            for wider in (whole, whole | {"namespace": ""}, asked | {"namespace": ""}):
                if await access.remembers(exchange.caller, wider):
                    return True
        return allowed

    def _amendments(self, exchange: Exchange, query: Query, share: Share) -> Amendments | None:
        """A resumed watch and a read of an exact version ask for the mirror's history, and not for the newest state."""
        if query.options.exact or (query.request.verb == "watch" and not query.options.initial_events):
            return None
        return self._cache.amendments(exchange, query, share.served.mirror)

    async def _serve_amended(
        self, exchange: Exchange, served: ServedMirror, query: Query, amendments: Amendments
    ) -> web.StreamResponse:
        """A list comes in one page, since the copy is not kept. A watch ends once the mirror has more to tell."""
        query = replace(query, options=replace(query.options, limit=0))
        async with AsyncExitStack() as stack:
            stack.push_async_callback((tasks := Owner()).close)
            outdated = None
            if query.request.verb == "watch":
                link_returns = self._link.until_confirmed(watch_seconds(query.options))
                outdated = tasks.spawn(first_of(served.changed.next(), link_returns))
            copy = await amendments.copy_of_mirror(self._cache.store, query)
            stack.callback(copy.close)
            view = await self._view(exchange, copy, proven=False)
            if outdated:
                outdated.add_done_callback(lambda _: copy.close())
            exchange.answered_by = "mirror"
            return await copy.serve(exchange.request, query, [offline_warning(exchange.request)], view)

    def allows_cached(self, exchange: Exchange) -> bool:
        return not (exchange.query and self._strict and exchange.query.options.version is None)

    async def _serve(
        self, exchange: Exchange, share: Share, query: Query, *warnings: str, proof: Proof | None = None
    ) -> web.StreamResponse | None:
        """None if the mirror was closed or lost its history while the filters were getting ready."""
        served = share.served
        view = await self._view(exchange, served, proven=share.proven)
        if served.closed or served.mirror.epoch_over or (proof and not proof.holds):
            return None
        exchange.answered_by = "mirror"
        return await served.serve(exchange.request, query, warnings, view)

    async def _view(self, exchange: Exchange, served: ServedMirror, *, proven: bool) -> Callable[[], View] | None:
        """Waits for the overlay and the caller's filters."""
        await self._overlay.settled(served, proven=proven)
        filtering = self._filtering
        return await filtering.view(exchange, served, proven=proven) if filtering.concerns(exchange) else None

    def parse_query(self, exchange: Exchange) -> None:
        request, api = exchange.request, exchange.api
        # Impersonation can be limited to some verbs and resources, so an access review says nothing of the read itself.
        if exchange.caller.impersonation:
            return
        is_shared = routing.is_pool_scope_read(api, self._shares.scope, from_node=exchange.caller.is_node)
        if is_shared and not replies.asks_upgrade(request):
            try:
                exchange.query = Query(api, exchange.options(), exchange.accept)
            except ApiError as error:
                exchange.mistake = error

    def _is_mirrored(self, exchange: Exchange) -> bool:
        """Whether a mirror answers this online, so that the caller may have had more than the cache has."""
        query, resource = exchange.query, exchange.api.resource
        if not (query and resource and resource in self._shares.running) or self._shares.running[resource].declined:
            return False
        return routing.wants_mirror(query, consistent_from_cloud=False)


def no_copy(problem: str) -> ApiError:
    return unavailable(f"this node has no copy of that for this caller, and {problem}")


def _span(query: Query) -> Span:
    request = query.request
    name = request.name or required_value(query.options.fields, "metadata.name") or ""
    # Without its namespace, a name may be that of many objects.
    return Span(request.namespace, name if request.namespace or request.verb == "get" else "")
