"""Showing a mirror's objects changed, by a rule whose other inputs change too. No I/O and no `await`.

The mirror is never changed. Selectors read the mirror's object, not what is shown for it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from kubewire.entries import Entry, Shape
from kubewire.mirror import Mirror

Rule = Callable[[Shape, Entry], Entry]
"""Returns the entry itself if it leaves it alone."""
HidingRule = Callable[[Shape, Entry], Entry | None]

_serials = itertools.count(1)  # one sequence, so that a watch can go from one lens to another


class _Change(NamedTuple):
    serial: int
    epoch: int
    version: int
    appeared: bool


class Changes:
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


class Lens:
    """For all of a mirror's readers. Each changed object is made once."""

    def __init__(self, mirror: Mirror, on_change: Callable[[], None]) -> None:
        self.mirror, self.on_change = mirror, on_change
        self._rule: Rule | None = None
        self._shown: dict[str, tuple[Entry, Entry]] = {}
        """The mirror's entry and what is shown for it, where they differ."""
        self.changes = Changes(mirror, on_change)

    def show(self, entry: Entry) -> Entry:
        if self._rule is None or self.mirror.shape is None:
            return entry
        made = self._shown.get(entry.key)
        if made and made[0] is entry:
            return made[1]
        shown = self._rule(self.mirror.shape, entry)
        if self.mirror.get(entry.key) is entry:
            self._shown.pop(entry.key, None)
            if shown is not entry:
                self._shown[entry.key] = (entry, shown)
        return shown

    @property
    def is_clear(self) -> bool:
        return self._rule is None

    def refocus(self, rule: Rule | None, affected: Iterable[Entry]) -> None:
        """The rule or its inputs have changed. `affected` must have each of the mirror's entries that it changes."""
        earlier, self._shown, self._rule = self._shown, {}, rule
        changed = []
        for entry in dict.fromkeys([*affected, *filter(None, map(self.mirror.get, earlier))]):
            made = earlier.get(entry.key)
            before = made[1] if made and made[0] is entry else entry
            if self.show(entry).raw != before.raw:
                changed.append(entry.key)
        self.changes.note(changed)

    def unsure_at(self, version: int) -> set[str]:
        """What a client at that version may hold otherwise: it was between watches, or it listed in the cloud."""
        return {*self.changes.missed_at(version), *self._shown}


class View:
    """What some of the readers see through the lens. Its rule can also hide an object."""

    def __init__(self, lens: Lens) -> None:
        self._lens, self._mirror = lens, lens.mirror
        self._rule: HidingRule | None = None
        self._changes = Changes(lens.mirror, lens.on_change)
        self._refocused_at = 0

    def show(self, entry: Entry) -> Entry | None:
        entry = self._lens.show(entry)
        return self._rule(self._mirror.shape, entry) if self._rule and self._mirror.shape else entry

    def show_all(self, entries: list[Entry]) -> list[Entry]:
        return entries if self._rule is None and self._lens.is_clear else list(filter(None, map(self.show, entries)))

    @property
    def may_hide(self) -> bool:
        return self._rule is not None

    def refocus(self, rule: HidingRule | None, affected: Iterable[Entry]) -> None:
        """A rule never changes what it says: new inputs make a new rule. `affected` is as for a lens."""
        before = [(entry, self.show(entry)) for entry in affected]
        self._rule, self._refocused_at = rule, self._mirror.version
        pairs = [(entry.key, was, self.show(entry)) for entry, was in before]
        self._changes.note(key for key, was, shown in pairs if was and was.raw != (shown and shown.raw))
        self._changes.note((key for key, was, shown in pairs if shown and not was), appeared=True)

    def repeat(self, keys: Iterable[str]) -> None:
        self._refocused_at = self._mirror.version
        self._changes.note(keys)

    def event(self, event_type: str, entry: Entry, previous: Entry | None) -> tuple[str, Entry] | None:
        """An event of the mirror as a watcher should get it."""
        shown = self.show(entry)
        if self._rule is None and shown:
            return event_type, shown
        was_shown = event_type != "ADDED" and self.show(previous or entry) is not None
        if shown and event_type != "DELETED":
            return "MODIFIED" if was_shown else "ADDED", shown
        # Under an earlier rule the watcher may have been given it.
        in_doubt = event_type != "ADDED" and (entry.version <= self._refocused_at or entry.key in self._changes.by_key)
        return ("DELETED", shown or entry) if was_shown or in_doubt else None

    def again(self, entry: Entry) -> tuple[str, Entry]:
        """The event that corrects a watcher's copy of one of the mirror's objects."""
        shown, change = self.show(entry), self._changes.by_key.get(entry.key)
        return ("ADDED" if change and change.appeared else "MODIFIED", shown) if shown else ("DELETED", entry)

    @property
    def serial(self) -> int:
        return max(self._changes.serial, self._lens.changes.serial)

    def changed_since(self, serial: int) -> set[str]:
        return self._changes.since(serial) | self._lens.changes.since(serial)

    def unsure_at(self, version: int) -> set[str]:
        return self._changes.missed_at(version) | self._lens.unsure_at(version)
