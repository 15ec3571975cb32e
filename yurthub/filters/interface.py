"""Defines what a filter is, and what it may depend on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import msgspec

from kubewire.api.negotiation import Encoding
from kubewire.api.resources import CONFIG_MAPS, PODS, PROTOBUF_TYPES, Resource
from kubewire.codec.editing import Json, edited
from kubewire.codec.objects import CachedObject
from kubewire.watchcache.transform_cache import Affects

T = TypeVar("T")

_MESSAGES = {PODS: "PodEnvironment", CONFIG_MAPS: "ConfigMap"} | {key: it.kind for key, it in PROTOBUF_TYPES.items()}


class PodsAddress(msgspec.Struct, frozen=True):
    """The address and port at which pods reach the hub."""

    host: str
    port: int
    has_service_names: bool = False
    """Whether the port's certificate is also valid for the `kubernetes` Service's names."""


class FilterInputs(msgspec.Struct, frozen=True, omit_defaults=True):
    """The facts about the node and the cluster that filters may depend on. It is part of the stored format."""

    node: str
    pool: str | None = None
    """This node's pool. Empty for a node in no pool; None while that is unknown."""
    pool_nodes: frozenset[str] = frozenset()
    """The nodes that are known to be in the pool."""
    topologies: dict[str, str] = {}
    """The topology of each Service that has one, by its namespace and name."""
    pods_port: PodsAddress | None = None
    """Where pods reach the hub, or None if they cannot."""
    site_dns: tuple[str, ...] = ()
    """The addresses of the site's DNS pods that this node should use."""
    withheld_pods: frozenset[str] = frozenset()
    """The UIDs of the pods that kubelet has rejected, and should forget."""


class ObjectKind(NamedTuple):
    """The resource and the encoding of the object that is being filtered."""

    resource: Resource
    encoding: Encoding


class InputsAndServices(NamedTuple):
    """The filters' inputs at one moment, with the keys of the Services that existed then."""

    inputs: FilterInputs
    services: Container[str]


class Filter(ABC, Generic[T]):
    """Changes or hides objects of some resources, for some components.

    It works in two steps. `setting` cheaply picks the part of the inputs that matters to one object, and `edit` applies
    it. The result is cached, so an object is edited again only if its setting has changed.
    """

    name: ClassVar[str]
    components: ClassVar[tuple[str, ...]]
    resources: ClassVar[tuple[Resource, ...]]
    verbs: ClassVar[tuple[str, ...]] = ("get", "list", "watch")
    only: ClassVar[tuple[str, str] | None] = None
    """If set, the namespace and name of the one object that the filter applies to."""

    @abstractmethod
    def depends_on(self, inputs: FilterInputs) -> Any:
        """Returns all of the inputs that the results depend on, or None if the filter would change no object."""

    @abstractmethod
    def setting(
        self, kind: ObjectKind, entry: CachedObject, inputs: FilterInputs, services: Container[str]
    ) -> T | None:
        """Returns what `edit` should apply to this object, or None to leave it unchanged.

        It must be cheap. `services` has the keys of the Services that exist.
        """

    @abstractmethod
    def edit(self, kind: ObjectKind, entry: CachedObject, setting: T) -> bytes | None:
        """Returns the edited bytes: `entry.raw` itself if nothing changes, or None to hide the object.

        Raises WireError.
        """

    def affected(self, resource: Resource, before: InputsAndServices, after: InputsAndServices) -> Affects | None:
        """Returns a test for the objects whose result may differ between the two inputs, or None if none can."""
        return None if self.depends_on(before.inputs) == self.depends_on(after.inputs) else self.is_for

    def is_for(self, entry: CachedObject) -> bool:
        return not self.only or self.only == (entry.namespace, entry.name)


class JsonFilter(Filter[T]):
    """A filter that edits a decoded JSON copy. Use it only where few objects change, since decoding is slow."""

    def edit(self, kind: ObjectKind, entry: CachedObject, setting: T) -> bytes | None:
        return edited(entry.raw, kind.encoding, _MESSAGES[kind.resource], lambda body: self.apply(body, setting))

    @abstractmethod
    def apply(self, body: Json, setting: T) -> bool:
        """Edits a private copy of the object in place. Returns False to hide the object."""
