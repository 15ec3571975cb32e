"""Finds the local socket at the other end of a loopback TCP connection."""

from __future__ import annotations

import ipaddress
import socket
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

Address = tuple[str, int]

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ESTABLISHED = 1
_NO_COOKIE = b"\xff" * 8
_INET_DIAG_CGROUP_ID = 21
_FIRST_ATTRIBUTE = 88


@dataclass(frozen=True, slots=True)
class Peer:
    """A local client's socket."""

    uid: int
    inode: int
    cgroup_id: int | None = None
    """The id of the cgroup v2 in which the socket was created. Linux reports it from 5.8."""


def find_peer(client: Address, server: Address) -> Peer | None:
    """Returns the client's socket, or None unless a process on this machine holds it open.

    The kernel reports a closed socket as root's, so a client that sent a request and hung up must not count.
    """
    if not _unmapped(client[0]).is_loopback:
        return None
    return ask_kernel(client, server) or search_proc(client, server)


def _unmapped(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(host)
    return (address.ipv4_mapped if isinstance(address, ipaddress.IPv6Address) else None) or address


def ask_kernel(client: Address, server: Address) -> Peer | None:
    """Finds the socket by one sock_diag(7) lookup, however many sockets there are. Small kernels lack sock_diag."""
    source, target = _unmapped(client[0]), _unmapped(server[0])
    family = socket.AF_INET if source.version == 4 else socket.AF_INET6
    ends = struct.pack("!HH16s16s", client[1], server[1], source.packed, target.packed)
    query = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, 1 << _ESTABLISHED) + ends + bytes(4) + _NO_COOKIE
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(struct.pack("=IHHII", 16 + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 1, 0) + query)
            answer = kernel.recv(1024)
    except OSError:
        return None
    if struct.unpack_from("=H", answer, 4) != (_SOCK_DIAG_BY_FAMILY,):
        return None
    state, uid, inode = struct.unpack_from("=xB62xII", answer, 16)
    return Peer(uid, inode, _cgroup_id(answer)) if state == _ESTABLISHED and inode else None


def _cgroup_id(answer: bytes) -> int | None:
    offset = _FIRST_ATTRIBUTE
    while offset + 12 <= len(answer):
        length, kind, value = struct.unpack_from("=HHQ", answer, offset)
        if kind == _INET_DIAG_CGROUP_ID:
            return int(value)
        offset += max(4, (length + 3) & ~3)
    return None


def search_proc(client: Address, server: Address) -> Peer | None:
    for table, mapped in (("tcp", False), ("tcp6", True)):
        wanted = [_as_in_proc(client, mapped), _as_in_proc(server, mapped), f"{_ESTABLISHED:02X}"]
        try:
            with Path("/proc/self/net", table).open() as lines:
                for line in lines:
                    if wanted[0] in line and (columns := line.split())[1:4] == wanted and columns[9] != "0":
                        return Peer(int(columns[7]), int(columns[9]))
        except OSError:
            continue
    return None


def _as_in_proc(address: Address, mapped: bool) -> str:
    packed = _unmapped(address[0]).packed
    if mapped and len(packed) == 4:
        packed = bytes(10) + b"\xff\xff" + packed
    words = (int.from_bytes(packed[start : start + 4], sys.byteorder) for start in range(0, len(packed), 4))
    return "".join(f"{word:08X}" for word in words) + f":{address[1]:04X}"
