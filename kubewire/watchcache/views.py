"""Showing a mirror's objects changed, by a rule whose other inputs change too. No I/O and no `await`.

The mirror is never changed. Selectors read the mirror's object, not what is shown for it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from kubewire.codec.objects import CachedObject, Shape
from kubewire.mirror import Mirror
from kubewire.runtime.sliced_jobs import Steps
from kubewire.watchcache.transform_cache import Affects, Rule, TransformCache

_Seen = tuple[str, CachedObject] | None

_EVENTS_KEPT = 1024
_serials = itertools.count(1)  # one sequence, so that a watch can go from one lens to another


class _Change(NamedTuple):
    serial: int
    epoch: int
    version: int
    appeared: bool


class ChangeLog:
    """The objects that have been shown otherwise while the mirror did not change."""

    def __init__(self, mirror: Mirror, on_change: Callable[[], None]) -> None:
        self._mirror, self._on_change = mirror, on_change
        self.by_key: dict[str, _Change] = {}
        self.serial = 0

    def note(self, keys: Iterable[str], *, appeared: bool = False) -> None:
        """Has them sent again, to open watches and to any that begins at or before the present version."""
        mirror = self._mirror
        if noted := dict.fromkeys(keys, _Change(next(_serials), mirror.epochs_begun, mirror.version, appeared)):
            self.by_key = {key: change for key, change in self.by_key.items() if mirror.get(key)} | noted
            self.serial = next(iter(noted.values())).serial
            self._on_change()

    def since(self, serial: int) -> set[str]:
        return {key for key, change in self.by_key.items() if change.serial > serial}

    def missed_at(self, version: int) -> set[str]:
        """By a client that was between watches. Its version may be from the cloud, and one that no event has."""
        epoch, place = self._mirror.epochs_begun, self._mirror.last_event_at(version)
        return {key for key, change in self.by_key.items() if change.epoch == epoch and change.version >= place}


class SharedTransform:
    """For all of a mirror's readers. Each changed object is made once."""

    def __init__(self, mirror: Mirror, on_change: Callable[[], None]) -> None:
        self.mirror, self.on_change = mirror, on_change
        self._cache = TransformCache(mirror)
        self.changes = ChangeLog(mirror, on_change)
        self._sent_stale: dict[str, CachedObject] = {}
        self._sent_stale_at = (0, 0)

    def note_sent_stale(self, entry: CachedObject, version: int) -> None:
        """A client at that later version was given this entry, and may have lost a newer one or a deletion by it."""
        epoch, earlier = self._sent_stale_at
        if epoch != self.mirror.epochs_begun or earlier < self.mirror.floor:
            self._sent_stale, earlier = {}, 0
        self._sent_stale[entry.key], self._sent_stale_at = entry, (self.mirror.epochs_begun, max(earlier, version))

    def sent_stale(self, version: int) -> list[CachedObject]:
        """What a client that resumes at that version may have been given so in an earlier watch."""
        epoch, latest = self._sent_stale_at
        return list(self._sent_stale.values()) if epoch == self.mirror.epochs_begun and version <= latest else []

    def has_changed(self, key: str) -> bool:
        """Whether it shows that object otherwise than the mirror has it, or has done so."""
        entry = self.mirror.get(key)
        return key in self.changes.by_key or (entry is not None and entry in self._cache.altered)

    def show(self, entry: CachedObject) -> CachedObject:
        return self._cache.of(entry) or entry

    @property
    def is_clear(self) -> bool:
        return self._cache.rule is None

    @property
    def behind(self) -> bool:
        return self._cache.behind

    def catching_up(self) -> Steps:
        return self._cache.catching_up()

    def changing_rule(self, rule: Callable[[Shape, CachedObject], CachedObject] | None, alters: Affects) -> Steps:
        """The rule or its inputs have changed. `alters` must be true of each entry that the new one changes."""
        cache, changed = self._cache, {}

        def judge(entry: CachedObject) -> CachedObject:
            # One that no reader has had through the lens may be held as the cloud has it.
            held, was = cache.altered.get(entry) or entry, self.show(entry)
            shown = rule(self.mirror.shape, entry) if rule and self.mirror.shape else entry
            changed[entry.key] = not held.raw == was.raw == shown.raw
            return shown

        def affects(entry: CachedObject) -> object:
            return entry in cache.altered or alters(entry)

        yield from cache.renewing(rule, affects, judge)
        self.changes.note(key for key, differs in changed.items() if differs)

    def altered(self) -> list[CachedObject]:
        """The mirror's entries that are shown otherwise. It is quick unless the lens is far behind."""
        for _ in self.catching_up():
            pass
        return list(self._cache.altered)

    def unsure_at(self, version: int) -> set[str]:
        """What a client at that version may hold otherwise: it was between watches, or it listed in the cloud."""
        return self.changes.missed_at(version) | {entry.key for entry in self._cache.altered}


class TransformedView:
    """What some of the readers see through the lens. Its rule can also hide an object."""

    def __init__(self, transform: SharedTransform) -> None:
        self._transform, self._mirror = transform, transform.mirror
        self._cache = TransformCache(transform.mirror)
        self._changes = ChangeLog(transform.mirror, transform.on_change)
        self._refocused_at = 0
        self._events: dict[tuple[str, CachedObject], _Seen] = {}
        """The latest, which the other watchers are about to ask for."""

    def show(self, entry: CachedObject) -> CachedObject | None:
        through = self._transform.show(entry)
        return self._cache.of(entry) if through is entry else self._apply(self._cache.rule, through)

    def _apply(self, rule: Rule | None, entry: CachedObject) -> CachedObject | None:
        return rule(self._mirror.shape, entry) if rule and self._mirror.shape else entry

    def show_all(self, entries: list[CachedObject]) -> list[CachedObject]:
        if not self._transform.is_clear:
            return list(filter(None, map(self.show, entries)))
        return list(filter(None, map(self._cache.of, entries))) if self.may_hide else entries

    @property
    def may_hide(self) -> bool:
        return self._cache.rule is not None

    @property
    def behind(self) -> bool:
        return self._cache.behind

    def catching_up(self) -> Steps:
        self._events.clear()
        return self._cache.catching_up()

    def changing_rule(self, rule: Rule | None, affects: Affects | None) -> Steps:
        """A rule never changes what it says: new inputs make a new rule. Readers get the old one until the end."""
        transform, serial = self._transform, self._transform.changes.serial
        appeared: dict[str, bool] = {}
        """Of each object that will be shown otherwise, whether it is hidden now."""

        def judge(entry: CachedObject) -> CachedObject | None:
            through, was = transform.show(entry), self.show(entry)
            plain = self._apply(rule, entry)
            shown = plain if through is entry else self._apply(rule, through)
            if (was and was.raw) == (shown and shown.raw):
                appeared.pop(entry.key, None)
            else:
                appeared[entry.key] = was is None
            return plain

        def changed_in_lens() -> set[str]:
            nonlocal serial
            earlier, serial = serial, transform.changes.serial
            return transform.changes.since(earlier) if earlier != serial else set()

        yield from self._cache.renewing(rule, affects, judge, changed_in_lens)
        self.repeat(key for key, is_new in appeared.items() if not is_new)
        self._changes.note((key for key, is_new in appeared.items() if is_new), appeared=True)

    def repeat(self, keys: Iterable[str]) -> None:
        self._refocused_at = self._mirror.version
        self._events.clear()
        self._changes.note(keys)

    def event(self, event_type: str, entry: CachedObject, previous: CachedObject | None) -> _Seen:
        """An event of the mirror as a watcher should get it."""
        if not self.may_hide:
            return event_type, self._transform.show(entry)
        if not self._transform.is_clear:
            return self._event(event_type, entry, previous)
        if (event_type, entry) not in self._events:
            if len(self._events) >= _EVENTS_KEPT:
                self._events.clear()
            self._events[event_type, entry] = self._event(event_type, entry, previous)
        return self._events[event_type, entry]

    def _event(self, event_type: str, entry: CachedObject, previous: CachedObject | None) -> _Seen:
        shown = self.show(entry)
        was_shown = event_type != "ADDED" and self.show(previous or entry) is not None
        if shown and event_type != "DELETED":
            return "MODIFIED" if was_shown else "ADDED", shown
        # Under an earlier rule the watcher may have been given it.
        in_doubt = event_type != "ADDED" and (entry.version <= self._refocused_at or entry.key in self._changes.by_key)
        return ("DELETED", shown or entry) if was_shown or in_doubt else None

    def again(self, entry: CachedObject) -> tuple[str, CachedObject]:
        """The event that corrects a watcher's copy of one of the mirror's objects."""
        shown, change = self.show(entry), self._changes.by_key.get(entry.key)
        return ("ADDED" if change and change.appeared else "MODIFIED", shown) if shown else ("DELETED", entry)

    @property
    def serial(self) -> int:
        return max(self._changes.serial, self._transform.changes.serial)

    def changed_since(self, serial: int) -> set[str]:
        return self._changes.since(serial) | self._transform.changes.since(serial)

    def unsure_at(self, version: int) -> set[str]:
        return self._changes.missed_at(version) | self._transform.unsure_at(version)
