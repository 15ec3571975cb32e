"""The coordinator's key-value store. This module is its interface: the part of etcd's model that is needed.

`Store` has transactions, a watch and leases. Each transaction that changes something makes one new revision. Keys are
text, in byte order. There are two implementations:

- `embedded` keeps the data in SQLite, for a single coordinator.
- `etcd` keeps it in an etcd that several coordinators can share. `etcd_gateway` is its HTTP client.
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
    """One key with its value, like etcd's `KeyValue`."""

    key: str
    value: bytes
    revision: int
    """The revision of the key's last change: etcd's mod_revision."""
    lease: int = 0


@dataclass(frozen=True, slots=True)
class Range:
    """The records under a prefix, and the revision at which they were read."""

    revision: int
    records: list[Record]


@dataclass(frozen=True, slots=True)
class HasValue:
    """A transaction's condition: the key exists and has this value."""

    key: str
    value: bytes


@dataclass(frozen=True, slots=True)
class HasRevision:
    """A transaction's condition: the key was last changed at this revision."""

    key: str
    revision: int
    """0 for a key that must not exist."""


@dataclass(frozen=True, slots=True)
class Put:
    """A transaction's operation: sets a key's value."""

    key: str
    value: bytes
    lease: int = 0
    """The key is deleted when this lease ends."""
    can_wait: bool = False
    """Whether a crash may bring back the key's earlier value, which spares the embedded store a write to the disk."""


@dataclass(frozen=True, slots=True)
class Delete:
    """A transaction's operation: deletes one key, or a range of keys."""

    start: str
    end: str | None = None
    """The first key that is kept; None to delete `start` alone."""


@dataclass(frozen=True, slots=True)
class Commit:
    """The changes of one transaction, as a watch delivers them."""

    revision: int
    changes: list[tuple[str, bytes | None]]
    """Each key's new value; None if it was deleted."""


Condition = HasValue | HasRevision
Operation = Put | Delete


def prefix_end(prefix: str) -> str:
    """The first key after all that begin with `prefix`."""
    return prefix[:-1] + chr(ord(prefix[-1]) + 1)


class Store(Protocol):
    """The operations that the coordinator needs of its store. Each means what it does in etcd."""

    @property
    def failure(self) -> str:
        """Why the store cannot be relied on just now; empty if it can."""

    async def get(self, key: str) -> Record | None: ...

    async def range(self, prefix: str) -> Range:
        """Returns all keys under the prefix, read at one revision."""

    async def transact(self, conditions: Sequence[Condition], operations: Sequence[Operation]) -> int | None:
        """Applies the operations atomically, if all conditions hold.

        Returns the new revision, or 0 if nothing changed, or None if a condition failed or a Put's lease has ended.
        """

    def watch(self, after: int) -> AsyncIterator[Commit]:
        """Yields every commit after that revision, in order. Raises CompactedError."""

    async def compact(self, revision: int) -> None:
        """Forgets the commits up to and including this one."""

    async def grant(self, seconds: float) -> int:
        """Creates a lease, and returns its id."""

    async def keep_alive(self, lease: int) -> bool:
        """Renews the lease for its full duration. Returns False if it has ended."""

    async def revoke(self, lease: int) -> None: ...

    async def close(self) -> None: ...
