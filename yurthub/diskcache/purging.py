"""Removes a cluster's old history from the offline cache."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass

from kubewire.runtime.tasks import do_nothing
from yurthub.diskcache.keys import NODE, Key, Kind
from yurthub.diskcache.recording import ReplyRecorder
from yurthub.diskcache.refill import Refiller
from yurthub.diskcache.store import CacheStore
from yurthub.diskcache.tokens import TokenOwners
from yurthub.request.caller import NODE as NODE_CALLER


@dataclass(frozen=True, slots=True)
class LostHistory:
    """Describes how much of the cached state a restore or a rebuild of the cluster has made invalid."""

    rebuilt: bool = False
    shared_up_to: int = 0
    """If not 0, a restore is only suspected, and just the objects newer than this resourceVersion are in doubt."""


class Purger:
    """Drops what a restore or a rebuild has made untrue, and has it fetched again."""

    def __init__(self, store: CacheStore, recorder: ReplyRecorder, tokens: TokenOwners, refiller: Refiller) -> None:
        self._store, self._recorder, self._tokens, self._refiller = store, recorder, tokens, refiller
        self.on_rebuilt: Callable[[], Awaitable[object]] = do_nothing
        """Awaited when the cluster proves to be another one, to drop what is kept outside the store."""

    async def purge(self, loss: LostHistory) -> None:
        """Drops the invalid entries. They are gone from the disk too when this returns, if it can be written."""
        await self._recorder.settled()
        for key in (lost := list(self._lost_keys(loss))):
            self._store.drop(key)
        self._refiller.add(lost)
        if loss.rebuilt:
            self._tokens.forget_all()
            await self.on_rebuilt()
        await self._store.save()
        self._refiller.heard_from(NODE_CALLER)

    def _lost_keys(self, loss: LostHistory) -> Iterator[Key]:
        if not loss.shared_up_to:
            yield from (key for key in self._store.locked if loss.rebuilt or key.kind is not Kind.TOKENS)
        for key, collection in self._store.collections.items():
            if loss.shared_up_to:
                newer = any(each.version > loss.shared_up_to for each in collection.held.values())
                lost = newer and key.kind in (Kind.LIST, Kind.OBJECT)
            elif key.kind is Kind.GRANT:
                # Keep kubelet's pod-bound tokens, which it reuses for most of an hour. If the restore has lost a pod,
                # its token is dropped with the pod.
                lost = loss.rebuilt or key.owner != NODE or key.is_review or not collection.held[""].uid
            else:
                lost = key.kind not in (Kind.STATE, Kind.TOKENS)
            if lost:
                yield key
