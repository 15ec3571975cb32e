"""The apiserver's last answer to each question of access, kept on disk to rule while the link is down."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import structlog

from kubewire.database import Database
from kubewire.errors import ConfigError

T = TypeVar("T")
log = structlog.get_logger()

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
    """Keys are hashes. A failing disk is reported in `problem` and never stops the hub."""

    def __init__(self, folder: Path, capacity: int = MOST_DECISIONS) -> None:
        self._capacity = capacity
        self._database: Database | None = None
        self.problem = ""
        try:
            self._database = Database(folder / "access.db", _TABLES, FORMAT)
        except ConfigError as error:
            self._failed(str(error))

    async def close(self) -> None:
        if self._database:
            await self._database.close()

    async def recall(self, credential: bytes, question: bytes) -> bool | None:
        # After a failed write the file may still allow what has been forbidden since.
        if self.problem:
            return None
        select = "SELECT allowed FROM decisions WHERE credential = ? AND question = ?"
        row = await self._run(lambda sql: sql.execute(select, (credential, question)).fetchone())
        return bool(row[0]) if row else None

    async def record(self, credential: bytes, question: bytes, allowed: bool) -> None:
        def write(sql: sqlite3.Connection) -> None:
            select = "SELECT allowed, rowid FROM decisions WHERE credential = ? AND question = ?"
            held = sql.execute(select, (credential, question)).fetchone()
            (newest,) = sql.execute("SELECT coalesce(max(rowid), 0) FROM decisions").fetchone()
            # To spare flash memory, an unchanged answer is written again only when it nears eviction.
            if held and held[0] == allowed and held[1] > newest - self._capacity // 2:
                return
            with sql:
                sql.execute("INSERT OR REPLACE INTO decisions VALUES (?, ?, ?)", (credential, question, allowed))
                # The node's own go last, so that a busy pod cannot push them out.
                evict = "DELETE FROM decisions WHERE rowid <= ? AND (credential != ? OR rowid <= ?)"
                sql.execute(evict, (newest + 1 - self._capacity, THE_NODE, newest + 1 - 50 * self._capacity))

        await self._run(write)

    async def forget(self, credential: bytes) -> None:
        def delete(sql: sqlite3.Connection) -> None:
            with sql:
                sql.execute("DELETE FROM decisions WHERE credential = ?", (credential,))

        await self._run(delete)

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T | None:
        if not self._database:
            return None
        try:
            if self.problem:
                await self._database.run(_clear)
                self.problem = ""
            return await self._database.run(work)
        except sqlite3.Error as error:
            self._failed(f"{self._database.path}: {error}")
            return None

    def _failed(self, cause: str) -> None:
        problem = f"access decisions are not being kept for use offline: {cause}"
        if problem != self.problem:
            log.warning("access decisions are not being kept for use offline", error=cause)
        self.problem = problem


def _clear(sql: sqlite3.Connection) -> None:
    with sql:
        sql.execute("DELETE FROM decisions")
