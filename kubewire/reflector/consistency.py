"""Proves that a mirror has every write that had finished when a read began.

The cloud's present version X comes from a list that selects nothing. X usually belongs to another resource's write,
so the mirror may never reach it. A short metadata-only watch from the mirror's version then shows either the events
that the mirror lacks, or a bookmark at or past X. Silence proves nothing.

A read of a few objects is proved in one round trip instead, by listing their metadata. So is any read where the
apiserver sends no such bookmark, as with an etcd before 3.4.31 or 3.5.13.
"""

from __future__ import annotations

import asyncio
from contextlib import aclosing
from dataclasses import dataclass, field

from kubewire.api.resources import Resource
from kubewire.client.rest import RestClient
from kubewire.codec.objects import CachedObject, key_of
from kubewire.errors import PEER_ERRORS, expired
from kubewire.mirror import Mirror
from kubewire.reflector.cluster_history import present_version
from kubewire.reflector.metadata import MetadataList, collection_path, list_metadata, named, watch_metadata
from kubewire.runtime.tasks import Signal, SingleFlight, TaskOwner, first_of, now

BOOKMARK_WATCH_SECONDS = 3
"""The apiserver sends a bookmark 2 s before a watch's timeout, and none if the timeout is shorter than this."""
_FEW_OBJECTS = 2  # their metadata is about the size of the watch that it saves
_GATHER_SECONDS = 0.005
_LIST_SECONDS = 30  # half of what the reader will wait
_NO_BOOKMARK_SECONDS = 600.0


@dataclass(frozen=True, slots=True)
class Span:
    """The part of a resource that a read asks for. An empty field stands for all."""

    namespace: str = ""
    name: str = ""

    def __or__(self, other: Span) -> Span:
        if self.namespace != other.namespace:
            return Span()
        return self if self == other else Span(self.namespace)

    def entries(self, mirror: Mirror) -> list[CachedObject]:
        if self.name:
            return list(filter(None, [mirror.get(key_of(self.namespace, self.name))]))
        state = mirror.snapshot()
        return list(state.entries(state.span(self.namespace)))


class Proof:
    """A condition under which the mirror has every write that had finished when a read began.

    The mirror may not meet it yet: wait until `holds` is true.
    """

    def __init__(self, mirror: Mirror, version: int, listed: tuple[Span, MetadataList] | None = None) -> None:
        """The mirror must reach `version` or, if `listed` is given, agree with that list within its span."""
        self._mirror, self._epoch, self._version = mirror, mirror.epochs_begun, version
        self._span = listed and listed[0]
        self._listed = {each.key: each.version for each in listed[1].items} if listed else {}
        self._checked: tuple[int, bool] = (-1, False)
        self.last_write = max(self._listed.values(), default=0) if listed else version
        """The version of the newest write that the mirror is known to need."""

    @property
    def holds(self) -> bool:
        mirror = self._mirror
        if mirror.epochs_begun != self._epoch or mirror.epoch_over:
            return False
        if mirror.version >= self._version or not self._span:
            return mirror.version >= self._version
        if self._checked[0] != mirror.version:
            held = {each.key: each.version for each in self._span.entries(mirror)}
            if mirror.shape and mirror.shape.type.narrowing:  # its objects' versions can be older than the cloud's
                agrees = held.keys() == self._listed.keys() and mirror.version >= self.last_write
            else:
                agrees = held == self._listed
            self._checked = (mirror.version, agrees)
        return self._checked[1]


@dataclass(slots=True)
class _Round:
    """The readers that share one proof. All of them arrived before its first request was sent."""

    span: Span
    proof: asyncio.Task[Proof | None] = field(init=False)


class FreshnessProver:
    """Gets a `Proof` from the apiserver for each consistent read of one mirror. Concurrent readers share one."""

    def __init__(self, cloud: RestClient, resource: Resource, mirror: Mirror, changed: Signal) -> None:
        """`changed` is notified when the mirror changes."""
        self._cloud, self._resource, self._mirror, self._changed = cloud, resource, mirror, changed
        self._next: _Round | None = None
        self._asking = asyncio.Lock()
        self._watches: SingleFlight[tuple[int, int]] = SingleFlight()
        self._wanted = 0
        """The highest version that a round wants the watch to reach."""
        self._gets_bookmarks = False
        self._no_watch_until = float("-inf")
        """After a watch that had no bookmark, proofs use lists until this time.

        That watch may only have met an apiserver's shutdown, so another is tried later.
        """
        self._tasks = TaskOwner()

    def cancel(self) -> None:
        """Abandons the proofs under way. Readers that are waiting get None."""
        self._tasks.cancel()
        self._watches.cancel()
        self._next = None

    async def prove(self, span: Span) -> Proof | None:
        """Returns a proof for a read of `span`, or None if the cloud gave none. The mirror must have been filled."""
        if self._next:
            self._next.span |= span
        else:
            self._next = _Round(span)
            self._next.proof = self._tasks.spawn(self._run(self._next))
        proof = self._next.proof
        await asyncio.wait([proof])
        return None if proof.cancelled() else proof.result()

    async def _run(self, readers: _Round) -> Proof | None:
        mirror = self._mirror
        try:
            await asyncio.sleep(_GATHER_SECONDS)
            async with self._asking:
                self._next, span, epoch, reached = None, readers.span, mirror.epochs_begun, mirror.version
                listing = await self._list(span, whole=now() < self._no_watch_until)
            if listing.version < reached:
                return None  # the cluster was restored
            if listing.complete:
                proof = Proof(mirror, listing.version, (span, listing))
            elif not (proof_by_watch := await self._by_watch(listing.version)):
                listing = await self._list(span, whole=True)
                proof = Proof(mirror, listing.version, (span, listing))
            else:
                proof = proof_by_watch
        except PEER_ERRORS:
            return None
        return proof if mirror.epochs_begun == epoch else None

    async def _list(self, span: Span, *, whole: bool) -> MetadataList:
        """Lists the span's metadata if it has few objects or `whole` is set.

        Otherwise gets only the present version.
        """
        path = collection_path(self._resource, span.namespace)
        if span.name:
            return await list_metadata(self._cloud, path, **named(span.name))
        if whole:
            return await list_metadata(self._cloud, path, timeoutSeconds=_LIST_SECONDS)
        if span.namespace and len(self._mirror.snapshot().span(span.namespace)) <= _FEW_OBJECTS:
            return await list_metadata(self._cloud, path, limit=_FEW_OBJECTS + 1)
        return MetadataList(await present_version(self._cloud, self._resource.path), [], complete=False)

    async def _by_watch(self, version: int) -> Proof | None:
        mirror = self._mirror
        self._wanted = version
        # A watch that was already under way may have had its bookmark before this version.
        for _ in range(2):
            if mirror.version >= version:
                break
            last_event, reached = await self._watches.join(None, self._watch)
            if reached >= version:
                return Proof(mirror, last_event)
            if not self._gets_bookmarks:
                break
        return Proof(mirror, version) if mirror.version >= version else None

    async def _watch(self) -> tuple[int, int]:
        """Runs one short watch from the mirror's version.

        Returns the version of the resource's last event, and the version up to which it has had no other.
        """
        mirror, epoch = self._mirror, self._mirror.epochs_begun
        last_event = reached = mirror.version

        async def read() -> None:
            nonlocal last_event, reached
            path, seconds = self._resource.path, BOOKMARK_WATCH_SECONDS
            async with aclosing(watch_metadata(self._cloud, path, reached, seconds, allowWatchBookmarks=1)) as events:
                async for event_type, found in events:
                    reached = max(reached, found.version)
                    if event_type != "BOOKMARK":
                        last_event = reached
                    elif reached > last_event:
                        self._gets_bookmarks = True
                        return
                    if reached >= self._wanted:
                        return
            if not self._gets_bookmarks:
                self._no_watch_until = now() + _NO_BOOKMARK_SECONDS

        await first_of(read(), self._changed.until(lambda: mirror.version >= self._wanted))
        if mirror.epochs_begun != epoch or mirror.epoch_over:
            raise expired("the mirror has begun a new epoch")
        if mirror.version >= last_event:
            mirror.advance(reached)
        return last_event, reached
