"""Reads processes' details from /proc. Searches yield to the event loop, so that requests are served meanwhile."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path

from kubewire.runtime.recent import remember
from kubewire.runtime.tasks import Pacer

_EXITING, _KERNEL_THREAD = 0x4, 0x200000
_REMEMBERED_PROCESSES = 16
_NEARBY_DESCRIPTORS = (1, 0, 2, 3, -1, 4, -2)


def root_filesystem(process: int | str) -> tuple[bytes, bytes] | None:
    """Returns the device and folder that are mounted as the process's `/`.

    A systemd unit's sandbox keeps the host's, and a container has its image's.
    """
    with contextlib.suppress(OSError), open(f"/proc/{process}/mountinfo", "rb") as mounts:
        for line in mounts:
            _, _, device, folder, mount_point, _ = line.split(b" ", 5)
            if mount_point == b"/":
                return device, folder
    return None


def sees_every_process() -> bool:
    """Whether /proc shows every process of the machine.

    It does not in a pid namespace, or where it hides other users' processes. Both hide kernel threads too, which is
    what is tested.
    """
    return bool((_flags(2) or 0) & _KERNEL_THREAD)


def is_running(pid: int) -> bool:
    """Whether the process is a program, and not a kernel thread, and has not begun to exit."""
    flags = _flags(pid)
    return flags is not None and not flags & (_KERNEL_THREAD | _EXITING)


async def in_own_network() -> AsyncIterator[int]:
    """Yields the pids in the hub's network namespace. It uses /proc/PID/net, which unlike `ns` any user may read."""
    own, pacer = os.stat("/proc/self/net/dev").st_ino, Pacer()
    for pid in _newest_first():
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{pid}/net/dev").st_ino == own:
                yield pid
        await pacer.breathe()


class SocketHolders:
    """Finds the process that has a socket open, among those that the hub may inspect.

    Clients reconnect often and get the lowest free descriptor, so the search starts near each recent client's last one.
    """

    def __init__(self) -> None:
        self._last_descriptors: dict[int, int] = {}
        """The descriptor at which each pid last had a socket, with the most recent pid last."""
        self._searching = asyncio.Lock()

    async def find(self, inode: int) -> int | None:
        link = f"socket:[{inode}]"
        if pid := self._look_nearby(link):
            return pid
        async with self._searching:
            return self._look_nearby(link) or await self._search(link)

    def _look_nearby(self, link: str) -> int | None:
        for pid, last in reversed(list(self._last_descriptors.items())):
            if any(self._holds(pid, last + step, link) for step in _NEARBY_DESCRIPTORS):
                return pid
        return None

    async def _search(self, link: str) -> int | None:
        pacer = Pacer()
        for pid in dict.fromkeys([*reversed(self._last_descriptors), *_newest_first()]):
            last = self._last_descriptors.get(pid, 0)
            for _, descriptor in sorted((abs(each - last), each) for each in _numbers_in(f"/proc/{pid}/fd")):
                if self._holds(pid, descriptor, link):
                    return pid
                await pacer.breathe()
            await pacer.breathe()
        return None

    def _holds(self, pid: int, descriptor: int, link: str) -> bool:
        try:
            if os.readlink(f"/proc/{pid}/fd/{descriptor}") != link:
                return False
        except OSError:
            return False
        remember(self._last_descriptors, pid, descriptor, _REMEMBERED_PROCESSES)
        return True


def _newest_first() -> list[int]:
    return sorted(_numbers_in("/proc"), reverse=True)


def _numbers_in(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError:
        return []


def _flags(pid: int) -> int | None:
    try:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()[6])
    except OSError:
        return None
