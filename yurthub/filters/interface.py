"""What a filter is, and what it may depend on."""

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
    host: str
    port: int
    has_service_names: bool = False
    """Whether its certificate is good for the `kubernetes` Service."""


class FilterInputs(msgspec.Struct, frozen=True, omit_defaults=True):
    """It is part of the stored format."""

    node: str
    pool: str | None = None
    """Empty for a node in no pool; None while that is unknown."""
    pool_nodes: frozenset[str] = frozenset()
    """Those that are known to be in it."""
    topologies: dict[str, str] = {}
    """The topology of each Service that has one, by its namespace and name."""
    pods_port: PodsAddress | None = None
    """None unless pods can reach the hub."""


class ObjectKind(NamedTuple):
    resource: Resource
    encoding: Encoding


class InputsAndServices(NamedTuple):
    inputs: FilterInputs
    services: Container[str]


class Filter(ABC, Generic[T]):
    """Two steps, so that an object is filtered again only if what matters to it has changed."""

    name: ClassVar[str]
    components: ClassVar[tuple[str, ...]]
    resources: ClassVar[tuple[Resource, ...]]
    verbs: ClassVar[tuple[str, ...]] = ("get", "list", "watch")
    only: ClassVar[tuple[str, str] | None] = None
    """The namespace and name of the one object that it is for."""

    @abstractmethod
    def depends_on(self, inputs: FilterInputs) -> Any:
        """All of the inputs that its results depend on. None if it leaves every object alone."""

    @abstractmethod
    def setting(
        self, kind: ObjectKind, entry: CachedObject, inputs: FilterInputs, services: Container[str]
    ) -> T | None:
        """What to apply to this object; None to leave it alone. It must be cheap. `services` are those that exist."""

    @abstractmethod
    def edit(self, kind: ObjectKind, entry: CachedObject, setting: T) -> bytes | None:
        """The entry's own bytes if it is left alone, and None to hide it. Raises WireError."""

    def affected(self, resource: Resource, before: InputsAndServices, after: InputsAndServices) -> Affects | None:
        """None if it treats every object as it did."""
        return None if self.depends_on(before.inputs) == self.depends_on(after.inputs) else self.is_for

    def is_for(self, entry: CachedObject) -> bool:
        return not self.only or self.only == (entry.namespace, entry.name)


class JsonFilter(Filter[T]):
    """For the filters that change few objects: converting one in Python is slow."""

    def edit(self, kind: ObjectKind, entry: CachedObject, setting: T) -> bytes | None:
        return edited(entry.raw, kind.encoding, _MESSAGES[kind.resource], lambda body: self.apply(body, setting))

    @abstractmethod
    def apply(self, body: Json, setting: T) -> bool:
        """Changes a private copy in place. False hides the object."""
