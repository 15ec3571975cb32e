"""Runs each write past the handlers that record it for use offline, or answer it while the cloud is away."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence

from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.client.messages import Response
from kubewire.errors import WireError
from kubewire.runtime.tasks import Owner
from kubewire.server.listener import Body
from yurthub.diskcache.cache import Cache
from yurthub.diskcache.keys import Key, Kind
from yurthub.request.context import Exchange
from yurthub.request.replies import Answer

_DISK_SECONDS = 2.0

TakeBody = Callable[[bytes, Encoding], Awaitable[None]]
"""Given the whole body of the cloud's reply, before the client has it. Raises WireError."""


class WriteHandler:
    """One kind of write that matters offline. Every handler is asked about every write, and ignores other kinds.

    To add one, subclass this and put it in the list in `daemon.py`.
    """

    def notice(self, exchange: Exchange) -> None:
        """Told of each request as it arrives, reads too."""

    def reads_body(self, exchange: Exchange) -> bool:
        """Whether the request's body must be read into `exchange.body` before it is sent."""
        return False

    async def record(self, exchange: Exchange, status: int) -> TakeBody | None:
        """The cloud has answered with that status. Returns what wants the reply's body, if anything does."""
        return None

    async def replay(self, exchange: Exchange) -> Answer | None:
        """The cloud cannot be reached. Returns the answer to give in its place; with None the write gets a 503."""
        return None


class WriteHandlers:
    """Asks each handler in turn, and has what they record on disk before the client learns that its write was made."""

    def __init__(self, cache: Cache, handlers: Sequence[WriteHandler]) -> None:
        self._cache, self._handlers = cache, handlers
        self._tasks = Owner()
        self._overdue: asyncio.Task[bool] | None = None

    async def notice(self, exchange: Exchange) -> None:
        """For each request as it arrives. Raises ApiError for a body that is wanted and too large."""
        self._cache.notice(exchange)
        for handler in self._handlers:
            handler.notice(exchange)
        if not exchange.api.reads and any(handler.reads_body(exchange) for handler in self._handlers):
            exchange.body = await Body(exchange.request, limits.REQUEST_BODY).whole()

    async def recording(self, exchange: Exchange, reply: Response) -> Callable[[bytes], Awaitable[None]] | None:
        """What to give the reply's whole body to. None if no handler wants it."""
        takers = [take for handler in self._handlers if (take := await handler.record(exchange, reply.status))]
        if not (takers and (encoding := Encoding.of(reply.header("content-type")))):
            return None

        async def record(body: bytes) -> None:
            for take in takers if body else ():
                with contextlib.suppress(WireError):
                    await take(body, encoding)
            if owner := self._cache.tokens.owner(exchange.caller):
                if exchange.caller.authorization or exchange.api.subresource == "token":
                    self._cache.tokens.keep()
                await self.save(owner, str(exchange.api.resource))

        return record

    async def replay(self, exchange: Exchange) -> Answer | None:
        await self._cache.settled()
        for handler in self._handlers:
            if answer := await handler.replay(exchange):
                return answer
        return None

    async def save(self, owner: str, resource: str) -> None:
        """Writes that owner's changes to that resource, if any is due. It never waits long for a bad disk."""
        store = self._cache.store

        def concerned(key: Key) -> bool:
            return key.kind is Kind.TOKENS or (key.owner, key.resource) == (owner, resource)

        if store.failing or (self._overdue and not self._overdue.done()) or not store.is_due(concerned):
            return
        saving = self._tasks.spawn(store.save(only=concerned))
        await asyncio.wait([saving], timeout=_DISK_SECONDS)
        if not saving.done():
            self._overdue = saving
