"""Shows clients a mirror's objects in changed form, by rules that can themselves change. No I/O and no `await`.

    mirror -> SharedTransform (one for all readers) -> TransformedView (one for each group of readers) -> clients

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
_serials = itertools.count(1)  # one sequence for all change logs, so that a watch can move between views


class _Change(NamedTuple):
    """When an object's shown form last changed, and whether it was hidden before that."""

    serial: int
    epoch: int
    version: int
    appeared: bool


class ChangeLog:
    """Records the objects whose shown form changed without an event in the mirror, so that watches can be corrected."""

    def __init__(self, mirror: Mirror, on_change: Callable[[], None]) -> None:
        self._mirror, self._on_change = mirror, on_change
        self.by_key: dict[str, _Change] = {}
        self.serial = 0

    def note(self, keys: Iterable[str], *, appeared: bool = False) -> None:
        """Has these objects sent again, to open watches and to any that begins at or before the present version."""
        mirror = self._mirror
        if noted := dict.fromkeys(keys, _Change(next(_serials), mirror.epochs_begun, mirror.version, appeared)):
            self.by_key = {key: change for key, change in self.by_key.items() if mirror.get(key)} | noted
            self.serial = next(iter(noted.values())).serial
            self._on_change()

    def since(self, serial: int) -> set[str]:
        return {key for key, change in self.by_key.items() if change.serial > serial}

    def missed_at(self, version: int) -> set[str]:
        """Returns the keys whose corrections a client that resumes at `version` may have missed between watches.

        The client's version may come from the cloud, and be one that no event has.
        """
        epoch, place = self._mirror.epochs_begun, self._mirror.last_event_at(version)
        return {key for key, change in self.by_key.items() if change.epoch == epoch and change.version >= place}


class SharedTransform:
    """Changes a mirror's objects in the same way for all of its readers. Each changed object is made once.

    Its rule cannot hide an object. The hub's overlay uses it.
    """

    def __init__(self, mirror: Mirror, on_change: Callable[[], None]) -> None:
        self.mirror, self.on_change = mirror, on_change
        self._cache = TransformCache(mirror)
        self.changes = ChangeLog(mirror, on_change)
        self._sent_stale: dict[str, CachedObject] = {}
        self._sent_stale_at = (0, 0)

    def note_sent_stale(self, entry: CachedObject, version: int) -> None:
        """Records that a client at `version`, which is ahead of the mirror, was sent this entry.

        The entry may have overwritten a newer object or a deletion in that client's cache.
        """
        epoch, earlier = self._sent_stale_at
        if epoch != self.mirror.epochs_begun or earlier < self.mirror.floor:
            self._sent_stale, earlier = {}, 0
        self._sent_stale[entry.key], self._sent_stale_at = entry, (self.mirror.epochs_begun, max(earlier, version))

    def sent_stale(self, version: int) -> list[CachedObject]:
        """Returns the stale entries that a client resuming at `version` may have been sent in an earlier watch."""
        epoch, latest = self._sent_stale_at
        return list(self._sent_stale.values()) if epoch == self.mirror.epochs_begun and version <= latest else []

    def has_changed(self, key: str) -> bool:
        """Whether the transform changes that object, or has changed it before."""
        entry = self.mirror.get(key)
        return key in self.changes.by_key or (entry is not None and entry in self._cache.altered)

    def show(self, entry: CachedObject) -> CachedObject:
        return self._cache.of(entry) or entry

    @property
    def has_no_rule(self) -> bool:
        return self._cache.rule is None

    @property
    def behind(self) -> bool:
        return self._cache.behind

    def catching_up(self) -> Steps:
        return self._cache.catching_up()

    def changing_rule(self, rule: Callable[[Shape, CachedObject], CachedObject] | None, alters: Affects) -> Steps:
        """Switches to a new rule in steps, and has the objects whose shown form changes sent again.

        Call it when the rule or its inputs change. `alters` must be true of each entry that the new rule changes.
        """
        cache, changed = self._cache, {}

        def judge(entry: CachedObject) -> CachedObject:
            # If no reader was ever sent the transformed entry, clients may hold it as the cloud has it.
            held, was = cache.altered.get(entry) or entry, self.show(entry)
            shown = rule(self.mirror.shape, entry) if rule and self.mirror.shape else entry
            changed[entry.key] = not held.raw == was.raw == shown.raw
            return shown

        def affects(entry: CachedObject) -> object:
            return entry in cache.altered or alters(entry)

        yield from cache.rebuild(rule, affects, judge)
        self.changes.note(key for key, differs in changed.items() if differs)

    def altered(self) -> list[CachedObject]:
        """Returns the mirror's entries that the rule changes. It is quick unless the cache is far `behind`."""
        for _ in self.catching_up():
            pass
        return list(self._cache.altered)

    def keys_to_correct(self, version: int) -> set[str]:
        """Returns the keys that a client resuming at `version` may hold in another form than is shown now.

        It may have missed a correction between watches, or have listed in the cloud, where nothing is transformed.
        """
        return self.changes.missed_at(version) | {entry.key for entry in self._cache.altered}


class TransformedView:
    """What one group of readers sees: the shared transform's output, passed through a rule of the view's own.

    That rule can also hide an object. The hub has a view for each component whose replies it filters.
    """

    def __init__(self, transform: SharedTransform) -> None:
        self._transform, self._mirror = transform, transform.mirror
        self._cache = TransformCache(transform.mirror)
        self._changes = ChangeLog(transform.mirror, transform.on_change)
        self._rule_changed_at = 0
        self._events: dict[tuple[str, CachedObject], _Seen] = {}
        """The latest results of `event`, which the view's other watches are about to ask for."""

    def show(self, entry: CachedObject) -> CachedObject | None:
        through = self._transform.show(entry)
        return self._cache.of(entry) if through is entry else self._apply(self._cache.rule, through)

    def _apply(self, rule: Rule | None, entry: CachedObject) -> CachedObject | None:
        return rule(self._mirror.shape, entry) if rule and self._mirror.shape else entry

    def show_all(self, entries: list[CachedObject]) -> list[CachedObject]:
        if not self._transform.has_no_rule:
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
        """Switches to a new rule in steps. Readers get the old rule's results until the last step.

        A rule must always give the same result for the same object: new inputs make a new rule.
        """
        transform, serial = self._transform, self._transform.changes.serial
        appeared: dict[str, bool] = {}
        """For each object whose shown form will change, whether it is hidden now."""

        def judge(entry: CachedObject) -> CachedObject | None:
            through, was = transform.show(entry), self.show(entry)
            plain = self._apply(rule, entry)
            shown = plain if through is entry else self._apply(rule, through)
            if (was and was.raw) == (shown and shown.raw):
                appeared.pop(entry.key, None)
            else:
                appeared[entry.key] = was is None
            return plain

        def changed_in_transform() -> set[str]:
            nonlocal serial
            earlier, serial = serial, transform.changes.serial
            return transform.changes.since(earlier) if earlier != serial else set()

        yield from self._cache.rebuild(rule, affects, judge, changed_in_transform)
        self.repeat(key for key, is_new in appeared.items() if not is_new)
        self._changes.note((key for key, is_new in appeared.items() if is_new), appeared=True)

    def repeat(self, keys: Iterable[str]) -> None:
        self._rule_changed_at = self._mirror.version
        self._events.clear()
        self._changes.note(keys)

    def event(self, event_type: str, entry: CachedObject, previous: CachedObject | None) -> _Seen:
        """Returns a mirror's event as this view's watches should get it, or None if they should get nothing."""
        if not self.may_hide:
            return event_type, self._transform.show(entry)
        if not self._transform.has_no_rule:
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
        # The object is hidden now, but the watch may have been sent it under an earlier rule.
        in_doubt = event_type != "ADDED" and (
            entry.version <= self._rule_changed_at or entry.key in self._changes.by_key
        )
        return ("DELETED", shown or entry) if was_shown or in_doubt else None

    def correction_for(self, entry: CachedObject) -> tuple[str, CachedObject]:
        """Returns the event that corrects a client's copy of one of the mirror's objects."""
        shown, change = self.show(entry), self._changes.by_key.get(entry.key)
        return ("ADDED" if change and change.appeared else "MODIFIED", shown) if shown else ("DELETED", entry)

    @property
    def serial(self) -> int:
        return max(self._changes.serial, self._transform.changes.serial)

    def changed_since(self, serial: int) -> set[str]:
        return self._changes.since(serial) | self._transform.changes.since(serial)

    def keys_to_correct(self, version: int) -> set[str]:
        return self._changes.missed_at(version) | self._transform.keys_to_correct(version)
