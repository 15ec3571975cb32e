"""Holds the collections: their index in memory, their bodies on disk, and the changes that are not saved yet.

A change takes effect at once and with no `await`, so the changes to a collection keep their order. `save` then
writes each changed collection as it stands, which is always a state that it really had.
"""

from __future__ import annotations

import asyncio
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, ValuesView
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from kubewire.limits import MIB
from kubewire.runtime.database import DiskError
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Signal
from yurthub.diskcache import tables
from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.file import CacheFile
from yurthub.diskcache.keys import Key, Kind
from yurthub.diskcache.tables import Change, Collection, DamagedError, size_of, weight

MOST_UNSAVED = 64 * MIB
_MOST_REFUSED = 10_000
_LONGEST_PAUSE = 86400.0


class StoredObject(NamedTuple):
    """An object as it is handed to the store: its resourceVersion, UID and encoded body."""

    version: int
    uid: str
    body: bytes


@dataclass(slots=True, eq=False)
class _Unsaved:
    """The changes to one collection that are not on disk yet."""

    anew: bool = False
    due: bool = False
    """Whether to save soon. False while all changes can wait: a Lease's renewal, a bookmark, the time of a read."""
    edits: int = 0
    bodies: dict[str, bytes | None] = field(default_factory=dict)


class CacheStore:
    """A key-value store of collections, which is updated in memory and written to SQLite in batches."""

    def __init__(self, folder: Path, keyring: Keyring) -> None:
        self._keyring = keyring
        self.disk = CacheFile(folder, keyring, self._file_lost)
        self.collections: dict[Key, Collection] = {}
        self._groups: defaultdict[tuple[Kind, str, str], dict[Key, Collection]] = defaultdict(dict)
        self._unsaved: dict[Key, _Unsaved] = {}
        self._dropped: set[Key] = set()
        self._on_disk: set[Key] = set()
        self._saving, self._indexed = asyncio.Lock(), False
        self._failure = self._key_failure = ""
        self.locked: set[Key] = set()
        """The keys of collections that are on disk, but encrypted with a key that this hub does not have."""
        self.refused: dict[Key, float] = {}
        """The keys that there was no room for, each with the time on `clock` until which the hub does not list it."""
        self._pauses: dict[Key, float] = {}
        self.watched: Counter[Key] = Counter()
        self._lost: WeakValueDictionary[Key, Signal] = WeakValueDictionary()
        self.clock = 0.0
        """Seconds that the hub has been online, over all of its runs. The wall clock may be wrong."""
        self.size = self.bytes_written = 0

    @property
    def failing(self) -> str:
        return self._failure or self._key_failure or self._keyring.problem

    @property
    def problem(self) -> str:
        if self.failing:
            return f"the offline cache is not being saved: {self.failing}"
        if damaged := self.disk.set_aside:
            return f"the offline cache was damaged, and has begun again; remove {damaged} to clear this"
        return f"{len(self.locked)} entries of the offline cache are encrypted with another key" if self.locked else ""

    @property
    def due(self) -> int:
        """How many collections a crash now would leave out of date."""
        return len(self._dropped) + sum(unsaved.due for unsaved in self._unsaved.values())

    def is_due(self, among: Callable[[Key], bool]) -> bool:
        return any(map(among, self._dropped)) or any(each.due and among(key) for key, each in self._unsaved.items())

    async def open(self) -> None:
        """Opens the file and loads its index.

        It never fails: without a file, the store holds what fits in memory and reports a `problem`.
        """
        try:
            if not self.disk.writable:
                await self.disk.open()
        except DiskError as error:
            self._failed(error)
        if self._indexed:
            return
        try:
            index = await self.disk.run(tables.read_index)
        except DiskError as error:
            self._failed(self._failure or error)
            return
        self._indexed, self.clock = True, max(self.clock, index.clock)
        self._on_disk |= index.seals.keys()
        for key in set(index.incomplete).difference(self.collections):
            log.error("a damaged entry of the offline cache was dropped", entry=key.id, error="it is not whole")
            self._dropped.add(key)
        for collection in index.collections:
            key = collection.key
            if key in self.collections or key in self._dropped:
                continue
            if key.sealed and not self._keyring.find(index.seals[key]):
                self.locked.add(key)
            else:
                self._add(collection)

    async def close(self) -> None:
        await self.save(everything=True)
        await self.disk.close()

    def lost(self, key: Key) -> Signal:
        """Returns the signal that this collection was dropped or went back in time, so that its watch can refill it.

        Each has its own, since kubelet has hundreds of watches.
        """
        return self._lost.setdefault(key, Signal())

    def group(self, kind: Kind, owner: str, resource: str = "") -> ValuesView[Collection]:
        return self._groups.get((kind, owner, resource), {}).values()

    def replace(
        self, key: Key, about: bytes, version: int, items: Mapping[str, StoredObject], *, due: bool = True
    ) -> None:
        """Sets a collection's whole content, and creates the collection if need be.

        Only the objects that differ are written again. With `due` false, saving the change can wait.
        """
        collection = self.collections.get(key)
        if collection is None:
            collection = self._add(Collection(key))
            self._unsaved[key] = _Unsaved(anew=True, due=due or key in self._on_disk)
            self._dropped.discard(key)
            self.locked.discard(key)
        elif version < collection.version:
            self.lost(key).notify()
        self.set_about(collection, about, due=due)
        self.update(collection, version, dict.fromkeys(collection.held.keys() - items.keys()) | dict(items), due=due)

    def set_about(self, collection: Collection, about: bytes, *, due: bool = True) -> None:
        if about != collection.about:
            self.size += len(about) - len(collection.about)
            collection.about = about
            self._edit(collection, due=due)

    def update(
        self, collection: Collection, version: int, items: Mapping[str, StoredObject | None], *, due: bool = True
    ) -> None:
        """Sets some of a collection's objects, and its resourceVersion. An item of None removes that object."""
        sealed, changed = collection.key.sealed, dict[str, bytes | None]()
        for name, item in items.items():
            before, after = collection.held.get(name), item and tables.describe_object(*item, sealed)
            if before == after and (not after or after.checksum or after.version):
                continue
            self.size += weight(after) - weight(before)
            if after:
                collection.held[name] = after
            else:
                del collection.held[name]
            changed[name] = item and item.body
        if changed:
            self._edit(collection, due=due).bodies.update(changed)
        collection.version = version
        self.touch(collection)

    def touch(self, collection: Collection, *, due: bool = False) -> None:
        collection.used = self.clock
        self._edit(collection, due=due)

    def drop(self, key: Key) -> None:
        if collection := self.collections.pop(key, None):
            self.size -= size_of(collection)
            self._unsaved.pop(key, None)
            group = (key.kind, key.owner, key.resource)
            del self._groups[group][key]
            if not self._groups[group]:
                del self._groups[group]
            self.lost(key).notify()
        if key in self._on_disk or not self._indexed:
            self._dropped.add(key)
            self.locked.discard(key)

    def refuse(self, key: Key) -> None:
        """Drops a collection for lack of room, and backs off from fetching it again."""
        self.drop(key)
        # Retry a mirror sooner: it is in memory, whereas a list has to cross the link again.
        pause = self._pauses.pop(key, 5.0 if key.kind is Kind.MIRROR else 300.0)
        self.refused[key], self._pauses[key] = self.clock + pause, min(4 * pause, _LONGEST_PAUSE)
        if len(self._pauses) > _MOST_REFUSED:
            del self._pauses[oldest := next(iter(self._pauses))]
            self.refused.pop(oldest, None)

    def end_refusals(self) -> None:
        """Lets the hub fetch watched collections again after their back-off, since no client will relist them."""
        self._reconsider([key for key in self.refused.keys() & self.watched.keys() if self.refused[key] <= self.clock])

    def _reconsider(self, keys: list[Key]) -> None:
        for key in keys:
            del self.refused[key]
            self.lost(key).notify()

    async def read(self, collection: Collection, names: Iterable[str] | None = None) -> dict[str, bytes] | None:
        """Returns the bodies as of this call, whatever changes during the read. None if they cannot be read."""
        key, wanted = collection.key, sorted(collection.held if names is None else names)
        unsaved = self._unsaved[key].bodies if key in self._unsaved else {}
        bodies = {name: body for name in wanted if (body := unsaved.get(name)) is not None}
        if saved := [name for name in wanted if name not in bodies]:
            try:
                bodies |= await self.disk.run(lambda sql: tables.read_bodies(sql, self._keyring, key, saved))
            except DamagedError as error:
                log.error("a damaged entry of the offline cache was dropped", entry=key.id, error=str(error))
                self.drop(key)
                return None
            except DiskError as error:
                log.warning("the offline cache cannot be read", error=str(error))
                return None
        return {name: bodies[name] for name in wanted}

    async def save(self, *, everything: bool = False, only: Callable[[Key], bool] | None = None) -> bool:
        """Writes the changes that are due, or `everything`, and returns whether that succeeded.

        What could not be written is kept for the next save.
        """
        async with self._saving:
            if only and not self.is_due(only):
                return True  # the save that this one waited for has written it
            await self.open()
            if self._keyring.unsaved:
                self._key_failure = await asyncio.to_thread(self._keyring.save)
            chosen = filter(only, self._unsaved)
            batch = [(key, each, each.edits) for key in chosen if (each := self._unsaved[key]).due or everything]
            if batch:
                # kubelet's Lease is the witness that reveals a restore, so nothing on disk may be much newer than it.
                taken = {key for key, _, _ in batch}
                leases = (key for key in self._unsaved if key.is_nodes_lease and key not in taken)
                batch += [(key, self._unsaved[key], self._unsaved[key].edits) for key in leases]
            changes = [self._change(key, each) for key, each, _ in batch]
            dropped = set(filter(only, self._dropped))
            clock = self.clock
            try:
                if not self.disk.writable:
                    raise DiskError(self._failure)
                self._on_disk.update(change.key for change in changes)
                await self.disk.run(lambda sql: self._write(sql, clock, dropped, changes))
            except DiskError as error:
                self._failed(error)
                self._shed()
                return False
            if self._failure and self._indexed:
                self._failure = ""
                self._reconsider(list(self.refused))
            self._dropped -= dropped
            self._on_disk -= dropped
            for (key, unsaved, edits), change in zip(batch, changes, strict=True):
                self._saved(unsaved, change)
                if self._unsaved.get(key) is unsaved and unsaved.edits == edits:
                    del self._unsaved[key]
            return True

    def _write(self, sql: sqlite3.Connection, clock: float, dropped: set[Key], changes: list[Change]) -> None:
        self.disk.finish_change_of_key(sql)
        tables.write(sql, self._keyring.current, clock, dropped, changes)

    def _add(self, collection: Collection) -> Collection:
        key = collection.key
        self.collections[key] = self._groups[key.kind, key.owner, key.resource][key] = collection
        self.size += size_of(collection)
        return collection

    def _edit(self, collection: Collection, *, due: bool) -> _Unsaved:
        unsaved = self._unsaved.get(collection.key) or self._unsaved.setdefault(collection.key, _Unsaved())
        unsaved.edits += 1
        unsaved.due |= due
        return unsaved

    def _change(self, key: Key, unsaved: _Unsaved) -> Change:
        collection, held = self.collections[key], self.collections[key].held
        objects = {name: None if body is None else (held[name], body) for name, body in unsaved.bodies.items()}
        return Change(key, collection.about, collection.version, len(held), collection.used, unsaved.anew, objects)

    def _saved(self, unsaved: _Unsaved, change: Change) -> None:
        unsaved.anew = False
        for name, put in change.objects.items():
            self.bytes_written += put[0].size if put else 0
            if unsaved.bodies[name] is (put and put[1]):
                del unsaved.bodies[name]

    def _shed(self) -> None:
        """Drops the largest unsaved collections while the disk is failing, so that they do not fill the memory."""
        sizes = {key: sum(len(body or b"") for body in each.bodies.values()) for key, each in self._unsaved.items()}
        excess = sum(sizes.values()) - MOST_UNSAVED
        for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if excess <= 0:
                break
            excess -= sizes[key]
            self.refuse(key)

    def _file_lost(self) -> None:
        self._indexed = True
        self.locked.clear()
        for key, collection in list(self.collections.items()):
            unsaved = self._unsaved.get(key)
            if unsaved and unsaved.bodies.keys() >= collection.held.keys():
                unsaved.anew = unsaved.due = True
            else:
                self.drop(key)

    def _failed(self, error: object) -> None:
        if str(error) != self._failure:
            log.warning("the offline cache is not being saved", error=str(error))
        self._failure = str(error)
