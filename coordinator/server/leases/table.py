"""The site's Leases in etcd, as versioned text that hubs read and swap. Any number of coordinators can share it."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections import deque

import msgspec

from coordinator.server import store as kv
from kubewire.errors import ApiError, conflict, forbidden, too_large, unavailable
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Signal, now
from poolapi.site_leases import (
    LEASE_BYTES,
    MOST_LEASES,
    POLL_SECONDS,
    LeaseRecord,
    LeaseUpdate,
    LeaseWrite,
    LeaseWritten,
)

HEAD, STORE_ID, LEASES = "/head", "/id", "/leases/"
FORMAT = 1
_HISTORY = 256
_CATCH_UP_SECONDS = 2.0
_RETRY_SECONDS = 0.25
_VERSIONS_A_SECOND = 10**8
_EARLIEST, _LATEST = 1_700_000_000, 9_000_000_000  # which keeps a version at 18 digits, whatever the clock says


class Head(msgspec.Struct, frozen=True):
    """What the store says of itself. Each write puts it again, so its revision is the store's. It is stored."""

    id: str
    base: int
    """Added to etcd's revisions to give resourceVersions, so that none is also the cloud's or an earlier store's."""
    age: float = 0
    """The seconds that coordinators have counted since the store was made. It is never more than the true age."""
    format: int = FORMAT


def _new_head() -> Head:
    second = min(max(int(time.time()), _EARLIEST), _LATEST)
    return Head(secrets.token_hex(16), second * _VERSIONS_A_SECOND + secrets.randbelow(_VERSIONS_A_SECOND))


class LeaseTable:
    """Keeps a copy of the Leases by watching the store, and answers only after a quorum has confirmed that copy.

    No wall clock decides anything. `read` and `write` raise ApiError or StoreError.
    """

    def __init__(self, store: kv.Store) -> None:
        self._store, self._changed = store, Signal()
        self._head: Head | None = None
        self._revision = self._floor = 0
        self._born_at = 0.0
        self._leases: dict[str, LeaseRecord] = {}
        self._history: deque[LeaseRecord] = deque()
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._changed.notify()

    async def follow(self) -> None:
        while True:
            try:
                everything = await self._store.range("/")
                if await self._load(everything):
                    async for commit in self._store.watch(everything.revision):
                        self._apply(commit)
            except (kv.StoreError, kv.CompactedError, ApiError) as error:
                log.debug("the site's Leases are read again", error=str(error))
            await asyncio.sleep(_RETRY_SECONDS)

    async def read(self, store: str, after: int, wait: float) -> LeaseUpdate:
        """Returns what has changed since that version of that store, waiting up to `wait` seconds for a change."""
        head, revision = await self._confirmed_head()
        if head.id == store and head.base + revision < after:
            await self._begin(revision, "a hub has seen a later version than it has")
            head, revision = await self._confirmed_head()
        if not await self._changed.until(lambda: self._has(head, revision), _CATCH_UP_SECONDS):
            raise unavailable("this coordinator has not caught up with the store of the site's Leases")

        def has_news() -> bool:
            return self._closed or self._position() != (store, after)

        await self._changed.until(has_news, min(wait, POLL_SECONDS))
        own, version = self._position()
        if own == store and self._floor <= after <= version:
            return LeaseUpdate(own, version, tuple(each for each in self._history if each.version > after))
        return LeaseUpdate(own, version, tuple(self._leases.values()), whole=True)

    async def write(self, write: LeaseWrite) -> LeaseWritten:
        head, age, body = self._head, now() - self._born_at, write.body.encode()
        if not head or head.id != write.store:
            raise conflict("the store of the site's Leases has been replaced")
        if len(body) > LEASE_BYTES:
            raise too_large(LEASE_BYTES)
        if not write.expected and len(self._leases) >= MOST_LEASES:
            raise forbidden(f"a site can have at most {MOST_LEASES} Leases of its own")
        if (left := write.min_age - age) > 0:
            raise unavailable(f"the site's store of Leases is new, and an earlier holder may act for {left:.0f}s more")
        key, revision = LEASES + write.key, write.expected and write.expected - head.base
        change = kv.Put(key, body) if body else kv.Delete(key)
        aged = kv.Put(HEAD, msgspec.json.encode(msgspec.structs.replace(head, age=int(age))))
        unchanged: list[kv.Condition] = [kv.HasValue(STORE_ID, head.id.encode()), kv.HasRevision(key, revision)]
        if (write.expected and revision <= 0) or not (written := await self._store.transact(unchanged, [change, aged])):
            raise conflict("the Lease has changed")
        return LeaseWritten(head.base + written)

    def _position(self) -> tuple[str, int]:
        return (self._head.id, self._head.base + self._revision) if self._head else ("", 0)

    def _has(self, head: Head, revision: int) -> bool:
        return self._position()[0] == head.id and self._revision >= revision

    async def _confirmed_head(self) -> tuple[Head, int]:
        """Reads the head from a quorum, and returns it with its revision. An empty store is given one."""
        if not (found := await self._store.get(HEAD)):
            await self._begin(0, "")
            if not (found := await self._store.get(HEAD)):
                raise unavailable("the store of the site's Leases is being emptied")
        return _decoded(found.value), found.revision

    async def _begin(self, revision: int, why: str) -> None:
        """Begins a new life of the store, with no Leases, unless its head has changed since `revision`.

        A store that has lost writes may name a holder that has since been replaced, so nothing of it is kept.
        """
        head = _new_head()
        fresh = [kv.Put(STORE_ID, head.id.encode()), kv.Put(HEAD, msgspec.json.encode(head))]
        emptied = kv.Delete(LEASES, kv.prefix_end(LEASES))
        if await self._store.transact([kv.HasRevision(HEAD, revision)], [emptied, *fresh]) and why:
            log.warning("the store of the site's Leases has lost writes, and begins again empty", why=why)

    async def _load(self, everything: kv.Range) -> bool:
        """Takes the store's content. Returns False if the store had to begin again, and must be read once more."""
        found = next((each for each in everything.records if each.key == HEAD), None)
        if not found:
            await self._begin(0, "")
            return False
        head = _decoded(found.value)
        if self._position()[0] == head.id and found.revision < self._revision:
            await self._begin(found.revision, "its revision has gone back")
            return False
        records = (
            LeaseRecord(each.key.removeprefix(LEASES), head.base + each.revision, each.value.decode())
            for each in everything.records
            if each.key.startswith(LEASES)
        )
        self._take_head(head, found.revision)
        self._leases, self._history = {each.key: each for each in records}, deque()
        self._floor = head.base + found.revision
        self._changed.notify()
        return True

    def _apply(self, commit: kv.Commit) -> None:
        changes = dict(commit.changes)
        if STORE_ID in changes or not (value := changes.pop(HEAD, None)):
            raise kv.CompactedError("the store has begun again")
        self._take_head(head := _decoded(value), commit.revision)
        for key, body in changes.items():
            record = LeaseRecord(key.removeprefix(LEASES), head.base + commit.revision, (body or b"").decode())
            self._history.append(record)
            self._leases[record.key] = record
            if not body:
                del self._leases[record.key]
        while len(self._history) > _HISTORY:
            self._floor = self._history.popleft().version
        self._changed.notify()

    def _take_head(self, head: Head, revision: int) -> None:
        born_at = now() - head.age
        self._born_at = min(self._born_at, born_at) if self._position()[0] == head.id else born_at
        self._head, self._revision = head, revision


def _decoded(value: bytes) -> Head:
    try:
        head = msgspec.json.decode(value, type=Head)
    except msgspec.DecodeError as error:
        raise unavailable(f"the store of the site's Leases is damaged: {error}") from None
    if head.format != FORMAT:
        raise unavailable(f"a newer release wrote the store of the site's Leases (format {head.format})")
    return head
