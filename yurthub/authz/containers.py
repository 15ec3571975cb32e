"""Detects whether a local client runs in a container.

By user and address alone, a `hostNetwork` pod looks just like the host.
"""

from __future__ import annotations

from pathlib import PurePosixPath

from yurthub.authz import cgroups, processes
from yurthub.authz.peers import Peer


class ContainerDetector:
    """Tells containers' sockets from the host's, by the first of three kinds of evidence that is available.

    1. The socket's cgroup. It needs no privilege, and decides on any systemd host with cgroup v2 or the hybrid layout.
    2. The root filesystem of the process that holds the socket, if the hub may look into that process.
    3. That no container is running which could have made the socket.

    A hub that runs in a container counts that one as the host, since whoever is in it can read the hub's keys.
    """

    def __init__(self) -> None:
        self._cgroups, self._holders = cgroups.CgroupPaths(), processes.SocketHolders()
        self._own_cgroup = cgroups.cgroup_of("self") or cgroups.ROOT
        self._host_roots = {processes.root_filesystem(each) for each in ("self", 1)} - {None}

    async def is_in_container(self, peer: Peer) -> bool | None:
        """Whether the socket belongs to a container. None if that cannot be determined."""
        cgroup = await self._cgroups.find(peer.cgroup_id)
        if cgroup and (verdict := cgroups.is_containers(cgroup, self._own_cgroup)) is not None:
            return verdict
        if holder := await self._holders.find(peer.inode):
            return self._is_container(holder)
        return None if await self._may_have_container(cgroup) else False

    def _is_container(self, pid: int) -> bool:
        return processes.root_filesystem(pid) not in self._host_roots

    async def _may_have_container(self, cgroup: PurePosixPath | None) -> bool:
        if not processes.sees_every_process():
            return True
        # Before Linux 5.15, the use of cgroup v1's net_cls puts every socket into the root cgroup.
        anywhere = cgroup in (None, cgroups.ROOT)
        async for pid in processes.in_own_network():
            if (anywhere or cgroups.cgroup_of(pid) == cgroup) and self._is_container(pid) and processes.is_running(pid):
                return True
        return False
