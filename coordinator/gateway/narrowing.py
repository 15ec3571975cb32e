"""Sends a site only its own endpoints of the Services that have a topology.

Each event is taken apart once, and wakes only the senders of the nodes whose endpoints it has changed. So its cost does
not depend on the number of sites.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from coordinator.gateway.sender import Sender
from coordinator.gateway.upstream import Delta, Upstream
from kubewire.codec.objects import CachedObject, Shape
from kubewire.errors import WireError
from kubewire.mirror import Event
from kubewire.runtime.tasks import Pacer, Signal, now
from poolapi.deltastream import deltas, protocol
from poolapi.deltastream.essence import Split, essence, narrowed_fingerprint, split
from poolapi.deltastream.protocol import Message, Skipped, Subscribe
from poolapi.topology import Narrowing, Nodes, narrowed, service_of

_NO_NODES = Nodes.named(frozenset())


@dataclass(slots=True)
class _Group:
    """The senders whose narrowings name the same Services. Usually all do."""

    senders: set[NarrowingSender] = field(default_factory=set)
    by_node: defaultdict[str, set[NarrowingSender]] = field(default_factory=lambda: defaultdict(set))


class _Emptied(NamedTuple):
    """An object as it is for most sites: those that have none of its `nodes`."""

    entry: CachedObject
    digest: bytes
    """That of its essence."""
    nodes: frozenset[str]


class SiteIndex:
    """Finds the sites that an event concerns, and keeps what all of them share of each object."""

    def __init__(self, upstream: Upstream) -> None:
        self._mirror, self._reflector = upstream.mirror, upstream.reflector
        self._groups: dict[frozenset[str], _Group] = {}
        self._splits: WeakKeyDictionary[CachedObject, Split] = WeakKeyDictionary()
        self._emptied: WeakKeyDictionary[CachedObject, _Emptied] = WeakKeyDictionary()
        self._changed_nodes: WeakKeyDictionary[CachedObject, frozenset[str] | None] = WeakKeyDictionary()
        self._seen, self._swaps, self._live = self._mirror.version, self._mirror.swaps, self._reflector.live
        self._newest_listed: tuple[int, CachedObject | None] = (-1, None)

    @contextlib.contextmanager
    def including(self, sender: NarrowingSender, narrowing: Narrowing) -> Iterator[None]:
        group = self._groups.setdefault(narrowing.services, _Group())
        for senders in (group.senders, *(group.by_node[each] for each in narrowing.nodes)):
            senders.add(sender)
        try:
            yield
        finally:
            group.senders.remove(sender)
            for node in narrowing.nodes:
                group.by_node[node].remove(sender)
                if not group.by_node[node]:
                    del group.by_node[node]
            if not group.senders:
                del self._groups[narrowing.services]

    def mirror_changed(self) -> None:
        mirror, seen, earlier = self._mirror, self._seen, (self._swaps, self._live)
        self._seen, self._swaps, self._live = mirror.version, mirror.swaps, self._reflector.live
        if earlier != (self._swaps, self._live):
            for sender in (each for group in self._groups.values() for each in group.senders):
                sender.wake(seen)
            return
        for event in mirror.events_after(seen):
            for services, group in self._groups.items():
                nodes = self.changed_nodes(event, services)
                concerned = (
                    group.senders if nodes is None else {it for node in nodes for it in group.by_node.get(node, ())}
                )
                for sender in concerned:
                    sender.wake(seen)

    def changed_nodes(self, event: Event, services: frozenset[str]) -> frozenset[str] | None:
        """Returns the nodes whose sites must be sent the event, or None if all must."""
        shape, entry, previous = self._mirror.shape, event.entry, event.previous
        if not (shape and previous and event.type == "MODIFIED" and service_of(shape.type.resource, entry) in services):
            return None
        if entry not in self._changed_nodes:
            self._changed_nodes[entry] = None
            with contextlib.suppress(WireError):  # each sender then meets it, and tells its hub
                old, new = self.split(shape, previous), self.split(shape, entry)
                if old.common == new.common:
                    self._changed_nodes[entry] = frozenset(
                        node for node, _ in old.by_node.items() ^ new.by_node.items()
                    )
            for cache in (self._splits, self._emptied):
                cache.pop(previous, None)  # the history would keep it
        return self._changed_nodes[entry]

    def split(self, shape: Shape, entry: CachedObject) -> Split:
        if (found := self._splits.get(entry)) is None:
            found = split(shape, entry)
            if self._mirror.get(entry.key) is entry:
                self._splits[entry] = found
        return found

    def emptied(self, shape: Shape, entry: CachedObject) -> _Emptied:
        if (found := self._emptied.get(entry)) is None:
            parts, raw = self.split(shape, entry), narrowed(shape.type.resource, shape.encoding, entry.raw, _NO_NODES)
            digest = deltas.digest(deltas.joined([parts.common]))
            found = _Emptied(entry.with_raw(raw), digest, frozenset(parts.by_node))
            if self._mirror.get(entry.key) is entry:
                self._emptied[entry] = found
        return found

    def last_write(self, version: int) -> CachedObject | None:
        """Returns the object of the last event up to that version or, if there is none, the newest of the list."""
        mirror = self._mirror
        if (last := mirror.last_event_at(version)) > mirror.floor:
            return mirror.events_after(last - 1, 1)[0].entry
        if self._newest_listed[0] != mirror.swaps:
            listed = mirror.snapshot(mirror.floor).entries()
            self._newest_listed = (mirror.swaps, max(listed, key=attrgetter("version"), default=None))
        return self._newest_listed[1]


class NarrowingSender(Sender):
    """Sends the events that change an object's essence, with the objects narrowed.

    Of the others the hub hears only that they are past: on a fixed clock, or when a read there is waiting.
    """

    def __init__(
        self,
        asked: Subscribe,
        upstream: Upstream,
        digests: asyncio.Future[bytes],
        send: Callable[[list[Message], int], Awaitable[None]],
        narrowing: Narrowing,
    ) -> None:
        super().__init__(asked, upstream, digests, send)
        self._narrowing, self._index, self._woken = narrowing, upstream.helper(SiteIndex), Signal()
        self._news_after: int | None = None
        """While the sender rests, the version after which something first concerned it."""
        self._told, self._tell_at = 0, now()
        """The last version that the hub was told of in a Skipped, and when the next is due."""

    async def run(self) -> None:
        with self._index.including(self, self._narrowing):
            await super().run()

    def wake(self, after: int) -> None:
        if self._news_after is None:
            self._news_after = after
        self._woken.notify()

    async def _rest(self, cursor: int) -> int:
        """Called when the cursor has reached the mirror's version."""
        if now() >= self._tell_at or self._told < self._flush_to <= cursor:
            self._tell_at = now() + protocol.NARROWED_BOOKMARK_SECONDS
            if self._told < cursor:
                last, self._told = self._index.last_write(cursor), cursor
                await self._send([Skipped(self._channel, cursor, *((last.key, last.version) if last else ("", 0)))], 0)
            return cursor
        self._news_after = None
        woken = self._upstream.changed if cursor < self._flush_to else self._woken
        await woken.wait(self._tell_at - now())
        return max(cursor, self._mirror.version if self._news_after is None else self._news_after)

    def _bookmark(self, version: int) -> list[Message]:
        return []

    def _changes(self, cursor: int, events: list[Event]) -> list[Message]:
        narrowing = self._narrowing
        found = ((each, self._index.changed_nodes(each, narrowing.services)) for each in events)
        return [self._change(each) for each, nodes in found if nodes is None or not nodes.isdisjoint(narrowing.nodes)]

    def _shape(self) -> Shape:
        shape = super()._shape()
        return replace(shape, type=replace(shape.type, narrowing=self._narrowing.id))

    def _applies_to(self, entry: CachedObject) -> bool:
        return self._narrowing.applies_to(self._upstream.reflector.resource, entry)

    def _essence(self, entry: CachedObject) -> bytes:
        return essence(super()._shape(), entry, self._narrowing, self._index.split)

    def _narrowed(self, entry: CachedObject) -> bytes:
        shape = super()._shape()
        if not self._applies_to(entry):
            return entry.raw
        return narrowed(shape.type.resource, shape.encoding, entry.raw, self._narrowing.kept)

    async def _fingerprint(self, version: int) -> bytes:
        entries = list(self._mirror.snapshot(version).entries())
        return await narrowed_fingerprint(super()._shape(), entries, self._narrowing, self._index.split)

    def _digest(self, entry: CachedObject) -> bytes:
        if not self._applies_to(entry):
            return super()._digest(entry)
        emptied = self._index.emptied(super()._shape(), entry)
        return (
            emptied.digest if emptied.nodes.isdisjoint(self._narrowing.nodes) else deltas.digest(self._essence(entry))
        )

    async def _in_groups(self, added: list[CachedObject]) -> list[list[CachedObject]]:
        """First every object with no endpoints, which is compressed once for all sites. Then the site's own again."""
        shape, for_all, own, pacer = super()._shape(), [], [], Pacer()
        for entry in added:
            emptied = self._index.emptied(shape, entry) if self._applies_to(entry) else None
            for_all.append(emptied.entry if emptied else entry)
            if emptied and not emptied.nodes.isdisjoint(self._narrowing.nodes):
                own.append(entry.with_raw(self._narrowed(entry)))
            if pacer.due:
                await pacer.breathe()
        return [for_all, own]

    def _whole(self, entry: CachedObject) -> Delta:
        raw = self._narrowed(entry)
        return Delta("", deltas.digest(raw), deltas.pack(raw))

    def _delta(self, event: Event) -> Delta:
        entry, previous = event.entry, event.previous
        if previous and (self._applies_to(entry) or self._applies_to(previous)):
            raw = self._narrowed(entry)
            return Delta(entry.key, deltas.digest(raw), deltas.pack(raw, self._essence(previous)))
        if self._applies_to(entry):
            return self._whole(entry)
        shared = super()._delta(event)
        if previous or not shared.base:
            return shared
        # The hub must hold the neighbour, which a new object is packed against, as the gateway does.
        neighbour = self._mirror.get(shared.base)
        is_alike = neighbour and neighbour.version < entry.version and not self._applies_to(neighbour)
        return shared if is_alike else self._whole(entry)
