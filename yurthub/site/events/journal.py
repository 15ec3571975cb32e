"""The journal: Events in an SQLite file of bounded size, with their index in memory.

An Event is in the index only once it is on disk. Each state of an Event has an ID of its own, so that delivering an
earlier state cannot remove a later one.
"""

from __future__ import annotations

import asyncio
import contextlib
import sqlite3
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from kubewire.runtime.database import Database, DiskError
from kubewire.runtime.files import sync_folder
from kubewire.runtime.logs import FailureLog
from kubewire.runtime.tasks import now
from yurthub.site.events import tables
from yurthub.site.events.shares import Share, Shares
from yurthub.site.events.tables import Row
from yurthub.site.events.tally import Loss, Tally

T = TypeVar("T")

OWN_BURST, OWN_RATE = 100, 1.0
"""How many of its own Events a source may displace at once, and then each second. A flood must not wear out flash."""


class NoRoomError(Exception):
    """The author has filled its share of the journal."""


class Journal:
    """Stores, finds and removes Events. Changes are made one at a time, and to their end even if the caller leaves."""

    def __init__(self, path: Path, limit: int, tally: Tally) -> None:
        """The file stays within `limit` bytes. Events get half of that, since SQLite's pages can be half empty."""
        self._limit, self._tally = limit, tally
        self._database = self._unopened(path)
        self.shares = Shares(limit // 2)
        self.indexed = False
        """Whether `shares` has all that is in the file."""
        self._last_id = 0
        self._unremoved: set[int] = set()
        """The rows that have left the index, and that a failing disk has kept in the file."""
        self._turn = asyncio.Lock()
        self._change: asyncio.Task[Any] | None = None
        self._allowances: dict[Share, tuple[float, float]] = {}
        self._failures = FailureLog("the journal of Events is failing")
        self.failure = ""

    @property
    def is_open(self) -> bool:
        return self._database.writable or self._turn.locked()

    async def open(self) -> None:
        """Opens the file and reads its index, as far as the disk allows. `failure` says what went wrong."""
        with contextlib.suppress(DiskError):
            await self._in_turn(self._open)

    async def close(self) -> None:
        async with self._turn:
            await self._database.close()

    async def update(self, key: bytes, change: Callable[[Row | None], Row]) -> Row:
        """Stores and returns what `change` makes of the row with that key. It is on disk when this returns.

        Raises NoRoomError, DiskError, or what `change` raises.
        """
        return await self._in_turn(partial(self._update, key, change))

    async def read(self, event: int) -> Row | None:
        """Returns None if the Event has gone meanwhile, or was damaged. Raises DiskError."""
        return await self._in_turn(partial(self._read, event))

    async def remove(self, event: int) -> bool:
        """Returns False if the Event had already gone. If the disk fails, a later change removes the row."""
        return await self._in_turn(partial(self._remove, event))

    async def delete_if_empty(self) -> bool:
        """Deletes the file if no Event is left, which a full disk still allows. Returns whether it has gone."""
        return await self._in_turn(partial(self._delete, everything=False))

    async def discard(self) -> bool:
        """Drops every Event. Returns whether the file has gone too."""
        return await self._in_turn(partial(self._delete, everything=True))

    def _unopened(self, path: Path) -> Database:
        database = Database(path, tables.TABLES, tables.FORMAT)
        database.on_replaced = lambda: self._forget_all(Loss.DAMAGED)
        return database

    async def _in_turn(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        def ended(task: asyncio.Task[T]) -> None:
            self._turn.release()
            if not task.cancelled() and isinstance(error := task.exception(), DiskError):
                self._failed(error)

        await self._turn.acquire()
        change = asyncio.get_running_loop().create_task(work())
        change.add_done_callback(ended)
        self._change = change  # the loop holds only a weak reference
        return await asyncio.shield(change)

    def _failed(self, error: DiskError) -> None:
        self._failures.note(str(error), goes_on=self.failure)
        self.failure = str(error)

    async def _open(self) -> None:
        """Raises DiskError, after which a file that cannot be written may still have been indexed."""
        if self._database.writable and self.indexed:
            return
        try:
            await self._database.open()
        except DiskError:
            with contextlib.suppress(DiskError):
                await self._index()
            raise
        await self._database.run(partial(tables.prepare, limit=self._limit))
        await self._index()
        self.failure = ""

    async def _index(self) -> None:
        def read(sql: sqlite3.Connection) -> dict[int, tuple[Share, int] | None]:
            return {event: row and (Share(row.author, row.source), row.size) for event, row in tables.rows(sql)}

        found = await self._database.run(read)
        for event in [each for each in self.shares if each not in found]:  # the file was set aside as it was opened
            self._forget(event, Loss.DAMAGED)
        for event, held in found.items():
            if event in self.shares or event in self._unremoved:
                continue
            if held:
                self.shares.add(event, *held)
            else:
                self._unremoved.add(event)
                self._tally.dropped[Loss.DAMAGED] += 1
        self._last_id, self.indexed = max(self._last_id, max(found, default=0)), True

    async def _update(self, key: bytes, change: Callable[[Row | None], Row]) -> Row:
        await self._open()
        earlier, before = await self._find("key", key) or (None, None)
        row = change(before)
        if before and row.body == before.body:
            return before
        share = Share(row.author, row.source)
        displaced = self.shares.to_displace(share, row.size, earlier)
        if displaced is None or (share in map(self.shares.share_of, displaced) and not self._may_displace_own(share)):
            raise NoRoomError
        self._last_id += 1
        await self._write([*displaced, *filter(None, [earlier])], (self._last_id, row))
        for event in displaced:
            self._forget(event, Loss.DISPLACED)
        if earlier:
            self.shares.remove(earlier)
        self.shares.add(self._last_id, share, row.size)
        return row

    def _may_displace_own(self, share: Share) -> bool:
        moment = now()
        left, at = self._allowances.get(share, (OWN_BURST, moment))
        if (left := min(OWN_BURST, left + (moment - at) * OWN_RATE)) < 1:
            return False
        recent = moment - OWN_BURST / OWN_RATE
        self._allowances = {each: held for each, held in self._allowances.items() if held[1] > recent}
        self._allowances[share] = left - 1, moment
        return True

    async def _read(self, event: int) -> Row | None:
        found = await self._find("id", event)
        if not found and event in self.shares:
            self._forget(event, Loss.DAMAGED)
        return found[1] if found else None

    async def _find(self, column: str, value: bytes | int) -> tuple[int, Row] | None:
        found = await self._database.run(lambda sql: tables.find(sql, column, value))
        event, row = found or (0, None)
        if event in self.shares and not row:
            self._forget(event, Loss.DAMAGED)
            self._unremoved.add(event)
        return (event, row) if row and event in self.shares else None

    async def _remove(self, event: int) -> bool:
        if event not in self.shares:
            return False
        self.shares.remove(event)
        self._unremoved.add(event)
        try:
            await self._open()
            await self._write([], None)
        except DiskError as error:
            self._failed(error)
        return True

    async def _write(self, removed: list[int], added: tuple[int, Row] | None) -> None:
        removed = [*removed, *self._unremoved]
        await self._database.run(lambda sql: tables.write(sql, removed, added))
        self._unremoved.clear()
        self.failure = ""

    async def _delete(self, *, everything: bool) -> bool:
        path = self._database.path
        try:
            if path.exists() and not (self.indexed and self._database.writable):
                await self._open()
        except DiskError as error:
            self._failed(error)
        if everything:
            self._unremoved.update(self.shares)
            self._forget_all(Loss.DISCARDED)
        try:
            # A file of no bytes is what a full disk leaves of a new journal.
            if self.shares or (path.exists() and not self.indexed and path.stat().st_size):
                return False
            await self._database.close()
            self._database = self._unopened(path)  # which ends the other's thread
            for suffix in ("", "-wal", "-shm"):
                Path(f"{path}{suffix}").unlink(missing_ok=True)
            sync_folder(path.parent)
        except OSError as error:
            if path.exists():
                self._failed(DiskError(f"{path}: {error.strerror}"))
                return False
        self._unremoved.clear()
        self.failure = ""
        return True

    def _forget(self, event: int, why: Loss) -> None:
        self.shares.remove(event)
        self._tally.dropped[why] += 1

    def _forget_all(self, why: Loss) -> None:
        for event in list(self.shares):
            self._forget(event, why)
