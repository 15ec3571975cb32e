"""Showing a mirror's objects changed, by a rule whose other inputs change too. No I/O and no `await`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from kubewire.entries import Entry, Shape
from kubewire.mirror import Mirror

Rule = Callable[[Shape, Entry], Entry]
"""Returns the entry itself if it leaves it alone. It must not change what selectors read."""


class _Change(NamedTuple):
    serial: int
    epoch: int
    version: int


class Lens:
    """The mirror is never changed, and each changed object is made once for all of its readers."""

    def __init__(self, mirror: Mirror, on_change: Callable[[], None]) -> None:
        self._mirror, self._on_change = mirror, on_change
        self._rule: Rule | None = None
        self._shown: dict[str, tuple[Entry, Entry]] = {}
        """The mirror's entry and what is shown for it, where they differ."""
        self._changes: dict[str, _Change] = {}
        self.serial = 0
        """Counts the times that what is shown has changed while the mirror has not."""

    def show(self, entry: Entry) -> Entry:
        if self._rule is None or self._mirror.shape is None:
            return entry
        made = self._shown.get(entry.key)
        if made and made[0] is entry:
            return made[1]
        shown = self._rule(self._mirror.shape, entry)
        if self._mirror.get(entry.key) is entry:
            self._shown.pop(entry.key, None)
            if shown is not entry:
                self._shown[entry.key] = (entry, shown)
        return shown

    def show_all(self, entries: list[Entry]) -> list[Entry]:
        return entries if self._rule is None else [self.show(entry) for entry in entries]

    def refocus(self, rule: Rule | None, affected: Iterable[Entry]) -> None:
        """The rule or its inputs have changed. `affected` must have each of the mirror's entries that it changes."""
        earlier, self._shown, self._rule = self._shown, {}, rule
        changed = []
        for entry in dict.fromkeys([*affected, *filter(None, map(self._mirror.get, earlier))]):
            made = earlier.get(entry.key)
            before = made[1] if made and made[0] is entry else entry
            if self.show(entry).raw != before.raw:
                changed.append(entry.key)
        self.repeat(changed)

    def repeat(self, keys: list[str]) -> None:
        """Has these objects sent again, to open watches and to any that begins at or before the present version."""
        if not keys:
            return
        mirror = self._mirror
        self.serial += 1
        self._changes = {key: change for key, change in self._changes.items() if mirror.get(key)}
        self._changes |= dict.fromkeys(keys, _Change(self.serial, mirror.epochs_begun, mirror.version))
        self._on_change()

    def changed_since(self, serial: int) -> set[str]:
        return {key for key, change in self._changes.items() if change.serial > serial}

    def unsure_at(self, version: int) -> set[str]:
        """What a client at that version may hold otherwise: it was between watches, or it listed in the cloud."""
        epoch = self._mirror.epochs_begun
        missed = (key for key, change in self._changes.items() if change.epoch == epoch and change.version >= version)
        return {*missed, *self._shown}
