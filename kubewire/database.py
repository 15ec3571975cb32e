"""A private, versioned SQLite file, used from one thread of its own."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import fcntl
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import structlog

from kubewire.errors import ConfigError, MachineError, describe

T = TypeVar("T")
log = structlog.get_logger()

_CACHE_KIB = 128  # the kernel caches the file already
_PARTS = ("", "-wal", "-shm")


class DiskError(Exception):
    """The message names the file and the cause."""


def _kind(error: Exception) -> type[ConfigError]:
    failing_disk = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)
    return MachineError if failing_disk or isinstance(error, sqlite3.OperationalError) else ConfigError


def is_damage(error: Exception) -> bool:
    """As opposed to a full or read-only disk, on which the file itself may be sound."""
    return type(error) is sqlite3.DatabaseError


def _format(connection: sqlite3.Connection, version: int) -> int:
    """0 for a file with no tables yet."""
    (found,) = connection.execute("PRAGMA user_version").fetchone()
    if found not in (0, version):
        raise ConfigError(f"a newer release wrote it (format {found}; this one reads format {version})")
    return int(found)


def open_to_read(path: Path, version: int) -> sqlite3.Connection:
    """Writes nothing, so it works on a full or read-only disk and beside the file's owner. Raises ConfigError."""
    try:
        path.open("rb").close()  # SQLite does not say why it cannot open a file
        mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
        connection = sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True, check_same_thread=False)
        try:
            if not _format(connection, version):
                raise ConfigError("it is empty")
        except BaseException:
            connection.close()
            raise
    except (OSError, sqlite3.Error, ConfigError) as error:
        raise _kind(error)(f"{path}: {describe(error)}") from None
    return connection


class Database:
    """For data that can be made again: a damaged file is set aside, and an empty one takes its place."""

    def __init__(self, path: Path, tables: str, version: int) -> None:
        """Raises ConfigError."""
        self.path, self._tables, self._version = path, tables, version
        self.set_aside: Path | None = None
        """Where a damaged file was put."""
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = os.open(f"{path}.lock", os.O_CREAT | os.O_RDWR, 0o600)
        except OSError as error:
            raise _kind(error)(f"{path.parent}: {describe(error)}") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._connection = self._open_or_replace()
        except (OSError, sqlite3.Error, ConfigError) as error:
            os.close(self._lock)
            cause = "another process is using it" if isinstance(error, BlockingIOError) else describe(error)
            raise _kind(error)(f"{path}: {cause}") from None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="sqlite")

    def _open_or_replace(self) -> sqlite3.Connection:
        try:
            return self._open()
        except sqlite3.DatabaseError as error:
            if not is_damage(error):
                raise
            return self._replace(error)

    def _replace(self, error: Exception) -> sqlite3.Connection:
        self.set_aside = Path(f"{self.path}.damaged")
        log.error("a damaged file was set aside", file=str(self.set_aside), error=str(error))
        for suffix in _PARTS:
            if (part := Path(f"{self.path}{suffix}")).exists():
                part.replace(f"{self.set_aside}{suffix}")
        return self._open()

    def _open(self) -> sqlite3.Connection:
        os.close(os.open(self.path, os.O_CREAT | os.O_RDWR, 0o600))
        connection = sqlite3.connect(self.path, check_same_thread=False)
        try:
            connection.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
            found = _format(connection, self._version)
            if connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise sqlite3.DatabaseError("it fails SQLite's integrity check")
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = FULL")
            if not found:
                connection.executescript(f"BEGIN; {self._tables}; PRAGMA user_version = {self._version}; COMMIT;")
        except BaseException:
            connection.close()
            raise
        return connection

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Calls run one at a time, in order, and to their end even if the caller is cancelled."""
        running = asyncio.get_running_loop().run_in_executor(self._thread, lambda: work(self._connection))
        return await asyncio.shield(running)

    async def replace(self, damage: Exception) -> None:
        """For damage that shows while the file is in use. Raises OSError or sqlite3.Error."""

        def begin_again(damaged: sqlite3.Connection) -> None:
            damaged.close()
            self._connection = self._replace(damage)

        await self.run(begin_again)

    async def close(self) -> None:
        await self.run(sqlite3.Connection.close)
        self._thread.shutdown()
        os.close(self._lock)


class RecoverableDatabase:
    """A Database on a disk that may be full, read-only or failing, for an owner that must run all the same.

    A file that cannot be written is still read, and one that turns out to be damaged is set aside. Whenever it is
    not `writable`, `reopen` tries again.
    """

    def __init__(self, path: Path, tables: str, version: int) -> None:
        self.path, self._tables, self._version = path, tables, version
        self._database: Database | None = None
        self._reader: sqlite3.Connection | None = None
        """In place of a database that cannot be written."""
        self._turn = asyncio.Lock()

    @property
    def writable(self) -> bool:
        return self._database is not None

    def open(self) -> None:
        """Before any other call. Raises DiskError, after which `run` may still be able to read."""
        self._close_reader()
        try:
            self._database = Database(self.path, self._tables, self._version)
        except ConfigError as error:
            if isinstance(error, MachineError):
                with contextlib.suppress(ConfigError):
                    self._reader = open_to_read(self.path, self._version)
            raise DiskError(str(error)) from None

    async def reopen(self) -> None:
        """As `open`, unless the file is open for writing already. It must not be cancelled."""
        async with self._turn:
            if not self._database:
                await asyncio.to_thread(self.open)

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Calls run in the order in which they are made. Raises DiskError."""
        async with self._turn:
            try:
                if self._database:
                    return await self._database.run(work)
                if self._reader:
                    return await asyncio.to_thread(work, self._reader)
            except (sqlite3.Error, OSError) as error:
                if is_damage(error):
                    await self._set_aside(error)
                raise DiskError(f"{self.path}: {describe(error)}") from None
        raise DiskError(f"{self.path} is not open")

    async def _set_aside(self, damage: Exception) -> None:
        try:
            with contextlib.suppress(sqlite3.Error, OSError):
                if self._database:
                    await self._database.replace(damage)
        finally:
            await self._close()

    async def remove(self) -> None:
        """Deletes the file, which a full disk still allows. Raises DiskError, as for a file that may not be ours."""
        async with self._turn:
            if not (self._database or self._reader):
                raise DiskError(f"{self.path} is not open")
            try:
                for suffix in _PARTS:
                    Path(f"{self.path}{suffix}").unlink(missing_ok=True)
                await self._close()
                await asyncio.to_thread(_sync_folder, self.path.parent)
            except OSError as error:
                raise DiskError(f"{self.path}: {describe(error)}") from None

    async def close(self) -> None:
        async with self._turn:
            await self._close()

    async def _close(self) -> None:
        self._close_reader()
        database, self._database = self._database, None
        if database:
            await asyncio.shield(database.close())  # or a caller that is cancelled would leave the file locked

    def _close_reader(self) -> None:
        if self._reader:
            self._reader.close()
            self._reader = None


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
