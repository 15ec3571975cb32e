"""Simulates the link between a site and the cloud."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import ssl
import struct
from collections.abc import Callable

from kubewire.runtime.tasks import TaskOwner, first_of, now
from lab.processes import free_port

_DOWN, _UP = 0, 1
_MOST_IN_FLIGHT = 1024
_SEND_RST = struct.pack("ii", 1, 0)
_InFlight = asyncio.Queue[tuple[float, bytes]]
"""Pieces of data on their way, each with the time at which it arrives."""
Network = Callable[[], socket.socket]
"""Makes a TCP socket in some network namespace."""
Tap = Callable[[bool, bytes], None]
"""Receives each piece of one connection as it is counted, with True if the piece goes up to the target."""


def tcp_socket() -> socket.socket:
    # asyncio turns off Nagle's algorithm only where the protocol is named.
    return socket.socket(proto=socket.IPPROTO_TCP)


class Relay:
    """Relays TCP to a port on loopback and counts the bytes. It can be cut, stalled, delayed and throttled."""

    def __init__(
        self,
        target_port: int,
        tls: ssl.SSLContext | None = None,
        *,
        port: int = 0,
        far: Network = tcp_socket,
        wire: Relay | None = None,
    ) -> None:
        """With `tls`, the relay terminates TLS itself. The target is on the loopback of `far`.

        With `wire`, it is a second port over that relay's link, whose rate and delay it shares.
        """
        self.target_port, self._tls = target_port, tls
        self.port = port or free_port()
        self._near: Network | None = tcp_socket
        self._far, self._is_cut = far, True
        self.connections = 0
        """How many connections have been made in all."""
        self._carried = [0, 0]
        self._free_at = [0.0, 0.0]
        self._wire = wire or self
        self._bytes_per_second: float | None = None
        self.round_trip = 0.0
        """The round trip in seconds. Each piece is delayed by half of it, without holding up the pieces behind it."""
        self.tap: Callable[[], Tap] = lambda: lambda _up, _data: None
        """Makes the tap for each new connection."""
        self._flowing = asyncio.Event()
        self._listener: asyncio.Server | None = None
        self._open: set[asyncio.StreamWriter] = set()
        self._tasks = TaskOwner()

    @property
    def url(self) -> str:
        return f"https://127.0.0.1:{self.port}"

    @property
    def bytes(self) -> int:
        """The TCP payload so far in both directions, TLS included."""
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

    async def reset(self, *, abruptly: bool = False) -> None:
        """Closes every connection as a proxy would, or `abruptly` as a firewall does. New ones are taken as before."""
        for writer in self._open if abruptly else ():
            if not writer.is_closing():
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _SEND_RST)
        await self._tasks.close()

    async def move(self, near: Network | None) -> None:
        """Ends every connection and listens in the network `near`, or nowhere. A cut, stall or throttle goes on."""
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
        """Limits each direction to this rate, which all connections share."""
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
            if self._wire.round_trip:
                await asyncio.sleep(self._wire.round_trip)  # TCP's handshake
            far_reader, far_writer = await self._dial()
            tap = self.tap()
            self._open |= {near_writer, far_writer}
            try:
                await first_of(
                    self._pump(far_reader, near_writer, _DOWN, tap), self._pump(near_reader, far_writer, _UP, tap)
                )
            finally:
                self._open -= {near_writer, far_writer}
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

    async def _pump(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, direction: int, tap: Tap) -> None:
        in_flight: _InFlight = asyncio.Queue(_MOST_IN_FLIGHT)
        await first_of(self._launch(reader, in_flight, direction), self._land(in_flight, writer, direction, tap))

    async def _launch(self, reader: asyncio.StreamReader, in_flight: _InFlight, direction: int) -> None:
        data = b"-"
        while data:
            try:
                data = await reader.read(4096 if self._wire._bytes_per_second else 256 * 1024)
            except OSError:
                data = b""  # what was sent before a reset still arrives
            if rate := self._wire._bytes_per_second:
                self._wire._free_at[direction] = max(self._wire._free_at[direction], now()) + len(data) / rate
                await asyncio.sleep(self._wire._free_at[direction] - now())
            await in_flight.put((now() + self._wire.round_trip / 2, data))
            if not (self._wire.round_trip and self._flowing.is_set()):
                await in_flight.join()  # the link then holds nothing, and a reader that stops holds back the sender
        await asyncio.Future()

    async def _land(self, in_flight: _InFlight, writer: asyncio.StreamWriter, direction: int, tap: Tap) -> None:
        while True:
            due, data = await in_flight.get()
            if (left := due - now()) > 0:
                await asyncio.sleep(left)
            await self._flowing.wait()
            if not data:
                return
            self._carried[direction] += len(data)
            tap(direction == _UP, data)
            writer.write(data)
            await writer.drain()
            in_flight.task_done()
