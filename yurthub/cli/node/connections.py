"""Reads from /proc where a container's TCP connections lead."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

Address = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]
_LISTENING = "0A"


class Socket(NamedTuple):
    """One row of /proc/net/tcp."""

    local: Address
    remote: Address
    listens: bool
    name: str
    """What /proc/PID/fd calls it."""


def _address(written: str) -> Address:
    host, _, port = written.partition(":")
    words = [int(host[at : at + 8], 16) for at in range(0, len(host), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return getattr(address, "ipv4_mapped", None) or address, int(port, 16)


def sockets(process: int | str = "self") -> Iterator[Socket]:
    """Yields the TCP sockets of that process's network namespace, including those that closed in the last minute."""
    for table in ("tcp", "tcp6"):
        rows = []
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            rows = Path("/proc", str(process), "net", table).read_text().splitlines()[1:]
        for row in map(str.split, rows):
            yield Socket(_address(row[1]), _address(row[2]), row[3] == _LISTENING, f"socket:[{row[9]}]")


def processes() -> list[int]:
    return [int(each) for each in os.listdir("/proc") if each.isdigit()]


def _link(*parts: object) -> str:
    try:
        return os.readlink(Path("/proc", *map(str, parts)))
    except OSError:
        return ""


def open_files(pid: int) -> set[str]:
    try:
        return {_link(pid, "fd", each) for each in os.listdir(f"/proc/{pid}/fd")}
    except OSError:
        return set()


def peers_of(pid: int) -> set[Address]:
    """Returns where the container with that first process has connections to. In a pod's network, that is the pod's."""
    found = list(sockets(pid))
    if _link(pid, "ns", "net") == _link("self", "ns", "net"):
        mounts = _link(pid, "ns", "mnt")
        own = {name for each in processes() if _link(each, "ns", "mnt") == mounts for name in open_files(each)}
        found = [each for each in found if each.name in own]
    return {each.remote for each in found}
