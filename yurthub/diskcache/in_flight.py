"""Tracks requests in flight, to recognise a reply that a later change has overtaken.

Comparing resourceVersions is not enough: a 404 has none, and a deleted object leaves no copy to compare with.
"""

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
