"""The first back end: answers reads of pool-scope resources from their mirrors."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace

from kubewire.api.negotiation import Encoding
from kubewire.api.resources import NODES, PROTOBUF_TYPES
from kubewire.api.selectors import required_value
from kubewire.codec.objects import Shape
from kubewire.errors import ApiError, WireError, forbidden, too_many_requests, unavailable
from kubewire.mirror import Mirror
from kubewire.reflector.consistency import Proof, Span
from kubewire.runtime.tasks import TaskOwner, first_of, now
from kubewire.server import web
from kubewire.watchcache.cache_watcher import watch_seconds
from kubewire.watchcache.cacher import Cacher
from kubewire.watchcache.query import Query
from kubewire.watchcache.views import TransformedView
from poolapi.topology import NARROWABLE
from yurthub.authz.authorizer import DelegatingAuthorizer, attributes_of
from yurthub.config import Settings
from yurthub.diskcache.amendments import Amendments
from yurthub.diskcache.cache import DiskCache
from yurthub.filters.manager import FilterManager
from yurthub.mirrors import routing
from yurthub.mirrors.controller import MirrorController
from yurthub.mirrors.registry import MirrorRegistry
from yurthub.mirrors.routing import Routing
from yurthub.overlay.overlay import Overlay
from yurthub.request import replies
from yurthub.request.context import RequestContext
from yurthub.upstream.link import Link

_PATIENCE = {Routing.FILLING: 30.0, Routing.LAGGING: 0.5}
# How long a mirror that is known to lack a write is waited for. Past that the cloud answers.
_CATCH_UP_SECONDS, _GET_SECONDS = 3.0, 0.5
_LOOK_SECONDS = 0.25


class MirrorBackend:
    """Answers a read from a mirror: online where that gives what the cloud would, and offline as the last state."""

    def __init__(
        self,
        settings: Settings,
        link: Link,
        authorizer: DelegatingAuthorizer,
        cache: DiskCache,
        registry: MirrorRegistry,
        overlay: Overlay,
        filter_manager: FilterManager,
    ) -> None:
        self._link, self._authorizer, self._cache = link, authorizer, cache
        self._registry, self._overlay, self._filter_manager = registry, overlay, filter_manager
        self._strict = settings.consistent_reads == "cloud"
        self._mirrors_for_all = settings.selective_reads == "mirror"

    def wants_mirror(self, context: RequestContext) -> bool:
        """Whether a mirror should answer while the cloud works. An oddly spelt path is left to the cloud."""
        if "%" in context.info.path or context.info.path.endswith("/"):
            return False
        return bool(context.query and routing.wants_mirror(context.query, consistent_from_cloud=self._strict))

    async def answer(self, context: RequestContext) -> web.StreamResponse | None:
        """Serves the read from a mirror. Returns None unless that gives this caller what the cloud would."""
        query, resource, arrived_at = context.query, context.info.resource, now()
        if not (query and resource and self.wants_mirror(context)):
            return None
        registry, starts, is_get = self._registry, self._starts_mirror(query), query.request.verb == "get"
        if not registry.shares(resource):
            return None
        starts = starts and (query.request.verb == "watch" or not registry.is_polled(resource))
        if not (starts or registry.runs_anyway(resource, self._has_topology(context), or_in_pool=not is_get)):
            # The cloud answers, but the decision is what counts offline. kube-proxy's Node alone is not worth that.
            if resource in self._cache.mirrors or not (is_get or resource == NODES):
                await self._authorizer.allows(context.caller, attributes_of(query))
            return None
        if not await self._authorizer.allows(context.caller, attributes := attributes_of(query)):
            return None
        with registry.reading(resource, self._has_topology(context), starts=starts):
            controller, way = None, Routing.CLOUD
            # While a read waits, a whole mirror can take the place of a narrowed one, or the other way round.
            while way is Routing.CLOUD and controller is not (controller := self._serving(context)) and controller:
                way = await self._wait_for_routing(controller, query, for_filling=starts)
            # Authorize again, because a restore that was noticed meanwhile has voided the first decision.
            if not controller or way is Routing.CLOUD or not await self._authorizer.allows(context.caller, attributes):
                return None
            if way is Routing.MIRROR or controller.reflector.listed_from_cloud_at > arrived_at:
                return await self._serve(context, controller, query)
            proof = await controller.prove(_span(query), _GET_SECONDS if is_get else _CATCH_UP_SECONDS)
            return await self._serve(context, controller, query, proof=proof) if proof else None

    def _starts_mirror(self, query: Query) -> bool:
        return query.request.verb != "get" if self._mirrors_for_all else not routing.is_selective(query)

    def _has_topology(self, context: RequestContext) -> bool:
        return self._filter_manager.has_topology(context)

    def _serving(self, context: RequestContext) -> MirrorController | None:
        assert context.info.resource
        return self._registry.serving(context.info.resource, self._has_topology(context))

    async def _wait_for_routing(self, controller: MirrorController, query: Query, *, for_filling: bool) -> Routing:
        link, deadlines = self._link, dict[Routing, float]()
        while not controller.cacher.closed:
            way = routing.route(query, controller.state())
            if way is Routing.FILLING and not for_filling:
                break  # the cloud answers a selective read sooner than a list of everything ends
            if way is not Routing.FILLING and query.options.version is None and (link.down or link.unheard):
                break  # only the cloud can give a proof
            if way not in _PATIENCE:
                return way
            left = deadlines.setdefault(way, now() + _PATIENCE[way]) - now()
            if left <= 0 and way is Routing.FILLING:
                # The apiserver answers 429 too while its cache fills. A second list would only halve the link's speed.
                raise too_many_requests(f"the mirror of {controller.resource.qualified_name} is still being filled")
            if left <= 0:
                break
            await controller.cacher.changed.wait(min(left, _LOOK_SECONDS))
        return Routing.CLOUD

    async def answer_offline(self, context: RequestContext, problem: str) -> web.StreamResponse | None:
        """Serves the read from a mirror while the cloud is unreachable. Returns None to leave it to the disk cache.

        Raises ApiError if the caller was last forbidden, or if the disk cache's answer is known to be older.
        """
        query, resource, cache = context.query, context.info.resource, self._cache
        if not (query and resource):
            return None
        allowed = await self._allows_offline(context, query)
        if allowed is False:
            raise forbidden(f"{resource.qualified_name} is forbidden: so the apiserver last said, and {problem}")
        await cache.settled()
        has_topology, starts = self._has_topology(context), self._starts_mirror(query)
        # A selective reader has been reading the cloud, and a saved mirror may be far older than its own list.
        own_version = cache.version_for(context) if resource in NARROWABLE and not starts else None
        if not (controller := self._registry.last_known(resource, has_topology, own_version or 0) if allowed else None):
            return await self._serve_cached_endpoints(context, query)
        with self._registry.reading(resource, has_topology, starts=starts):
            await controller.loaded.wait()
            await cache.settled()
            return await self._serve_offline(context, controller, query, problem)

    async def _serve_offline(
        self, context: RequestContext, controller: MirrorController, query: Query, problem: str
    ) -> web.StreamResponse | None:
        cache = self._cache
        if not controller.answers(self._has_topology(context)):
            return await self._serve_cached_endpoints(context, query)
        cacher, mirror = controller.cacher, controller.cacher.mirror
        if not routing.serves_offline(query, mirror, consistent_from_cloud=self._strict):
            if mirror.shape and self._is_mirrored(query, controller):
                cached_at = None if mirror.epoch_over else cache.version_for(context)
                if cached_at is None or (cached_at < mirror.version and not query.options.exact):
                    raise no_copy(problem)
            return None
        if not (amendments := self._amendments(context, query, controller)):
            return await self._serve(context, controller, query, replies.offline_warning(context.request))
        if amendments.unusable(query):
            cached_at, lacks_a_write = cache.version_for(context), amendments.may_lack_a_write(query)
            if cached_at is not None and (lacks_a_write or cached_at > mirror.version):
                return None
            # kubelet must start, whatever another program has written as the node.
            if lacks_a_write and not context.caller.is_node:
                raise no_copy(problem)
        try:
            return await self._serve_amended(context, cacher, query, amendments)
        except WireError:
            raise no_copy(problem) from None

    async def _serve_cached_endpoints(self, context: RequestContext, query: Query) -> web.StreamResponse | None:
        """Serves the caller's own cached endpoints from a temporary mirror, so that they are overlaid.

        Returns None to leave the read to the disk cache.
        """
        resource, options = context.info.resource, query.options
        if resource not in NARROWABLE or not self.wants_mirror(context) or options.exact or options.continuation:
            return None
        empty, kind = Mirror(), PROTOBUF_TYPES[resource]
        empty.replace(Shape(kind, Encoding.PROTOBUF, f"{kind.kind}List"), "", 0, ())
        cached = self._cache.amendments(context, query, empty)
        verb = query.request.verb
        if cached is None or cached.unusable(query) or not (cached.newer if verb == "get" else cached.version):
            return None
        if (options.version or 0) > cached.version and (verb != "watch" or options.initial_events):
            return None
        try:
            return await self._serve_amended(context, None, query, cached)
        except WireError:
            return None

    async def _allows_offline(self, context: RequestContext, query: Query) -> bool | None:
        """Returns the stored access decision.

        A caller that was allowed a list or a watch may also have a part of it.
        """
        authorizer, asked = self._authorizer, attributes_of(query)
        allowed = await authorizer.allows_offline(context.caller, asked)
        if allowed is None and query.request.verb != "get":
            whole = {name: value for name, value in asked.items() if not name.endswith("Selector")} | {"name": ""}
            for wider in (whole, whole | {"namespace": ""}, asked | {"namespace": ""}):
                if await authorizer.remembers(context.caller, wider):
                    return True
        return allowed

    def _amendments(self, context: RequestContext, query: Query, controller: MirrorController) -> Amendments | None:
        """Returns what the caller has that is newer than the mirror.

        A resumed watch and a read of an exact resourceVersion get None: they ask for history, and not for the newest
        state.
        """
        if query.options.exact or (query.request.verb == "watch" and not query.options.initial_events):
            return None
        return self._cache.amendments(context, query, controller.cacher.mirror)

    async def _serve_amended(
        self, context: RequestContext, cacher: Cacher | None, query: Query, amendments: Amendments
    ) -> web.StreamResponse:
        """Serves from a temporary copy of the mirror that includes the caller's amendments.

        A list comes in one page, since the copy is not kept. A watch ends when the real mirror, if there is one,
        changes or the link returns.
        """
        query = replace(query, options=replace(query.options, limit=0))
        async with AsyncExitStack() as stack:
            stack.push_async_callback((tasks := TaskOwner()).close)
            outdated = None
            if query.request.verb == "watch":
                link_returns = self._link.until_confirmed(watch_seconds(query.options))
                outdated = tasks.spawn(first_of(*([cacher.changed.next()] if cacher else []), link_returns))
            copy = await amendments.copy_of_mirror(self._cache.store, query)
            stack.callback(copy.close)
            if not cacher:
                stack.enter_context(self._overlay.following(copy))
                stack.callback(self._relist_if_overlaid, context, copy)
            view = await self._view(context, copy, proven=False)
            if outdated:
                outdated.add_done_callback(lambda _: copy.close())
            context.answered_by = "mirror"
            return await copy.serve(context.request, query, [replies.offline_warning(context.request)], view)

    def _relist_if_overlaid(self, context: RequestContext, copy: Cacher) -> None:
        """This client will resume at the cloud, where nothing takes the overlay back."""
        if copy.transform.changes.by_key and context.info.verb != "get":
            self._filter_manager.require_list(context)

    def allows_cached(self, context: RequestContext) -> bool:
        return not (context.query and self._strict and context.query.options.version is None)

    async def _serve(
        self,
        context: RequestContext,
        controller: MirrorController,
        query: Query,
        *warnings: str,
        proof: Proof | None = None,
    ) -> web.StreamResponse | None:
        """Serves the read.

        Returns None if the mirror closed, lost its history or ceased to fit while the filters were getting ready.
        """
        cacher = controller.cacher
        view = await self._view(context, cacher, proven=controller.proven)
        if cacher.closed or cacher.mirror.epoch_over or (proof and not proof.holds):
            return None
        if not controller.answers(self._has_topology(context)):
            return None
        if query.options.version is None and not warnings and self._registry.is_outdated(controller):
            return None
        context.answered_by = "mirror"
        return await cacher.serve(context.request, query, warnings, view)

    async def _view(
        self, context: RequestContext, cacher: Cacher, *, proven: bool
    ) -> Callable[[], TransformedView] | None:
        """Waits for the overlay and the caller's filters."""
        await self._overlay.settled(cacher, proven=proven)
        filter_manager = self._filter_manager
        return await filter_manager.view(context, cacher, proven=proven) if filter_manager.concerns(context) else None

    def parse_query(self, context: RequestContext) -> None:
        """Sets `context.query`, or `context.mistake`, if the request is a read of a pool-scope resource."""
        request, info = context.request, context.info
        # Impersonation can be limited to some verbs and resources, so an access review says nothing of the read itself.
        if context.caller.impersonation:
            return
        is_shared = routing.is_pool_scope_read(info, self._registry.scope, from_node=context.caller.is_node)
        if is_shared and not replies.asks_upgrade(request):
            try:
                query = Query(info, context.options(), context.accept)
            except ApiError as error:
                context.query_error = error
                return
            if not (context.caller.is_node and routing.is_own_node_read(query, from_kubelet=context.is_from_kubelet)):
                context.query = query

    def _is_mirrored(self, query: Query, controller: MirrorController) -> bool:
        """Whether a mirror answers this read online, so that the caller may have seen newer data than the cache has."""
        return not controller.declined and routing.wants_mirror(query, consistent_from_cloud=False)


def no_copy(problem: str) -> ApiError:
    return unavailable(f"this node has no copy of that for this caller, and {problem}")


def _span(query: Query) -> Span:
    request = query.request
    name = request.name or required_value(query.options.fields, "metadata.name") or ""
    # Without its namespace, a name may be that of many objects.
    return Span(request.namespace, name if request.namespace or request.verb == "get" else "")
