"""Keeps the leader's lifeline open: the connection whose end tells the coordinator that this process has died.

`coordinator.server.lifeline` has the rules. To close it is to give up the lease, so nothing here has a timeout.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from kubewire.errors import PEER_ERRORS
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Signal, TaskOwner, first_of, now
from poolapi.client import PoolClient
from poolapi.protocol import Fence
from yurthub.pool.coordinators import Coordinators

_RETRY_SECONDS = 0.1


async def keep_lifeline(coordinators: Coordinators, term: Callable[[], Fence | None], changed: Signal) -> None:
    """Holds a lifeline during each term. `changed` is notified when `term` has another result."""
    while True:
        await changed.until(term)
        fence, lifelines = term(), TaskOwner()
        assert fence
        try:
            await first_of(_follow(coordinators, fence, lifelines), changed.until(lambda: term() != fence))  # noqa: B023
        finally:
            await lifelines.close()


async def _follow(coordinators: Coordinators, fence: Fence, lifelines: TaskOwner) -> None:
    """Opens a lifeline whenever the last has ended, or the hub has moved to another coordinator of the same store.

    After a move the earlier one stays open, until its coordinator has seen the new one and ends it.
    """

    def can_hold() -> bool:
        view = coordinators.view
        return bool(view and view.streams and view.store == fence.store)

    changed = Signal(coordinators.changed)
    while True:
        await changed.until(can_hold)
        client, began = coordinators.client, now()
        held = lifelines.spawn(_hold(client, fence))
        held.add_done_callback(lambda _: changed.notify())
        await changed.until(lambda: held.done() or coordinators.client is not client)  # noqa: B023
        await asyncio.sleep(began + _RETRY_SECONDS - now())


async def _hold(client: PoolClient, fence: Fence) -> None:
    try:
        await client.hold_lifeline(fence)
    except PEER_ERRORS as error:
        log.debug("the lifeline has broken", error=str(error))
