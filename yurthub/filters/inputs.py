"""Collects the inputs that filters depend on. Each is watched only once some client's filter needs it.

The last inputs are kept on disk, so that a node which boots offline filters as it did before.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Container
from urllib.parse import quote

import msgspec

from kubewire.api.resources import NODES, SERVICES, is_dns_subdomain
from kubewire.mirror import Mirror
from kubewire.reflector.informer import Collection
from kubewire.runtime.sliced_jobs import SlicedJob, Steps
from kubewire.runtime.tasks import Signal, TaskOwner, first_of, now
from poolapi.contract import OPENYURT_POOL_LABEL, POOL_LABEL
from yurthub.config import Settings
from yurthub.diskcache.keys import HUB, Key, Kind
from yurthub.diskcache.store import CacheStore
from yurthub.filters.interface import FilterInputs, PodsAddress
from yurthub.filters.known_services import KnownServices
from yurthub.filters.registry import CONFIG_MAP, relevant
from yurthub.filters.services import NodePortIsolation
from yurthub.filters.topology import POOL, ServiceTopology
from yurthub.identity.component import NodeIdentity
from yurthub.mirrors.controller import MirrorController
from yurthub.mirrors.registry import MirrorRegistry
from yurthub.mirrors.scope import NODE_POOLS
from yurthub.upstream.client import CloudClient
from yurthub.upstream.informers import NodeInformer
from yurthub.upstream.link import Link

_KEY = Key(Kind.STATE, HUB, name="filter inputs")
_KEEP_IN_USE_SECONDS = 10.0
_RENEWAL_SECONDS = 120.0
_NODE_POOL_VERSIONS = ("v1beta2", "v1beta1", "v1alpha1")


class _Saved(msgspec.Struct, frozen=True, omit_defaults=True):
    """The inputs as they are saved in the offline cache. It is part of the stored format."""

    inputs: FilterInputs
    has_topologies: bool = False
    configuration: dict[str, str] | None = None


class _Everything:
    """A set that contains every key, which stands in for the Services until they are known."""

    def __contains__(self, _key: object) -> bool:
        return True


class InputTracker:
    """Keeps `FilterInputs` and the filters' ConfigMap up to date, from the Services' mirror and small informers."""

    def __init__(
        self,
        settings: Settings,
        cloud: CloudClient,
        link: Link,
        store: CacheStore,
        registry: MirrorRegistry,
        identity: NodeIdentity,
    ) -> None:
        self._settings, self._cloud, self._link, self._store, self._registry = settings, cloud, link, store, registry
        self._node = identity.node
        self._pods_port: PodsAddress | None = None
        self._site_dns: tuple[str, ...] = ()
        self._withheld: frozenset[str] = frozenset()
        self._state = _Saved(FilterInputs(settings.node_name))
        if saved := store.collections.get(_KEY):
            with contextlib.suppress(msgspec.DecodeError):
                self._state = msgspec.json.decode(saved.about, type=_Saved)
        self.services: Container[str] = _Everything()
        """The keys of the Services that exist, as of `inputs`. Until they are known, it contains every key."""
        self.problem = ""
        self.changed = Signal(link.changed, registry.changed, identity.changed)
        """Notified when an input may have changed."""
        self._needed: set[str] = set()
        self.has_new_needs = False
        """Whether a filter has come into use since the last `gather`. While it is true, `lacks` is not reliable."""
        self._known = KnownServices()
        self._controller: MirrorController | None = None
        self._watches: dict[Collection, tuple[NodeInformer, asyncio.Task[None]]] = {}
        self._in_use: set[Collection] = set()
        self._pending = False
        self._port_lost_at: float | None = None
        self._tasks = TaskOwner()
        self._reading = SlicedJob(self._tasks)

    @property
    def inputs(self) -> FilterInputs:
        return self._state.inputs

    @property
    def configuration(self) -> dict[str, str] | None:
        """The ConfigMap's data; None until the cloud has first been asked for it."""
        return self._state.configuration

    async def close(self) -> None:
        await self._tasks.close()

    def need(self, filter_name: str) -> None:
        if filter_name not in self._needed:
            self._needed.add(filter_name)
            self.has_new_needs = True
            self.changed.notify()

    def lacks(self, filter_name: str) -> str:
        """Names the input that is still missing before that filter may be applied, or returns ""."""
        if filter_name == ServiceTopology.name and not self._state.has_topologies:
            return "the Services"
        if filter_name == NodePortIsolation.name and self.inputs.pool is None and self._pending:
            return "this node's pool"
        return ""

    async def wait(self) -> None:
        """Waits until an input may have changed."""
        also = [self._controller.cacher.changed.next()] if self._controller else []
        await first_of(self.changed.next(_KEEP_IN_USE_SECONDS), *also)

    async def loaded(self) -> None:
        """Waits until the Services that are on disk or in their mirror have been read. Raises ApiError."""
        if self._controller:
            await self._controller.loaded.wait()
            self._read_services()
            await self._reading.done()

    def _read_services(self) -> None:
        def reading(mirror: Mirror) -> Steps:
            before = self._known.by_key
            yield from self._known.reading(mirror)
            if self._known.by_key is not before:
                self.changed.notify()

        mirror = self._controller.cacher.mirror if self._controller else None
        if mirror is not None and mirror.shape and not self._known.has_read(mirror):
            self._reading.ask(lambda: reading(mirror))

    def gather(self) -> None:
        """Recomputes the inputs, and starts or stops informers as needed.

        While a new informer has not answered yet, the inputs that depend on it keep their old values.
        """
        self._in_use, self._pending, self.problem = set(), False, ""
        self.has_new_needs = False
        configuration = self._configuration()
        state = msgspec.structs.replace(self._state, configuration=configuration)
        inputs = msgspec.structs.replace(
            state.inputs,
            node=self._settings.node_name,
            pods_port=self._pods_address(),
            site_dns=self._site_dns,
            withheld_pods=self._withheld,
        )
        self._pending = False
        if self._needed & {ServiceTopology.name, NodePortIsolation.name}:
            services = self._services() if ServiceTopology.name in self._needed else None
            topologies = inputs.topologies
            if services is not None and services is not self.services:
                topologies = {key: topology for key, topology in services.items() if topology}
            pool = self._pool()
            members = self._members(pool) if pool and POOL in topologies.values() else frozenset()
            if members is None:
                members = inputs.pool_nodes if pool == inputs.pool else frozenset()
            # Holding back spares a Service a moment with no endpoints, but is not worth showing a new one unfiltered.
            shown_so_far = self._link.healthy and not isinstance(self.services, _Everything)
            if not (self._pending and (shown_so_far or not state.has_topologies)):
                inputs = msgspec.structs.replace(inputs, pool=pool, pool_nodes=members, topologies=topologies)
                if services is not None:
                    self.services, state = services, msgspec.structs.replace(state, has_topologies=True)
        self._take(msgspec.structs.replace(state, inputs=inputs))
        for name in self._watches.keys() - self._in_use:
            self._watches.pop(name)[1].cancel()

    def _take(self, state: _Saved) -> None:
        if state != self._state or _KEY not in self._store.collections:
            self._state = state
            self._store.replace(_KEY, msgspec.json.encode(state, order="sorted"), 0, {})

    def _watch(self, collection: Collection) -> NodeInformer:
        """Returns the collection's informer, and starts it if need be. The first `gather` that skips it stops it."""

        async def changed() -> None:
            self.changed.notify()

        if collection not in self._watches:
            informer = NodeInformer(self._cloud, collection)
            running = informer.run_on(self._link, lambda: not self._link.down, changed)
            self._watches[collection] = (informer, self._tasks.spawn(running))
        self._in_use.add(collection)
        informer = self._watches[collection][0]
        self._pending |= not (informer.revision or self._link.down)
        return informer

    def _configuration(self) -> dict[str, str] | None:
        path = f"/api/v1/namespaces/{quote(self._settings.namespace, safe='')}/configmaps"
        watched = self._watch(Collection(path, CONFIG_MAP))
        if watched.objects is not None:
            return relevant((watched.only or {}).get("data") or {})
        # A cluster need not let nodes read the ConfigMap. What was last read stays in force.
        return self.configuration if self.configuration is not None or self._pending else {}

    def set_pods_port(self, address: PodsAddress | None) -> None:
        self._pods_port = address
        self.changed.notify()

    def set_site_dns(self, addresses: tuple[str, ...]) -> None:
        if addresses != self._site_dns:
            self._site_dns = addresses
            self.changed.notify()

    def withhold_pods(self, uids: frozenset[str]) -> None:
        self._withheld = uids
        self.changed.notify()

    def _pods_address(self) -> PodsAddress | None:
        self._port_lost_at = None if self._pods_port or not self._link.healthy else self._port_lost_at or now()
        # Keep the last address while offline, and for a while after the port is lost: the apiserver is no better a
        # target offline, and before 1.31 kubelet restarts a container whose spec changes.
        lost = self._port_lost_at and (not self._settings.pods_address or now() - self._port_lost_at > _RENEWAL_SECONDS)
        return self._pods_port or (None if lost else self.inputs.pods_port)

    def _services(self) -> dict[str, str] | None:
        controller = self._controller = self._registry.use(SERVICES)
        if controller and controller.cacher.mirror.shape:
            self._read_services()
        elif not controller or controller.problem:
            watched = self._watch(Collection(SERVICES.path, metadata_only=True))
            if watched.objects is not None:
                self._known.read_objects(watched.objects, watched.revision)
        return self._known.by_key

    def _own_node(self) -> NodeInformer:
        self._pending |= not (self._node.revision or self._link.down)
        return self._node

    def _pool(self) -> str | None:
        settings = self._settings
        own = self._own_node()
        if not own.only:  # the Node is unread, or not registered yet
            return settings.nodepool_name or None if self.inputs.pool is None else self.inputs.pool
        labels = own.only["metadata"].get("labels") or {}
        return str(labels.get(POOL_LABEL) or labels.get(OPENYURT_POOL_LABEL) or settings.nodepool_name or "")

    def _members(self, pool: str) -> frozenset[str] | None:
        """Returns the names of the pool's nodes, or None if they are not known.

        They are found by the nodes' labels, which needs no controller. If listing Nodes is refused, as under OpenYurt's
        RBAC, they come from the NodePool's status.
        """
        own, selectors = self._own_node(), [f"{POOL_LABEL}={pool}"]
        if own.objects is None and not own.refusal:
            return None
        # Any node can give itself OpenYurt's label, so that counts only if this node lacks the protected label.
        if not (own.only and (own.only["metadata"].get("labels") or {}).get(POOL_LABEL)):
            selectors.append(f"{OPENYURT_POOL_LABEL}={pool},!{POOL_LABEL}")
        groups = [self._watch(Collection(NODES.path, labels=each, names_only=True)) for each in selectors]
        if all(each.objects is not None for each in groups):
            return frozenset(name for each in groups for name in each.objects or ())
        refusal = next((each.refusal for each in groups if each.refusal), None)
        for version in _NODE_POOL_VERSIONS if refusal and is_dns_subdomain(pool) else ():
            path = msgspec.structs.replace(NODE_POOLS, version=version).path
            node_pool = self._watch(Collection(path, pool))
            if node_pool.only:
                return frozenset(map(str, (node_pool.only.get("status") or {}).get("nodes") or ()))
            if not (node_pool.refusal and node_pool.refusal.code == 404):
                break
        if refusal and not self._pending:
            self.problem = f"servicetopology cannot learn the nodes of pool {pool}: {refusal}"
        return None
