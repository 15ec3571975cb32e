"""One resource's objects and a byte-bounded history of its recent events.

A mirror has no I/O and no `await`. Readers keep only a version as their place in it, so a slow one
costs no memory, and reading a snapshot and then following from its version can miss nothing.
"""

from __future__ import annotations

import hashlib
import secrets
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from kubewire import limits
from kubewire.codec.objects import CachedObject, Shape

_EVENT_OVERHEAD = 500  # about what the Python objects around an event's bytes take
_VERSION = attrgetter("entry.version")
_MOST_FINGERPRINTS = 64


def cluster_of(epoch: str) -> str:
    """Returns the cluster's UID from an epoch.

    An epoch is the UID of the cluster's `kubernetes` Service and, after a restore, a random suffix.
    """
    return epoch.partition("/")[0]


def fingerprint(entries: Iterable[CachedObject]) -> bytes:
    """Hashes the objects' keys and versions, which must be given in key order.

    Their bytes are left out, because an upgrade of the apiserver can change them.
    """
    return hashlib.sha256("".join(f"{entry.key} {entry.version}\n" for entry in entries).encode()).digest()[:8]


@dataclass(slots=True, eq=False)
class Event:
    """One event in a mirror's history, with the object that it replaced, like the apiserver's `watchCacheEvent`."""

    type: str
    entry: CachedObject
    previous: CachedObject | None
    departure: CachedObject | None = None
    """`previous` under this event's version, made on first use.

    It is sent as DELETED to a watch whose selectors the object has stopped matching.
    """

    @property
    def size(self) -> int:
        return len(self.entry.raw) + _EVENT_OVERHEAD


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The objects at one version. It is valid only until the mirror next changes: do not `await` with one."""

    keys: Sequence[str]
    objects: Mapping[str, CachedObject]

    def span(self, namespace: str = "", start: str = "") -> range:
        """Returns the indexes in `keys` of one namespace or of all, beginning at the name or key `start`."""
        if not namespace:
            return range(bisect_left(self.keys, start), len(self.keys))
        # "0" is the character after "/".
        return range(bisect_left(self.keys, f"{namespace}/{start}"), bisect_left(self.keys, f"{namespace}0"))

    def entries(self, span: range | None = None) -> Iterator[CachedObject]:
        return map(self.objects.__getitem__, map(self.keys.__getitem__, self.span() if span is None else span))


class Mirror:
    """An in-memory copy of one resource and its recent events, like the apiserver's `watchCache`.

    Usually a `Reflector` fills it, and a `Cacher` serves from it.
    """

    def __init__(self, on_change: Callable[[], None] = lambda: None, history_limit: int = limits.HISTORY) -> None:
        self.shape: Shape | None = None
        """None until the first list. Until then the objects are unknown, which is not the same as there being none."""
        self.epoch = ""
        """Names one history of one cluster. Versions can be compared only within one epoch."""
        self._epoch_over = False
        self.epochs_begun = 0
        self.version = 0
        self.floor = 0
        """The oldest version from which a watch can resume: every event after it is in the history."""
        self.listed_at = 0
        self.swaps = 0
        """How often the whole state has been replaced, which can happen twice at one version."""
        self._earlier_epoch_reached = 0
        self._on_change = on_change
        self._objects: dict[str, CachedObject] = {}
        self._keys: list[str] = []
        self._history: list[Event] = []
        self._history_size = 0
        self._history_limit = history_limit
        self._fingerprints: dict[tuple[int, int], bytes] = {}

    def __len__(self) -> int:
        return len(self._objects)

    @property
    def epoch_over(self) -> bool:
        """Whether the cluster is known to have been restored, so that the next `replace` will begin a new epoch."""
        return self._epoch_over

    def end_epoch(self) -> bool:
        """Marks the mirror's contents as being from before a restore. Returns False if they were marked already."""
        was_over, self._epoch_over = self._epoch_over, True
        return not was_over

    def epoch_for_list(self) -> str:
        """The epoch that a new list of the same cluster belongs to: a fresh one if the present one is over."""
        return f"{cluster_of(self.epoch)}/{secrets.token_hex(4)}" if self._epoch_over else self.epoch

    def continues(self, epoch: str) -> bool:
        """Whether versions of that epoch can be compared with this mirror's."""
        return self.shape is not None and epoch == self.epoch and not self.epoch_over

    def replace(self, shape: Shape, epoch: str, version: int, entries: Iterable[CachedObject]) -> None:
        """Swaps the whole state in one step. Within an epoch the caller must not go backwards."""
        self._objects = {entry.key: entry for entry in entries}
        self._keys = sorted(self._objects)
        self._history, self._history_size = [], 0
        if not self.continues(epoch):
            self.epochs_begun, self._epoch_over = self.epochs_begun + 1, False
            self._earlier_epoch_reached = max(self._earlier_epoch_reached, self.version)
        self.shape, self.epoch, self.swaps = shape, epoch, self.swaps + 1
        self.version = self.floor = self.listed_at = version
        self._on_change()

    def apply(self, event_type: str, entry: CachedObject) -> list[Event]:
        """Applies the next event, and returns those that were evicted from the history to make room for it.

        An event that is not newer than the mirror is ignored, so a source may repeat itself.
        """
        if entry.version <= self.version:
            return []
        key = entry.key
        event = Event(event_type, entry, self._objects.get(key))
        if event_type != "DELETED":
            self._objects[key] = entry
            if event.previous is None:
                insort(self._keys, key)
        elif event.previous is not None:
            del self._objects[key]
            del self._keys[bisect_left(self._keys, key)]
        self.version = entry.version
        self._history.append(event)
        self._history_size += event.size
        evicted = self._trim()
        self._on_change()
        return evicted

    def advance(self, version: int) -> None:
        """Applies a bookmark: nothing happened to this resource up to `version`."""
        if version > self.version:
            self.version = version
            self._on_change()

    def _trim(self) -> list[Event]:
        count = 0
        # The newest event stays whatever its size, or no watcher would ever get it.
        while self._history_size > self._history_limit and count < len(self._history) - 1:
            self._history_size -= self._history[count].size
            count += 1
        evicted = self._history[:count]
        if evicted:
            del self._history[:count]
            self.floor = evicted[-1].entry.version
        return evicted

    def get(self, key: str) -> CachedObject | None:
        return self._objects.get(key)

    def is_of_earlier_epoch(self, version: int) -> bool:
        """Whether the version is ahead of the mirror, but was reached in an earlier epoch.

        A client that holds such a version would otherwise wait for the cluster to reach it again.
        """
        return self.version < version <= self._earlier_epoch_reached

    def is_contradicted_by(self, later_state: Iterable[tuple[str, int]]) -> bool:
        """Whether a later list's keys and versions show a write that the mirror should have seen, and has not.

        Such a write is at or before the mirror's version, so the list is from another history. A narrowed mirror skips
        some writes to the objects that it holds, so there an older object proves nothing.
        """
        skips = bool(self.shape and self.shape.type.narrowing)
        return any(not (skips and 0 < held < listed) for held, listed in self.unseen_writes(later_state))

    def unseen_writes(self, later_state: Iterable[tuple[str, int]]) -> Iterator[tuple[int, int]]:
        """Yields the held and the listed version of each object that differs, and that is no newer than the mirror."""
        for key, version in later_state:
            if version <= self.version and (held := getattr(self._objects.get(key), "version", 0)) != version:
                yield held, version

    def fingerprint(self, version: int) -> bytes:
        """Returns the fingerprint of the state at `version`, which must not be below the floor."""
        key = (self.swaps, self.last_event_at(version))
        if key not in self._fingerprints:
            if len(self._fingerprints) >= _MOST_FINGERPRINTS:
                self._fingerprints.clear()
            self._fingerprints[key] = fingerprint(self.snapshot(version).entries())
        return self._fingerprints[key]

    def events_after(self, version: int, size_limit: float = float("inf")) -> list[Event]:
        """Returns the events after `version`, which must not be below the floor.

        It stops once they reach `size_limit` bytes, but returns at least one if there is any.
        """
        events, size = [], 0
        for place in range(bisect_right(self._history, version, key=_VERSION), len(self._history)):
            events.append(self._history[place])
            size += events[-1].size
            if size >= size_limit:
                break
        return events

    def last_event_at(self, version: int) -> int:
        """Returns the version of the last event at or before `version`, or the floor if the history has none."""
        place = bisect_right(self._history, version, key=_VERSION)
        return self._history[place - 1].entry.version if place else self.floor

    def entries_at(self, version: int, keys: Iterable[str]) -> list[CachedObject]:
        """Returns the objects that those keys had at `version`, which must not be below the floor."""
        found = {key: self._objects.get(key) for key in keys}
        for event in reversed(self.events_after(version)):
            if event.entry.key in found:
                found[event.entry.key] = event.previous
        return list(filter(None, found.values()))

    def snapshot(self, version: int | None = None) -> Snapshot:
        """Returns the present state, or the state at `version`, which must not be below the floor."""
        later = [] if version is None else self.events_after(version)
        if not later:
            return Snapshot(self._keys, self._objects)
        objects = self._objects.copy()
        for event in reversed(later):
            if event.previous is None:
                objects.pop(event.entry.key, None)
            else:
                objects[event.entry.key] = event.previous
        return Snapshot(sorted(objects), objects)
