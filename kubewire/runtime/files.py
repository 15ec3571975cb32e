"""File helpers: writes that survive a power cut, and a file in memory for what must never reach a disk."""

from __future__ import annotations

import os
from pathlib import Path

_CLOSE_ON_EXEC = 1


def replace_file(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Replaces a file atomically: a power cut leaves the old content or the new. Raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".new")
    partial.unlink(missing_ok=True)
    with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def file_in_memory(name: str) -> int:
    """Creates an anonymous file in memory (a memfd), and returns its descriptor. Raises OSError."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    import ctypes  # conda-forge's Python, which the bundle has, is built for a glibc that lacked it

    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(os.fsencode(name), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def stamp(path: Path) -> tuple[int, int, int] | None:
    """Returns a value that changes whenever the file is written or replaced, or None if the file cannot be found."""
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_ctime_ns, found.st_size
