"""Stores the apiserver's last decision on each access review, for use while the link is down."""

from __future__ import annotations

import asyncio
import contextlib
import sqlite3
from pathlib import Path

from kubewire.runtime.database import SMALL_PAGES, Database, DiskError
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Backoff, TaskOwner

_FILE = "access.db"
FORMAT = 1
MOST_DECISIONS = 20_000
THE_NODE = b"node"
_ONE_ANSWER = "credential = ? AND question = ?"
_TABLES = """
    CREATE TABLE decisions (
        credential BLOB NOT NULL, question BLOB NOT NULL, allowed INTEGER NOT NULL,
        PRIMARY KEY (credential, question)
    )
"""


class DecisionStore:
    """The SQLite file of access decisions, keyed by the hashes of the credential and the question.

    A failing disk is reported in `problem`, and the write is retried until the file has every change that it missed.
    """

    def __init__(self, folder: Path, capacity: int = MOST_DECISIONS) -> None:
        self._capacity = capacity
        self._database = Database(folder / _FILE, _TABLES, FORMAT, page_size=SMALL_PAGES)
        self._tasks, self._saving = TaskOwner(), asyncio.Lock()
        self._retrying: asyncio.Task[None] | None = None
        # The changes that are not in the file yet, numbered so that a save can tell which ones came while it ran.
        self._last_change = 0
        self._unsaved: dict[tuple[bytes, bytes], tuple[bool, int]] = {}
        self._forgotten: dict[bytes, int] = {}
        self._all_forgotten = 0
        """The number of an unsaved change that deletes every decision. While it is not 0, the file is ignored."""
        self.problem = ""

    async def open(self) -> None:
        try:
            await self._database.open()
        except DiskError as error:
            self._failed(error)

    async def close(self) -> None:
        await self._save(reopen=True)
        async with self._saving:
            await self._tasks.close()
            await self._database.close()

    async def recall(self, credential: bytes, question: bytes) -> bool | None:
        stored = None
        if not self._is_overruled(credential, question):
            with contextlib.suppress(DiskError):
                stored = await self._read(_ONE_ANSWER, credential, question)
        if not self._is_overruled(credential, question):  # checked again, since that can change during the read
            return stored
        unsaved = self._unsaved.get((credential, question))
        return unsaved[0] if unsaved else None

    async def record(self, credential: bytes, question: bytes, allowed: bool) -> None:
        try:
            # A decision that overrules an earlier one is always kept. New ones are limited by the capacity.
            has_room = (credential, question) in self._unsaved or len(self._unsaved) < self._capacity
            if has_room or await self._read(_ONE_ANSWER, credential, question) is not None:
                self._unsaved[credential, question] = allowed, self._next_change()
        except DiskError:
            if not allowed:  # the file may hold an "allowed", which must not return when the disk recovers
                await self._forget_stored(credential)
        await self._save()

    async def forget(self, credential: bytes) -> None:
        self._unsaved = {key: answer for key, answer in self._unsaved.items() if key[0] != credential}
        await self._forget_stored(credential)
        await self._save()

    async def forget_all(self) -> None:
        """Forgets every decision, including the node's.

        If the disk fails, none is returned meanwhile, and they are deleted as soon as it works.
        """
        self._unsaved.clear()
        self._disregard_file()
        await self._save()

    def _next_change(self) -> int:
        self._last_change += 1
        return self._last_change

    def _is_overruled(self, credential: bytes, question: bytes) -> bool:
        return bool(self._all_forgotten) or credential in self._forgotten or (credential, question) in self._unsaved

    def _disregard_file(self) -> None:
        self._forgotten.clear()
        self._all_forgotten = self._next_change()

    async def _forget_stored(self, credential: bytes) -> None:
        if self.problem:  # made-up tokens must not fill the memory
            with contextlib.suppress(DiskError):
                if await self._read("credential = ?", credential) is None:
                    return
        self._forgotten[credential] = self._next_change()
        if len(self._forgotten) > self._capacity:
            self._disregard_file()

    async def _read(self, condition: str, *values: bytes) -> bool | None:
        """Raises DiskError."""
        select = f"SELECT allowed FROM decisions WHERE {condition}"
        try:
            row = await self._database.run(lambda sql: sql.execute(select, values).fetchone())
        except DiskError as error:
            if not self.problem:
                self._failed(error)
            raise
        return bool(row[0]) if row else None

    async def _save(self, *, reopen: bool = False) -> None:
        async with self._saving:
            try:
                if reopen:
                    await self._database.open()
                if self._database.writable:
                    await self._write()
            except DiskError as error:
                self._failed(error)
            if self._all_forgotten and self.problem:
                with contextlib.suppress(DiskError):
                    await self._database.remove()  # or a restart would find the answers again

    async def _write(self) -> None:
        """Raises DiskError."""
        answers, forgotten, through = dict(self._unsaved), list(self._forgotten), self._last_change
        all_forgotten, in_doubt = self._all_forgotten, bool(self.problem)

        def write(sql: sqlite3.Connection) -> None:
            with sql:
                if all_forgotten:
                    sql.execute("DELETE FROM decisions")
                sql.executemany("DELETE FROM decisions WHERE credential = ?", [(each,) for each in forgotten])
                for (credential, question), (allowed, _) in answers.items():
                    self._put(sql, credential, question, allowed)
                if in_doubt:
                    sql.execute(f"PRAGMA user_version = {FORMAT}")  # only a write shows that the disk works again

        await self._database.run(write)
        self.problem = ""
        self._unsaved = {key: answer for key, answer in self._unsaved.items() if answer[1] > through}
        self._forgotten = {key: change for key, change in self._forgotten.items() if change > through}
        if self._all_forgotten <= through:
            self._all_forgotten = 0

    async def _retry(self) -> None:
        backoff = Backoff(0.5, 10)
        while self.problem:
            await asyncio.sleep(backoff.delay())
            await self._save(reopen=True)

    def _put(self, sql: sqlite3.Connection, credential: bytes, question: bytes, allowed: bool) -> None:
        select = f"SELECT allowed, rowid FROM decisions WHERE {_ONE_ANSWER}"
        held = sql.execute(select, (credential, question)).fetchone()
        (newest,) = sql.execute("SELECT coalesce(max(rowid), 0) FROM decisions").fetchone()
        # To spare flash memory, an unchanged answer is written again only when it nears eviction.
        if held and held[0] == allowed and held[1] > newest - self._capacity // 2:
            return
        sql.execute("INSERT OR REPLACE INTO decisions VALUES (?, ?, ?)", (credential, question, allowed))
        # The node's decisions are evicted last, so that a busy pod cannot push them out.
        evict = "DELETE FROM decisions WHERE rowid <= ? AND (credential != ? OR rowid <= ?)"
        sql.execute(evict, (newest + 1 - self._capacity, THE_NODE, newest + 1 - 50 * self._capacity))

    def _failed(self, cause: DiskError) -> None:
        problem = f"access decisions are not being kept for use offline: {cause}"
        if problem != self.problem:
            log.warning("access decisions are not being kept for use offline", error=str(cause))
        self.problem = problem
        if not self._retrying or self._retrying.done():
            self._retrying = self._tasks.spawn(self._retry())
