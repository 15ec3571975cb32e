"""Applies a sequence of filters to an object, and shares the result between all readers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from kubewire.api.negotiation import Encoding
from kubewire.api.resources import Resource
from kubewire.codec.objects import CachedObject
from kubewire.watchcache.transform_cache import Affects
from yurthub.filters.interface import Filter, FilterInputs, InputsAndServices, ObjectKind


class ResultCache:
    """Caches each filter's latest result for each object that it changed, for as long as that object is alive."""

    def __init__(self) -> None:
        self._made: defaultdict[str, WeakKeyDictionary[CachedObject, tuple[Any, CachedObject | None]]] = defaultdict(
            WeakKeyDictionary
        )

    def of(self, step: Filter[Any], setting: Any, entry: CachedObject, kind: ObjectKind) -> CachedObject | None:
        made = self._made[step.name]
        earlier, result = made.get(entry, (None, None))
        if earlier != setting:
            raw = step.edit(kind, entry, setting)
            if raw is entry.raw:
                made.pop(entry, None)
                return entry
            if raw != (result and result.raw):
                result = None if raw is None else entry.with_raw(raw)
            made[entry] = (setting, result)
        return result


@dataclass(frozen=True, slots=True)
class FilterChain:
    """A sequence of filters for one resource, bound to fixed inputs."""

    resource: Resource
    filters: tuple[Filter[Any], ...]
    inputs: FilterInputs
    services: Container[str]
    results: ResultCache

    def show(self, entry: CachedObject, encoding: Encoding) -> CachedObject | None:
        """Returns the filtered object: `entry` itself if it is unchanged, or None if it is hidden. Raises WireError."""
        kind = ObjectKind(self.resource, encoding)
        for step in self.filters:
            if step.is_for(entry) and (setting := step.setting(kind, entry, self.inputs, self.services)) is not None:
                if (shown := self.results.of(step, setting, entry, kind)) is None:
                    return None
                entry = shown
        return entry

    def affected_since(self, earlier: FilterChain | None) -> Affects | None:
        """Returns a test for the objects that this chain may filter differently from `earlier`; None if none."""
        if earlier is None or earlier.filters != self.filters:
            return bool
        before = InputsAndServices(earlier.inputs, earlier.services)
        after = InputsAndServices(self.inputs, self.services)
        tests = [test for step in self.filters if (test := step.affected(self.resource, before, after))]
        if len(tests) > 1:
            return lambda entry: any(test(entry) for test in tests)
        return tests[0] if tests else None

    @property
    def dependencies(self) -> dict[str, Any]:
        """The inputs that each filter depends on, by its name.

        Chains with equal dependencies give the same results, unless a Service has been created or deleted.
        """
        found = {step.name: step.depends_on(self.inputs) for step in self.filters}
        return {name: value for name, value in found.items() if value is not None}
