"""A shared watch's recent events, as they are sent to clients. Pure: no I/O and no clock.

A reader's place is an *offset*: the number of bytes that the watch had brought before that reader's next event.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Collection
from operator import attrgetter
from typing import NamedTuple

from kubewire import limits

READ_AHEAD = 256 * limits.KIB
"""How far the watch may be read beyond its fastest reader."""
KEPT = 64 * limits.KIB
"""The most that is kept of the events that all have read, for a client that has listed just before them."""
MOST_BEHIND = 2 * limits.MIB
"""How far a reader may fall behind the fastest one."""

_END, _VERSION = attrgetter("end"), attrgetter("version")


class Event(NamedTuple):
    """One framed event, and the offset after it."""

    version: int
    frame: bytes
    is_bookmark: bool
    end: int


class History:
    """Has every event of a selection after the resourceVersion `floor`, up to `version`."""

    def __init__(self, version: int) -> None:
        self.floor = self.version = version
        self.start = self.end = 0
        """The offsets of the oldest event that is kept, and of the next one to come."""
        self._events: list[Event] = []

    @property
    def size(self) -> int:
        return self.end - self.start

    def add(self, version: int, frame: bytes, *, is_bookmark: bool = False) -> None:
        self.version, self.end = max(self.version, version), self.end + len(frame)
        self._events.append(Event(self.version, frame, is_bookmark, self.end))

    def offset_after(self, version: int) -> int:
        """Returns where a watch from `version` begins, which must not be below the floor."""
        place = bisect_right(self._events, version, key=_VERSION)
        return self._events[place - 1].end if place else self.start

    def read(self, offset: int, size: int) -> list[Event]:
        """Returns about `size` bytes of events from an offset that is not below `start`."""
        first = bisect_right(self._events, offset, key=_END)
        return self._events[first : bisect_right(self._events, offset + size, key=_END) + 1]

    def has_room(self, offsets: Collection[int]) -> bool:
        """Whether another event should be read, given each reader's offset."""
        return self.end - max(offsets, default=self.start) < READ_AHEAD

    def trim(self, offsets: Collection[int], kept: int = KEPT) -> None:
        """Drops events that have been read. With no reader it drops none, since one is about to resume."""
        if not offsets:
            return
        surplus = bisect_left(self._events, self.end - kept, key=_END)
        is_too_much = self.size > kept
        done = max(min(*offsets, self._events[surplus].end if is_too_much else self.start), max(offsets) - MOST_BEHIND)
        if count := bisect_right(self._events, done, key=_END):
            dropped = self._events[:count]
            self.floor = max((each.version for each in dropped if not each.is_bookmark), default=self.floor)
            self.start = dropped[-1].end
            del self._events[:count]
