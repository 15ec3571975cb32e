"""Telling containers from the host."""

import contextlib
import os
import socket
from pathlib import PurePosixPath

import pytest

from yurthub.authz import processes
from yurthub.authz.cgroups import is_containers

ID, UID = "0123456789abcdef" * 4, "8a1c2b7e-52f0-4b0e-9d5c-0c6f1f3b9a11"
UNIT, STATIC_POD = "/system.slice/yurthub.service", f"/kubepods/burstable/pod{'f' * 32}/{'e' * 64}"


@pytest.mark.parametrize(
    ("own", "caller", "expected"),
    [
        (UNIT, "/system.slice/kubelet.service", False),
        (UNIT, "/podruntime.slice/kubelet.service", False),
        (UNIT, "/user.slice/user-0.slice/session-4.scope", False),
        (UNIT, f"/system.slice/run-r{ID[:32]}.service", False),
        (UNIT, f"/kubepods.slice/kubepods-pod{UID.replace('-', '_')}.slice/cri-containerd-{ID}.scope", True),
        (UNIT, f"/kubelet.slice/kubelet-kubepods.slice/crio-{ID}.scope/system.slice/kubelet.service", True),
        (UNIT, f"/kubepods/besteffort/pod{UID}/{ID}", True),
        (UNIT, f"/k8s.io/{ID}", True),
        (UNIT, f"/system.slice/docker-{ID}.scope", True),
        (UNIT, "/system.slice/containerd.service", True),
        (UNIT, UNIT, None),
        (UNIT, "/", None),
        (STATIC_POD, "/system.slice/kubelet.service", False),
        (STATIC_POD, f"/kubepods/burstable/pod{UID}", True),
        (STATIC_POD, STATIC_POD.replace("e" * 64, ID), True),
        (f"/docker/{ID}{UNIT}", f"/docker/{ID}/system.slice/kubelet.service", False),
        (f"/docker/{ID}{UNIT}", f"/docker/{ID}{STATIC_POD}", True),
    ],
)
def test_what_a_callers_cgroup_says(own, caller, expected):
    assert is_containers(PurePosixPath(caller), PurePosixPath(own)) is expected


async def test_a_clients_further_sockets_are_found_without_a_search_and_a_closed_one_is_not(monkeypatch):
    holders, listed, listdir = processes.SocketHolders(), [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder) or listdir(folder))
    with contextlib.ExitStack() as stack:
        searches = 0
        for _ in range(200):
            inode = os.fstat(stack.enter_context(socket.socket()).fileno()).st_ino
            listed.clear()
            assert await holders.find(inode) == os.getpid()
            searches += bool(listed)
        assert 1 <= searches < 20
    assert await holders.find(inode) is None
