"""The cache's file, on a disk that may be full, read-only or failing."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from kubewire.database import Database, is_damage, open_to_read
from kubewire.errors import ConfigError, MachineError, describe
from kubewire.limits import MIB
from yurthub.offline import tables
from yurthub.offline.sealing import Keyring

T = TypeVar("T")


class DiskError(Exception):
    """The message names the file and the cause."""


class Disk:
    def __init__(self, folder: Path, keyring: Keyring, on_replaced: Callable[[], None]) -> None:
        """`on_replaced` is told when the file has been set aside, and all that was in it is gone."""
        self.path = folder / tables.FILE
        self._keyring, self._on_replaced = keyring, on_replaced
        self._database: Database | None = None
        self._reader: sqlite3.Connection | None = None
        """In place of a database that cannot be written: a node with a full disk must still start its pods."""
        self._turn = asyncio.Lock()

    @property
    def writable(self) -> bool:
        return self._database is not None

    @property
    def set_aside(self) -> Path | None:
        """A damaged file, until someone has looked at it and removed it."""
        damaged = Path(f"{self.path}.damaged")
        return damaged if os.path.exists(damaged) else None

    async def open(self) -> None:
        """Raises DiskError, after which `run` may still be able to read."""
        async with self._turn:
            self._close_reader()
            try:
                self._database = await asyncio.to_thread(Database, self.path, tables.TABLES, tables.FORMAT)
            except ConfigError as error:
                if isinstance(error, MachineError):
                    with contextlib.suppress(ConfigError):
                        self._reader = open_to_read(self.path, tables.FORMAT)
                raise DiskError(str(error)) from None
        await self.run(self._prepare)

    def _prepare(self, sql: sqlite3.Connection) -> None:
        sql.execute(f"PRAGMA journal_size_limit = {4 * MIB}")
        self.finish_change_of_key(sql)

    def finish_change_of_key(self, sql: sqlite3.Connection) -> None:
        """Before any write, or a collection would be under two keys."""
        if self._keyring.earlier:
            tables.reseal(sql, self._keyring.earlier, self._keyring.current)
            self._keyring.retire_earlier()

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Calls run in the order in which they are made. Raises DiskError."""
        async with self._turn:
            try:
                if self._database:
                    return await self._database.run(work)
                if self._reader:
                    return await asyncio.to_thread(work, self._reader)
            except (sqlite3.Error, OSError) as error:
                if self._database and is_damage(error):
                    await self._replace(self._database, error)
                raise DiskError(f"{self.path}: {describe(error)}") from None
        raise DiskError(f"{self.path} is not open")

    async def _replace(self, database: Database, damage: Exception) -> None:
        try:
            await database.replace(damage)
        except (sqlite3.Error, OSError):
            self._database = None
            await database.close()
        self._on_replaced()

    def _close_reader(self) -> None:
        if self._reader:
            self._reader.close()
            self._reader = None

    async def close(self) -> None:
        self._close_reader()
        if self._database:
            await self._database.close()
