"""Defines what `aggregate`, `discover` and `sync-rules` have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from kubewire.client.apiclient import ApiClient
from kubewire.client.rest import Object
from kubewire.errors import PEER_ERRORS, ApiError
from kubewire.reflector.informer import Informer


class Job(ABC):
    """Reconciles a cluster with what its informers hold, one `step` at a time."""

    def __init__(self, informers: Mapping[str, Informer[Any]], clients: Sequence[ApiClient]) -> None:
        """The keys of `informers` are public: they are the `view` label of the metrics."""
        self.informers, self.clients = informers, clients
        self.problems: list[str] = []
        """What the last step found wrong."""
        self.notes: list[str] = []
        """What the operator may want to know, though it may be as they meant it."""
        self.blocked = False
        """Whether a problem kept the last step from doing its work."""
        self.writes: Counter[str] = Counter()
        self.may_write: Callable[[], bool] = lambda: False
        """Returns False in a dry run, and on a standby that does not hold the Lease."""
        self.wake: Callable[[], None] = lambda: None

    @property
    def live(self) -> bool:
        return all(each.live for each in self.informers.values())

    @abstractmethod
    async def step(self) -> float | None:
        """Acts on what the informers hold. Returns the seconds until the next step is due if nothing changes, or None.

        It may raise one of PEER_ERRORS, and a daemon then tries it again.
        """

    @abstractmethod
    def status(self) -> dict[str, Any]:
        """Returns what the job has decided and why, as JSON."""

    @abstractmethod
    def report(self) -> list[Sequence[object]]:
        """Returns the status as a table with a heading row."""

    @abstractmethod
    def states(self) -> Counter[str]:
        """Counts the labels or rules of the status by their state."""

    def background(self) -> list[Coroutine[Any, Any, None]]:
        """Returns work to run beside the steps for as long as the daemon runs."""
        return []

    @property
    def unfinished(self) -> bool:
        """Whether a run with --once should wait for the next step that is due."""
        return False

    async def write(self, client: ApiClient, method: str, path: str, body: object, **options: Any) -> Object:
        try:
            reply = await client.call(method, path, body, **options)
        except PEER_ERRORS as error:
            self.writes["stale" if is_stale(error) else "failed"] += 1
            raise
        self.writes["done"] += 1
        return reply


def is_stale(error: Exception) -> bool:
    """Returns whether a write met a conflict. That is no fault: the informer will bring the other writer's change."""
    return isinstance(error, ApiError) and error.code == 409
