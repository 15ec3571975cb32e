"""How much memory this process may use. Limits that would not fit into it are lowered."""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Capacity(NamedTuple):
    size: int
    counts_untouched: bool = False
    """An rlimit also counts what is allocated and never written to."""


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
