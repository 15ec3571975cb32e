"""Passes each write to the handlers that record it for use offline, or answer it while the cloud is unreachable."""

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
from yurthub.component import Component
from yurthub.diskcache.cache import DiskCache
from yurthub.diskcache.keys import Key, Kind
from yurthub.request.context import RequestContext
from yurthub.request.replies import PendingReply

_DISK_SECONDS = 2.0

TakeBody = Callable[[bytes, Encoding], Awaitable[None]]
"""A callback that gets the whole body of the cloud's reply, before the client does. Raises WireError."""


class WriteHandler:
    """Handles one kind of write that matters offline. Every handler sees every write, and must ignore other kinds.

    To add one, subclass this and put it in the list in `daemon.py`.
    """

    def notice(self, context: RequestContext) -> None:
        """Called for each request as it arrives, including reads."""

    def reads_body(self, context: RequestContext) -> bool:
        """Whether the request's body must be read into `context.body` before the request is sent."""
        return False

    async def record(self, context: RequestContext, status: int) -> TakeBody | None:
        """Called when the cloud has answered with `status`. Returns a callback for the reply's body, or None."""
        return None

    def recorded(self, context: RequestContext) -> None:
        """Called before the client gets the reply, once what was recorded has been saved, or has failed to be."""

    async def replay(self, context: RequestContext) -> PendingReply | None:
        """Called when the cloud cannot be reached.

        Returns the answer to give instead; with None the write gets a 503.
        """
        return None


class WriteHandlers(Component):
    """Calls each `WriteHandler` in turn, and saves what they record before the client gets the write's reply."""

    def __init__(self, cache: DiskCache, handlers: Sequence[WriteHandler]) -> None:
        self._cache, self._handlers = cache, handlers
        self._tasks = TaskOwner()
        self._overdue: asyncio.Task[bool] | None = None

    async def close(self) -> None:
        if self._overdue:
            await self._overdue
        await self._tasks.close()

    async def notice(self, context: RequestContext) -> None:
        """Tells the cache and the handlers of a new request, and reads its body if a handler needs it.

        Raises ApiError if that body is too large.
        """
        self._cache.notice(context)
        for handler in self._handlers:
            handler.notice(context)
        if not context.info.reads and any(handler.reads_body(context) for handler in self._handlers):
            context.body = await Body(context.request, limits.REQUEST_BODY).whole()

    async def recording(self, context: RequestContext, reply: Response) -> Callable[[bytes], Awaitable[None]] | None:
        """Returns a callback that records the reply's whole body, or None if no handler wants it."""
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
                for handler in self._handlers:
                    handler.recorded(context)

        return record

    async def replay(self, context: RequestContext) -> PendingReply | None:
        await self._cache.settled()
        for handler in self._handlers:
            if answer := await handler.replay(context):
                return answer
        return None

    async def save(self, owner: str, resource: str) -> None:
        """Saves that owner's changes to that resource, if any are due. It never waits long for a bad disk."""
        store = self._cache.store

        def concerned(key: Key) -> bool:
            return key.kind is Kind.TOKENS or (key.owner, key.resource) == (owner, resource)

        if store.failing or (self._overdue and not self._overdue.done()) or not store.is_due(concerned):
            return
        saving = self._tasks.spawn(store.save(only=concerned))
        await asyncio.wait([saving], timeout=_DISK_SECONDS)
        if not saving.done():
            self._overdue = saving
