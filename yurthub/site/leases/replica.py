"""This hub's copy of the site's Leases, and its writes to their store."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import msgspec

from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.api.resources import ResourceType
from kubewire.codec.objects import CachedObject, Shape, decode_json, parse_object, restamped
from kubewire.errors import ApiError, WireError, unavailable
from kubewire.runtime.tasks import TaskOwner
from kubewire.watchcache.cacher import Cacher
from poolapi.site_leases import POLL_SECONDS, LeaseRecord, LeaseUpdate, LeaseWrite
from yurthub.site.leases.client import LeaseStoreClient
from yurthub.site.leases.lease import KIND, Lease, from_stored, with_metadata
from yurthub.site.leases.routing import LEASES
from yurthub.site.leases.writes import Outcome

SHAPE = Shape(ResourceType(LEASES, KIND, namespaced=True), Encoding.JSON, f"{KIND}List")
_HISTORY = 512 * limits.KIB
_READS, _SWAPS = 3, 16


def lease_in(entry: CachedObject) -> Lease:
    found: Lease = decode_json(entry.raw, dict)
    return found


class LeaseReplica:
    """Mirrors the store. The mirror is only as new as the last `confirm`, except while a watch is open.

    Each life of the store is an epoch of the mirror. Methods raise ApiError.
    """

    def __init__(self, client: LeaseStoreClient) -> None:
        self._client, self._tasks = client, TaskOwner()
        self.cacher = Cacher(history_limit=_HISTORY)
        self.mirror = self.cacher.mirror
        self._watches: set[Callable[[], None]] = set()
        self._polling: asyncio.Task[None] | None = None
        self._unreadable = ""

    @property
    def problem(self) -> str:
        return self._client.problem or self._unreadable

    @property
    def watchers(self) -> int:
        return len(self._watches)

    async def close(self) -> None:
        self.cacher.close()
        await self._tasks.close()

    def get(self, key: str) -> Lease | None:
        entry = self.mirror.get(key)
        return lease_in(entry) if entry else None

    async def confirm(self, wait: float = 0) -> None:
        """Brings the mirror up to every write that had finished. With `wait`, it waits that long for a change."""
        mirror = self.mirror
        for _ in range(_READS):
            asked_in = mirror.epochs_begun
            update = await self._client.read(mirror.epoch, mirror.version, wait)
            # If another reply has changed the store meanwhile, nothing tells which of the two stores is the later.
            if mirror.epochs_begun == asked_in or (update.whole and update.store == mirror.epoch):
                return self._take(update)
        raise unavailable("the store of the site's Leases keeps being replaced")

    async def swap(self, key: str, decide: Callable[[Lease | None], Outcome]) -> Outcome:
        """Stores what `decide` makes of the present Lease, and asks it again if another write came between.

        The Lease in the result has its new resourceVersion.
        """
        for _ in range(_SWAPS):
            await self.confirm()
            entry = self.mirror.get(key)
            outcome = decide(lease_in(entry) if entry else None)
            if outcome.body is None:
                return outcome
            write = LeaseWrite(self.mirror.epoch, key, entry.version if entry else 0, outcome.body, outcome.min_age)
            try:
                version = await self._client.write(write)
            except ApiError as error:
                if error.code == 409:
                    continue
                raise
            if not outcome.body:
                return outcome
            lease = with_metadata(outcome.reply, resourceVersion=str(version))
            return Outcome(outcome.code, lease, outcome.body, outcome.min_age, outcome.warnings)
        raise unavailable(f"other writes to this Lease came first {_SWAPS} times")

    @asynccontextmanager
    async def following(self, end: Callable[[], None]) -> AsyncIterator[None]:
        """Keeps the mirror current during the block. Calls `end` if the store cannot be read."""
        self._watches.add(end)
        if not self._polling or self._polling.done():
            self._polling = self._tasks.spawn(self._poll())
        try:
            yield
        finally:
            self._watches.discard(end)

    async def _poll(self) -> None:
        try:
            while self._watches:
                await self.confirm(POLL_SECONDS)
        except ApiError:
            pass  # `problem` has the cause, and so has the 503 that each client gets when it watches again
        finally:
            for end in self._watches:
                end()

    def _take(self, update: LeaseUpdate) -> None:
        mirror = self.mirror
        try:
            if not update.whole:
                for record in update.records:
                    self._apply(record)
                mirror.advance(update.version)
            elif update.store != mirror.epoch or update.version > mirror.version:
                mirror.replace(SHAPE, update.store, update.version, [_entry(each) for each in update.records])
        except WireError as error:
            self._unreadable = f"the site's Leases cannot be served: this release cannot read one of them: {error}"
            raise unavailable(self._unreadable) from None
        self._unreadable = ""

    def _apply(self, record: LeaseRecord) -> None:
        mirror = self.mirror
        if record.version <= mirror.version:
            return
        previous = mirror.get(record.key)
        if record.body:
            mirror.apply("MODIFIED" if previous else "ADDED", _entry(record))
        elif previous:
            mirror.apply("DELETED", restamped(SHAPE, previous, record.version))


def _entry(record: LeaseRecord) -> CachedObject:
    entry = parse_object(SHAPE, msgspec.json.encode(from_stored(record.body, record.version)))
    if entry.key != record.key:
        raise WireError(f"{record.key[:80]!r} holds a Lease of another name")
    return entry
