"""Saves the pool-scope mirrors to the cache, and fills them from it when they next start."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import msgspec

from kubewire.api.resources import NODES, Resource
from kubewire.codec.objects import CachedObject, Shape, parse_object
from kubewire.errors import WireError
from kubewire.mirror import Mirror
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Pacer
from yurthub.diskcache.keys import HUB, NODE, Key, Kind, name_term
from yurthub.diskcache.node_changes import NodeChanges
from yurthub.diskcache.store import CacheStore, StoredObject
from yurthub.diskcache.tables import Collection


class _About(msgspec.Struct, omit_defaults=True):
    """The metadata that is saved with a mirror. It is part of the stored format."""

    shape: Shape
    epoch: str
    epoch_over: bool
    ahead: bool = False
    """Whether some objects were written after the collection's version, so that the mirror cannot be resumed."""
    reached: int = 0
    """The version up to which the copy lacks nothing but Nodes' status reports."""


def _key(resource: Resource, narrowed: bool = False) -> Key:
    """A narrowed mirror has a selector, so that no release takes it for the whole."""
    return Key(Kind.MIRROR, HUB, str(resource), selectors=("narrowed",) if narrowed else ())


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


@dataclass(slots=True)
class _Kept:
    """One running mirror, and how far the store has followed it."""

    mirror: Mirror
    swap: tuple[int, int, bytes] | None = None
    nodes: NodeChanges | None = None
    ahead_at: int = -1
    """The version under which the mirror was loaded, if the copy was `ahead` of that."""
    loaded: tuple[int, int] = (-1, 0)
    """The version under which it was loaded, and that which the copy had `reached`."""


class SavedMirrors:
    """Keeps a copy of each running mirror in the store.

    Mirrors are polled before each write to disk, so an object that changes many times between two writes is written
    once. A Node is not written for a mere status report, until its mirror stops.
    """

    def __init__(self, store: CacheStore, excluded: Callable[[Resource], bool], node_name: str) -> None:
        self._store, self._excluded, self._node_name = store, excluded, node_name
        self._running: dict[Key, _Kept] = {}

    def __contains__(self, resource: Resource) -> bool:
        return any(_key(resource, each) in self._store.collections for each in (False, True))

    def version(self, resource: Resource, *, narrowed: bool) -> int:
        """Returns the saved copy's resourceVersion; 0 if there is none."""
        saved = self._store.collections.get(_key(resource, narrowed))
        return saved.version if saved and _about(saved) else 0

    def reached(self, mirror: Mirror) -> int:
        """Returns the version up to which no caller's entry is newer than the mirror, status reports aside."""
        version, reached = self._running[key].loaded if (key := self._key_of(mirror)) else (-1, 0)
        return max(mirror.version, reached if version == mirror.version else 0)

    def version_of(self, resource: Resource, name: str) -> int:
        """Returns the object's newest resourceVersion in the mirrors and their saved copies; 0 if it is in none."""
        if (resource, name) == (NODES, self._node_name):
            return 0  # the pool has no say in what kubelet's entries hold
        versions = [0]
        for key in (_key(resource), _key(resource, narrowed=True)):
            running, saved = self._running.get(key), self._store.collections.get(key)
            copies = (running and running.mirror.get(name), saved and saved.held.get(name))
            versions += [each.version for each in copies if each]
        return max(versions)

    async def resume(self, resource: Resource, mirror: Mirror, *, narrowed: bool = False) -> bool:
        """Fills the mirror if it was saved, and saves it from now on. Returns False if it has to be listed again."""
        if self._excluded(resource):
            return True
        key, kept = _key(resource, narrowed), _Kept(mirror, nodes=NodeChanges() if resource == NODES else None)
        try:
            await self._load(key, kept)
        except (WireError, msgspec.DecodeError) as error:
            log.warning("a saved mirror cannot be used", resource=str(resource), error=str(error))
            self._store.drop(key)
        self._running[key] = kept
        self._store.refused.pop(key, None)
        self._store.watched[key] = 1
        return kept.ahead_at < 0

    def _key_of(self, mirror: Mirror) -> Key | None:
        return next((key for key, kept in self._running.items() if kept.mirror is mirror), None)

    def stop(self, mirror: Mirror) -> None:
        if key := self._key_of(mirror):
            self._keep(key, self._running.pop(key), last=True)
            del self._store.watched[key]

    def begin_again(self, emptied: Mirror, mirror: Mirror) -> None:
        """Drops the saved copies, which must not be served again, and saves this empty mirror from now on."""
        if key := self._key_of(emptied):
            for narrowed in (False, True):
                self._store.drop(_key(Resource.parse(key.resource), narrowed))
            self._running[key] = _Kept(mirror, nodes=self._running[key].nodes and NodeChanges())

    def keep(self) -> None:
        """Puts the mirrors' changes into the store."""
        for key, kept in self._running.items():
            self._keep(key, kept)

    async def _load(self, key: Key, kept: _Kept) -> None:
        collection = self._store.collections.get(key)
        if collection is None:
            return
        about, version = msgspec.json.decode(collection.about, type=_About), collection.version
        if (bodies := await self._store.read(collection)) is None:
            return
        entries, pacer = [], Pacer()
        for body in bodies.values():
            entries.append(parse_object(about.shape, body))
            if kept.nodes:
                kept.nodes.note_saved(entries[-1])
            await pacer.breathe()
        kept.mirror.replace(about.shape, about.epoch, version, entries)
        if about.epoch_over:
            kept.mirror.end_epoch()
        kept.ahead_at, kept.loaded = version if about.ahead else -1, (version, about.reached)

    def _keep(self, key: Key, kept: _Kept, *, last: bool = False) -> None:
        mirror, store = kept.mirror, self._store
        if mirror.shape is None or key in store.refused:
            return
        about = _About(mirror.shape, mirror.epoch, mirror.epoch_over, ahead=mirror.version == kept.ahead_at)
        saved, swap = store.collections.get(key), (mirror.epochs_begun, mirror.listed_at, msgspec.json.encode(about))
        if saved and swap != kept.swap and saved_epoch(saved) != mirror.epoch and not key.selectors:
            self._drop_callers_entries(key)
        if kept.nodes:
            self._keep_nodes(key, kept.nodes, mirror, about, last=last)
        elif saved is None or swap != kept.swap or saved.version < mirror.floor:
            store.replace(key, swap[2], mirror.version, _items(mirror.snapshot().entries()))
        elif saved.version < mirror.version:
            names = {event.entry.key for event in mirror.events_after(saved.version)}
            store.update(saved, mirror.version, dict.fromkeys(names) | _items(filter(None, map(mirror.get, names))))
        kept.swap = swap

    def _drop_callers_entries(self, mirrored: Key) -> None:
        """They are from the earlier epoch too, and their resourceVersions could pass for newer ones.

        kubelet's own Node goes only when the cloud shows a restore, and not on the word of the pool.
        """
        for key in list(self._store.collections):
            is_own_node = (key.owner, key.resource) == (NODE, str(NODES)) and (key.name or key.selectors)
            if key.resource == mirrored.resource and key.kind in (Kind.LIST, Kind.OBJECT) and not is_own_node:
                self._store.drop(key)

    def _keep_nodes(self, key: Key, changes: NodeChanges, mirror: Mirror, about: _About, *, last: bool) -> None:
        store, saved = self._store, self._store.collections.get(key)
        earlier = saved and _about(saved)
        is_same_history = earlier and msgspec.structs.replace(earlier, ahead=about.ahead, reached=0) == about
        if saved and earlier and is_same_history and not (last and saved.version < mirror.version):
            found, reached = changes.take(mirror, saved), max(saved.version, earlier.reached)
            if changes.are_all_taken and mirror.version > reached and (found or self._has_newer_entry(key, reached)):
                reached = mirror.version
            if found or reached > max(saved.version, earlier.reached):
                about = msgspec.structs.replace(earlier, ahead=earlier.ahead or bool(found), reached=reached)
                store.set_about(saved, msgspec.json.encode(about))
                store.update(saved, saved.version, dict.fromkeys(found) | _items(filter(None, found.values())))
            return
        store.replace(key, msgspec.json.encode(about), mirror.version, _items(mirror.snapshot().entries()))
        changes.begin_again()

    def _has_newer_entry(self, mirrored: Key, version: int) -> bool:
        """Whether a caller has an entry that would, after a power cut, pass for newer than the saved Nodes.

        The node's own entries and watches of its Node do not count: they change with each report, and do no harm.
        """
        entries, own = self._store.collections.values(), name_term(self._node_name)
        newer = (each.key for each in entries if each.version > version and each.key.resource == mirrored.resource)
        return any(each.owner != NODE and own not in each.selectors for each in newer)
