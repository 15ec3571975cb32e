"""Weighs a watch's bookmarks against the lists that it needs without them, whenever its connection ends."""

from __future__ import annotations

from kubewire import limits
from kubewire.runtime.recent import remember
from kubewire.runtime.tasks import now
from yurthub.selections.selection import Selection

_HOUR, _DAY = 3600.0, 86400.0
_DAY_OF_BOOKMARKS = 256 * limits.KIB  # one a minute, in a packet of its own
_MOST_TIMES = 48


class Expiries:
    """Remembers when each selection's version was too old to resume from."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._times: dict[int, tuple[float, ...]] = {}
        """By a selection's hash, as selectors can be long."""

    def note(self, selection: Selection) -> None:
        key = hash(selection)
        remember(self._times, key, (*self._times.get(key, ()), now())[-_MOST_TIMES:], self._most)

    def outweigh(self, selection: Selection, size: int) -> bool:
        """Whether lists of that size would cost more than bookmarks. Even on a perfect link there is one a day."""
        ages = [now() - each for each in self._times.get(hash(selection), ())]
        lists = sum(each < _DAY for each in ages) + (not selection.name)  # one object is confirmed with no list
        return sum(each < _HOUR for each in ages) > 1 or lists * size > _DAY_OF_BOOKMARKS
