"""Creates the interface with the pods' address, by rtnetlink(7) so that the node needs no `ip` command."""

from __future__ import annotations

import errno
import ipaddress
import os
import socket
import struct

_NEW_LINK, _NEW_ADDRESS = 16, 20
_REQUEST_AND_ACK, _EXCLUSIVE, _CREATE = 0x5, 0x200, 0x400
_LINK_NAME, _LINK_INFO, _INFO_KIND = 3, 18, 1
_ADDRESS, _LOCAL = 1, 2
_UP, _NO_DUPLICATE_CHECK = 0x1, 0x2


def is_local(address: str) -> bool:
    try:
        with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
            # A machine that allows binding to any address still cannot send from one that it lacks.
            probe.connect((address, 9))
    except OSError:
        return False
    return True


def ensure_address(name: str, address: str) -> None:
    """Creates the interface if need be, and gives it the address. Raises OSError.

    The interface stays when the hub exits, so that pods' connections wait for the next hub.
    """
    try:
        index = socket.if_nametoindex(name)
    except OSError:
        try:
            _make(name, b"dummy")
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
            _make(name, b"bridge")  # on a kernel with no dummy interfaces, an empty bridge holds an address as well
        index = socket.if_nametoindex(name)
    _ask(_NEW_LINK, 0, _link(index, _UP))
    packed = ipaddress.ip_address(address).packed
    about = struct.pack("=BBBBI", _family(address), 8 * len(packed), _NO_DUPLICATE_CHECK, 0, index)
    _ask(_NEW_ADDRESS, _CREATE | _EXCLUSIVE, about + _attribute(_LOCAL, packed) + _attribute(_ADDRESS, packed))


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _make(name: str, kind: bytes) -> None:
    about = _attribute(_LINK_NAME, name.encode() + b"\0") + _attribute(_LINK_INFO, _attribute(_INFO_KIND, kind))
    _ask(_NEW_LINK, _CREATE | _EXCLUSIVE, _link(0, 0) + about)


def _link(index: int, flags: int) -> bytes:
    return struct.pack("=BxHiII", socket.AF_UNSPEC, 0, index, flags, flags)


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _ask(kind: int, flags: int, body: bytes) -> None:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.settimeout(5)
        kernel.send(struct.pack("=IHHII", 16 + len(body), kind, _REQUEST_AND_ACK | flags, 1, 0) + body)
        (code,) = struct.unpack_from("=i", kernel.recv(4096), 16)
    if code not in (0, -errno.EEXIST):
        raise OSError(-code, os.strerror(-code))
