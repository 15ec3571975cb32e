"""Sends Nodes' status reports several at a time. One alone is far smaller than the packet that carries it."""

from __future__ import annotations

import asyncio
from bisect import bisect_left
from itertools import groupby

from coordinator.gateway.sender import Sender
from coordinator.gateway.upstream import Upstream
from kubewire.mirror import Event
from kubewire.runtime.recent import remember
from kubewire.runtime.tasks import Signal
from poolapi.deltastream import deltas, protocol
from poolapi.deltastream.protocol import Batch, Message
from poolapi.node_reports import is_report

_MOST_BATCHES = 64


class Batches:
    """Releases a mirror's events to all sites at the same moments, so that each batch is compressed once.

    Reports and bookmarks wait for up to `REPORT_DELAY`. Any other event is released at once, with all before it.
    """

    def __init__(self, upstream: Upstream) -> None:
        self._mirror, self._reflector = upstream.mirror, upstream.reflector
        self.released = self._seen = self._mirror.version
        self.changed = Signal()
        self._state = (self._mirror.swaps, self._reflector.live)
        # What waits must stay in the history, since senders read it from there.
        self._waiting, self._most_waiting = 0, upstream.history // 2
        self._timer: asyncio.TimerHandle | None = None
        self._made: dict[tuple[int, int, int], tuple[tuple[int, ...], bytes, bytes]] = {}

    def mirror_changed(self) -> None:
        mirror, earlier, seen = self._mirror, self._state, self._seen
        self._state, self._seen = (mirror.swaps, self._reflector.live), mirror.version
        events = mirror.events_after(max(seen, mirror.floor))
        self._waiting += sum(each.size for each in events)
        if earlier != self._state or self._waiting > self._most_waiting or not all(map(is_report, events)):
            self._release()
        elif not self._timer and self.released < mirror.version:
            self._timer = asyncio.get_running_loop().call_later(protocol.REPORT_DELAY, self._release)

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.released, self._timer, self._waiting = self._mirror.version, None, 0
        self.changed.notify()

    def of(self, after: int, events: list[Event]) -> tuple[tuple[int, ...], bytes, bytes]:
        """Returns the fields of the Batch for the MODIFIED events that follow that version."""
        key = (self._mirror.swaps, events[0].entry.version, events[-1].entry.version)
        if key not in self._made:
            state = self._mirror.snapshot(after)
            names = list(dict.fromkeys(each.entry.key for each in events))
            data = deltas.joined(each.entry.raw for each in events)
            packed = deltas.pack(data, deltas.joined(state.objects[each].raw for each in names))
            places = tuple(bisect_left(state.keys, each) for each in names)
            remember(self._made, key, (places, deltas.digest(data), packed), _MOST_BATCHES)
        return self._made[key]


class BatchingSender(Sender):
    """Sends what `Batches` has released, with each run of MODIFIED events as one message."""

    async def run(self) -> None:
        self._batches = self._upstream.helper(Batches)
        self._woken = Signal(self._batches.changed)
        await super().run()

    def _due(self, cursor: int) -> int:
        return self._batches.released

    def _changes(self, cursor: int, events: list[Event]) -> list[Message]:
        messages: list[Message] = []
        # A wary hub may hold other bytes than ours, until it has been sent the object.
        trusted = {each.entry.key for each in events if not self._asked.wary or each.entry.key in self._sent_whole}
        for fits, group in groupby(
            events, lambda it: it.type == "MODIFIED" and bool(it.previous) and it.entry.key in trusted
        ):
            run = list(group)
            messages += [Batch(self._channel, *self._batches.of(cursor, run))] if fits else map(self._change, run)
            cursor = run[-1].entry.version
        return messages
