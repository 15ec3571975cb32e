"""A TLS port whose unfinished handshakes count towards the memory budget."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import Callable
from typing import Any

from kubewire import limits
from kubewire.runtime.tasks import TaskOwner
from kubewire.server.memory_budget import CLIENT_MEMORY

BACKLOG = 1024
_ACCEPTS_A_TURN = 16
_RETRY_SECONDS = 0.1

Accept = Callable[[asyncio.StreamReader, asyncio.StreamWriter], None]


class TlsPort:
    """Accepts TLS connections, and runs each handshake as a task that the memory budget can cancel.

    The event loop's own server cannot end a handshake early.
    """

    def __init__(self, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext, seconds: float = 60.0) -> None:
        """`seconds` is how long a handshake may take."""
        self._protocol, self._tls, self._seconds = protocol, tls, seconds
        self._loop, self._tasks = asyncio.get_running_loop(), TaskOwner()
        self._listeners: list[socket.socket] = []
        self._handshakes: set[asyncio.Task[None]] = set()

    @classmethod
    def of_streams(cls, accept: Accept, tls: ssl.SSLContext, seconds: float, limit: int = 64 * limits.KIB) -> TlsPort:
        """Makes a port that calls `accept` with each connection's reader and writer, as `asyncio.start_server` does."""
        return cls(lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader(limit), accept), tls, seconds)

    async def open(self, **where: Any) -> TlsPort:
        """Starts listening. Takes `host` and `port`, or `sock`, as the loop's `create_server` does. Raises OSError."""
        binder = await self._loop.create_server(asyncio.Protocol, start_serving=False, **where)
        try:
            for bound in binder.sockets:
                self._listeners.append(listener := socket.socket(fileno=os.dup(bound.fileno())))
                listener.setblocking(False)
                listener.listen(BACKLOG)
                self._attend(listener)
        except OSError:
            self.close()
            raise
        finally:
            binder.close()
        return self

    def close(self) -> None:
        """Stops listening, and cancels unfinished handshakes. Established connections stay open."""
        while self._listeners:
            self._loop.remove_reader((listener := self._listeners.pop()).fileno())
            listener.close()
        for each in self._handshakes:
            each.cancel()

    def _attend(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            self._loop.add_reader(listener.fileno(), self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_ACCEPTS_A_TURN):
            try:
                connection, _ = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # no descriptor is left, and the socket would stay readable
                self._loop.remove_reader(listener.fileno())
                self._loop.call_later(_RETRY_SECONDS, self._attend, listener)
                return
            self._begin(connection)

    def _begin(self, connection: socket.socket) -> None:
        handed_over = False

        async def shake_hands() -> None:
            nonlocal handed_over
            handed_over = True
            with contextlib.suppress(OSError):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await self._loop.connect_accepted_socket(
                    self._protocol, connection, ssl=self._tls, ssl_handshake_timeout=self._seconds
                )

        def end(task: asyncio.Task[None]) -> None:
            CLIENT_MEMORY.release(task.cancel)
            self._handshakes.discard(task)
            if not handed_over:
                connection.close()

        self._handshakes.add(handshake := self._tasks.spawn(shake_hands()))
        handshake.add_done_callback(end)
        CLIENT_MEMORY.hold(handshake.cancel, limits.TLS_CONNECTION)
