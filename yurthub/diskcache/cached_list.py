"""Reads one cached list, for a shared watch that needs to know what its client holds."""

from __future__ import annotations

from dataclasses import dataclass

from yurthub.diskcache.store import CacheStore
from yurthub.diskcache.tables import Collection, ObjectRow


@dataclass(frozen=True, slots=True)
class CachedList:
    """A cached list. `only_row` and `only_object` are for one that selects an object by name."""

    store: CacheStore
    collection: Collection

    @property
    def only_row(self) -> ObjectRow | None:
        return next(iter(self.collection.held.values()), None)

    @property
    def size(self) -> int:
        return sum(each.size for each in self.collection.held.values())

    async def only_object(self) -> bytes:
        """Returns the object as a list item, or empty bytes if there is none or it cannot be read."""
        return next(iter((await self.store.read(self.collection) or {}).values()), b"")
