"""Decides how much the store may hold, and what it drops."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import NamedTuple

SHARE_OF_FREE = 4


class Held(NamedTuple):
    """One file of the store."""

    digest: str
    size: int
    used_at: float


class Disk(NamedTuple):
    """A file system's size and available bytes, as kubelet measures them."""

    size: int
    available: int


def headroom(disk: Disk, used: int, min_free_percent: int) -> int:
    """Returns the most that the store could hold and leave that much of the disk free. `used` is what it holds."""
    return max(disk.available + used - disk.size * min_free_percent // 100, 0)


def capacity(disk: Disk, used: int, limit: int | None, min_free_percent: int) -> int:
    share = (disk.available + used) // SHARE_OF_FREE if limit is None else limit
    return min(share, headroom(disk, used, min_free_percent))


def victims(held: Iterable[Held], excess: int, in_use: Container[str]) -> list[Held]:
    """Chooses files that add up to `excess`, or all: first what no pod uses, and the longest unused first."""
    chosen = []
    for each in sorted(held, key=lambda each: (each.digest in in_use, each.used_at)):
        if excess <= 0:
            break
        chosen.append(each)
        excess -= each.size
    return chosen
