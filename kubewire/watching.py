"""One client's watch of a mirror."""

from __future__ import annotations

import random
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from kubewire import limits
from kubewire.encoding import Pieces, encode_bookmark, encode_event, encode_object, encode_status
from kubewire.entries import Entry, Shape, restamped
from kubewire.errors import ApiError, earlier_epoch, expired
from kubewire.lens import View
from kubewire.negotiation import Encoding
from kubewire.options import ReadOptions
from kubewire.queries import Query
from kubewire.tasks import Pacer, now

if TYPE_CHECKING:
    from kubewire.serving import ServedMirror

_BATCH = 128 * limits.KIB
_DEFAULT_WATCH_SECONDS = (1800, 3600)
_LAST_BOOKMARK_LEAD = 2.0
_CORRECTIONS_AT_ONCE = 64


def watch_seconds(options: ReadOptions) -> float:
    return options.timeout or random.uniform(*_DEFAULT_WATCH_SECONDS)


def batched(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    batch: Pieces = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece)
        if size >= _BATCH:
            yield b"".join(batch)
            batch, size = [], 0
    if batch:
        yield b"".join(batch)


def _some_of(keys: set[str]) -> list[str]:
    """Takes them out."""
    return sorted(keys.pop() for _ in range(min(len(keys), _CORRECTIONS_AT_ONCE)))


class Watch:
    """One watcher. Its start is fixed when it is made, before anything can change the mirror."""

    def __init__(
        self, served: ServedMirror, shape: Shape, query: Query, encoding: Encoding, view: Callable[[], View]
    ) -> None:
        mirror, options = served.mirror, query.options
        self._served, self._shape, self._query, self._encoding = served, shape, query, encoding
        self._epoch, self._view = mirror.epochs_begun, view
        self._initial = view().show_all(query.page(mirror).entries) if options.initial_events else []
        self._cursor = mirror.version if options.initial_events else options.version or mirror.version
        self._too_old = self._cursor < mirror.floor
        # The latest version that the client would resume from; a bookmark is worth sending only past it.
        self._told = 0 if options.initial_events else self._cursor
        self._start = self._told
        self._view_serial = view().serial
        self._to_repeat = set() if options.initial_events else view().unsure_at(self._cursor)
        self._corrected_early: set[str] = set()
        """To be repeated once more when the watch has caught up, but no event waits for that."""
        self._sent_while_ahead: dict[str, Entry] = {}
        self.deadline = now() + watch_seconds(options)

    async def batches(self) -> AsyncIterator[bytes]:
        served, mirror, options = self._served, self._served.mirror, self._query.options
        pacer = Pacer()
        for batch in batched(piece for entry in self._initial for piece in self._frame("ADDED", entry)):
            yield batch
            await pacer.breathe()
        self._initial = []
        if options.initial_events and options.bookmarks:
            yield self._bookmark(ends_initial_events=True)

        last_bookmark = self.deadline - _LAST_BOOKMARK_LEAD
        next_bookmark = now() + served.bookmark_interval
        while not served.closed and now() < self.deadline:
            if error := self._expiry():
                yield b"".join(encode_event("ERROR", encode_status(error, self._encoding), self._encoding))
                return
            if self._cursor < mirror.floor:
                return  # too slow: closing is the only way not to skip an event
            if self._cursor < mirror.version:
                if batch := self._early_corrections() + (b"" if self._to_repeat else self._next_events()):
                    yield batch
                await pacer.breathe()
            elif self._needs_correction():
                if batch := self._corrections():
                    yield batch
                await pacer.breathe()
            elif not options.bookmarks:
                await served.changed.wait(self.deadline - now())
            elif now() >= min(next_bookmark, last_bookmark):
                if self._cursor > (self._start if now() >= last_bookmark else self._told):
                    yield self._bookmark()
                next_bookmark = now() + served.bookmark_interval
                last_bookmark = self.deadline if now() >= last_bookmark else last_bookmark
            else:
                await served.changed.wait(min(next_bookmark, last_bookmark) - now())

    def _expiry(self) -> ApiError | None:
        mirror = self._served.mirror
        if mirror.epochs_begun != self._epoch or mirror.is_of_earlier_epoch(self._cursor):
            return earlier_epoch()
        if self._too_old or self._cursor < mirror.listed_at:
            return expired(f"too old resource version: {self._cursor} ({mirror.floor})")
        if mirror.shape and (mirror.shape.type, mirror.shape.encoding) != (self._shape.type, self._shape.encoding):
            return expired("the resource's definition or encoding has changed")
        return None

    def _next_events(self) -> bytes:
        mirror = self._served.mirror
        events = mirror.events_after(self._cursor, _BATCH)
        self._cursor = events[-1].entry.version if events else mirror.version
        pieces: Pieces = []
        view = self._view()
        for event in events:
            selected = self._query.view(self._shape, event)
            if seen := selected and view.event(*selected, event.previous):
                pieces += self._frame(*seen)
                self._told = event.entry.version
        return b"".join(pieces)

    def _early_corrections(self) -> bytes:
        """A client that left between the replay and its corrections would resume too late to be sent them again."""
        self._take_view_changes()
        if not (keys := _some_of(self._to_repeat)):
            return b""
        self._corrected_early.update(keys)
        entries = filter(self._query.matches, self._served.mirror.entries_at(self._cursor, keys))
        return b"".join(piece for entry in entries for piece in self._correction(*self._view().again(entry)))

    def _take_view_changes(self) -> None:
        view = self._view()
        if self._view_serial < view.serial:
            changed, self._view_serial = view.changed_since(self._view_serial), view.serial
            self._to_repeat |= changed
            self._corrected_early -= changed

    def _correction(self, event_type: str, shown: Entry) -> Pieces:
        """Under the watch's version and never the object's own, since the client resumes from its last event."""
        self._told = self._cursor
        return self._frame(event_type, restamped(self._shape, shown, self._cursor))

    def _needs_correction(self) -> bool:
        """A client that listed in the cloud can stay ahead of a live mirror for as long as the resource is quiet."""
        mirror, sent = self._served.mirror, self._sent_while_ahead
        due = bool(self._to_repeat or self._corrected_early or self._view_serial < self._view().serial)
        if not (due or sent):
            return False
        if self._cursor == mirror.version:
            return True
        return self._served.is_live() and (due or any(mirror.get(key) is not entry for key, entry in sent.items()))

    def _corrections(self) -> bytes:
        mirror, view, sent = self._served.mirror, self._view(), self._sent_while_ahead
        self._take_view_changes()
        if not (self._to_repeat or self._corrected_early):
            self._to_repeat.update(key for key, entry in sent.items() if mirror.get(key) is not entry)
            if self._cursor == mirror.version and not self._to_repeat:
                sent.clear()
        pieces: Pieces = []
        for key in _some_of(self._to_repeat or self._corrected_early):
            entry, earlier = mirror.get(key), sent.pop(key, None)
            if entry and self._query.matches(entry):
                event_type, shown = view.again(entry)
                if self._cursor > mirror.version:
                    sent[key] = entry
            elif earlier:
                event_type, shown = "DELETED", earlier
            else:
                continue
            pieces += self._correction(event_type, shown)
        return b"".join(pieces)

    def _frame(self, event_type: str, entry: Entry) -> Pieces:
        return encode_event(event_type, encode_object(self._shape, entry, self._encoding), self._encoding)

    def _bookmark(self, *, ends_initial_events: bool = False) -> bytes:
        self._told = self._cursor
        body = encode_bookmark(self._shape, self._cursor, self._encoding, ends_initial_events=ends_initial_events)
        return b"".join(encode_event("BOOKMARK", body, self._encoding))
