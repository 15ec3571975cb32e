"""A request as the cache files it: whose it is, what it selects, and in which forms it can be answered."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from kubewire.api.options import ReadOptions
from kubewire.api.request_info import RequestInfo
from kubewire.api.resources import Resource
from kubewire.codec import forms
from kubewire.codec.forms import Form
from kubewire.codec.objects import key_of
from yurthub.diskcache.in_flight import InFlight
from yurthub.diskcache.keys import Key, Kind, selectors_of

OBJECT_SUBRESOURCES = ("", "status", "approval", "finalize", "ephemeralcontainers", "resize")
"""Those whose reply is the object itself."""

_NAMESPACES = Resource("", "v1", "namespaces")


def without_own_namespace(info: RequestInfo) -> RequestInfo:
    """A Namespace's path has its name where another object's has its namespace."""
    return replace(info, namespace="") if info.resource == _NAMESPACES else info


@dataclass(frozen=True)
class CacheRequest:
    """A get, list or watch by a known caller."""

    owner: str
    info: RequestInfo
    options: ReadOptions
    accept: str
    in_flight: InFlight | None = None

    @cached_property
    def forms(self) -> list[Form]:
        return forms.accepted(self.accept, self.info)

    @cached_property
    def selectors(self) -> tuple[str, ...]:
        """An unknown parameter counts as one, since a newer apiserver may have selected by it."""
        unknown = (
            f"{'selector' if name.endswith('Selector') else 'parameter'} {name}={value}"
            for name, value in self.options.unknown
            if name != "pretty"
        )
        return (*selectors_of(self.options), *unknown)

    @cached_property
    def resource(self) -> str:
        return str(self.info.resource)

    @property
    def object_name(self) -> str:
        return key_of(self.info.namespace, self.info.name)

    def list_key(self, form: Form) -> Key:
        return Key(Kind.LIST, self.owner, self.resource, self.info.namespace, "", self.selectors, str(form))

    def object_key(self, form: Form) -> Key:
        return Key(Kind.OBJECT, self.owner, self.resource, self.info.namespace, self.info.name, (), str(form))

    def of_object(self, name: str, namespace: str | None = None) -> CacheRequest:
        """A get of one object of the same resource."""
        namespace = self.info.namespace if namespace is None else namespace
        return replace(self, info=replace(self.info, verb="get", namespace=namespace, name=name, subresource=""))
