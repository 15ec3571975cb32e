"""The filters as the rest of the hub sees them: a view for a mirror's reader, and a sieve for any other reply."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from kubewire.api.options import ReadOptions
from kubewire.api.resources import Resource
from kubewire.api.selectors import required_value
from kubewire.codec import forms
from kubewire.codec.objects import Entry
from kubewire.errors import ApiError, unavailable
from kubewire.runtime.tasks import Signal, now
from kubewire.server.listener import accept_header
from kubewire.watchcache.cacher import ServedMirror
from kubewire.watchcache.views import View
from yurthub.component import Component, Loops
from yurthub.config import Settings
from yurthub.diskcache.cache import Cache
from yurthub.diskcache.keys import selectors_of
from yurthub.filters.chain import Chain, Results
from yurthub.filters.inputs import Gatherer
from yurthub.filters.interface import Filter
from yurthub.filters.list_history import UNKNOWN, Listings, signature_of
from yurthub.filters.registry import CONFIG_MAP, NOT_IN_THE_CLOUD, RESOURCES, Configuration, component_of
from yurthub.filters.response_filter import Sieve
from yurthub.filters.topology import ServiceTopology, service_of
from yurthub.filters.views import Views
from yurthub.mirrors.registry import Shares
from yurthub.request.context import Exchange
from yurthub.upstream.link import Link

T = TypeVar("T")
_INPUT_SECONDS = 30.0
_MOST_REMEMBERED = 10_000


class Filtering(Component):
    def __init__(self, settings: Settings, link: Link, cache: Cache, shares: Shares, gatherer: Gatherer) -> None:
        self._link, self._tokens, self._shares, self._gatherer = link, cache.tokens, shares, gatherer
        self._disabled = {
            *settings.disabled_resource_filters,
            *(NOT_IN_THE_CLOUD if settings.working_mode == "cloud" else ()),
        }
        if not settings.enable_resource_filter:
            self._disabled.add("*")
        self.configuration = Configuration(self._gatherer.configuration or {}, self._disabled)
        self._listings, self._results = Listings(cache.store), Results()
        self._views = Views(self._listings)
        self._readers: set[tuple[str, Resource]] = set()
        """The components whose views are kept up to date."""
        self._presumed: dict[str, None] = {}
        """Unknown Services whose endpoints a sieve has narrowed."""
        self._presumptions_ended = 0
        self._recalled: dict[tuple[str, bytes], None] = {}
        """Clients that have yet to list again, by their tokens: another replica's list does not speak for them."""
        self._seen: object = None
        self._signatures: dict[tuple[str, ...], str] = {}
        """As of `_seen`, by the names of the filters."""
        self._refreshed = Signal()
        self.on_change: Callable[[], None] = lambda: None

    def problems(self) -> Iterable[str]:
        return [self.configuration.problem or self._gatherer.problem]

    def loops(self) -> Loops:
        return {"the filters' inputs": self.run}

    def status(self) -> dict[str, Any]:
        inputs, components = self._gatherer.inputs, self.configuration.components
        return {"filters": {"components": components, "pool": inputs.pool, "poolNodes": sorted(inputs.pool_nodes)}}

    async def close(self) -> None:
        await self._gatherer.close()
        await self._views.close()

    async def run(self) -> None:
        while True:
            self.refresh()
            await self._gatherer.wait()

    def concerns(self, exchange: Exchange) -> bool:
        """Whether some configuration could give this request a filter."""
        api = exchange.api
        return api.resource in RESOURCES and api.subresource in ("", "status") and api.method in ("GET", "PATCH")

    async def prepare(self, exchange: Exchange) -> None:
        """Waits for the inputs of the request's filters. Raises ApiError: what is unknown must not widen a view."""
        gatherer, began = self._gatherer, now()
        if gatherer.configuration is None and "*" not in self._disabled:
            await self._refreshed.until(lambda: gatherer.configuration is not None, _INPUT_SECONDS)
            if gatherer.configuration is None:
                raise unavailable(f"the hub has not been able to read its filters' ConfigMap, {CONFIG_MAP}")
        if not self._admit(exchange):
            return
        if gatherer.has_new_needs:
            self.refresh()
        if exchange.api.resource in ServiceTopology.resources:
            await gatherer.loaded()
        if self._lacking(exchange):
            self.refresh()
        while what := self._lacking(exchange):
            if self._link.down or now() - began > _INPUT_SECONDS:
                raise unavailable(f"this client's view is filtered by {what}, which the hub has not been able to read")
            await self._refreshed.wait(1)

    def applies_to(self, exchange: Exchange) -> bool:
        """Whether a filter could change the reply, once `prepare` has returned."""
        return bool(self._filters(exchange))

    def _lacking(self, exchange: Exchange) -> str:
        return next(filter(None, (self._gatherer.lacks(each.name) for each in self._filters(exchange))), "")

    async def view(self, exchange: Exchange, served: ServedMirror, *, proven: bool) -> Callable[[], View]:
        """With no `await` between this and the mirror's answer."""
        component, resource = self._component(exchange), exchange.api.resource
        assert resource
        if self._admit(exchange):
            self.refresh()
            if (share := self._shares.running.get(resource)) is None or share.served is not served:
                self._refocus(served, component, resource, proven=proven)
            await self._views.settled(served, component)
            self._served_by_mirror(exchange)
        return self._views.chooser(served, component)

    def _served_by_mirror(self, exchange: Exchange) -> None:
        """Its client is corrected as it watches, so no list says what it holds."""
        if exchange.api.verb != "get" and self._dependencies(exchange):
            self._listings.note_list(self._client(exchange), UNKNOWN, 0)

    async def sieve(self, exchange: Exchange, status: int) -> Sieve | None:
        """For a reply that does not come from a mirror. None if it passes as it is."""
        if status >= 300 or not self.concerns(exchange):
            return None
        api = exchange.api
        assert api.resource
        if self._filters(exchange):
            await self._tokens.confirm(exchange.caller)
        if self._admit(exchange):
            self.refresh()
        filters = self._filters(exchange)
        if api.verb not in ("list", "watch"):
            return self._sieve(exchange, filters, lambda _: None) if filters else None
        options, client = _options(exchange), self._client(exchange)
        signature = exchange.filtered_as = self._signature(exchange)
        instance = (client, exchange.caller.credential)

        def on_listed(version: int) -> None:
            self._recalled.pop(instance, None)
            self._listings.note_list(client, signature, version)

        stale = False
        if api.verb == "watch" and options.initial_events:
            on_listed(0)
        elif api.verb == "watch" and options.version:
            stale = instance in self._recalled or not self._listings.may_resume(client, signature, options.version)
        if not (filters or stale):
            if api.verb == "list":
                on_listed(0)
            return None
        sieve = self._sieve(exchange, filters, on_listed)
        sieve.stale = stale
        return sieve

    def _sieve(self, exchange: Exchange, filters: tuple[Filter[Any], ...], on_listed: Callable[[int], None]) -> Sieve:
        api, gatherer = exchange.api, self._gatherer
        assert api.resource
        chain = Chain(api.resource, filters, gatherer.inputs, _WithoutTopology(gatherer), self._results)
        return Sieve(api, chain, partial(self._altered, self._component(exchange), chain), on_listed)

    def _dependencies(self, exchange: Exchange) -> dict[str, Any]:
        """All that decides what this request is shown. Empty if that is just what the cloud has."""
        assert exchange.api.resource
        filters = self._filters(exchange)
        if not filters:
            return {}
        dependencies = self._chain(exchange.api.resource, filters).dependencies
        if self._presumptions_ended and any(each.name == ServiceTopology.name for each in filters):
            dependencies["presumptions"] = self._presumptions_ended
        return dependencies

    def _signature(self, exchange: Exchange) -> str:
        """Stands for its dependencies, which can name thousands of Services."""
        dependencies = self._dependencies(exchange)
        if dependencies and tuple(dependencies) not in self._signatures:
            self._signatures[tuple(dependencies)] = signature_of(dependencies)
        return self._signatures.get(tuple(dependencies), "")

    def refresh(self) -> None:
        gatherer = self._gatherer
        if "*" not in self._disabled:
            gatherer.gather()
        if (gatherer.configuration or {}) != self.configuration.data:
            self.configuration = Configuration(gatherer.configuration or {}, self._disabled)
        if ended := {key for key in self._presumed if key in gatherer.services}:
            self._presumed = {key: None for key in self._presumed if key not in ended}
            self._presumptions_ended += 1
        seen = (self.configuration, gatherer.inputs, self._presumptions_ended)
        if seen != self._seen:
            self._seen, self._signatures = seen, {}
            self.on_change()
        for component, resource in self._readers:
            if share := self._shares.running.get(resource):
                self._refocus(share.served, component, resource, proven=share.proven)
        self._refreshed.notify()

    def _refocus(self, served: ServedMirror, component: str, resource: Resource, *, proven: bool) -> None:
        filters = self.configuration.filters(component, resource)
        if not any(self._gatherer.lacks(each.name) for each in filters):
            self._views.refocus(served, component, self._chain(resource, filters), proven=proven)

    def follow(self, exchange: Exchange) -> bool:
        """For an open watch, after a change. False if it has to end, and its client to list again."""
        self._admit(exchange)
        if exchange.answered_by == "mirror":
            self._served_by_mirror(exchange)
        if exchange.filtered_as is None or exchange.filtered_as == self._signature(exchange):
            return True
        _remember(self._recalled, (self._client(exchange), exchange.caller.credential))
        return False

    def _admit(self, exchange: Exchange) -> bool:
        """Whether its component has, or has had, a filter on that resource."""
        component, resource = self._component(exchange), exchange.api.resource
        assert resource
        filters = self.configuration.filters(component, resource)
        for each in filters:
            self._gatherer.need(each.name)
        if filters or self._listings.altered_in_earlier_run(component, resource):
            self._readers.add((component, resource))
        return (component, resource) in self._readers

    def _altered(self, component: str, chain: Chain, entry: Entry) -> None:
        self._listings.note_altered(component, chain.resource, entry.namespace)
        service = service_of(chain.resource, entry) if chain.resource in ServiceTopology.resources else ""
        unknown = service not in chain.inputs.topologies and service not in chain.services
        if service and unknown:
            _remember(self._presumed, service)
            self._gatherer.changed.notify()  # it may have come since this chain was made

    def _chain(self, resource: Resource, filters: tuple[Filter[Any], ...]) -> Chain:
        return Chain(resource, filters, self._gatherer.inputs, self._gatherer.services, self._results)

    def _component(self, exchange: Exchange) -> str:
        return component_of(exchange.request.headers.get("User-Agent", ""))

    def _filters(self, exchange: Exchange) -> tuple[Filter[Any], ...]:
        """Those that could change something of the reply. kubelet watches hundreds of ConfigMaps, one by one."""
        api = exchange.api
        assert api.resource
        filters = self.configuration.filters(self._component(exchange), api.resource)
        if not filters:
            return ()
        name = api.name or required_value(_options(exchange).fields, "metadata.name")
        return tuple(
            each
            for each in filters
            if api.verb in each.verbs
            and (not each.only or (api.namespace in ("", each.only[0]) and name in (None, each.only[1])))
        )

    def _client(self, exchange: Exchange) -> str:
        """As near as clients can be told apart."""
        api, owner = exchange.api, self._tokens.owner(exchange.caller)
        selection = (str(api.resource), api.namespace, selectors_of(_options(exchange)))
        return signature_of([owner, self._component(exchange), selection, _view(exchange)])


@dataclass(frozen=True)
class _WithoutTopology:
    """The Services that are known now to have none. A passed-on watch outlasts the inputs that it began with."""

    gatherer: Gatherer

    def __contains__(self, key: object) -> bool:
        return key in self.gatherer.services and key not in self.gatherer.inputs.topologies


def _remember(kept: dict[T, None], key: T) -> None:
    """The oldest makes room: nothing tells of a client that has gone for good, or a Service that will never come."""
    kept.pop(key, None)
    kept[key] = None
    if len(kept) > _MOST_REMEMBERED:
        del kept[next(iter(kept))]


def _view(exchange: Exchange) -> str:
    """Empty unless its client asked for a Table or metadata."""
    return next((form.view for form in forms.accepted(accept_header(exchange.request), exchange.api)), "")


def _options(exchange: Exchange) -> ReadOptions:
    """One that the apiserver will refuse is taken to ask for everything."""
    try:
        return exchange.options() if exchange.api.reads else ReadOptions()
    except ApiError:
        return ReadOptions()
