"""Runs each write past the handlers that record it for use offline, or answer it while the cloud is away."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence

from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.client.messages import Response
from kubewire.errors import WireError
from kubewire.runtime.tasks import TaskOwner
from kubewire.server.listener import Body
from yurthub.diskcache.cache import DiskCache
from yurthub.diskcache.keys import Key, Kind
from yurthub.request.context import RequestContext
from yurthub.request.replies import PendingReply

_DISK_SECONDS = 2.0

TakeBody = Callable[[bytes, Encoding], Awaitable[None]]
"""Given the whole body of the cloud's reply, before the client has it. Raises WireError."""


class WriteHandler:
    """One kind of write that matters offline. Every handler is asked about every write, and ignores other kinds.

    To add one, subclass this and put it in the list in `daemon.py`.
    """

    def notice(self, context: RequestContext) -> None:
        """Told of each request as it arrives, reads too."""

    def reads_body(self, context: RequestContext) -> bool:
        """Whether the request's body must be read into `exchange.body` before it is sent."""
        return False

    async def record(self, context: RequestContext, status: int) -> TakeBody | None:
        """The cloud has answered with that status. Returns what wants the reply's body, if anything does."""
        return None

    async def replay(self, context: RequestContext) -> PendingReply | None:
        """The cloud cannot be reached. Returns the answer to give in its place; with None the write gets a 503."""
        return None


class WriteHandlers:
    """Asks each handler in turn, and has what they record on disk before the client learns that its write was made."""

    def __init__(self, cache: DiskCache, handlers: Sequence[WriteHandler]) -> None:
        self._cache, self._handlers = cache, handlers
        self._tasks = TaskOwner()
        self._overdue: asyncio.Task[bool] | None = None

    async def notice(self, context: RequestContext) -> None:
        """For each request as it arrives. Raises ApiError for a body that is wanted and too large."""
        self._cache.notice(context)
        for handler in self._handlers:
            handler.notice(context)
        if not context.info.reads and any(handler.reads_body(context) for handler in self._handlers):
            context.body = await Body(context.request, limits.REQUEST_BODY).whole()

    async def recording(self, context: RequestContext, reply: Response) -> Callable[[bytes], Awaitable[None]] | None:
        """What to give the reply's whole body to. None if no handler wants it."""
        takers = [take for handler in self._handlers if (take := await handler.record(context, reply.status))]
        if not (takers and (encoding := Encoding.of(reply.header("content-type")))):
            return None

        async def record(body: bytes) -> None:
            for take in takers if body else ():
                with contextlib.suppress(WireError):
                    await take(body, encoding)
            if owner := self._cache.tokens.owner(context.caller):
                if context.caller.authorization or context.info.subresource == "token":
                    self._cache.tokens.keep()
                await self.save(owner, str(context.info.resource))

        return record

    async def replay(self, context: RequestContext) -> PendingReply | None:
        await self._cache.settled()
        for handler in self._handlers:
            if answer := await handler.replay(context):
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
