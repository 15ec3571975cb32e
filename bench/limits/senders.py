"""Provides clients that send too much, never finish, or never read. They reach only this machine's loopback."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path

from bench.limits.trial import Refusal
from kubewire.limits import KIB, MIB
from kubewire.runtime.tasks import TaskOwner
from lab.relay import tcp_socket

CLOSED = "closed"
PIECE = b"a" * (64 * KIB)
_ENDLESS = 2048 * MIB
"""The size of an endless input. No program's memory cap is larger, so none could hold it all."""
_PATIENCE = 20.0
_AT_ONCE = 16

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Answer = Callable[[asyncio.StreamReader], Awaitable[str]]


def head(method: str, target: str, headers: Mapping[str, object] | None = None) -> bytes:
    lines = (f"{name}: {value}\r\n" for name, value in {"Host": "lab", **(headers or {})}.items())
    return f"{method} {target} HTTP/1.1\r\n{''.join(lines)}\r\n".encode()


def endless(start: bytes, piece: bytes = PIECE) -> Iterable[bytes]:
    return chain([start], repeat(piece, _ENDLESS // len(piece)))


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


async def status(reader: asyncio.StreamReader) -> str:
    line = await reader.readline()
    return line.split()[1].decode() if line else CLOSED


async def closing(reader: asyncio.StreamReader) -> str:
    while await reader.read(64 * KIB):
        pass
    return CLOSED


async def worst_of(count: int, send: Callable[[], Awaitable[Refusal]]) -> Refusal:
    """Runs `send` that many times at once. Returns all the different answers, and the longest time."""
    refusals = await asyncio.gather(*(send() for _ in range(count)))
    return Refusal(" or ".join(sorted({each.answer for each in refusals})), max(each.seconds for each in refusals))


@dataclass(frozen=True)
class Port:
    """Sends raw bytes to one port on loopback, and reports how the server refused them."""

    number: int
    tls: ssl.SSLContext | None = None
    narrow: bool = False
    """Whether to use small buffers and segments, as on a LAN. On loopback the kernel would buffer megabytes."""

    async def _connect(self) -> Streams:
        plain = tcp_socket()
        plain.setblocking(False)
        if self.narrow:
            plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * KIB)
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
        await asyncio.get_running_loop().sock_connect(plain, ("127.0.0.1", self.number))
        return await asyncio.open_connection(
            sock=plain, ssl=self.tls, server_hostname=self.tls and "127.0.0.1", limit=KIB
        )

    @contextlib.asynccontextmanager
    async def connection(self) -> AsyncIterator[Streams]:
        reader, writer = await self._connect()
        try:
            yield reader, writer
        finally:
            writer.transport.abort()

    async def send(self, pieces: Iterable[bytes], answer: Answer = status, limit: int = 0) -> Refusal:
        """Sends pieces until there is an answer. The time counts from when `limit` bytes had been written."""
        async with self.connection() as (reader, writer):
            passed_at, tasks = time.monotonic(), TaskOwner()

            async def write() -> None:
                nonlocal passed_at
                sent = 0
                with contextlib.suppress(OSError):
                    for piece in pieces:
                        if writer.is_closing():
                            return
                        passed_at = time.monotonic() if sent <= limit else passed_at
                        writer.write(piece)
                        sent += len(piece)
                        await writer.drain()
                        await asyncio.sleep(0)

            tasks.spawn(write())
            try:
                said = await asyncio.wait_for(answer(reader), _PATIENCE)
            except TimeoutError:
                said = "no answer"
            except OSError:
                said = CLOSED
            finally:
                await tasks.close()
            return Refusal(said, time.monotonic() - passed_at)

    async def fill(
        self, count: int, request: bytes, answer: Answer = status, accepted: str = "200", least: int = 0
    ) -> Refusal:
        """Opens connections and keeps them, until one is refused. At least `least`, or else 90%, must be accepted."""
        least, kept = least or count * 9 // 10, 0
        async with contextlib.AsyncExitStack() as stack:

            async def ask() -> Refusal:
                began = time.monotonic()
                try:
                    reader, writer = await stack.enter_async_context(self.connection())
                    writer.write(request)
                    return Refusal(await answer(reader), time.monotonic() - began)
                except OSError:
                    return Refusal(CLOSED, time.monotonic() - began)

            for opened in range(0, count + 1, _AT_ONCE):
                answers = await asyncio.gather(*(ask() for _ in range(min(_AT_ONCE, count + 1 - opened))))
                kept += sum(each.answer == accepted for each in answers)
                for each in answers:
                    if each.answer != accepted:
                        return each if kept >= least else each._replace(answer=f"{each.answer} after only {kept}")
            return Refusal(accepted, 0)

    async def hold_open(self, count: int, data: bytes = b"", pause: float = 0.0) -> Refusal:
        return await hold_open([self] * count, data, pause)


async def hold_open(ports: Sequence[Port], data: bytes, pause: float = 0.0) -> Refusal:
    """Opens a connection for each port, sends `data` on it and leaves it idle.

    Returns whether the server closed the oldest or the newest. The time counts from the last connection.
    """
    async with contextlib.AsyncExitStack() as stack:

        async def join(port: Port) -> asyncio.StreamWriter:
            _, writer = await stack.enter_async_context(port.connection())
            with contextlib.suppress(OSError):
                writer.write(data)
                await writer.drain()
            await asyncio.sleep(pause)
            return writer

        writers, step = [await join(ports[0])], 1 if pause or len(data) > MIB else _AT_ONCE
        for start in range(1, len(ports), step):
            writers += await asyncio.gather(*map(join, ports[start : start + step]))
        began = time.monotonic()
        while await _is_open(writers[0]) and await _is_open(writers[-1]) and time.monotonic() < began + 2:
            await asyncio.sleep(0.01)
        seconds = time.monotonic() - began
        await asyncio.sleep(0.5)
        closed = [name for name, each in (("oldest", writers[0]), ("newest", writers[-1])) if not await _is_open(each)]
        return Refusal(f"{' and '.join(closed) or 'none'} closed", seconds)


async def _is_open(writer: asyncio.StreamWriter) -> bool:
    """Returns whether the server's end is open. A client that does not read would never see the close."""
    if writer.is_closing():
        return False
    server, client = (f"0100007F:{writer.get_extra_info(each)[1]:04X}" for each in ("peername", "sockname"))
    # In a thread: with many sockets it is slow, and the bystander shares this loop.
    return f" {server} {client} 01 " in await asyncio.to_thread(Path("/proc/net/tcp").read_text)
