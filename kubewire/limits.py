"""Bounds on what a peer may send, lowered where they would not fit into memory. docs/reference.md states each one."""

import contextlib
import os
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Capacity(NamedTuple):
    """How many bytes of memory this process may use."""

    size: int
    counts_untouched: bool = False
    """Whether the limit also counts memory that is allocated but never written to, as an rlimit does."""


def find_capacity(root: Path = Path("/")) -> Capacity:
    """The least of the machine's memory, the limits of this cgroup and those above it, and the rlimits."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    rlimits = (resource.getrlimit(each)[0] for each in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
    allocated = (Capacity(size, counts_untouched=True) for size in rlimits if size > 0)
    return min([Capacity(machine), *map(Capacity, _cgroup_limits(root)), *allocated])


def _cgroup_limits(root: Path) -> Iterator[int]:
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="replace").splitlines()
    except OSError:
        return
    for line in memberships:
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "memory" not in controllers.split(","):
            continue
        own, name = Path(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # not mounted, or "max"
                yield int((root / "sys/fs/cgroup" / controllers / group / name).read_text())


KIB = 1024
MIB = 1024 * KIB
MEMORY, _COUNTS_UNTOUCHED = find_capacity()

REQUEST_LINE = 64 * KIB
HEADER_FIELD = 32 * KIB
HEADER_COUNT = 100
HEADERS_TOTAL = 128 * KIB
REQUEST_BODY = 3 * MIB  # the apiserver's own
SELECTOR = 16 * KIB
WATCH_EVENT = 16 * MIB
LIST_BODY = min(1024 * MIB, MEMORY // 8)  # a list is held several times over while it is decoded
HISTORY = 16 * MIB
DOCUMENT = 1 * MIB
DOCUMENT_DEPTH = 32

CLIENT_MEMORY = MEMORY // 4
"""The bytes that slow and idle clients may hold together. `kubewire.server.memory_budget` enforces it."""
CONNECTION = 16 * KIB
TLS_CONNECTION = (352 if _COUNTS_UNTOUCHED else 96) * KIB  # the loop allocates 256 KiB to read into


def tls_connections(most: int) -> int:
    """Returns a limit on TLS connections: `most`, or fewer if they would not fit into half of the memory."""
    return min(most, MEMORY // 2 // TLS_CONNECTION)
