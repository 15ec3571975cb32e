"""Notices a full disk before a write fails. A hub with nothing new to save would otherwise pass as healthy."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from kubewire.limits import KIB, MIB
from yurthub.component import Component

_FULL = 4 * MIB  # SQLite's log alone can take this


def why_full(folder: Path, usage: os.statvfs_result) -> str:
    """Returns a sentence if the folder's disk is full, and otherwise ""."""
    if (free := usage.f_bavail * usage.f_frsize) < _FULL:
        return f"the disk of {folder} is full: it has {free // KIB} KiB left"
    return f"the disk of {folder} is full: it has no inodes left" if usage.f_files and not usage.f_favail else ""


class DiskSpace(Component):
    """Has a problem for each full disk that holds one of the hub's folders."""

    def __init__(self, *folders: Path) -> None:
        self._folders = folders

    def problems(self) -> Iterator[str]:
        seen = set()
        for folder in self._folders:
            with contextlib.suppress(OSError):  # whoever needs a missing folder reports that
                if (device := folder.stat().st_dev) not in seen:
                    seen.add(device)
                    yield why_full(folder, os.statvfs(folder))
