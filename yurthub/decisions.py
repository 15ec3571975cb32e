"""The apiserver's last answer to each question of access, kept on disk to rule while the link is down."""

from __future__ import annotations

import contextlib
import sqlite3
from pathlib import Path
from typing import Any

import structlog

from kubewire.database import Database, open_to_read
from kubewire.errors import ConfigError, MachineError

log = structlog.get_logger()

_FILE = "access.db"
FORMAT = 1
MOST_DECISIONS = 20_000
THE_NODE = b"node"
_TABLES = """
    CREATE TABLE decisions (
        credential BLOB NOT NULL, question BLOB NOT NULL, allowed INTEGER NOT NULL,
        PRIMARY KEY (credential, question)
    )
"""


class Decisions:
    """Keys are hashes. A failing disk is reported in `problem`, and what it does not take is held in memory."""

    def __init__(self, folder: Path, capacity: int = MOST_DECISIONS) -> None:
        self._capacity = capacity
        self._database: Database | None = None
        self._reader: sqlite3.Connection | None = None
        """In place of a database that cannot be written."""
        self._unsaved: dict[tuple[bytes, bytes], bool] = {}
        self._forgotten: set[bytes] = set()
        self.problem = ""
        try:
            self._database = Database(folder / _FILE, _TABLES, FORMAT)
        except ConfigError as error:
            self._failed(str(error))
            with contextlib.suppress(ConfigError):
                self._reader = open_to_read(folder / _FILE, FORMAT) if isinstance(error, MachineError) else None

    async def close(self) -> None:
        if self._database:
            await self._save()
            await self._database.close()
        if self._reader:
            self._reader.close()

    async def recall(self, credential: bytes, question: bytes) -> bool | None:
        if (credential, question) in self._unsaved or credential in self._forgotten:
            return self._unsaved.get((credential, question))
        row = await self._read(
            "SELECT allowed FROM decisions WHERE credential = ? AND question = ?", credential, question
        )
        return bool(row[0]) if row else None

    async def record(self, credential: bytes, question: bytes, allowed: bool) -> None:
        # An answer that overrules an earlier one is always held; the earlier ones are bounded.
        if len(self._unsaved) < self._capacity or await self.recall(credential, question) is not None:
            self._unsaved[credential, question] = allowed
        await self._save()

    async def forget(self, credential: bytes) -> None:
        self._unsaved = {key: allowed for key, allowed in self._unsaved.items() if key[0] != credential}
        if not self.problem or await self._read("SELECT 1 FROM decisions WHERE credential = ?", credential):
            self._forgotten.add(credential)
            await self._save()

    async def _read(self, select: str, *values: bytes) -> Any:
        def read(sql: sqlite3.Connection) -> Any:
            return sql.execute(select, values).fetchone()

        try:
            return await self._database.run(read) if self._database else self._reader and read(self._reader)
        except sqlite3.Error as error:
            self._failed(f"{_FILE}: {error}")
            return None

    async def _save(self) -> None:
        if not self._database:
            return
        answers, forgotten = dict(self._unsaved), set(self._forgotten)

        def write(sql: sqlite3.Connection) -> bool:
            before = sql.total_changes
            with sql:
                sql.executemany("DELETE FROM decisions WHERE credential = ?", [(each,) for each in forgotten])
                for (credential, question), allowed in answers.items():
                    self._put(sql, credential, question, allowed)
            return sql.total_changes > before

        try:
            if await self._database.run(write):
                self.problem = ""
        except sqlite3.Error as error:
            self._failed(f"{self._database.path}: {error}")
            return
        self._forgotten -= forgotten
        self._unsaved = {key: allowed for key, allowed in self._unsaved.items() if answers.get(key) is not allowed}

    def _put(self, sql: sqlite3.Connection, credential: bytes, question: bytes, allowed: bool) -> None:
        select = "SELECT allowed, rowid FROM decisions WHERE credential = ? AND question = ?"
        held = sql.execute(select, (credential, question)).fetchone()
        (newest,) = sql.execute("SELECT coalesce(max(rowid), 0) FROM decisions").fetchone()
        # To spare flash memory, an unchanged answer is written again only when it nears eviction.
        if held and held[0] == allowed and held[1] > newest - self._capacity // 2:
            return
        sql.execute("INSERT OR REPLACE INTO decisions VALUES (?, ?, ?)", (credential, question, allowed))
        # The node's own go last, so that a busy pod cannot push them out.
        evict = "DELETE FROM decisions WHERE rowid <= ? AND (credential != ? OR rowid <= ?)"
        sql.execute(evict, (newest + 1 - self._capacity, THE_NODE, newest + 1 - 50 * self._capacity))

    def _failed(self, cause: str) -> None:
        problem = f"access decisions are not being kept for use offline: {cause}"
        if problem != self.problem:
            log.warning("access decisions are not being kept for use offline", error=cause)
        self.problem = problem
