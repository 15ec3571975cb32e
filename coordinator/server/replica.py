"""The store's content in the form that readers need: a mirror for each resource, and a view of the pool."""

from __future__ import annotations

import asyncio
import secrets
from collections import deque
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from coordinator.server import layout
from coordinator.server import store as kv
from coordinator.server.views import make_view
from kubewire.codec.objects import CachedObject, parse_object
from kubewire.errors import ConfigError, WireError
from kubewire.runtime.logs import FailureLog, log
from kubewire.runtime.tasks import Pacer, Signal, now
from kubewire.watchcache.cacher import Cacher
from poolapi.protocol import Leader, MemberReport, PoolView, ResourceHead, decode_record

_BOOKMARK_SECONDS = 1.0  # the LAN is cheap, and a follower may need a bookmark to count as up to date
_RETRY_SECONDS = 1.0


@dataclass(slots=True)
class ResourceCopy:
    """The coordinator's in-memory copy of one resource: its head, and the Cacher that serves it."""

    head: ResourceHead
    cacher: Cacher
    revision: int
    """The store's revision when this copy was loaded."""
    changed_at: float
    garbage: deque[tuple[int, list[str]]] = field(default_factory=deque)
    """For each event that has left the history: its version, and the keys of the records that can then be deleted."""

    def apply(self, resource: str, record_type: str, entry: CachedObject) -> None:
        for evicted in self.cacher.mirror.apply(record_type, entry):
            dead = [evicted.previous, evicted.entry if evicted.type == "DELETED" else None]
            keys = [layout.record_key(resource, self.head.generation, each) for each in dead if each]
            self.garbage.append((evicted.entry.version, keys))

    def move_head(self, head: ResourceHead) -> None:
        self.head, self.changed_at = head, now()
        self.cacher.mirror.advance(head.version)
        while self.garbage and self.garbage[0][0] <= head.floor:
            self.garbage.popleft()


class Replica:
    """Watches the store, and keeps in memory all that it holds: the leader, the members and each resource's copy."""

    def __init__(self, store: kv.Store, pool: str) -> None:
        self._store, self._pool = store, pool
        self.revision = 0
        self.behind = False
        """Whether the replica has lost its place in the store's watch, and is loading everything again."""
        self.store_id = ""
        self.leader: Leader | None = None
        self.lifeline: bytes | None = None
        """The name of the leader's latest lifeline."""
        self.members: dict[str, MemberReport] = {}
        self.copies: dict[str, ResourceCopy] = {}
        self.advanced = Signal()
        """Notified after each commit has been applied."""
        self.view_changed = Signal()
        self._demand: set[str] = set()
        self._view = PoolView("", "", None, (), {}, {}, leader_heard=False)

    @property
    def tag(self) -> str:
        return self._view.tag

    def view(self) -> PoolView:
        return replace(self._view, heads={resource: copy.head for resource, copy in self.copies.items()})

    async def load(self) -> None:
        """Reads the whole store, after giving an empty one its id.

        Raises StoreError, or ConfigError if the store is another pool's or has a newer format.
        """
        first = [kv.Put(layout.STORE_ID, secrets.token_hex(16).encode()), kv.Put(layout.POOL_NAME, self._pool.encode())]
        await self._store.transact(
            [kv.HasRevision(layout.STORE_ID, 0)], [*first, kv.Put(layout.FORMAT, layout.FORMAT_NUMBER)]
        )
        everything = await self._store.range(layout.ROOT)
        values = {each.key: each.value for each in everything.records if not each.key.startswith(layout.RESOURCES)}
        if (owner := values.get(layout.POOL_NAME, b"").decode()) != self._pool:
            raise ConfigError(f"holds the data of pool {owner}, not of pool {self._pool}")
        if (found := values.get(layout.FORMAT, layout.FORMAT_NUMBER)) != layout.FORMAT_NUMBER:
            raise ConfigError(f"a newer release wrote it (format {found.decode()})")
        stored: dict[str, list[kv.Record]] = {resource: [] for resource in self.copies}
        for record in everything.records:
            if record.key not in values:
                stored.setdefault(layout.resource_of(record.key), []).append(record)
        for resource, records in stored.items():
            await self._load_copy(resource, kv.Range(everything.revision, records))
        self.leader, self.lifeline, self.members, self._demand = None, None, {}, set()
        for key, value in values.items():
            self._set(key, value)
        self.revision = everything.revision
        self._refresh_view()
        self.advanced.notify()

    async def follow(self) -> None:
        failures = FailureLog("could not read the store")
        while True:
            try:
                if self.behind:
                    await self.load()
                    self.behind = False
                async for commit in self._store.watch(self.revision):
                    await self._apply(commit)
            except kv.CompactedError:
                log.info("fell behind the store; loading it again")
            except (kv.StoreError, ConfigError, WireError, msgspec.DecodeError) as error:
                failures.note(str(error), goes_on=self.behind)
                await asyncio.sleep(_RETRY_SECONDS)
            self.behind = True

    async def _apply(self, commit: kv.Commit) -> None:
        view_changed = False
        for key, value in commit.changes:
            if not key.startswith(layout.RESOURCES):
                self._set(key, value)
                view_changed = True
                continue
            resource = layout.resource_of(key)
            copy = self.copies.get(resource)
            if copy and commit.revision <= copy.revision:
                continue
            if key == layout.head_key(resource):
                head = msgspec.json.decode(value, type=ResourceHead) if value else None
                if copy and head and head.generation == copy.head.generation:
                    copy.move_head(head)
                else:
                    await self._load_copy(resource, await self._store.range(layout.resource_prefix(resource)))
                    view_changed = True
            elif copy and value and key.startswith(layout.log_prefix(resource, copy.head.generation)):
                record_type, raw = decode_record(value)
                copy.apply(resource, record_type, parse_object(copy.head.shape, raw))
        self.revision = commit.revision
        if view_changed:
            self._refresh_view()
        self.advanced.notify()

    def _set(self, key: str, value: bytes | None) -> None:
        if key == layout.STORE_ID:
            self.store_id = (value or b"").decode()
        elif key == layout.LEADER:
            self.leader = msgspec.json.decode(value, type=Leader) if value else None
        elif key == layout.LIFELINE:
            self.lifeline = value
        elif key.startswith(layout.MEMBERS):
            node = key.removeprefix(layout.MEMBERS)
            if value is None:
                self.members.pop(node, None)
            else:
                self.members[node] = msgspec.json.decode(value, type=MemberReport)
        elif key.startswith(layout.DEMAND):
            (self._demand.discard if value is None else self._demand.add)(key.removeprefix(layout.DEMAND))

    async def _load_copy(self, resource: str, stored: kv.Range) -> None:
        stored_head = next((each.value for each in stored.records if each.key == layout.head_key(resource)), None)
        try:
            head, records = await _read_copy(resource, stored_head, stored)
        except (WireError, msgspec.DecodeError) as error:
            # Damaged, or written by a newer release. The leader can write it again.
            log.warning("dropping a copy that cannot be read", resource=resource, error=str(error))
            # If the leader has written since the read, the copy stays, and the watch brings its new head here.
            prefix = layout.resource_prefix(resource)
            unchanged = kv.HasValue(layout.head_key(resource), stored_head or b"")
            await self._store.transact([unchanged], [kv.Delete(prefix, kv.prefix_end(prefix))])
            head, records = None, []
        if head is None:
            if gone := self.copies.pop(resource, None):
                gone.cacher.close()
            return

        # No `await` from here on: readers see the old state or the new.
        earlier = self.copies.get(resource)
        cacher = earlier.cacher if earlier else Cacher(_BOOKMARK_SECONDS)
        copy = self.copies[resource] = ResourceCopy(head, cacher, stored.revision, now())
        base = [entry for _, entry in records if entry.version <= head.floor]
        cacher.mirror.replace(head.shape, head.epoch, head.floor, base)
        for record_type, entry in records[len(base) :]:
            copy.apply(resource, record_type, entry)
        copy.move_head(head)

    def _refresh_view(self) -> None:
        generations = {resource: copy.head.generation for resource, copy in self.copies.items()}
        tag, self._view = self.tag, make_view(self.store_id, self.leader, self.members, self._demand, generations)
        if self.tag != tag:  # or each member that joins would wake all the others
            self.view_changed.notify()


async def _read_copy(
    resource: str, stored_head: bytes | None, stored: kv.Range
) -> tuple[ResourceHead | None, list[tuple[str, CachedObject]]]:
    if stored_head is None:
        return None, []
    head = msgspec.json.decode(stored_head, type=ResourceHead)
    prefix = layout.log_prefix(resource, head.generation)
    records, pacer = [], Pacer()
    for record in stored.records:
        if record.key.startswith(prefix):
            record_type, raw = decode_record(record.value)
            records.append((record_type, parse_object(head.shape, raw)))
            await pacer.breathe()
    return head, records
