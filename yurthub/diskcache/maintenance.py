"""Decides when the store is written to disk, and when entries are evicted."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable

import msgspec

from kubewire.runtime.database import DiskError
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import now
from yurthub.config import Settings
from yurthub.diskcache import eviction, tables
from yurthub.diskcache.keys import HUB, NODE, Key
from yurthub.diskcache.object_store import ObjectStore
from yurthub.diskcache.store import CacheStore
from yurthub.upstream.link import Link

_LOOK_SECONDS = 0.5
_BETWEEN_WRITES = 2.0
_AFTER_FAILURE = 5.0
_SWEEP_SECONDS = 3600.0


class PruneRequest(msgspec.Struct, frozen=True):
    """What `yurthub cache prune` asks for."""

    ids: tuple[str, ...] = ()
    unused_for: float | None = None
    dry_run: bool = False
    force: bool = False
    events: bool = False
    """Whether to discard the journal of Events, and no entry."""


async def prune(store: CacheStore, object_store: ObjectStore, pruning: PruneRequest, usual_idle: float) -> list[Key]:
    """Removes the requested entries, or the unused ones, and returns their keys.

    Raises ValueError for an unknown ID, and DiskError.
    """
    if pruning.events:  # only a running hub has the journal open, and `CacheMaintenance.prune` answers for that
        raise ValueError("another process is using the journal of Events")
    if pruning.ids:
        by_id = {key.id: key for key in (*store.collections, *store.locked)}
        if missing := [each for each in pruning.ids if each not in by_id]:
            raise ValueError(f"the cache has no entry {missing[0][:40]!r}")
        chosen = [by_id[each] for each in dict.fromkeys(pruning.ids)]
    else:
        chosen = await _unused(store, object_store, usual_idle if pruning.unused_for is None else pruning.unused_for)
    if not pruning.dry_run:
        for key in chosen:
            store.drop(key)
        if not await store.save(everything=True):
            raise DiskError(store.problem)
        await store.disk.run(tables.compact)
    return chosen


async def _pods(store: CacheStore, object_store: ObjectStore) -> dict[str, bytes] | None:
    pod_list = object_store.pod_list()
    return await store.read(pod_list) if pod_list else {}


async def _unused(store: CacheStore, object_store: ObjectStore, seconds: float) -> list[Key]:
    """Returns the keys of the unused entries, and of those that are encrypted with a key that the hub lacks."""
    if (pods := await _pods(store, object_store)) is None:
        return []
    found = eviction.unused(store.collections.values(), store.watched, store.clock - seconds, pods.values())
    return [*found, *store.locked]


class CacheMaintenance:
    """Runs the cache's background loop, which saves changes, enforces the size limit and evicts idle entries."""

    def __init__(
        self,
        store: CacheStore,
        object_store: ObjectStore,
        link: Link,
        settings: Settings,
        flushers: list[Callable[[], None]],
    ) -> None:
        """Each of the `flushers` is a callback that puts its changes since the last call into the store."""
        self._store, self._object_store, self._link, self.flushers = store, object_store, link, flushers
        self._limit, self._idle = settings.cache_max_size, settings.cache_max_idle
        self.evicted = 0
        self.discard_events: Callable[[], Awaitable[bool]] | None = None
        """Empties the journal of Events, and returns whether its file has gone."""

    @property
    def problem(self) -> str:
        """Says so if a list that the node or the hub watches does not fit in the cache.

        The node's own programs read by watching. What root lists once by hand need not fit.
        """
        watched = next(
            (key for key in self._store.watched if key.owner in (NODE, HUB) and key in self._store.refused), None
        )
        return f"the offline cache has no room for the node's {watched.resource} (--cache-max-size)" if watched else ""

    def gather(self) -> None:
        for keeper in self.flushers:
            keeper()

    async def prune(self, pruning: PruneRequest) -> list[Key]:
        """Raises ValueError or DiskError."""
        if pruning.events:
            if self.discard_events and not await self.discard_events():
                raise DiskError("the journal of Events cannot be removed; `yurthub health` says why")
            return []
        if not (self._link.healthy or pruning.force or pruning.dry_run):
            raise ValueError(
                "the cloud cannot be reached, so nothing that is pruned could be fetched again; see --force"
            )
        return await prune(self._store, self._object_store, pruning, self._idle)

    async def run(self) -> None:
        store, link = self._store, self._link
        looked_at, write_at, swept_at, was_healthy = now(), 0.0, store.clock, False
        everything = False
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            self.gather()
            if store.due:
                await asyncio.sleep(0)  # taking in a large mirror is one long step, and so is beginning to save it
            elapsed, looked_at = now() - looked_at, now()
            if not (link.down or link.unheard):
                await self._make_room()
            if link.healthy:
                store.clock += elapsed
                store.end_refusals()
                if store.clock - swept_at > min(_SWEEP_SECONDS, self._idle / 4):
                    self._evict(store.drop, await _unused(store, self._object_store, self._idle), "it is not asked for")
                    swept_at, everything = store.clock, True
            # Save everything when the link goes down, because the power may fail next.
            everything, was_healthy = everything or (was_healthy and not link.healthy), link.healthy
            if now() >= write_at and (store.due or everything or store.failing):
                write_at = now() + _BETWEEN_WRITES
                if not await store.save(everything=everything):
                    write_at = now() + _AFTER_FAILURE
                everything = False

    async def _make_room(self) -> None:
        store = self._store
        if store.size > self._limit or len(store.collections) > eviction.MOST_COLLECTIONS:
            pods = (await _pods(store, self._object_store) or {}).values()
            sizes = {each: tables.size_of(each) for each in store.collections.values()}
            self._evict(store.refuse, eviction.for_room(sizes, store.watched, self._limit, pods), "there is no room")

    def _evict(self, remove: Callable[[Key], None], keys: Iterable[Key], why: str) -> None:
        for key in keys:
            log.debug("an entry leaves the offline cache", entry=key.id, resource=key.resource, why=why)
            remove(key)
            self.evicted += 1
