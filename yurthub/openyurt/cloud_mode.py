"""`--working-mode cloud`: a node beside its apiserver shares watches, and keeps no objects for use offline."""

from __future__ import annotations

from kubewire.options import ReadOptions
from kubewire.resources import Resource
from yurthub.exchange import Exchange
from yurthub.offline.cache import Cache
from yurthub.offline.keys import Kind

_OWN_STATE = (Kind.STATE, Kind.TOKENS)


class CloudCache(Cache):
    """Every resource is excluded, and discovery too. The hub's own notes are kept as on any node."""

    async def open(self) -> None:
        await super().open()
        for key in [*self.store.collections, *self.store.locked]:
            if key.kind not in _OWN_STATE:
                self.store.drop(key)

    def _excludes(self, resource: Resource) -> bool:
        return True

    def _options(self, exchange: Exchange) -> ReadOptions | None:
        return None
