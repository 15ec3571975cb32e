"""What every list-and-watch shares: the one retry loop, and reading one watch's reply."""

from __future__ import annotations

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Protocol

from kubewire.api.negotiation import Encoding
from kubewire.client.messages import Response
from kubewire.client.retry_after import LONGEST_WAIT
from kubewire.codec.framing import Framer
from kubewire.errors import PEER_ERRORS, ApiError
from kubewire.runtime.tasks import Backoff, Pacer, Signal, now

OVERDUE_SECONDS = 60
"""How long a watch may outlive its timeoutSeconds before it counts as lost."""


def watch_timeout() -> int:
    """Returns a watch's timeoutSeconds. It is random, so that a site's watches are not all renewed together."""
    return random.randint(1800, 3600)


class RecoveringLink(Protocol):
    """A link that counts its returns from an outage, and notifies `changed` of each."""

    beats_after_failure: int
    changed: Signal


async def run_forever(
    attempt: Callable[[], Awaitable[None]],
    backoff: Backoff,
    *,
    went_well: Callable[[], bool] = lambda: True,
    steady_seconds: float = 1.0,
    link: RecoveringLink | None = None,
    until_ready: Callable[[], Awaitable[object]] | None = None,
    link_lost: Callable[[], bool] = lambda: False,
) -> None:
    """Repeats `attempt`, which lists if it must and then watches once.

    `attempt` must report its own errors before it raises them: PEER_ERRORS are caught here and not logged.

    An attempt that lasted over `steady_seconds` and `went_well` is repeated at once, and any other after a back-off. An
    error's Retry-After is honoured in both cases. The wait ends early when the `link` recovers from an outage, or
    when `link_lost`: `until_ready` then waits in its place.
    """
    while True:
        if until_ready:
            await until_ready()
        began, wait, recoveries = now(), 0.0, link.beats_after_failure if link else 0
        try:
            await attempt()
        except PEER_ERRORS as error:
            wait = min(error.retry_after, LONGEST_WAIT) if isinstance(error, ApiError) else 0
        if now() - began > steady_seconds and went_well():
            backoff.reset()
        else:
            wait = max(wait, backoff.delay())
        if link is None:
            await asyncio.sleep(wait)
        elif await link.changed.until(lambda: link.beats_after_failure != recoveries or link_lost(), wait):  # noqa: B023
            backoff.reset()


async def watch_frames(reply: Response, encoding: Encoding) -> AsyncIterator[list[bytes]]:
    """Yields a watch's events, still encoded, in the groups in which they arrive. Other tasks run between groups."""
    framer, pacer = Framer(encoding), Pacer()
    async for chunk in reply.plain_chunks():
        yield framer.feed(chunk)
        await pacer.breathe()
