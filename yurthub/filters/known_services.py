"""Tracks which Services exist, and the topology of each."""

from __future__ import annotations

from collections.abc import Mapping

import msgspec

from kubewire.api.negotiation import Encoding
from kubewire.codec import protobuf
from kubewire.codec.editing import Json
from kubewire.codec.objects import CachedObject, decode_json
from kubewire.mirror import Mirror
from kubewire.runtime.sliced_jobs import Steps
from yurthub.filters.topology import ANNOTATION, TOPOLOGIES


class _Metadata(msgspec.Struct):
    annotations: dict[str, str] | None = None


class _Service(msgspec.Struct):
    metadata: _Metadata


def _topology(annotations: Mapping[str, str] | None) -> str:
    return TOPOLOGIES.get((annotations or {}).get(ANNOTATION, "").strip(), "")


def _topology_of(entry: CachedObject, encoding: Encoding) -> str:
    if ANNOTATION.encode() not in entry.raw:
        return ""
    if encoding is Encoding.JSON:
        return _topology(decode_json(entry.raw, _Service).metadata.annotations)
    return _topology(protobuf.mapping(protobuf.parse("AnyObject", entry.raw).metadata.annotations))


class KnownServices:
    """An index of the Services' topology annotations, built from their mirror or from an informer."""

    def __init__(self) -> None:
        self.by_key: dict[str, str] | None = None
        """Each Service's topology, or "" if it has none. None until the Services are known.

        A change makes a new dictionary, so a reader may keep one.
        """
        self._read: tuple[object, int] = (None, 0)

    def has_read(self, mirror: Mirror) -> bool:
        return self._read == ((mirror, mirror.swaps), mirror.version)

    def reading(self, mirror: Mirror) -> Steps:
        """Updates the index, in steps, to the resourceVersion that the mirror has at the first step.

        Where possible, only the events since the last update are read.
        """
        assert mirror.shape
        encoding, swap, reached = mirror.shape.encoding, (mirror, mirror.swaps), mirror.version
        earlier, version = self._read
        latest: dict[str, CachedObject | None]
        if self.by_key is None or earlier != swap or version < mirror.floor:
            found, latest = {}, dict(mirror.snapshot().objects)
        else:
            events = mirror.events_after(version)
            found, latest = self.by_key.copy(), {each.entry.key: mirror.get(each.entry.key) for each in events}
        for key, entry in latest.items():
            if entry:
                found[key] = _topology_of(entry, encoding)
            else:
                found.pop(key, None)
            yield
        self._read = (swap, reached)
        self._set(found)

    def read_objects(self, objects: Mapping[str, Json], revision: int) -> None:
        earlier, self._read = self._read, (id(objects), revision)
        if earlier != self._read:
            self._set({key: _topology(each["metadata"].get("annotations")) for key, each in objects.items()})

    def _set(self, found: dict[str, str]) -> None:
        if found != self.by_key:
            self.by_key = found
