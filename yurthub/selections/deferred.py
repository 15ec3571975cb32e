"""The reply to a watch that has been allowed, while its initial state is still being listed."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable

from kubewire.client.messages import Headers, Response
from kubewire.codec.encoding import error_event
from kubewire.errors import ApiError, LinkError, WireError
from yurthub.diskcache.watch_recorder import InitialEvents
from yurthub.selections.reader import Reader

Outcome = Response | LinkError


class DeferredReply(Response):
    """Has its headers at once, as the apiserver's reply would: on a slow link a list outlasts a client's patience.

    Its body is that of the reply which `opening` gives, be it a `Reader` or the apiserver's own.
    """

    def __init__(self, headers: Headers, opening: asyncio.Task[Outcome], finishes_alone: Callable[[], bool]) -> None:
        """`finishes_alone` says, when the client leaves, whether `opening` should go on all the same."""
        super().__init__(200, headers)
        self._opening, self._finishes_alone = opening, finishes_alone
        self._chunks = self._body()

    async def initial_events(self) -> InitialEvents | None:
        outcome = await asyncio.shield(self._opening)
        return await outcome.initial_events() if isinstance(outcome, Reader) else None

    def close(self) -> None:
        if self._opening.done():
            _discard(self._opening)
            return
        self._opening.add_done_callback(_discard)
        if not self._finishes_alone():
            self._opening.cancel()

    async def _read(self) -> bytes:
        return await anext(self._chunks, b"")

    async def _body(self) -> AsyncIterator[bytes]:
        if isinstance(outcome := await asyncio.shield(self._opening), LinkError):
            raise outcome
        try:
            await outcome.successful()
        except ApiError as error:
            yield error_event(error, self.encoding)
            return
        if outcome.encoding is not self.encoding:
            raise WireError("a watch has changed its encoding")
        async for chunk in outcome.plain_chunks():
            yield chunk


def _discard(opening: asyncio.Task[Outcome]) -> None:
    if not (opening.cancelled() or opening.exception()) and isinstance(reply := opening.result(), Response):
        reply.close()
