"""The store in this process: keys and leases in SQLite, recent commits and lease deadlines in memory."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import sqlite3
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import TypeVar

from coordinator.server import store as kv
from kubewire import limits
from kubewire.errors import ConfigError, MachineError
from kubewire.runtime.database import Database, DiskError
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Signal, TaskOwner, now

T = TypeVar("T")
Changes = list[tuple[str, bytes | None]]

FORMAT = 1
_TABLES = """
    CREATE TABLE records (key TEXT PRIMARY KEY, revision INTEGER NOT NULL, lease INTEGER NOT NULL, value BLOB NOT NULL);
    CREATE INDEX leased ON records (lease) WHERE lease != 0;
    CREATE TABLE leases (id INTEGER PRIMARY KEY, seconds REAL NOT NULL);
    CREATE TABLE clock (revision INTEGER NOT NULL);
    INSERT INTO clock VALUES (1)
"""
_IN_MEMORY = """
    PRAGMA temp_store = MEMORY;
    CREATE TEMP TABLE unsaved (key TEXT PRIMARY KEY, revision INTEGER, lease INTEGER, value BLOB);
    CREATE INDEX temp.unsaved_leased ON unsaved (lease) WHERE lease != 0;
    CREATE TEMP VIEW everything AS
        SELECT * FROM records WHERE key NOT IN (SELECT key FROM unsaved) UNION ALL SELECT * FROM unsaved;
    CREATE TEMP TABLE present AS SELECT revision FROM clock
"""
_SELECT = "SELECT key, value, revision, lease FROM everything"
_HISTORY_BYTES = 4 * limits.MIB
_RETRY_SECONDS = 1.0


class EmbeddedStore:
    """A `Store` in a local SQLite file, for a coordinator that has no etcd."""

    def __init__(self, database: Database, revision: int, leases: dict[int, float], in_memory: str) -> None:
        self.failure = ""
        self._database, self._in_memory = database, in_memory
        self._compacted = revision
        self._history: deque[kv.Commit] = deque()
        self._history_size = 0
        self._committed = Signal()
        self._durations = leases
        # As in etcd, a restart gives each lease its whole time again: its holder could not renew meanwhile.
        self._deadlines = {lease: now() + seconds for lease, seconds in leases.items()}
        self._granted = Signal()
        self._tasks = TaskOwner()
        self._tasks.spawn(self._expire_leases())

    @classmethod
    async def open(cls, folder: Path, in_memory: str = "") -> EmbeddedStore:
        """Opens or creates store.db in the folder. Raises ConfigError.

        Keys that begin with `in_memory` last only until the store is closed, and writing them does not touch the disk.
        """
        database = Database(folder / "store.db", _TABLES, FORMAT, reopens=False)
        try:
            await database.open()
            await database.run(lambda sql: _prepare(sql, in_memory))
            leases = await database.run(lambda sql: dict(sql.execute("SELECT id, seconds FROM leases")))
            return cls(database, await database.run(_revision), leases, in_memory)
        except DiskError as error:
            await database.close()
            raise (MachineError if error.transient else ConfigError)(str(error)) from None

    async def close(self) -> None:
        await self._tasks.close()
        with contextlib.suppress(DiskError):
            await self._database.run(lambda sql: _save_waiting(sql, self._in_memory))
        await self._database.close()

    async def get(self, key: str) -> kv.Record | None:
        return await self._run(lambda sql: _get(sql, key))

    async def range(self, prefix: str) -> kv.Range:
        def read(sql: sqlite3.Connection) -> kv.Range:
            rows = sql.execute(f"{_SELECT} WHERE key >= ? AND key < ? ORDER BY key", (prefix, kv.prefix_end(prefix)))
            return kv.Range(_revision(sql), [kv.Record(*row) for row in rows])

        return await self._run(read)

    async def transact(self, conditions: Sequence[kv.Condition], operations: Sequence[kv.Operation]) -> int | None:
        def change(sql: sqlite3.Connection, revision: int) -> Changes | None:
            leases = {each.lease for each in operations if isinstance(each, kv.Put) and each.lease}
            if not all(_holds(sql, each) for each in conditions) or not all(_lasts(sql, each) for each in leases):
                return None
            return [made for operation in operations for made in _apply(sql, operation, revision, self._in_memory)]

        return await self._write(change)

    async def watch(self, after: int) -> AsyncIterator[kv.Commit]:
        while True:
            # Revisions are consecutive, so a revision is also a place in the history.
            place = after - self._compacted
            if place < 0:
                raise kv.CompactedError(f"revision {after} is older than {self._compacted}")
            if place < len(self._history):
                after += 1
                yield self._history[place]
            else:
                await self._committed.wait()

    async def compact(self, revision: int) -> None:
        while self._history and self._compacted < revision:
            self._forget_oldest()

    async def grant(self, seconds: float) -> int:
        lease = secrets.randbits(53) + 1  # exact even for a JSON reader that has only floats

        def change(sql: sqlite3.Connection, _revision: int) -> Changes:
            sql.execute("INSERT INTO leases VALUES (?, ?)", (lease, seconds))
            return []

        # Set the deadline before the write, so that the lease expires even if the caller is cancelled in between.
        self._durations[lease], self._deadlines[lease] = seconds, now() + seconds
        self._granted.notify()
        await self._write(change)
        return lease

    async def keep_alive(self, lease: int) -> bool:
        if self._deadlines.get(lease, 0) <= now():
            return False
        self._deadlines[lease] = now() + self._durations[lease]
        return True

    async def revoke(self, lease: int) -> None:
        def change(sql: sqlite3.Connection, _revision: int) -> Changes:
            sql.execute("DELETE FROM leases WHERE id = ?", (lease,))
            return _delete(sql, "lease = ? AND lease != 0", lease)

        await self._write(change)
        self._deadlines.pop(lease, None)
        self._durations.pop(lease, None)

    async def _expire_leases(self) -> None:
        while True:
            try:
                for lease in [lease for lease, deadline in self._deadlines.items() if deadline <= now()]:
                    await self.revoke(lease)
            except kv.StoreError:
                await asyncio.sleep(_RETRY_SECONDS)
            await self._granted.wait(min(self._deadlines.values()) - now() if self._deadlines else None)

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return await self._database.run(work)
        except DiskError as error:
            raise kv.StoreError(str(error)) from None

    async def _write(self, change: Callable[[sqlite3.Connection, int], Changes | None]) -> int | None:
        loop = asyncio.get_running_loop()

        def commit(sql: sqlite3.Connection) -> int | None:
            with sql:
                revision = _revision(sql)
                changes = change(sql, revision + 1)
                if not changes:
                    return None if changes is None else 0
                sql.execute("UPDATE present SET revision = revision + 1")
                if not all(_is_unsaved(sql, key, self._in_memory) for key, _ in changes):
                    sql.execute("UPDATE clock SET revision = ?", (revision + 1,))
            # From this thread, so that watchers get commits in order, also those whose caller has gone.
            loop.call_soon_threadsafe(self._publish, kv.Commit(revision + 1, changes))
            return revision + 1

        try:
            return await self._run(commit)
        except kv.StoreError as error:
            if str(error) != self.failure:
                log.error("the store cannot write", error=str(error))
            self.failure = str(error)
            raise

    def _publish(self, commit: kv.Commit) -> None:
        self.failure = ""
        self._history.append(commit)
        self._history_size += _size(commit)
        while self._history_size > _HISTORY_BYTES and len(self._history) > 1:
            self._forget_oldest()
        self._committed.notify()

    def _forget_oldest(self) -> None:
        oldest = self._history.popleft()
        self._history_size -= _size(oldest)
        self._compacted = oldest.revision


def _size(commit: kv.Commit) -> int:
    return sum(200 + len(key) + len(value or b"") for key, value in commit.changes)


def _is_under(key: str, prefix: str) -> bool:
    return bool(prefix) and key.startswith(prefix)


def _is_unsaved(sql: sqlite3.Connection, key: str, in_memory: str) -> bool:
    return _is_under(key, in_memory) or bool(sql.execute("SELECT 1 FROM unsaved WHERE key = ?", (key,)).fetchone())


def _save_waiting(sql: sqlite3.Connection, in_memory: str) -> None:
    keys = [(key,) for (key,) in sql.execute("SELECT key FROM unsaved") if not _is_under(key, in_memory)]
    if keys:
        with sql:
            sql.executemany("INSERT OR REPLACE INTO records SELECT * FROM unsaved WHERE key = ?", keys)
            sql.execute("UPDATE clock SET revision = ?", (_revision(sql),))


def _prepare(sql: sqlite3.Connection, in_memory: str) -> None:
    sql.executescript(_IN_MEMORY)
    if in_memory:  # an earlier release saved them
        with sql:
            span = (in_memory, kv.prefix_end(in_memory))
            sql.execute("INSERT INTO unsaved SELECT * FROM records WHERE key >= ? AND key < ?", span)
            sql.execute("DELETE FROM records WHERE key >= ? AND key < ?", span)


def _revision(sql: sqlite3.Connection) -> int:
    return int(sql.execute("SELECT revision FROM present").fetchone()[0])


def _get(sql: sqlite3.Connection, key: str) -> kv.Record | None:
    row = sql.execute(f"{_SELECT} WHERE key = ?", (key,)).fetchone()
    return kv.Record(*row) if row else None


def _holds(sql: sqlite3.Connection, condition: kv.Condition) -> bool:
    record = _get(sql, condition.key)
    if isinstance(condition, kv.HasValue):
        return record is not None and record.value == condition.value
    return (record.revision if record else 0) == condition.revision


def _lasts(sql: sqlite3.Connection, lease: int) -> bool:
    return sql.execute("SELECT 1 FROM leases WHERE id = ?", (lease,)).fetchone() is not None


def _apply(sql: sqlite3.Connection, operation: kv.Operation, revision: int, in_memory: str) -> Changes:
    if isinstance(operation, kv.Put):
        row = (operation.key, revision, operation.lease, operation.value)
        table = "unsaved" if operation.can_wait or _is_under(operation.key, in_memory) else "records"
        sql.execute("DELETE FROM unsaved WHERE key = ?", (operation.key,))
        sql.execute(f"INSERT OR REPLACE INTO {table} VALUES (?, ?, ?, ?)", row)
        return [(operation.key, operation.value)]
    if operation.end is None:
        return _delete(sql, "key = ?", operation.start)
    return _delete(sql, "key >= ? AND key < ?", operation.start, operation.end)


def _delete(sql: sqlite3.Connection, where: str, *values: object) -> Changes:
    keys = sql.execute(f"SELECT key FROM everything WHERE {where} ORDER BY key", values).fetchall()
    for table in ("records", "unsaved"):
        sql.execute(f"DELETE FROM {table} WHERE {where}", values)
    return [(key, None) for (key,) in keys]
