"""The base class of the controllers that have work for each pool or each node."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from itertools import islice

from coordinator.manager.controller import DeposedError, is_lost_race
from coordinator.manager.state import ClusterState
from coordinator.manager.work_queue import WorkQueue
from kubewire.errors import PEER_ERRORS, ConfigError, describe
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Backoff, Pacer, Signal, first_of

RESYNC_SECONDS = 600.0
_GATHER_SECONDS = 0.05
_PAUSE_AFTER_FAILURE = 0.1  # so that thousands of keys that all fail do not flood the apiserver
_MOST_SHOWN = 10


class KeyedController(ABC):
    """Syncs the keys that its informers' handlers queue, and all keys every RESYNC_SECONDS.

    It has at most `workers` requests under way, however many keys wait, so it cannot crowd out another controller.
    """

    name: str
    kind: str
    """What a key names, for errors."""
    workers = 1

    def __init__(self, state: ClusterState, may_act: Callable[[], bool]) -> None:
        self._state, self._may_act = state, may_act
        self._queue = WorkQueue()
        self._wake = Signal(self._queue.changed, state.changed)
        self._failures: dict[str, str] = {}
        self._backoffs: dict[str, Backoff] = {}

    @abstractmethod
    def _keys(self) -> Iterable[str]:
        """Returns every key that could have work."""

    @abstractmethod
    async def _sync(self, key: str) -> None:
        """Writes what differs for one key. Raises DeposedError, ConfigError or one of PEER_ERRORS."""

    def _shared_inputs(self) -> object:
        """Returns what all keys depend on. When it changes, all are synced."""
        return self._state.settings

    @property
    def problems(self) -> list[str]:
        return [f"{self.kind} {key}: {why}" for key, why in islice(self._failures.items(), _MOST_SHOWN)]

    async def run(self) -> None:
        await first_of(self._resync(), *(self._work() for _ in range(self.workers)))

    def _check_may_act(self) -> None:
        """Call it before a write that follows another request. Raises DeposedError."""
        if not self._may_act():
            raise DeposedError

    def _sync_in(self, key: str, seconds: float) -> None:
        if seconds < RESYNC_SECONDS:
            self._queue.add_after(key, seconds)

    async def _resync(self) -> None:
        """Also runs on a standby, whose queue therefore holds every key when it takes over."""
        while True:
            seen = self._shared_inputs()
            self._queue.replace([*self._keys(), *self._backoffs])
            await self._state.changed.until(lambda: self._shared_inputs() != seen, RESYNC_SECONDS)  # noqa: B023

    async def _work(self) -> None:
        pacer = Pacer()
        while True:
            await self._wake.until(lambda: self._queue.peek() and self._may_act())
            await asyncio.sleep(_GATHER_SECONDS)
            while self._may_act() and (key := self._queue.take()):
                try:
                    await self._attempt(key)
                finally:
                    self._queue.done(key)
                await pacer.breathe()

    async def _attempt(self, key: str) -> None:
        try:
            await self._sync(key)
        except DeposedError:
            self._queue.add(key)
        except (ConfigError, *PEER_ERRORS) as error:
            self._queue.add_after(key, self._backoffs.setdefault(key, Backoff(0.5, 15)).delay())
            if not is_lost_race(error):
                if self._failures.get(key) != (why := describe(error)) and len(self._failures) < _MOST_SHOWN:
                    log.warning("a controller has failed", controller=self.name, error=f"{self.kind} {key}: {why}")
                self._failures[key] = why
                await asyncio.sleep(_PAUSE_AFTER_FAILURE)
        else:
            self._failures.pop(key, None)
            self._backoffs.pop(key, None)
