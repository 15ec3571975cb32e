"""Keeps a daemon's memory use small, by loading less and by returning freed memory to the system."""

from __future__ import annotations

import asyncio
import ctypes
import gc
import importlib
import os
from pathlib import Path

from kubewire.limits import KIB, MIB

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
_TRIM_SECONDS = 2.0
_TRIM_AFTER_GROWTH = MIB
_COLLECT_SECONDS = 120.0
_libc = ctypes.CDLL(None)


def import_aiohttp_as_server() -> None:
    """Imports aiohttp without letting it load the machine's CAs for its client, which a hub never uses."""
    given = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    try:
        importlib.import_module("aiohttp")
    finally:
        if given is None:
            del os.environ["SSL_CERT_FILE"]
        else:
            os.environ["SSL_CERT_FILE"] = given


def settle() -> None:
    """Tunes the garbage collector and malloc for a daemon. Call it after the imports, and before the first thread."""
    # Imported modules are never freed, and scanning them would lengthen the pause of each full collection.
    gc.collect()
    gc.freeze()
    # Else glibc gives each thread a heap of its own, which `malloc_trim` shrinks only in part.
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def expect_many_tls_connections() -> None:
    """Keeps large blocks off the heap, at the cost of a few system calls for each.

    The event loop gives each TLS connection 256 KiB, and uses a page or two. On the heap, much of that block would be
    memory that an earlier one had used, and that then stays resident.
    """
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 128 * KIB)


def _resident() -> int:
    """Returns the resident memory in bytes, or 0 if it cannot be read, as when clients hold every file descriptor."""
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0


async def collect_cycles() -> None:
    """Runs a full garbage collection periodically.

    Python starts one by the count of new objects. A dead TLS connection is only a few objects, but holds 256 KiB.
    """
    while True:
        await asyncio.sleep(_COLLECT_SECONDS)
        gc.collect()


async def give_back() -> None:
    """Calls `malloc_trim` whenever the process has grown.

    Otherwise glibc keeps what a large list needed for a moment.
    """
    while hasattr(_libc, "malloc_trim") and os.path.exists("/proc/self/statm"):
        # Trim twice: by the second time, whatever caused the growth should have been freed.
        for _ in range(2):
            await asyncio.sleep(_TRIM_SECONDS)
            _libc.malloc_trim(0)
        settled = _resident()
        while _resident() < settled + _TRIM_AFTER_GROWTH:
            await asyncio.sleep(_TRIM_SECONDS)
    await asyncio.Future()
