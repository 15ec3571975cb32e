"""Keeps a daemon running when a background task that it can do without has a bug."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Backoff, now


class Restarter:
    """Restarts a task that has crashed, after logging the exception and pausing.

    `problem` reports the crash until the task has run for a while.
    """

    def __init__(self, first_pause: float = 0.5, longest_pause: float = 30.0, steady_seconds: float = 60.0) -> None:
        self._pauses, self._steady_seconds = (first_pause, longest_pause), steady_seconds
        self._failures: dict[str, tuple[str, float]] = {}
        """By task: the type of its last exception, and until when that is reported."""

    @property
    def problem(self) -> str:
        return "; ".join(
            f"{name} failed with {error} and was restarted; the log has the cause"
            for name, (error, until) in self._failures.items()
            if now() < until
        )

    async def run(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        """Runs and restarts `work` until this call is cancelled. `work` is not meant to return."""
        backoff = Backoff(*self._pauses)
        while True:
            began = now()
            try:
                await work()
                raise RuntimeError("it returned")
            except Exception as error:
                if now() - began > self._steady_seconds:
                    backoff.reset()
                pause = backoff.delay()
                # Only the type, since anyone on the node can read the status and the text could quote a request.
                self._failures[name] = (type(error).__name__, now() + pause + self._steady_seconds)
                log.exception("a background task failed, and will be restarted", task=name)
            await asyncio.sleep(pause)
