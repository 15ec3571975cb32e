"""What the manager's controllers have in common."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from coordinator.manager.state import ClusterState
from kubewire.errors import ApiError, ConfigError, describe


class DeposedError(Exception):
    """This replica must stop writing: it has lost the Lease, or its informers are not live."""


def is_lost_race(error: Exception) -> bool:
    """Whether a write failed only because the object had changed or gone. The informer will bring the news."""
    return isinstance(error, ApiError) and error.reason in ("Conflict", "NotFound")


class Controller(ABC):
    """The base class of the controllers whose `reconcile` is given no key: each round finds its own work."""

    name: str

    def __init__(self, state: ClusterState, may_act: Callable[[], bool]) -> None:
        self._state, self._may_act = state, may_act
        self.failures: list[str] = []
        """The errors of the round under way."""
        self.due = math.inf
        """When the round under way wants the next one at the latest, by `time.time`."""

    @abstractmethod
    async def reconcile(self) -> None:
        """Runs one round. Raises DeposedError or one of PEER_ERRORS."""

    @contextmanager
    def _working_on(self, what: str) -> Iterator[None]:
        """Wraps the work on one object, and records its failure so that the others are not held up.

        Raises DeposedError if this replica may not act.
        """
        if not self._may_act():
            raise DeposedError
        try:
            yield
        except (ApiError, ConfigError) as error:
            if not is_lost_race(error):
                self.failures.append(f"{what}: {describe(error)}")
