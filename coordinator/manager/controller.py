"""What the manager's controllers have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from coordinator.manager.state import ClusterState
from kubewire.errors import ApiError, ConfigError, describe


class DeposedError(Exception):
    """This replica may act no longer."""


class Controller(ABC):
    name: str

    def __init__(self, state: ClusterState, may_act: Callable[[], bool]) -> None:
        self._state, self._may_act = state, may_act
        self.failures: list[str] = []
        """Of the round under way."""

    @abstractmethod
    async def reconcile(self) -> None:
        """Raises DeposedError or one of PEER_ERRORS."""

    @contextmanager
    def _working_on(self, what: str) -> Iterator[None]:
        """One object's trouble does not hold up the others."""
        if not self._may_act():
            raise DeposedError
        try:
            yield
        except (ApiError, ConfigError) as error:
            # After a race that was lost, the informer's next event starts another round.
            if not (isinstance(error, ApiError) and error.reason in ("Conflict", "NotFound")):
                self.failures.append(f"{what}: {describe(error)}")
