"""What the daemon is made of. `daemon.py` lists the components; the management port shows what they report."""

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
    """One part of the running hub. Each overrides only what it has."""

    essential = False
    """If one of its loops fails, the hub exits and its supervisor restarts it. Other loops are restarted in place."""

    async def start(self) -> None:
        """Finishes before the next component is made. Raises ConfigError."""

    async def close(self) -> None:
        """Called in reverse order, after all loops have been cancelled, and also if `start` has failed."""

    def loops(self) -> Loops:
        """Background work that never returns, by a name for the log. It begins once every component has started."""
        return {}

    def status(self) -> dict[str, Any]:
        """Its top-level fields in /v1/status, which `yurthub status -o json` prints. Two can add to the same object."""
        return {}

    def problems(self) -> Iterable[str]:
        """Each makes the hub degraded. Empty strings are ignored."""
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
