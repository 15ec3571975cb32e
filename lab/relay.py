"""The thin link: a TCP relay that counts bytes, and can be cut, stalled, delayed and throttled."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import ssl
import time
from collections.abc import Callable

from kubewire.tasks import Owner, first_of
from lab.processes import free_port

_DOWN, _UP = 0, 1
Network = Callable[[], socket.socket]
"""Makes a TCP socket in some network namespace."""


def tcp_socket() -> socket.socket:
    # asyncio turns off Nagle's algorithm only where the protocol is named.
    return socket.socket(proto=socket.IPPROTO_TCP)


class Relay:
    def __init__(
        self, target_port: int, tls: ssl.SSLContext | None = None, *, port: int = 0, far: Network = tcp_socket
    ) -> None:
        """With `tls`, it ends TLS itself. The target is on the loopback of `far`."""
        self.target_port, self._tls = target_port, tls
        self.port = port or free_port()
        self._near: Network | None = tcp_socket
        self._far, self._is_cut = far, True
        self.connections = 0
        """How many have been made in all."""
        self._carried = [0, 0]
        self._free_at = [0.0, 0.0]
        self._bytes_per_second: float | None = None
        self.round_trip = 0.0
        """Seconds. Each piece waits for the one before it, so this is only for a link that carries little."""
        self._flowing = asyncio.Event()
        self._listener: asyncio.Server | None = None
        self._tasks = Owner()

    @property
    def url(self) -> str:
        return f"https://127.0.0.1:{self.port}"

    @property
    def bytes(self) -> int:
        """TCP payload in both directions, TLS included."""
        return sum(self._carried)

    @property
    def bytes_up(self) -> int:
        return self._carried[_UP]

    async def restore(self) -> None:
        """Starts the link, or ends a cut, a stall or a throttle."""
        self._bytes_per_second = None
        self._flowing.set()
        self._is_cut = False
        await self._listen()

    async def cut(self) -> None:
        """Resets every connection and refuses new ones."""
        self._is_cut = True
        await self._hang_up()

    async def move(self, near: Network | None) -> None:
        """Ends every connection and listens there, or nowhere. A cut, a stall or a throttle goes on."""
        self._near = near
        await self._hang_up()
        await self._listen()

    async def _listen(self) -> None:
        if self._near and not self._is_cut and not self._listener:
            listening = self._near()
            listening.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listening.bind(("127.0.0.1", self.port))
            self._listener = await asyncio.start_server(self._accept, sock=listening, backlog=1024, ssl=self._tls)

    async def _hang_up(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None
        await self._tasks.close()

    def stall(self) -> None:
        """Carries nothing and closes nothing, as a link does that drops every packet."""
        self._flowing.clear()

    def throttle(self, bits_per_second: float) -> None:
        """Each direction gets this rate, shared by all connections."""
        self._bytes_per_second = bits_per_second / 8

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if not self._listener:
            writer.transport.abort()
            return
        self.connections += 1
        self._tasks.spawn(self._carry(reader, writer)).add_done_callback(
            lambda task: writer.transport.abort() if task.cancelled() else writer.close()
        )

    async def _carry(self, near_reader: asyncio.StreamReader, near_writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            await self._flowing.wait()
            far_reader, far_writer = await self._dial()
            try:
                await first_of(self._pump(far_reader, near_writer, _DOWN), self._pump(near_reader, far_writer, _UP))
            finally:
                far_writer.close()

    async def _dial(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        far = self._far()
        try:
            far.setblocking(False)
            await asyncio.get_running_loop().sock_connect(far, ("127.0.0.1", self.target_port))
        except BaseException:
            far.close()
            raise
        return await asyncio.open_connection(sock=far)

    async def _pump(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, direction: int) -> None:
        while True:
            data = await reader.read(4096 if self._bytes_per_second else 256 * 1024)
            if rate := self._bytes_per_second:
                self._free_at[direction] = max(self._free_at[direction], time.monotonic()) + len(data) / rate
                await asyncio.sleep(self._free_at[direction] - time.monotonic())
            if self.round_trip:
                await asyncio.sleep(self.round_trip / 2)
            await self._flowing.wait()
            if not data:
                return
            self._carried[direction] += len(data)
            writer.write(data)
            await writer.drain()
