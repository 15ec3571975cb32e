"""Tells a reply that was slow from one that is new. A 404 has no version, and a deleted object leaves no copy."""

from __future__ import annotations

from collections.abc import Collection
from weakref import WeakSet

from kubewire.api.request_info import RequestInfo
from kubewire.codec.objects import key_of


class InFlight:
    """One request to the cloud, and what the cache has learnt of its object since it was sent."""

    def __init__(self, info: RequestInfo) -> None:
        self.info, self.resource = info, str(info.resource)
        self.name = key_of(info.namespace, info.name) if info.name else None
        self.mirrored = 0
        """The version that a mirror had of the object when the request was sent, which a 404 is later than."""
        self.changes: dict[tuple[str, str], tuple[int, bool]] = {}
        """By owner and object: the version that it has reached, and whether it was last seen to exist."""

    def oldest_valid(self, owner: str, name: str) -> int:
        """A reply with a lower version than this shows an object that has since been deleted or deselected."""
        version, exists = self.changes.get((owner, name), (0, True))
        return 0 if exists else version

    def saw_created(self, owner: str, name: str) -> bool:
        """Whether a new version of the object has been seen, which a 404 may be older than."""
        return self.changes.get((owner, name), (0, False))[1]


class InFlightRequests:
    """The requests in flight. Each is forgotten once neither its handler nor the recorder refers to it."""

    def __init__(self) -> None:
        self._open: WeakSet[InFlight] = WeakSet()

    def begin(self, info: RequestInfo) -> InFlight:
        self._open.add(request := InFlight(info))
        return request

    def reads(self, resource: str, namespace: str | None = None, name: str = "") -> bool:
        """Whether one of them reads that resource or, if a namespace is given, that object."""
        return any(
            each.info.reads
            and each.resource == resource
            and (namespace is None or (each.info.namespace in ("", namespace) and each.info.name in ("", name)))
            for each in self._open
        )

    def awaited(self, resource: str, names: Collection[str]) -> Collection[str]:
        """Those of the objects that a reply may be about. A create does not say which."""
        waiting = [each for each in self._open if each.resource == resource]
        if any(each.info.verb == "create" for each in waiting):
            return names
        return {each.name for each in waiting if each.name and each.name in names}

    def note(self, owner: str, resource: str, name: str, version: int, *, exists: bool) -> None:
        for each in self._open:
            if each.resource == resource and (each.name == name or each.info.verb == "create"):
                earlier = each.changes.get((owner, name), (0, exists))
                each.changes[owner, name] = max(earlier, (version, exists))
