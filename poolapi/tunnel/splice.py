"""Copies bytes both ways between two ends, each a tunnel's stream or a socket."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

from kubewire import limits
from kubewire.api.resources import parse_ip
from kubewire.errors import LinkError, describe
from kubewire.runtime.tasks import SingleFlight, first_of, now

_LINGER_SECONDS = 600.0
_READ_SIZE = 64 * limits.KIB
_RESOLVERS = ThreadPoolExecutor(64)
_LOOKUPS: SingleFlight[Sequence[Any]] = SingleFlight()


class End(Protocol):
    """One side of a splice. Its methods raise OSError or LinkError."""

    async def read(self) -> bytes: ...

    async def write(self, data: bytes) -> None: ...

    def write_eof(self) -> None: ...

    async def until_broken(self) -> None:
        """Returns once the end is known to have failed, although bytes may be left to read."""

    def close(self) -> None: ...


async def _addresses(host: str, port: int) -> Sequence[Any]:
    """Avoids uvloop's resolver, which takes even IP addresses through two threads that slow names can occupy."""
    look_up = partial(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
    if parse_ip(host):
        return look_up(flags=socket.AI_NUMERICHOST)

    async def in_a_thread() -> Sequence[Any]:
        return await asyncio.get_running_loop().run_in_executor(_RESOLVERS, look_up)

    return await _LOOKUPS.join((host, port), in_a_thread)


async def _connect(connection: socket.socket, address: Any) -> None:
    """As the loop's `sock_connect`, but without its resolver. Raises OSError."""
    loop, writable = asyncio.get_running_loop(), asyncio.Event()
    if (code := connection.connect_ex(address)) == errno.EINPROGRESS:
        loop.add_writer(connection, writable.set)
        try:
            await writable.wait()
        finally:
            loop.remove_writer(connection)
        code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    if code:
        raise OSError(code, os.strerror(code))


class SocketEnd:
    """A connected socket. asyncio's streams would drop what they have received as soon as a write fails."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self.socket, self._loop = connected, asyncio.get_running_loop()

    @classmethod
    async def connect(cls, host: str, port: int, seconds: float) -> SocketEnd:
        """Tries each of the host's addresses in turn, within `seconds` in all. Raises OSError."""
        failure = OSError()
        async with asyncio.timeout(seconds):
            found = await _addresses(host, port)
            for family, *_, address in found:
                with contextlib.ExitStack() as unless_connected:
                    try:
                        end = cls(unless_connected.enter_context(socket.socket(family)))
                        async with asyncio.timeout(seconds / len(found)):
                            await _connect(end.socket, address)
                        end.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        end.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
                            end.socket.setsockopt(socket.IPPROTO_TCP, option, 30)
                    except OSError as error:
                        failure = error
                    else:
                        unless_connected.pop_all()
                        return end
        raise failure

    async def read(self) -> bytes:
        return await self._loop.sock_recv(self.socket, _READ_SIZE)

    async def write(self, data: bytes) -> None:
        await self._loop.sock_sendall(self.socket, data)

    def write_eof(self) -> None:
        self.socket.shutdown(socket.SHUT_WR)

    async def until_broken(self) -> None:
        await asyncio.Future()  # only a read or a write shows that

    def close(self) -> None:
        self.socket.close()


def why_not_connected(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno and error.errno > 0 else describe(error)


async def splice(one: End, other: End) -> None:
    """Copies until both directions have ended, reading no faster than the other side takes it. Closes both ends.

    The end of one direction does not end the other, or the last bytes of a `kubectl cp` could be lost.
    """
    moved_at = now()
    half_ended, ended = asyncio.Event(), asyncio.Event()

    async def copy(source: End, target: End) -> None:
        nonlocal moved_at
        while True:
            data = await source.read()
            try:
                if not data:
                    target.write_eof()
                    break
                await target.write(data)
            except (OSError, LinkError):
                break
            moved_at = now()
            await asyncio.sleep(0)  # a socket that is always ready does not yield
        (ended if half_ended.is_set() else half_ended).set()
        await ended.wait()

    async def linger() -> None:
        await first_of(half_ended.wait(), one.until_broken(), other.until_broken())
        since = now()
        while (left := max(since, moved_at) + _LINGER_SECONDS - now()) > 0:
            await asyncio.sleep(left + 0.001)

    with contextlib.closing(one), contextlib.closing(other), contextlib.suppress(OSError, LinkError):
        await first_of(copy(one, other), copy(other, one), linger())
