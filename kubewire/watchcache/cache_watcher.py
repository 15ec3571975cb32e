"""One client's watch of a mirror."""

from __future__ import annotations

import random
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING

from kubewire.api.negotiation import Encoding
from kubewire.api.options import ReadOptions
from kubewire.codec.encoding import BATCH, Pieces, encode_bookmark, encode_event, encode_object, error_event, grouped
from kubewire.codec.objects import CachedObject, Shape, restamped
from kubewire.errors import ApiError, earlier_epoch, expired
from kubewire.runtime.tasks import Pacer, now
from kubewire.watchcache.fanout import EventBatch
from kubewire.watchcache.query import Query
from kubewire.watchcache.views import TransformedView

if TYPE_CHECKING:
    from kubewire.server.listener import DirectWriter
    from kubewire.watchcache.cacher import Cacher

_DEFAULT_WATCH_SECONDS = (1800, 3600)
_LAST_BOOKMARK_LEAD = 2.0
_CORRECTIONS_AT_ONCE = 64


def watch_seconds(options: ReadOptions) -> float:
    return options.timeout or random.uniform(*_DEFAULT_WATCH_SECONDS)


def batched(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    return map(b"".join, grouped(pieces))


def _some_of(keys: set[str]) -> list[str]:
    """Removes one batch of keys from the set, and returns them sorted."""
    return sorted(keys.pop() for _ in range(min(len(keys), _CORRECTIONS_AT_ONCE)))


class CacheWatcher:
    """Produces the events of one client's watch, like the apiserver's `cacheWatcher`.

    It has no queue, only a cursor: the version in the mirror's history that it has reached. Its starting point is fixed
    when it is made, before anything can change the mirror.
    """

    def __init__(
        self,
        cacher: Cacher,
        shape: Shape,
        query: Query,
        encoding: Encoding,
        view: Callable[[], TransformedView],
        direct_writer: DirectWriter | None = None,
    ) -> None:
        """While the watch is caught up, new events go straight to `direct_writer`, and not through `batches`."""
        mirror, options = cacher.mirror, query.options
        self._cacher, self._shape, self._query, self._encoding = cacher, shape, query, encoding
        self._epoch, self._view, self._direct_writer = mirror.epochs_begun, view, direct_writer
        self._asks = frozenset([(query.selection, encoding)])  # which, unlike a tuple, keeps its hash
        self._initial = view().show_all(query.page(mirror).entries) if options.initial_events else []
        self._cursor = mirror.version if options.initial_events else options.version or mirror.version
        self._too_old = self._cursor < mirror.floor
        # The latest version that the client would resume from; a bookmark is worth sending only past it.
        self._last_sent = 0 if options.initial_events else self._cursor
        self._start = self._last_sent
        self._view_serial = view().serial
        self._to_repeat = set() if options.initial_events else view().keys_to_correct(self._cursor)
        self._corrected_early: set[str] = set()
        """Keys that were corrected before the replay.

        They are corrected again after it, but no event waits for that.
        """
        self._postponed: set[str] = set()
        """Keys whose corrections wait for the mirror to be live, or to reach this watch's version."""
        resent = () if options.initial_events else cacher.transform.sent_stale(self._cursor)
        self._sent_while_ahead = {entry.key: entry for entry in resent if query.matches(entry)}
        self._waits_for_version = False
        """Whether the task has no bookmark to send and no timer for one, and must be woken when it has."""
        self.deadline = now() + watch_seconds(options)

    async def batches(self) -> AsyncIterator[bytes]:
        cacher, mirror, options = self._cacher, self._cacher.mirror, self._query.options
        pacer = Pacer()
        for batch in batched(piece for entry in self._initial for piece in self._frame("ADDED", entry)):
            yield batch
            await pacer.breathe()
        self._initial = []
        if options.initial_events and options.bookmarks:
            yield self._bookmark(ends_initial_events=True)

        last_bookmark = self.deadline - _LAST_BOOKMARK_LEAD
        next_bookmark = now() + cacher.bookmark_interval
        while not cacher.closed and now() < self.deadline:
            if error := self._expiry():
                yield error_event(error, self._encoding)
                return
            if self._cursor < mirror.floor:
                return  # too slow: closing is the only way not to skip an event
            if self._cursor < mirror.version:
                if batch := self._early_corrections() + (b"" if self._to_repeat else self._take(self._next_step())):
                    yield batch
                await pacer.breathe()
            elif self._needs_correction():
                if batch := self._corrections():
                    yield batch
                await pacer.breathe()
            elif not options.bookmarks:
                await cacher.fanout.wait(self, self.deadline - now())
            elif self._cursor <= self._last_sent and now() < last_bookmark:
                self._waits_for_version = True
                await cacher.fanout.wait(self, last_bookmark - now())
                self._waits_for_version = False
                next_bookmark = max(next_bookmark, now() + (next_bookmark - now()) % cacher.bookmark_interval)
            elif now() >= min(next_bookmark, last_bookmark):
                if self._cursor > (self._start if now() >= last_bookmark else self._last_sent):
                    yield self._bookmark()
                next_bookmark = now() + cacher.bookmark_interval
                last_bookmark = self.deadline if now() >= last_bookmark else last_bookmark
            else:
                await cacher.fanout.wait(self, min(next_bookmark, last_bookmark) - now())

    def keep_up(self, steps: dict[Hashable, EventBatch]) -> bool:
        cacher, mirror, view = self._cacher, self._cacher.mirror, self._view()
        if cacher.closed or self._expiry() or self._cursor < mirror.floor:
            return False
        if self._sent_while_ahead or self._view_has_changed(view):
            return False
        if self._cursor >= mirror.version:
            return True
        if not (self._direct_writer and self._direct_writer.has_room):
            return False
        key = (self._asks, view, self._cursor)
        if (step := steps.get(key)) is None:
            step = self._next_step()
            step = steps[key] = step._replace(data=self._direct_writer.framed(step.data))
        self._direct_writer.write(step.data)
        cacher.bytes_served += step.size
        self._take(step)
        return self._cursor == mirror.version and not (self._waits_for_version and self._cursor > self._last_sent)

    def _expiry(self) -> ApiError | None:
        mirror = self._cacher.mirror
        if mirror.epochs_begun != self._epoch or mirror.epoch_over or mirror.is_of_earlier_epoch(self._cursor):
            return earlier_epoch()
        if self._too_old or self._cursor < mirror.listed_at:
            return expired(f"too old resource version: {self._cursor} ({mirror.floor})")
        shape, began_as = mirror.shape, self._shape
        if shape and shape is not began_as and (shape.type, shape.encoding) != (began_as.type, began_as.encoding):
            return expired("the resource's definition or encoding has changed")
        return None

    def _next_step(self) -> EventBatch:
        mirror = self._cacher.mirror
        events = mirror.events_after(self._cursor, BATCH)
        pieces: Pieces = []
        view, last_sent = self._view(), 0
        for event in events:
            selected = self._query.view(self._shape, event)
            if seen := selected and view.event(*selected, event.previous):
                pieces += self._frame(*seen)
                last_sent = event.entry.version
        data = b"".join(pieces)
        return EventBatch(events[-1].entry.version if events else mirror.version, last_sent, len(data), data)

    def _take(self, step: EventBatch) -> bytes:
        self._cursor, self._last_sent = step.cursor, step.last_sent or self._last_sent
        return step.data

    def _early_corrections(self) -> bytes:
        """Returns a batch of the corrections that are sent before the events that the watch lacks.

        If they only followed the replay, a client that left in between would resume too late to be sent them.
        """
        self._take_view_changes()
        self._end_postponement()
        if not (keys := _some_of(self._to_repeat)):
            return b""
        self._corrected_early.update(keys)
        entries = filter(self._query.matches, self._cacher.mirror.entries_at(self._cursor, keys))
        return b"".join(piece for entry in entries for piece in self._correction(*self._view().correction_for(entry)))

    def _take_view_changes(self) -> None:
        view = self._view()
        if self._view_serial < view.serial:
            changed, self._view_serial = view.changed_since(self._view_serial), view.serial
            self._to_repeat |= changed
            self._corrected_early -= changed

    def _correction(self, event_type: str, shown: CachedObject) -> Pieces:
        """Encodes a correction under the watch's version, not the object's: the client resumes from its last event."""
        self._last_sent = self._cursor
        return self._frame(event_type, restamped(self._shape, shown, self._cursor))

    def _view_has_changed(self, view: TransformedView) -> bool:
        return bool(self._to_repeat or self._postponed or self._corrected_early or self._view_serial < view.serial)

    def _end_postponement(self) -> None:
        self._to_repeat |= self._postponed
        self._postponed.clear()

    def _needs_correction(self) -> bool:
        """Whether there are corrections to send now. It postpones those that are not safe to send yet.

        A client that listed in the cloud can stay ahead of a mirror for as long as the resource is quiet. If the mirror
        is not live, its objects may be older than that client's. The shared transform's changes are sent all the same:
        they are all that the client will hear of the site's pods until the link returns.
        """
        cacher, mirror, sent = self._cacher, self._cacher.mirror, self._sent_while_ahead
        due = self._view_has_changed(self._view())
        if not (due or sent):
            return False
        if self._cursor == mirror.version or cacher.is_live():
            self._end_postponement()
            return due or self._cursor == mirror.version or any(mirror.get(key) is not sent[key] for key in sent)
        self._take_view_changes()
        pending = self._to_repeat | self._corrected_early | self._postponed
        self._postponed = {key for key in pending if not cacher.transform.has_changed(key)}
        self._to_repeat, self._corrected_early = pending - self._postponed, set()
        return bool(self._to_repeat)

    def _corrections(self) -> bytes:
        mirror, view, sent = self._cacher.mirror, self._view(), self._sent_while_ahead
        self._take_view_changes()
        if not (self._to_repeat or self._corrected_early):
            self._to_repeat.update(key for key, entry in sent.items() if mirror.get(key) is not entry)
            if self._cursor == mirror.version and not self._to_repeat:
                sent.clear()
        pieces: Pieces = []
        for key in _some_of(self._to_repeat or self._corrected_early):
            entry, earlier = mirror.get(key), sent.pop(key, None)
            if entry and self._query.matches(entry):
                event_type, shown = view.correction_for(entry)
                if self._cursor > mirror.version:
                    sent[key] = entry
                    if not self._cacher.is_live():
                        self._cacher.transform.note_sent_stale(entry, self._cursor)
            elif earlier:
                event_type, shown = "DELETED", earlier
            else:
                continue
            pieces += self._correction(event_type, shown)
        return b"".join(pieces)

    def _frame(self, event_type: str, entry: CachedObject) -> Pieces:
        return encode_event(event_type, encode_object(self._shape, entry, self._encoding), self._encoding)

    def _bookmark(self, *, ends_initial_events: bool = False) -> bytes:
        self._last_sent = self._cursor
        body = encode_bookmark(self._shape, self._cursor, self._encoding, ends_initial_events=ends_initial_events)
        return b"".join(encode_event("BOOKMARK", body, self._encoding))
