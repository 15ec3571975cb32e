"""Which Services there are, and the topology of each."""

from __future__ import annotations

from collections.abc import Mapping

import msgspec

from kubewire.decoding import decode_item
from kubewire.editing import Json
from kubewire.entries import Entry
from kubewire.mirror import Mirror
from kubewire.negotiation import Encoding
from yurthub.filters.topology import ANNOTATION, TOPOLOGIES


class _Metadata(msgspec.Struct):
    annotations: dict[str, str] | None = None


class _Service(msgspec.Struct):
    metadata: _Metadata


def _topology(annotations: Mapping[str, str] | None) -> str:
    return TOPOLOGIES.get((annotations or {}).get(ANNOTATION, "").strip(), "")


def _topology_of(entry: Entry, encoding: Encoding) -> str:
    if ANNOTATION.encode() not in entry.raw:
        return ""
    return _topology(decode_item(entry.raw, encoding, "AnyObject", _Service).metadata.annotations)


class KnownServices:
    def __init__(self) -> None:
        self.by_key: dict[str, str] | None = None
        """None until they are known. A change makes a new dictionary, so a reader may keep one."""
        self._read: tuple[object, int] = (None, 0)

    def read_mirror(self, mirror: Mirror) -> None:
        """Only the events since the last call are looked at."""
        assert mirror.shape
        encoding, swap = mirror.shape.encoding, (mirror, mirror.epochs_begun, mirror.listed_at)
        (earlier, version), self._read = self._read, (swap, mirror.version)
        if self.by_key is None or earlier != swap or version < mirror.floor:
            self._set({entry.key: _topology_of(entry, encoding) for entry in mirror.snapshot().entries()})
            return
        latest = {
            event.entry.key: None if event.type == "DELETED" else _topology_of(event.entry, encoding)
            for event in mirror.events_after(version)
        }
        if any(self.by_key.get(key) != topology for key, topology in latest.items()):
            self.by_key = {key: each for key, each in (self.by_key | latest).items() if each is not None}

    def read_objects(self, objects: Mapping[str, Json], revision: int) -> None:
        earlier, self._read = self._read, (id(objects), revision)
        if earlier != self._read:
            self._set({key: _topology(each["metadata"].get("annotations")) for key, each in objects.items()})

    def _set(self, found: dict[str, str]) -> None:
        if found != self.by_key:
            self.by_key = found
