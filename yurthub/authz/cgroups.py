"""Reads the cgroup v2 hierarchy, to tell in which cgroup a socket was created."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
from pathlib import Path, PurePosixPath

from kubewire.runtime.tasks import Pacer

ROOT = PurePosixPath("/")
_MOUNTS = ("/sys/fs/cgroup", "/sys/fs/cgroup/unified")
# kubelet's cgroups, a container's id, and the runtimes' own units, where containers stay that are given no cgroup.
_OF_CONTAINERS = re.compile(r"kubepods|\bpod[0-9a-f]{8}|^k8s\.io$|[0-9a-f]{64}|^(containerd|crio|docker)\.service$")


def cgroup_of(process: int | str) -> PurePosixPath | None:
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{process}/cgroup").read_bytes().splitlines():
            if line.startswith(b"0::"):
                return PurePosixPath(os.fsdecode(line[3:]))
    return None


def is_containers(cgroup: PurePosixPath, own: PurePosixPath) -> bool | None:
    """Whether the cgroup belongs to a container.

    Returns None for the hub's `own` cgroup and its ancestors, including the root, since any process can be left there.
    The prefix that the two paths share is ignored, since a whole node can run in a container.
    """
    names = cgroup.relative_to(os.path.commonpath([cgroup, own])).parts
    return any(map(_OF_CONTAINERS.search, names)) if names else None


class CgroupPaths:
    """Finds a cgroup's path by its id, which is its folder's inode. The kernel never gives an id out twice."""

    def __init__(self) -> None:
        self._mount = next((each for each in _MOUNTS if os.path.exists(f"{each}/cgroup.controllers")), None)
        self._paths: dict[int, str] = {}
        self._walking = asyncio.Lock()

    async def find(self, cgroup_id: int | None) -> PurePosixPath | None:
        """Returns the cgroup's path, or None if it has been removed or is not visible to the hub."""
        if cgroup_id is None or not self._mount:
            return None
        if cgroup_id not in self._paths:
            async with self._walking:
                if cgroup_id not in self._paths:
                    self._paths = await _walk(self._mount)
        path = self._paths.get(cgroup_id)
        return None if path is None else ROOT / path


async def _walk(mount: str) -> dict[int, str]:
    found, pacer = {}, Pacer()
    for folder, _, _ in os.walk(mount):
        with contextlib.suppress(OSError):
            found[os.stat(folder).st_ino] = folder.removeprefix(mount)
        await pacer.breathe()
    return found
