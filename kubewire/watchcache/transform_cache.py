"""Caches each object's transformed form. Objects that the rule does not change are not stored."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from kubewire.codec.objects import CachedObject, Shape
from kubewire.mirror import Mirror
from kubewire.runtime.sliced_jobs import Steps

Rule = Callable[[Shape, CachedObject], CachedObject | None]
"""Transforms one object. It returns the entry itself to leave it unchanged, and None to hide it."""
Affects = Callable[[CachedObject], object]
"""A predicate that is true of each entry that a new rule may show differently from the previous rule."""


class TransformCache:
    """Holds one rule, and its results for those objects of a mirror that it changes or hides."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self.rule: Rule | None = None
        self.altered: dict[CachedObject, CachedObject | None] = {}
        """The rule's result for each such entry. May still hold entries that left the mirror since the last rebuild."""
        self._swaps, self._version = mirror.swaps, mirror.version
        """Where the mirror stood at the last rebuild. The rule has been applied to each entry that it had then."""

    @property
    def behind(self) -> bool:
        """Whether the mirror has changed since the last rebuild.

        `of` is still right, but runs the rule on new entries.
        """
        return self.rule is not None and (self._swaps, self._version) != (self._mirror.swaps, self._mirror.version)

    def of(self, entry: CachedObject) -> CachedObject | None:
        """Returns the entry as the rule shows it, or None if the rule hides it."""
        mirror, shown = self._mirror, self.altered.get(entry, entry)
        if shown is not entry or self.rule is None or mirror.shape is None:
            return shown
        present = mirror.get(entry.key) is entry
        if present and entry.version <= self._version and self._swaps == mirror.swaps:
            return entry
        shown = self.rule(mirror.shape, entry)
        if present and shown is not entry:
            self.altered[entry] = shown
        return shown

    def catching_up(self) -> Steps:
        return self.rebuild(self.rule, None, self.of) if self.behind else iter(())

    def rebuild(
        self,
        rule: Rule | None,
        affects: Affects | None,
        judge: Callable[[CachedObject], CachedObject | None],
        also: Callable[[], Iterable[str]] = tuple,
    ) -> Steps:
        """Rebuilds the cache for `rule`, in steps.

        The old rule holds until the last step, and the mirror may change between any two. `judge` applies the new rule.
        By the end it has been given the latest form of each object that `affects` is true of, that is new since the
        last rebuild, or whose key `also` has returned.
        """
        mirror, altered = self._mirror, self.altered.copy()
        swaps, version = (self._swaps, self._version) if self.rule else (mirror.swaps, mirror.version)

        def judging(entries: list[CachedObject], wanted: Affects) -> Steps:
            for entry in entries:
                if wanted(entry):
                    if (shown := judge(entry)) is entry:
                        altered.pop(entry, None)
                    else:
                        altered[entry] = shown
                yield

        if affects and swaps == mirror.swaps and (rule or self.rule):
            yield from judging(list(mirror.snapshot().objects.values()), affects)
        while rule or self.rule:
            keys = set(also())
            if swaps != mirror.swaps or version < mirror.floor:
                altered.clear()
                new = list(mirror.snapshot().objects.values())
            else:
                for event in mirror.events_after(version):
                    altered.pop(event.previous or event.entry, None)
                    keys.add(event.entry.key)
                new = list(filter(None, map(mirror.get, keys)))
            swaps, version = mirror.swaps, mirror.version
            if not new:
                break
            yield from judging(new, bool)
        self.rule, self.altered, self._swaps, self._version = rule, altered, swaps, version
