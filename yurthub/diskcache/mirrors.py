"""Saves the pool-scope mirrors to the cache, and fills them from it when they next start."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import msgspec

from kubewire.api.resources import Resource
from kubewire.codec.objects import CachedObject, Shape, parse_object
from kubewire.errors import WireError
from kubewire.mirror import Mirror
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Pacer
from yurthub.diskcache.keys import HUB, Key, Kind
from yurthub.diskcache.store import CacheStore, StoredObject
from yurthub.diskcache.tables import Collection


class _About(msgspec.Struct):
    """The metadata that is saved with a mirror. It is part of the stored format."""

    shape: Shape
    epoch: str
    epoch_over: bool


def _key(resource: Resource) -> Key:
    return Key(Kind.MIRROR, HUB, str(resource))


def _about(collection: Collection) -> _About | None:
    try:
        return msgspec.json.decode(collection.about, type=_About)
    except msgspec.DecodeError:
        return None


def saved_epoch(collection: Collection) -> str:
    """Returns a saved mirror's epoch, or "" if its metadata cannot be read."""
    return about.epoch if (about := _about(collection)) else ""


def is_of_ended_epoch(collection: Collection) -> bool:
    return bool((about := _about(collection)) and about.epoch_over)


def _items(entries: Iterable[CachedObject]) -> dict[str, StoredObject]:
    return {entry.key: StoredObject(entry.version, "", entry.raw) for entry in entries}


class SavedMirrors:
    """Keeps a copy of each running mirror in the store.

    Mirrors are polled before each write to disk, so an object that changes many times between two writes is written
    once.
    """

    def __init__(self, store: CacheStore, excluded: Callable[[Resource], bool]) -> None:
        self._store, self._excluded = store, excluded
        self._running: dict[Resource, Mirror] = {}
        self._swaps_saved: dict[Resource, tuple[int, int, bytes]] = {}

    def __contains__(self, resource: Resource) -> bool:
        return _key(resource) in self._store.collections

    def version_of(self, resource: Resource, name: str) -> int:
        """Returns the object's resourceVersion in the mirror or its saved copy, whichever is newer; 0 if in neither."""
        running, saved = self._running.get(resource), self._store.collections.get(_key(resource))
        copies = (None if running is None else running.get(name), saved and saved.held.get(name))
        return max((each.version for each in copies if each), default=0)

    async def resume(self, resource: Resource, mirror: Mirror) -> None:
        """Fills the mirror if it was saved, and saves it from now on."""
        if self._excluded(resource):
            return
        key = _key(resource)
        try:
            await self._load(key, mirror)
        except (WireError, msgspec.DecodeError) as error:
            log.warning("a saved mirror cannot be used", resource=str(resource), error=str(error))
            self._store.drop(key)
        self._running[resource] = mirror
        self._store.refused.pop(key, None)
        self._store.watched[key] = 1

    def stop(self, resource: Resource, mirror: Mirror) -> None:
        if self._running.get(resource) is mirror:
            self._keep(resource, mirror)
            del self._running[resource], self._store.watched[_key(resource)]
            self._swaps_saved.pop(resource, None)

    def begin_again(self, resource: Resource, mirror: Mirror) -> None:
        """Drops the saved copy, which must not be served again, and saves this empty mirror in place of the old one."""
        self._store.drop(_key(resource))
        if resource in self._running:
            self._running[resource] = mirror

    def keep(self) -> None:
        """Puts the mirrors' changes into the store."""
        for resource, mirror in self._running.items():
            self._keep(resource, mirror)

    async def _load(self, key: Key, mirror: Mirror) -> None:
        collection = self._store.collections.get(key)
        if collection is None:
            return
        about, version = msgspec.json.decode(collection.about, type=_About), collection.version
        if (bodies := await self._store.read(collection)) is None:
            return
        entries, pacer = [], Pacer()
        for body in bodies.values():
            entries.append(parse_object(about.shape, body))
            await pacer.breathe()
        mirror.replace(about.shape, about.epoch, version, entries)
        if about.epoch_over:
            mirror.end_epoch()

    def _keep(self, resource: Resource, mirror: Mirror) -> None:
        key, store = _key(resource), self._store
        if mirror.shape is None or key in store.refused:
            return
        about = msgspec.json.encode(_About(mirror.shape, mirror.epoch, mirror.epoch_over))
        saved, swap = store.collections.get(key), (mirror.epochs_begun, mirror.listed_at, about)
        if saved and swap != self._swaps_saved.get(resource) and saved_epoch(saved) != mirror.epoch:
            # Callers' own entries are from the earlier epoch too, and their resourceVersions could pass for newer ones.
            for each in list(store.collections):
                if each.resource == key.resource and each.kind in (Kind.LIST, Kind.OBJECT):
                    store.drop(each)
        if saved is None or swap != self._swaps_saved.get(resource) or saved.version < mirror.floor:
            store.replace(key, about, mirror.version, _items(mirror.snapshot().entries()))
            self._swaps_saved[resource] = swap
        elif saved.version < mirror.version:
            names = {event.entry.key for event in mirror.events_after(saved.version)}
            store.update(saved, mirror.version, dict.fromkeys(names) | _items(filter(None, map(mirror.get, names))))
