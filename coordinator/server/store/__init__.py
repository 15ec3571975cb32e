"""The store's interface: the part of etcd's model that the coordinator needs.

Each transaction that changes something makes one new revision. Keys are text, in byte order.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Protocol


class StoreError(Exception):
    """The store cannot do its work, as on a full disk."""


class CompactedError(Exception):
    """A watch asked for revisions that are no longer kept."""


@dataclass(frozen=True, slots=True)
class Record:
    key: str
    value: bytes
    revision: int
    """That of its last change."""
    lease: int = 0


@dataclass(frozen=True, slots=True)
class Range:
    revision: int
    records: list[Record]


@dataclass(frozen=True, slots=True)
class HasValue:
    key: str
    value: bytes


@dataclass(frozen=True, slots=True)
class HasRevision:
    key: str
    revision: int
    """0 for a key that must not exist."""


@dataclass(frozen=True, slots=True)
class Put:
    key: str
    value: bytes
    lease: int = 0
    """The key is deleted when this lease ends."""


@dataclass(frozen=True, slots=True)
class Delete:
    start: str
    end: str | None = None
    """The first key that is kept; None to delete `start` alone."""


@dataclass(frozen=True, slots=True)
class Commit:
    revision: int
    changes: list[tuple[str, bytes | None]]
    """Each key's new value; None if it was deleted."""


Condition = HasValue | HasRevision
Operation = Put | Delete


def prefix_end(prefix: str) -> str:
    """The first key after all that begin with `prefix`."""
    return prefix[:-1] + chr(ord(prefix[-1]) + 1)


class Store(Protocol):
    @property
    def failure(self) -> str:
        """Why the store cannot be relied on just now; empty if it can."""

    async def get(self, key: str) -> Record | None: ...

    async def range(self, prefix: str) -> Range:
        """All keys under the prefix, at one revision."""

    async def transact(self, conditions: Sequence[Condition], operations: Sequence[Operation]) -> int | None:
        """The new revision, or 0 if nothing changed. None if a condition failed or a lease has ended."""

    def watch(self, after: int) -> AsyncIterator[Commit]:
        """Every commit after that revision, in order. Raises CompactedError."""

    async def compact(self, revision: int) -> None:
        """Forgets the commits up to and including this one."""

    async def grant(self, seconds: float) -> int:
        """A new lease."""

    async def keep_alive(self, lease: int) -> bool:
        """Starts the lease's time again; False if it has ended."""

    async def revoke(self, lease: int) -> None: ...

    async def close(self) -> None: ...
