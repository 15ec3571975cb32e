"""Does the mirror's disk I/O and hashing in threads of its own, so that neither the loop nor the cache waits for it."""

from __future__ import annotations

import asyncio
import errno
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, TypeVar

from kubewire import limits

T = TypeVar("T")

PIECE = 512 * limits.KIB
_THREADS = ThreadPoolExecutor(4, "images")


def in_thread(work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(_THREADS, work, *arguments)


class OpenFile:
    """A file that threads use. It can be closed while one of them, whose caller was cancelled, still does."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        """Raises OSError."""
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND if create else os.O_RDONLY, 0o600)
        self._lock = threading.Lock()
        self.path, self.size = path, os.fstat(self._descriptor).st_size
        """Its path and size when it was opened."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def use(self, work: Callable[[int], T]) -> asyncio.Future[T]:
        """Calls `work` in a thread, with the file's descriptor. The result raises OSError."""

        def locked() -> T:
            with self._lock:
                if self._descriptor < 0:
                    raise OSError(errno.EBADF, "the file was closed")
                return work(self._descriptor)

        return in_thread(locked)

    def read(self, offset: int, size: int = PIECE) -> asyncio.Future[bytes]:
        return self.use(lambda descriptor: os.pread(descriptor, min(size, PIECE), offset))

    def close(self) -> None:
        """In a thread too, since closing a large file that was removed frees its blocks."""

        def locked() -> None:
            with self._lock:
                descriptor, self._descriptor = self._descriptor, -1
                if descriptor >= 0:
                    os.close(descriptor)

        _THREADS.submit(locked)
