"""Opens the cache's SQLite file, on a disk that may be full, read-only or failing."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Callable
from pathlib import Path

from kubewire.limits import MIB
from kubewire.runtime.database import SMALL_PAGES, Database
from yurthub.diskcache import tables
from yurthub.diskcache.encryption import Keyring


class CacheFile(Database):
    """The cache's SQLite file.

    A node with a full disk must still start its pods, so a file that cannot be written is still read.
    """

    def __init__(self, folder: Path, keyring: Keyring, on_replaced: Callable[[], None]) -> None:
        super().__init__(folder / tables.FILE, tables.TABLES, tables.FORMAT, page_size=SMALL_PAGES)
        self._keyring, self.on_replaced = keyring, on_replaced

    @property
    def set_aside(self) -> Path | None:
        """The path of a damaged file that was set aside, until an operator removes it."""
        damaged = Path(f"{self.path}.damaged")
        return damaged if os.path.exists(damaged) else None

    async def open(self) -> None:
        await super().open()
        await self.run(self._prepare)

    def _prepare(self, sql: sqlite3.Connection) -> None:
        sql.execute(f"PRAGMA journal_size_limit = {4 * MIB}")
        self.finish_change_of_key(sql)

    def finish_change_of_key(self, sql: sqlite3.Connection) -> None:
        """Re-encrypts the file if the key has changed. Call it before any write, or a collection would mix two keys."""
        if self._keyring.earlier:
            tables.reseal(sql, self._keyring.earlier, self._keyring.current)
            self._keyring.retire_earlier()
