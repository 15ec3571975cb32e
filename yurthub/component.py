"""The interface of the daemon's components. `daemon.py` lists them, and the management port shows their reports."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from typing import Any, TypeVar

from kubewire.runtime.metrics import Metric
from kubewire.runtime.program import EssentialTasks
from kubewire.runtime.restarts import Restarter

Loops = dict[str, Callable[[], Awaitable[None]]]
C = TypeVar("C", bound="Component")


class Component:
    """One part of the running hub, with its life cycle and its reports. A subclass overrides only what it needs."""

    essential = False
    """If true, a failed loop makes the hub exit, so that its supervisor restarts it.

    Otherwise the failed loop is restarted in place.
    """

    async def start(self) -> None:
        """Sets the component up. It finishes before the next component is created. Raises ConfigError."""

    async def close(self) -> None:
        """Releases the component's resources.

        Components are closed in reverse order, after all loops have been cancelled. It is also called if `start`
        failed.
        """

    def loops(self) -> Loops:
        """Returns the background loops, keyed by a name for the log.

        A loop never returns. The loops begin once every component has started.
        """
        return {}

    def status(self) -> dict[str, Any]:
        """Returns this component's top-level fields in /v1/status, which `yurthub status -o json` prints.

        If two components return the same field, their objects are merged.
        """
        return {}

    def problems(self) -> Iterable[str]:
        """Returns a sentence for each current problem.

        Any problem makes the hub degraded. Empty strings are ignored.
        """
        return ()

    def metrics(self) -> Iterable[Metric]:
        return ()


class Components(AsyncExitStack):
    """The components that have been started, in order. Closing it closes them in reverse."""

    def __init__(self) -> None:
        super().__init__()
        self._all: list[Component] = []
        self._restarter = Restarter()
        self.running = False

    async def start(self, component: C) -> C:
        self.push_async_callback(component.close)
        await component.start()
        self._all.append(component)
        return component

    def run_loops(self, essentials: EssentialTasks) -> None:
        async def run_once(loop: Callable[[], Awaitable[None]]) -> None:
            await loop()

        self.push_async_callback(essentials.close)
        for component in self._all:
            for name, loop in component.loops().items():
                essentials.start(run_once(loop) if component.essential else self._restarter.run(name, loop))
        self.running = True
        self.callback(setattr, self, "running", False)

    def status(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for component in self._all:
            for name, value in component.status().items():
                found[name] = found[name] | value if name in found else value
        return found

    def problems(self) -> list[str]:
        found = [problem for component in self._all for problem in component.problems()]
        return list(filter(None, [*found, self._restarter.problem]))

    def metrics(self) -> list[Metric]:
        return [metric for component in self._all for metric in component.metrics()]
