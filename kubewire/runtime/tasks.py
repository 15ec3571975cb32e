"""Owned tasks, and ways for them to wait on each other."""

from __future__ import annotations

import asyncio
import random
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable, Iterable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from kubewire.runtime.logs import log

T = TypeVar("T")


class TaskOwner:
    """Owns background tasks, so that none is garbage-collected, fails without being logged or outlives `close`."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.get_running_loop().create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def close(self) -> None:
        while tasks := list(self._tasks):
            self.cancel()
            await asyncio.wait(tasks)


class SingleFlight(Generic[T]):
    """Lets concurrent callers with the same key share one attempt, like Go's `singleflight.Group`.

    The attempt goes on even if a caller is cancelled.
    """

    def __init__(self) -> None:
        self._flights: dict[Hashable, asyncio.Task[T]] = {}

    async def join(self, key: Hashable, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        flight = self._flights.get(key)
        if flight is None or flight.done():
            flight = self._flights[key] = asyncio.get_running_loop().create_task(start())
            flight.add_done_callback(lambda done: self._landed(key, done))
        return await asyncio.shield(flight)

    def _landed(self, key: Hashable, flight: asyncio.Task[T]) -> None:
        if self._flights.get(key) is flight:
            del self._flights[key]
        if not flight.cancelled():
            flight.exception()  # its callers have it; if all of them left, nobody needs it

    def cancel(self) -> None:
        for flight in self._flights.values():
            flight.cancel()

    async def close(self) -> None:
        self.cancel()
        await asyncio.gather(*self._flights.values(), return_exceptions=True)


class Signal:
    """Wakes the tasks that are waiting on it, like a condition variable's broadcast.

    A notification is not remembered, so a waiter must check its condition first. `until` does that.
    """

    _followers: WeakSet[Signal] | None = None

    def __init__(self, *sources: Signal, on_notify: Callable[[], None] | None = None) -> None:
        """The signal also fires whenever one of `sources` does, so one wait can cover all that a condition reads."""
        self._on_notify = on_notify
        self._waiters: set[asyncio.Future[None]] = set()
        self._count = 0
        self.follow(*sources)

    def follow(self, *sources: Signal) -> None:
        for source in sources:
            source._followers = source._followers or WeakSet()
            source._followers.add(self)

    def next(self, timeout: float | None = None) -> Coroutine[Any, Any, bool]:
        """As `wait`, but counts notifications from this call on, and not from when the result is first awaited.

        Use it with `first_of`, which begins to wait only a turn of the event loop later.
        """
        count = self._count
        return self.until(lambda: self._count != count, timeout)

    def notify(self) -> None:
        self._count += 1
        if self._on_notify:
            self._on_notify()
        for follower in self._followers or ():
            follower.notify()
        if waiters := self._waiters:
            self._waiters = set()
            for waiter in waiters:
                _wake(waiter)

    async def wait(self, timeout: float | None = None) -> None:
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        self._waiters.add(waiter)
        # uvloop's timers count in milliseconds; a shorter one would fire at once and spin its caller.
        timer = None if timeout is None else loop.call_later(max(timeout, 0.001), _wake, waiter)
        try:
            await waiter
        finally:
            self._waiters.discard(waiter)
            if timer:
                timer.cancel()

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Waits until the condition is true. Returns False if the timeout passes first."""
        deadline = None if timeout is None else now() + timeout
        while not condition():
            if deadline is not None and now() >= deadline:
                return False
            await self.wait(None if deadline is None else deadline - now())
        return True


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


def now() -> float:
    """Returns the event loop's monotonic time in seconds. An edge machine's wall clock is often wrong."""
    return asyncio.get_running_loop().time()


async def first_of(*work: Coroutine[Any, Any, Any]) -> None:
    """Runs the coroutines until one ends, cancels the rest, and raises what that one raised."""
    tasks = [asyncio.get_running_loop().create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


class Pacer:
    """Lets a long loop yield to the event loop every few milliseconds, so that other requests are served.

    Await `breathe` in each iteration.
    """

    _SLICE = 0.005

    def __init__(self) -> None:
        self._clock = asyncio.get_running_loop().time  # looking up the loop costs a system call
        self._until = self._clock() + self._SLICE

    @property
    def due(self) -> bool:
        return self._clock() >= self._until

    async def breathe(self) -> None:
        if self.due:
            await asyncio.sleep(0)
            self._until = self._clock() + self._SLICE


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Yields the items, and lets other tasks run every few milliseconds."""
    pacer = Pacer()
    for item in items:
        yield item
        await pacer.breathe()


async def do_nothing(*_: object) -> None:
    """The default for an optional callback that is awaited."""


class Backoff:
    """Delays that double up to a ceiling, jittered so that a site's hubs do not retry in step."""

    def __init__(self, first: float, ceiling: float) -> None:
        self._first = self._next = first
        self.ceiling = ceiling

    def reset(self) -> None:
        self._next = self._first

    def delay(self) -> float:
        delay = min(self._next, self.ceiling)
        self._next = 2 * delay
        return delay * random.uniform(0.75, 1.25)
