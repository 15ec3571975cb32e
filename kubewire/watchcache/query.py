"""Answering a get, list or watch from a mirror, and knowing when that would not be exact."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from kubewire.api.negotiation import Choice, Encoding, negotiate
from kubewire.api.options import ReadOptions
from kubewire.api.paging import Continuation
from kubewire.api.request_info import RequestInfo
from kubewire.api.resources import ResourceType, indexed_fields
from kubewire.api.selectors import required_value
from kubewire.codec.objects import CachedObject, Shape, key_of, restamped
from kubewire.errors import ApiError, bad_request, earlier_epoch, expired, no_such_path, not_found, version_ahead
from kubewire.mirror import Event, Mirror


@dataclass(frozen=True, slots=True)
class Page:
    """One page of a list: its objects, and its ListMeta as JSON."""

    entries: list[CachedObject]
    metadata: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Query:
    """One get, list or watch, ready to run against a mirror.

    It does the job of the apiserver's `SelectionPredicate`.
    """

    request: RequestInfo
    options: ReadOptions
    accept: str

    @property
    def selection(self) -> Hashable:
        """A key that is equal for queries with the same namespace and selectors."""
        return self.request.namespace, self.options.fields, self.options.labels

    def choice(self, shape: Shape) -> Choice:
        return negotiate(self.accept, protobuf=shape.encoding is Encoding.PROTOBUF)

    def unsupported(self, resource_type: ResourceType) -> ApiError | None:
        """Returns the error for a query that no mirror of this type can answer, whatever it holds; otherwise None."""
        request = self.request
        if request.subresource or (request.namespace and not resource_type.namespaced):
            return no_such_path()
        if request.name and resource_type.namespaced and not request.namespace:
            return no_such_path()
        known = {"metadata.name", *indexed_fields(resource_type.resource)}
        if resource_type.namespaced:
            known.add("metadata.namespace")
        for requirement in self.options.fields:
            if requirement.field not in known:
                return bad_request(f"field label not supported: {requirement.field[:80]}")
        return None

    def out_of_reach(self, mirror: Mirror) -> ApiError | None:
        """Returns the error for a resourceVersion that the mirror cannot serve; otherwise None.

        A watch without initial events can always begin.
        """
        version = self.options.version
        if not version or (self.request.verb == "watch" and not self.options.initial_events):
            return None
        if mirror.is_of_earlier_epoch(version):
            return earlier_epoch()
        if version > mirror.version:
            return version_ahead(version, mirror.version)
        if self.options.exact and version < mirror.floor:
            return expired(f"too old resource version: {version} ({mirror.floor})")
        return None

    def matches(self, entry: CachedObject) -> bool:
        if self.request.namespace and entry.namespace != self.request.namespace:
            return False
        for field in self.options.fields:
            if (entry.field(field.field) == field.value) != field.equal:
                return False
        return all(label.matches(entry.labels) for label in self.options.labels)

    def get(self, mirror: Mirror) -> CachedObject:
        request = self.request
        if entry := mirror.get(key_of(request.namespace, request.name)):
            return entry
        assert request.resource
        raise not_found(request.resource.group, request.resource.name, request.name)

    def page(self, mirror: Mirror) -> Page:
        options = self.options
        version = options.version if options.exact and options.version else mirror.version
        snapshot = mirror.snapshot(version)
        metadata: dict[str, Any] = {"resourceVersion": str(version)}
        namespace = self.request.namespace
        name = None if options.continuation else required_value(options.fields, "metadata.name")
        only_namespace = namespace or required_value(options.fields, "metadata.namespace") or ""
        if name and mirror.shape and (only_namespace or not mirror.shape.type.namespaced):
            entry = snapshot.objects.get(key_of(only_namespace, name))
            return Page([entry] if entry and self.matches(entry) else [], metadata)

        span = snapshot.span(namespace, options.continuation.start if options.continuation else "")
        if not (options.labels or options.fields or 0 < options.limit < len(span)):
            return Page(list(snapshot.entries(span)), metadata)
        entries = []
        for seen, entry in enumerate(snapshot.entries(span), 1):
            if not self.matches(entry):
                continue
            entries.append(entry)
            if len(entries) == options.limit and seen < len(span):
                last = entry.name if namespace else entry.key
                metadata["continue"] = Continuation(version, last + "\0").encode()
                if not options.labels and not options.fields:
                    metadata["remainingItemCount"] = len(span) - seen
                break
        return Page(entries, metadata)

    def view(self, shape: Shape, event: Event) -> tuple[str, CachedObject] | None:
        """Returns the event as this query's watch sees it, or None if it sees nothing.

        An object that starts to match the selectors is ADDED, and one that stops matching is DELETED.
        """
        if event.type == "DELETED":
            return (event.type, event.entry) if self.matches(event.previous or event.entry) else None
        was_in = event.previous is not None and self.matches(event.previous)
        if self.matches(event.entry):
            return "MODIFIED" if was_in else "ADDED", event.entry
        if event.previous is None or not was_in:
            return None
        event.departure = event.departure or restamped(shape, event.previous, event.entry.version)
        return "DELETED", event.departure
