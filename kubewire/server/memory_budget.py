"""One bound on the memory that all clients together can tie up by being slow, idle or large."""

from __future__ import annotations

import asyncio
import gc
import time
from collections import OrderedDict
from collections.abc import Callable

from kubewire import limits
from kubewire.runtime.logs import log

_WARN_SECONDS = 10.0
_LARGE = limits.MIB
_UNWIND_SECONDS = 0.01

CloseClient = Callable[[], object]
"""A function that closes a client's connection. It is also the key by which the budget knows that client."""


class ClientMemoryBudget:
    """Adds up the memory that clients hold and, over the limit, closes those that have held some for longest.

    To refuse the newest instead would let a few clients lock out the rest.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.size = limit, 0
        self._held: dict[CloseClient, int] = {}
        self._others: OrderedDict[CloseClient, None] = OrderedDict()
        self._resting: OrderedDict[CloseClient, int] = OrderedDict()
        self._resting_size = 0
        self._dismissed, self._quiet_until, self._uncollected = 0, 0.0, 0

    def hold(self, client: CloseClient, size: int, *, resting: bool = False) -> None:
        """Sets how many bytes a client holds, and closes clients if the total is over the limit.

        The client keeps its place in the order of closing. Clients that are `resting` between two requests are spared
        while together they hold under half of the limit: to connect again, they would have to queue behind the very
        flood that they made room for.
        """
        self._resting_size += size * resting - self._resting.pop(client, 0)
        if resting:
            self._resting[client] = size
            self._others.pop(client, None)
        else:
            self._others[client] = None
        self._take_off(self._held.get(client, 0) - size)
        self._held[client] = size
        while self.size > self.limit:
            dismiss = next(iter(self._resting if self._resting_size > self.limit // 2 else self._others))
            self.release(dismiss)
            self._note_dismissal()
            dismiss()

    def release(self, client: CloseClient) -> None:
        self._others.pop(client, None)
        self._resting_size -= self._resting.pop(client, 0)
        self._take_off(self._held.pop(client, 0))

    def _take_off(self, size: int) -> None:
        self.size -= size
        if size >= _LARGE:
            # A request that failed leaves its buffers in a cycle, and Python collects by count, not by size.
            self._uncollected += size
            if self._uncollected > self.limit // 2:
                self._uncollected = 0
                asyncio.get_running_loop().call_later(_UNWIND_SECONDS, gc.collect)

    def _note_dismissal(self) -> None:
        self._dismissed += 1
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _WARN_SECONDS
            log.warning(
                "slow and idle clients hold too much memory; closing the oldest",
                limit=self.limit,
                closed_so_far=self._dismissed,
            )


CLIENT_MEMORY = ClientMemoryBudget(limits.CLIENT_MEMORY)
"""The one budget that all of this process's ports share."""
