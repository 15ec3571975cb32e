"""Ends the term of a leader whose process has died, without waiting for its lease to run out.

The leader keeps one silent request open, its *lifeline*. It has no timeout at either end.

| The lifeline | Because | The term |
|---|---|---|
| is closed by the leader's end, and no other follows | The kernel has closed a dead process's sockets | Ends |
| is closed, and another follows, at any coordinator of the store | A proxy in between has closed it | Goes on |
| is reset | A firewall has done that, and may not have told the leader | Goes on |
| stays open | The leader is well, or frozen, or its machine has lost power | Goes on |

A term that goes on still needs its renewals. One that is ended by mistake is fenced out like any other.
"""

from __future__ import annotations

import asyncio
import contextlib

from coordinator.server.replica import Replica
from coordinator.server.store import StoreError
from coordinator.server.writer import FencedWriter
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Signal, TaskOwner
from kubewire.server import web
from kubewire.server.connection import connection_of
from poolapi.protocol import Fence

GRACE_SECONDS = 1.25
"""The time that a living leader has to open another lifeline. TCP repeats a lost SYN after 1 s."""
_GRACE_STEPS = 25


class Lifelines:
    """Holds the leader's lifeline. The store names the latest, so that coordinators on one etcd agree."""

    def __init__(self, replica: Replica, writer: FencedWriter, tasks: TaskOwner) -> None:
        self._replica, self._writer, self._tasks = replica, writer, tasks
        self._changed, self._closed = Signal(replica.advanced), False

    def close(self) -> None:
        self._closed = True
        self._changed.notify()

    async def hold(self, request: web.BaseRequest, node: str, fence: Fence) -> web.StreamResponse:
        """Keeps the reply open until the term ends, or a later lifeline takes this one's place."""
        lifeline, reply = await self._writer.name_lifeline(node, fence), web.StreamResponse()
        try:
            await reply.prepare(request)
            await self._changed.until(lambda: self._closed or self._replica.lifeline != lifeline)
        except asyncio.CancelledError:
            if connection_of(request).ended_without_error and not self._closed:
                self._tasks.spawn(self._end_term(node, fence, lifeline))
            raise
        return reply

    async def _end_term(self, node: str, fence: Fence, lifeline: bytes) -> None:
        # In steps, so that time in which this process could not have heard the leader does not count.
        for _ in range(_GRACE_STEPS):
            await asyncio.sleep(GRACE_SECONDS / _GRACE_STEPS)
        with contextlib.suppress(StoreError):  # the lease then runs out
            if await self._writer.depose(node, fence, lifeline):
                log.info("the leader's process has gone, so its term is over", node=node)
