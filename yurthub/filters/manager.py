"""The filters' entry point for the rest of the hub."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from kubewire.api.options import ReadOptions
from kubewire.api.resources import Resource
from kubewire.api.selectors import required_value
from kubewire.codec import forms
from kubewire.codec.objects import CachedObject
from kubewire.errors import ApiError, unavailable
from kubewire.runtime.recent import remember
from kubewire.runtime.tasks import Signal, now
from kubewire.server.listener import accept_header
from kubewire.watchcache.cacher import Cacher
from kubewire.watchcache.views import TransformedView
from poolapi.topology import service_of
from yurthub.component import Component, Loops
from yurthub.config import Settings
from yurthub.diskcache.cache import DiskCache
from yurthub.diskcache.keys import selectors_of
from yurthub.filters.chain import FilterChain, ResultCache
from yurthub.filters.inputs import InputTracker
from yurthub.filters.interface import Filter
from yurthub.filters.list_history import UNKNOWN, ListHistory, signature_of
from yurthub.filters.registry import CONFIG_MAP, NOT_IN_THE_CLOUD, RESOURCES, FilterConfiguration, component_of
from yurthub.filters.response_filter import ResponseFilter
from yurthub.filters.topology import ServiceTopology, narrowing_for
from yurthub.filters.views import FilteredViews
from yurthub.mirrors.registry import MirrorRegistry
from yurthub.request.context import RequestContext
from yurthub.upstream.link import Link

_INPUT_SECONDS = 30.0
_MOST_REMEMBERED = 10_000  # nothing reports that a client has gone for good, or that a Service will never be created


class FilterManager(Component):
    """Decides which filters apply to a request, and keeps open watches correct when their inputs change.

    A read from a mirror gets a filtered `view`. Any other reply gets a `response_filter`.
    """

    def __init__(
        self, settings: Settings, link: Link, cache: DiskCache, registry: MirrorRegistry, tracker: InputTracker
    ) -> None:
        self._link, self._tokens, self._registry, self._tracker = link, cache.tokens, registry, tracker
        self._disabled = {
            *settings.disabled_resource_filters,
            *(NOT_IN_THE_CLOUD if settings.working_mode == "cloud" else ()),
        }
        if not settings.enable_resource_filter:
            self._disabled.add("*")
        self.configuration = FilterConfiguration(self._tracker.configuration or {}, self._disabled)
        self._list_history, self._results = ListHistory(cache.store), ResultCache()
        self._views = FilteredViews(self._list_history)
        self._readers: set[tuple[str, Resource]] = set()
        """The components and resources whose views are kept up to date."""
        self._presumed: dict[str, None] = {}
        """The Services that were still unknown when a `ResponseFilter` narrowed their endpoints."""
        self._presumptions_ended = 0
        self._must_relist: dict[tuple[str, bytes], None] = {}
        """The clients that must list again. The token is in the key, so that another replica's list does not count."""
        self._seen: object = None
        self._signatures: dict[tuple[str, ...], str] = {}
        """Cached signatures, by the names of their filters. They are valid for the inputs in `_seen`."""
        self._refreshed = Signal()
        self.on_change: Callable[[], None] = lambda: None

    def problems(self) -> Iterable[str]:
        return [self.configuration.problem or self._tracker.problem]

    def loops(self) -> Loops:
        return {"the filters' inputs": self.run}

    def status(self) -> dict[str, Any]:
        inputs, components = self._tracker.inputs, self.configuration.components
        return {"filters": {"components": components, "pool": inputs.pool, "poolNodes": sorted(inputs.pool_nodes)}}

    async def close(self) -> None:
        await self._tracker.close()
        await self._views.close()

    async def run(self) -> None:
        while True:
            self.refresh()
            await self._tracker.wait()

    def concerns(self, context: RequestContext) -> bool:
        """Whether some configuration could give this request a filter."""
        info = context.info
        return info.resource in RESOURCES and info.subresource in ("", "status") and info.method in ("GET", "PATCH")

    async def prepare(self, context: RequestContext) -> None:
        """Waits until the inputs of the request's filters are known.

        Raises ApiError if they cannot be read, since a missing input must not let a client see more.
        """
        tracker, began = self._tracker, now()
        if tracker.configuration is None and "*" not in self._disabled:
            await self._refreshed.until(lambda: tracker.configuration is not None, _INPUT_SECONDS)
            if tracker.configuration is None:
                raise unavailable(f"the hub has not been able to read its filters' ConfigMap, {CONFIG_MAP}")
        if not self._admit(context):
            return
        if tracker.has_new_needs:
            self.refresh()
        if context.info.resource in ServiceTopology.resources:
            await tracker.loaded()
        if self._lacking(context):
            self.refresh()
        while what := self._lacking(context):
            if self._link.down or now() - began > _INPUT_SECONDS:
                raise unavailable(f"this client's view is filtered by {what}, which the hub has not been able to read")
            await self._refreshed.wait(1)

    def applies_to(self, context: RequestContext) -> bool:
        """Whether a filter could change the reply, once `prepare` has returned."""
        return bool(self._filters(context))

    def has_topology(self, context: RequestContext) -> bool:
        """Whether `servicetopology` filters the reply, so that a narrowed mirror has all that this client is shown."""
        return self.concerns(context) and any(each.name == ServiceTopology.name for each in self._filters(context))

    def require_list(self, context: RequestContext) -> None:
        """Has the client's next watch that is passed on end with 410: it holds objects that the cloud never had."""
        client = self._client(context)
        self._list_history.note_list(client, UNKNOWN, 0)
        remember(self._must_relist, (client, context.caller.credential), None, _MOST_REMEMBERED)

    def _lacking(self, context: RequestContext) -> str:
        return next(filter(None, (self._tracker.lacks(each.name) for each in self._filters(context))), "")

    async def view(self, context: RequestContext, cacher: Cacher, *, proven: bool) -> Callable[[], TransformedView]:
        """Brings the component's view of the mirror up to date, and returns a function that gives that view.

        There must be no `await` between this and the mirror's answer.
        """
        component, resource = self._component(context), context.info.resource
        assert resource
        if self._admit(context):
            if is_running := any(each.cacher is cacher for each in self._registry.controllers(resource)):
                self._views.note_read(cacher, component, resource)
            self.refresh()
            if not is_running:
                self._update_view(cacher, component, resource, proven=proven)
            await self._views.settled(cacher, component)
            self._served_by_mirror(context)
        return self._views.chooser(cacher, component)

    def _served_by_mirror(self, context: RequestContext) -> None:
        """Marks the client's signature as unknown: a mirror corrects its watch, so no list shows what it holds."""
        if context.info.verb != "get" and self._dependencies(context):
            self._list_history.note_list(self._client(context), UNKNOWN, 0)

    async def response_filter(self, context: RequestContext, status: int) -> ResponseFilter | None:
        """Returns the filter for a reply that does not come from a mirror, or None if the reply passes unchanged."""
        if status >= 300 or not self.concerns(context):
            return None
        info = context.info
        assert info.resource
        if self._filters(context):
            await self._tokens.confirm(context.caller)
        if self._admit(context):
            self.refresh()
        filters = self._filters(context)
        if info.verb not in ("list", "watch"):
            return self._response_filter(context, filters, lambda _: None) if filters else None
        options, client = _options(context), self._client(context)
        signature = context.filtered_as = self._signature(context)
        instance = (client, context.caller.credential)

        def on_listed(version: int) -> None:
            self._must_relist.pop(instance, None)
            self._list_history.note_list(client, signature, version)

        stale = False
        if info.verb == "watch" and options.initial_events:
            on_listed(0)
        elif info.verb == "watch" and options.version:
            stale = instance in self._must_relist or not self._list_history.may_resume(
                client, signature, options.version
            )
        if not (filters or stale):
            if info.verb == "list":
                on_listed(0)
            return None
        response_filter = self._response_filter(context, filters, on_listed)
        response_filter.stale = stale
        return response_filter

    def _response_filter(
        self, context: RequestContext, filters: tuple[Filter[Any], ...], on_listed: Callable[[int], None]
    ) -> ResponseFilter:
        info, tracker = context.info, self._tracker
        assert info.resource
        chain = FilterChain(info.resource, filters, tracker.inputs, _WithoutTopology(tracker), self._results)
        return ResponseFilter(info, chain, partial(self._altered, self._component(context), chain), on_listed)

    def _dependencies(self, context: RequestContext) -> dict[str, Any]:
        """Returns everything that decides what this request is shown. Empty if it sees just what the cloud has."""
        assert context.info.resource
        filters = self._filters(context)
        if not filters:
            return {}
        dependencies = self._chain(context.info.resource, filters).dependencies
        if self._presumptions_ended and any(each.name == ServiceTopology.name for each in filters):
            dependencies["presumptions"] = self._presumptions_ended
        return dependencies

    def _signature(self, context: RequestContext) -> str:
        """Returns a short hash of the request's `_dependencies`, which can name thousands of Services."""
        dependencies = self._dependencies(context)
        if dependencies and tuple(dependencies) not in self._signatures:
            self._signatures[tuple(dependencies)] = signature_of(dependencies)
        return self._signatures.get(tuple(dependencies), "")

    def refresh(self) -> None:
        tracker = self._tracker
        has_topology = ServiceTopology.name in self.configuration.components
        if has_topology and self._registry.is_asked_to_narrow:
            tracker.need(ServiceTopology.name)
        if "*" not in self._disabled:
            tracker.gather()
        if (tracker.configuration or {}) != self.configuration.data:
            self.configuration = FilterConfiguration(tracker.configuration or {}, self._disabled)
            has_topology = ServiceTopology.name in self.configuration.components
            self._registry.stop_narrowed()  # one of their readers may have lost its filter
        if ended := {key for key in self._presumed if key in tracker.services}:
            self._presumed = {key: None for key in self._presumed if key not in ended}
            self._presumptions_ended += 1
        seen = (self.configuration, tracker.inputs, self._presumptions_ended)
        if seen != self._seen:
            self._seen, self._signatures = seen, {}
            self._registry.narrow(narrowing_for(tracker.inputs) if has_topology else None)
            self.on_change()
        for component, resource in self._readers:
            for controller in self._registry.controllers(resource):
                self._update_view(controller.cacher, component, resource, proven=controller.proven)
        self._refreshed.notify()

    def _update_view(self, cacher: Cacher, component: str, resource: Resource, *, proven: bool) -> None:
        filters = self.configuration.filters(component, resource)
        if not any(self._tracker.lacks(each.name) for each in filters):
            self._views.update_view(cacher, component, self._chain(resource, filters), proven=proven)

    def follow(self, context: RequestContext) -> bool:
        """Re-checks an open watch after the filters have changed.

        Returns False if it must end, and its client relist.
        """
        self._admit(context)
        if context.answered_by == "mirror":
            self._served_by_mirror(context)
        if context.filtered_as is None or context.filtered_as == self._signature(context):
            return True
        remember(self._must_relist, (self._client(context), context.caller.credential), None, _MOST_REMEMBERED)
        return False

    def _admit(self, context: RequestContext) -> bool:
        """Registers the inputs and the view that the request needs.

        Returns whether its component has, or has had, a filter on that resource.
        """
        component, resource = self._component(context), context.info.resource
        assert resource
        filters = self.configuration.filters(component, resource)
        for each in filters:
            self._tracker.need(each.name)
        if filters or self._list_history.altered_in_earlier_run(component, resource):
            self._readers.add((component, resource))
        return (component, resource) in self._readers

    def _altered(self, component: str, chain: FilterChain, entry: CachedObject) -> None:
        self._list_history.note_altered(component, chain.resource, entry.namespace)
        service = service_of(chain.resource, entry) if chain.resource in ServiceTopology.resources else ""
        unknown = service not in chain.inputs.topologies and service not in chain.services
        if service and unknown:
            remember(self._presumed, service, None, _MOST_REMEMBERED)
            self._tracker.changed.notify()  # the Service may have appeared since this chain was made

    def _chain(self, resource: Resource, filters: tuple[Filter[Any], ...]) -> FilterChain:
        return FilterChain(resource, filters, self._tracker.inputs, self._tracker.services, self._results)

    def _component(self, context: RequestContext) -> str:
        return component_of(context.request.headers.get("User-Agent", ""))

    def _filters(self, context: RequestContext) -> tuple[Filter[Any], ...]:
        """Returns the filters that could change this reply.

        The name and namespace are checked, because kubelet watches hundreds of ConfigMaps one by one.
        """
        info = context.info
        assert info.resource
        filters = self.configuration.filters(self._component(context), info.resource)
        if not filters:
            return ()
        name = info.name or required_value(_options(context).fields, "metadata.name")
        return tuple(
            each
            for each in filters
            if info.verb in each.verbs
            and (not each.only or (info.namespace in ("", each.only[0]) and name in (None, each.only[1])))
        )

    def _client(self, context: RequestContext) -> str:
        """Returns a hash that identifies the client as far as possible: its owner, component, selection and view."""
        info, owner = context.info, self._tokens.owner(context.caller)
        selection = (str(info.resource), info.namespace, selectors_of(_options(context)))
        return signature_of([owner, self._component(context), selection, _view(context)])


@dataclass(frozen=True)
class _WithoutTopology:
    """The set of Services that are known to have no topology.

    It reads the tracker's current state, since a proxied watch outlasts the inputs that it began with.
    """

    tracker: InputTracker

    def __contains__(self, key: object) -> bool:
        return key in self.tracker.services and key not in self.tracker.inputs.topologies


def _view(context: RequestContext) -> str:
    """Returns the view that the client asked for, such as a Table or metadata. Empty for whole objects."""
    return next((form.view for form in forms.accepted(accept_header(context.request), context.info)), "")


def _options(context: RequestContext) -> ReadOptions:
    """Returns the request's read options. Invalid ones, which the apiserver will refuse, count as selecting all."""
    try:
        return context.options() if context.info.reads else ReadOptions()
    except ApiError:
        return ReadOptions()
