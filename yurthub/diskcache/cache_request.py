"""Describes a request in the cache's terms: its owner, what it selects, and the forms that can answer it.

It also tracks requests in flight, to recognise a reply that a later change has overtaken. Comparing resourceVersions is
not enough: a 404 has none, and a deleted object leaves no copy to compare with.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakSet

from kubewire.api.options import ReadOptions
from kubewire.api.request_info import RequestInfo
from kubewire.api.resources import Resource
from kubewire.codec import forms
from kubewire.codec.forms import Form
from kubewire.codec.objects import key_of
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


class InFlight:
    """One request to the cloud, and what the cache has learnt of its object since it was sent."""

    def __init__(self, info: RequestInfo) -> None:
        self.info, self.resource = info, str(info.resource)
        self.name = key_of(info.namespace, info.name) if info.name else None
        self.mirrored = 0
        """The object's resourceVersion in the mirror when the request was sent. A 404 is newer than that."""
        self.changes: dict[tuple[str, str], tuple[int, bool]] = {}
        """By owner and object: the resourceVersion that it has reached, and whether it was last seen to exist."""

    def oldest_valid(self, owner: str, name: str) -> int:
        """Returns the lowest resourceVersion that a reply may have.

        A reply with a lower one shows an object that has since been deleted, or has left a watch's selection.
        """
        version, exists = self.changes.get((owner, name), (0, True))
        return 0 if exists else version

    def saw_created(self, owner: str, name: str) -> bool:
        """Whether a new version of the object was seen after the request was sent, so that a 404 may be out of date."""
        return self.changes.get((owner, name), (0, False))[1]


class InFlightRequests:
    """The requests in flight. Each is forgotten once neither its handler nor the recorder refers to it."""

    def __init__(self) -> None:
        self._open: WeakSet[InFlight] = WeakSet()

    def begin(self, info: RequestInfo) -> InFlight:
        self._open.add(request := InFlight(info))
        return request

    def reads(self, resource: str, namespace: str | None = None, name: str = "") -> bool:
        """Whether a request in flight reads that resource or, if a namespace is given, that object."""
        return any(
            each.info.reads
            and each.resource == resource
            and (namespace is None or (each.info.namespace in ("", namespace) and each.info.name in ("", name)))
            for each in self._open
        )

    def awaited(self, resource: str, names: Collection[str]) -> Collection[str]:
        """Returns those of `names` that a pending reply may be about.

        A create's path has no name, so it matches all.
        """
        waiting = [each for each in self._open if each.resource == resource]
        if any(each.info.verb == "create" for each in waiting):
            return names
        return {each.name for each in waiting if each.name and each.name in names}

    def note(self, owner: str, resource: str, name: str, version: int, *, exists: bool) -> None:
        for each in self._open:
            if each.resource == resource and (each.name == name or each.info.verb == "create"):
                earlier = each.changes.get((owner, name), (0, exists))
                each.changes[owner, name] = max(earlier, (version, exists))
