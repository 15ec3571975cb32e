"""Serves one subscription: finds what the hub holds, brings it up to date, and then sends each change."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from itertools import chain
from typing import cast

from coordinator.gateway.upstream import Delta, Upstream
from kubewire import limits
from kubewire.codec.objects import CachedObject, Shape
from kubewire.errors import ApiError, conflict, expired, unavailable
from kubewire.mirror import Event, cluster_of
from kubewire.runtime.tasks import Pacer, now
from poolapi.deltastream import deltas, protocol
from poolapi.deltastream.protocol import Bookmark, Change, Compare, Live, Message, Objects, Resume, State, Subscribe

_CATCH_UP_SECONDS = 3.0
_DIGESTS_SECONDS = 600.0
_BATCH = 256 * limits.KIB


class TooYoungError(ApiError):
    """The gateway's history begins after the hub's version, so the hub should catch up at the apiserver first."""

    def __init__(self, floor: int) -> None:
        super().__init__(410, protocol.TOO_YOUNG, f"the gateway's history begins only at version {floor}")
        self.floor = floor


class Sender:
    """Sends one mirror to one hub: first a resume or a comparison of digests, and then each event as a delta.

    The senders in `batching` and `narrowing` change what is sent, and when.
    """

    def __init__(
        self,
        asked: Subscribe,
        upstream: Upstream,
        digests: asyncio.Future[bytes],
        send: Callable[[list[Message], int], Awaitable[None]],
    ) -> None:
        """`send` also takes the size of the objects that the messages stand for."""
        self._asked, self._upstream, self._digests, self._send = asked, upstream, digests, send
        self._channel, self._mirror = asked.channel, upstream.mirror
        self._sent_whole: set[str] = set()
        self._flush_to = 0
        self._woken = upstream.changed

    def flush(self, version: int) -> None:
        """Has everything up to that version sent at once, by a sender that holds something back."""
        self._flush_to = version
        if self._woken is not self._upstream.changed:
            self._woken.notify()

    async def run(self) -> None:
        """Serves the subscription. It never returns, but raises the ApiError that the hub should be sent."""
        await self._upstream.until_live()
        ours, theirs, held = cluster_of(self._mirror.epoch), self._asked.cluster, self._asked.held
        if ours and theirs and ours != theirs:
            raise conflict("the gateway reads another cluster than the hub's apiserver serves")
        if held:
            await self._catch_up(held)
        life, start = self._life(), await self._start()
        await self._send([start], 0)
        await self._stream(start.version if isinstance(start, Resume) else await self._compare(life), life)

    def _life(self) -> object:
        """Returns the mirror's epoch count, type and encoding. If any changes, the hub cannot take further events."""
        shape = self._mirror.shape
        return self._mirror.epochs_begun, shape and (shape.type, shape.encoding)

    def _shape(self) -> Shape:
        assert self._mirror.shape
        return self._mirror.shape

    def _same_form(self, held: protocol.HeldState) -> bool:
        shape = self._shape()
        return (shape.type, shape.encoding) == (held.type, held.encoding)

    async def _fingerprint(self, version: int) -> bytes:
        return self._mirror.fingerprint(version)

    def _digest(self, entry: CachedObject) -> bytes:
        return self._upstream.digest(entry)

    async def _in_groups(self, added: list[CachedObject]) -> list[list[CachedObject]]:
        """Returns the objects to send for those that the hub lacks. Each group is compressed by itself."""
        return [added]

    async def _catch_up(self, held: protocol.HeldState) -> None:
        """Waits briefly for the gateway's mirror to reach the hub's state.

        A hub that comes from the apiserver can be ahead: by an event on its way here, or by a mere bookmark.
        """
        mirror, deadline = self._mirror, now() + _CATCH_UP_SECONDS
        while (seen := mirror.version) < held.version:
            if self._same_form(held) and await self._fingerprint(seen) == held.fingerprint:
                return
            if not await self._upstream.changed.until(lambda: mirror.version != seen, deadline - now()):
                raise unavailable(f"the gateway is at version {mirror.version}, behind the hub's {held.version}")

    async def _start(self) -> Resume | Compare:
        asked, held, mirror = self._asked, self._asked.held, self._mirror
        if not held or not self._same_form(held):
            return Compare(self._channel, diverged=False)
        start = max(held.version, mirror.floor)
        if start <= max(held.version, asked.bridge) and await self._fingerprint(start) == held.fingerprint:
            return Resume(self._channel, start)
        # A comparison ends clients' watches. But past a history that has filled up, a replay would swamp the link.
        if held.version < mirror.floor == mirror.listed_at and not asked.may_compare:
            raise TooYoungError(mirror.floor)
        return Compare(self._channel, diverged=held.version >= mirror.floor)

    async def _compare(self, life: object) -> int:
        """Sends what the hub lacks, and returns the version that it then has."""
        try:
            async with asyncio.timeout(_DIGESTS_SECONDS):
                joined = await self._digests
        except TimeoutError:
            raise ApiError(408, "Timeout", "the hub has not sent its digests") from None
        mirror, pacer = self._mirror, Pacer()
        if life != self._life():
            raise expired("the gateway has listed again")
        shape, version = self._shape(), mirror.version
        kept, added, digest = await self._difference(list(mirror.snapshot().entries()), joined)
        groups = await self._in_groups(added)
        await self._send([State(self._channel, shape, version, deltas.pack(kept), sum(map(len, groups)), digest)], 0)
        for part, size in chain.from_iterable(map(_parts, groups)):
            await self._send([Objects(self._channel, await self._upstream.packed(part))], size)
            await pacer.breathe()
        return version

    async def _difference(self, entries: list[CachedObject], joined: bytes) -> tuple[bytes, list[CachedObject], bytes]:
        """Compares the entries with the hub's digests.

        Returns a byte for each of the hub's objects (1 if it stays), the entries that it lacks, and the digest of all
        entries.
        """
        pacer, digests = Pacer(), []
        for entry in entries:
            digests.append(self._digest(entry))
            if pacer.due:
                await pacer.breathe()
        theirs = deltas.split_digests(joined)
        held = set(digests).intersection(theirs)
        added = [entry for entry, digest in zip(entries, digests, strict=True) if digest not in held]
        return bytes(each in held for each in theirs), added, deltas.state_digest(digests)

    async def _stream(self, cursor: int, life: object) -> None:
        upstream, mirror, pacer = self._upstream, self._mirror, Pacer()
        told_live, live_at = False, mirror.version
        while True:
            if life != self._life() or cursor < mirror.floor:
                raise expired(f"the gateway no longer has the history after version {cursor}")
            if told_live != (live := upstream.reflector.live and cursor >= live_at):
                told_live = live
                await self._send([Live(self._channel, live)], 0)
            elif cursor < (due := mirror.version if cursor < max(live_at, self._flush_to) else self._due(cursor)):
                events = [each for each in mirror.events_after(cursor, _BATCH) if each.entry.version <= due]
                if messages := self._changes(cursor, events) if events else self._bookmark(due):
                    await self._send(messages, sum(len(each.entry.raw) for each in events))
                cursor = events[-1].entry.version if events else due
                await pacer.breathe()
            elif upstream.reflector.live:
                cursor = await self._rest(cursor)
            else:
                await upstream.until_live()
                live_at = mirror.version

    def _due(self, cursor: int) -> int:
        """Returns the version up to which the hub should now be brought."""
        return self._mirror.version

    async def _rest(self, cursor: int) -> int:
        """Waits until there may be something to send, and returns the version after which to look for it."""
        await self._woken.wait()
        return cursor

    def _bookmark(self, version: int) -> list[Message]:
        return [Bookmark(self._channel, version)]

    def _changes(self, cursor: int, events: list[Event]) -> list[Message]:
        return [self._change(each) for each in events]

    def _whole(self, entry: CachedObject) -> Delta:
        return self._upstream.whole(entry)

    def _delta(self, event: Event) -> Delta:
        return self._upstream.delta(event)

    def _change(self, event: Event) -> Change:
        entry = event.entry
        if self._asked.wary and (entry.key not in self._sent_whole or not event.previous):
            delta = self._whole(entry)
            self._sent_whole.add(entry.key)
        else:
            delta = self._delta(event)
        if event.type == "DELETED":
            self._sent_whole.discard(entry.key)
        return Change(self._channel, cast(protocol.EventType, event.type[0]), entry.version, *delta)


def _parts(entries: list[CachedObject]) -> Iterator[tuple[list[CachedObject], int]]:
    """Splits the entries into batches, and yields each with its size.

    The bytes are not joined here, since a slow hub would hold its copy for as long as it reads.
    """
    start = size = 0
    for end, entry in enumerate(entries, 1):
        size += 4 + len(entry.raw)
        if size >= _BATCH or end == len(entries):
            yield entries[start:end], size
            start, size = end, 0
