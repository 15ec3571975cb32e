"""Provides clients that open a watch and then read nothing."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Mapping

_LEAST_BUFFER = 4096


@contextlib.asynccontextmanager
async def stalled_watch(port: int, target: str, headers: Mapping[str, str]) -> AsyncIterator[asyncio.StreamReader]:
    """Opens a watch on a local hub, and yields once the reply has begun. The body is unchunked, to be read later."""
    slow = socket.socket()
    slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _LEAST_BUFFER)
    slow.connect(("127.0.0.1", port))
    reader, writer = await asyncio.open_connection(sock=slow)
    try:
        lines = [f"GET {target} HTTP/1.0", "Host: hub", *map(": ".join, headers.items()), "", ""]
        writer.write("\r\n".join(lines).encode())
        if b" 200 " not in (head := await reader.readuntil(b"\r\n\r\n")):
            raise RuntimeError(f"the watch was refused: {head!r}")
        yield reader
    finally:
        writer.transport.abort()
