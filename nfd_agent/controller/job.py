"""What `aggregate`, `discover` and `sync-rules` have in common."""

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
    def __init__(self, informers: Mapping[str, Informer[Any]], clients: Sequence[ApiClient]) -> None:
        """The views' names are public, in metrics."""
        self.informers, self.clients = informers, clients
        self.problems: list[str] = []
        """What the last step found wrong."""
        self.blocked = False
        """Whether one of them kept the step from doing its work."""
        self.writes: Counter[str] = Counter()
        self.may_write: Callable[[], bool] = lambda: False
        """False in a dry run, and on a standby."""
        self.wake: Callable[[], None] = lambda: None

    @property
    def live(self) -> bool:
        return all(each.live for each in self.informers.values())

    @abstractmethod
    async def step(self) -> float | None:
        """Acts on what the informers hold. Returns the seconds until it is due again even if nothing changes.

        Raises one of PEER_ERRORS, and is then tried again.
        """

    @abstractmethod
    def status(self) -> dict[str, Any]:
        """What it has decided, and why."""

    @abstractmethod
    def report(self) -> list[Sequence[object]]:
        """The status as a table with a heading."""

    @abstractmethod
    def states(self) -> Counter[str]:
        """How many of the things in its status are in each state."""

    def background(self) -> list[Coroutine[Any, Any, None]]:
        """Work that runs beside the steps for as long as a daemon does."""
        return []

    @property
    def unfinished(self) -> bool:
        """Whether a single run should wait for the step that is due."""
        return False

    async def write(
        self, client: ApiClient, method: str, path: str, body: Object, *, query: dict[str, str] | None = None
    ) -> Object:
        try:
            reply = await client.call(method, path, body, query=query)
        except PEER_ERRORS as error:
            self.writes["stale" if is_stale(error) else "failed"] += 1
            raise
        self.writes["done"] += 1
        return reply


def is_stale(error: Exception) -> bool:
    """Whether a write lost to another, whose event is on its way. That is no fault."""
    return isinstance(error, ApiError) and error.code == 409
