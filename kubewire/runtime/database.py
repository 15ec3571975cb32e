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

from kubewire.errors import ConfigError, blaming, describe
from kubewire.runtime.files import sync_folder
from kubewire.runtime.logs import log

T = TypeVar("T")

_CACHE_KIB = 128  # the kernel caches the file already
SMALL_PAGES = 1024
"""For a file that gets small commits all day. Each writes a whole page for every row and index that it touches."""
_PARTS = ("", "-wal", "-shm")


class DiskError(Exception):
    """A database cannot be opened, read or written. The message names the file and the cause."""

    transient = False
    """Whether the disk is at fault and not the file, so that another try may work."""


def _is_disks_fault(error: Exception) -> bool:
    failing_disk = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)
    return failing_disk or isinstance(error, sqlite3.OperationalError)


def _is_damage(error: Exception) -> bool:
    """Whether the file is corrupt, as opposed to being on a full or read-only disk, where it may be sound."""
    return type(error) is sqlite3.DatabaseError


def _format(connection: sqlite3.Connection, version: int) -> int:
    """Returns the file's format number, or 0 if it has no tables yet. Raises ConfigError for another format."""
    (found,) = connection.execute("PRAGMA user_version").fetchone()
    if found not in (0, version):
        raise ConfigError(f"a newer release wrote it (format {found}; this one reads format {version})")
    return int(found)


def open_to_read(path: Path, version: int) -> sqlite3.Connection:
    """Opens the file read-only. Raises ConfigError.

    It writes nothing, so it works on a full or read-only disk, and while another process has the file open.
    """
    with blaming(path, OSError, sqlite3.Error, ConfigError):
        path.open("rb").close()  # SQLite does not say why it cannot open a file
        mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
        connection = sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True, check_same_thread=False)
        try:
            if not _format(connection, version):
                raise ConfigError("it is empty")
        except BaseException:
            connection.close()
            raise
    return connection


class Database:
    """An SQLite file of data that can be made again, on a disk that may be full, read-only or failing.

    A file that cannot be written is still read. A damaged one is set aside, and an empty one takes its place.
    Calls run on one thread, in the order in which they are made, and to their end even if the caller is cancelled.
    """

    def __init__(self, path: Path, tables: str, version: int, *, reopens: bool = True, page_size: int = 4096) -> None:
        """An owner that `reopens` calls `open` after a failure. For any other, a file in use is never set aside.

        `page_size` is for a new file.
        """
        self._page_size = page_size
        self.path, self._tables, self._version, self._reopens = path, tables, version, reopens
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="sqlite")
        self._connection: sqlite3.Connection | None = None
        self._lock: int | None = None
        self.writable = False
        self.on_replaced: Callable[[], None] = lambda: None
        """Called when a file that was in use has been set aside as damaged, and all that was in it is gone."""

    async def open(self) -> None:
        """Opens the file for writing, unless it is `writable` already.

        Raises DiskError, after which `run` may still be able to read.
        """
        await self._on_thread(self._open)

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Calls `work` with the connection on the database's thread, and returns its result. Raises DiskError."""
        loop = asyncio.get_running_loop()

        def attempt() -> T:
            if not self._connection:
                raise DiskError(f"{self.path} is not open")
            try:
                return work(self._connection)
            except (sqlite3.Error, OSError) as error:
                if self._reopens and _is_damage(error):
                    if self.writable:
                        with contextlib.suppress(sqlite3.Error, OSError):
                            self._set_aside(error)
                        loop.call_soon_threadsafe(self.on_replaced)
                    self._close()
                raise DiskError(f"{self.path}: {describe(error)}") from None

        return await self._on_thread(attempt)

    async def remove(self) -> None:
        """Deletes the file, which a full disk still allows.

        Raises DiskError, for example if the file is not open and so may be another process's.
        """

        def delete(_: sqlite3.Connection) -> None:
            for suffix in _PARTS:
                Path(f"{self.path}{suffix}").unlink(missing_ok=True)
            self._close()
            sync_folder(self.path.parent)

        await self.run(delete)

    async def close(self) -> None:
        await self._on_thread(self._close)

    async def _on_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.shield(asyncio.get_running_loop().run_in_executor(self._thread, work))

    def _open(self) -> None:
        if self.writable:
            return
        self._close()
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = os.open(f"{self.path}.lock", os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                self._connect()
            except sqlite3.DatabaseError as error:
                if not _is_damage(error):
                    raise
                self._set_aside(error)
                self._connect()
        except (OSError, sqlite3.Error, ConfigError) as error:
            cause = "another process is using it" if isinstance(error, BlockingIOError) else describe(error)
            failure = DiskError(f"{self.path.parent if self._lock is None else self.path}: {cause}")
            self._close()
            if _is_disks_fault(error):
                failure.transient = True
                with contextlib.suppress(ConfigError):
                    self._connection = open_to_read(self.path, self._version)
            raise failure from None
        self.writable = True

    def _connect(self) -> None:
        os.close(os.open(self.path, os.O_CREAT | os.O_RDWR, 0o600))
        connection = self._connection = sqlite3.connect(self.path, check_same_thread=False)
        connection.execute(f"PRAGMA page_size = {self._page_size}")
        connection.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        found = _format(connection, self._version)
        if connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("it fails SQLite's integrity check")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        if not found:
            connection.executescript(f"BEGIN; {self._tables}; PRAGMA user_version = {self._version}; COMMIT;")

    def _set_aside(self, damage: Exception) -> None:
        if self._connection:
            self._connection.close()
        log.error("a damaged file was set aside", file=f"{self.path}.damaged", error=str(damage))
        for suffix in _PARTS:
            if (part := Path(f"{self.path}{suffix}")).exists():
                part.replace(f"{self.path}.damaged{suffix}")

    def _close(self) -> None:
        if self._connection:
            self._connection.close()
        if self._lock is not None:
            os.close(self._lock)
        self._connection, self._lock, self.writable = None, None, False
