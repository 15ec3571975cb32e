"""Describes a request in the cache's terms: its owner, what it selects, and the forms that can answer it."""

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
"""The subresources whose reply is the object itself."""

_NAMESPACES = Resource("", "v1", "namespaces")


def without_own_namespace(info: RequestInfo) -> RequestInfo:
    """Clears the namespace in a request for a Namespace, whose path puts its name where a namespace would be."""
    return replace(info, namespace="") if info.resource == _NAMESPACES else info


@dataclass(frozen=True)
class CacheRequest:
    """A request whose owner is known, from which the keys of its cache entries are derived."""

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
        """The request's selector terms, in canonical form.

        An unknown parameter counts as a selector, since a newer apiserver may have filtered by it.
        """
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
        """Returns this request changed into a get of one object of the same resource."""
        namespace = self.info.namespace if namespace is None else namespace
        return replace(self, info=replace(self.info, verb="get", namespace=namespace, name=name, subresource=""))
