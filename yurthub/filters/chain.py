"""Applying filters to an object, once for all who ask for it."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from kubewire.editing import edited
from kubewire.entries import Entry
from kubewire.negotiation import Encoding
from kubewire.resources import CONFIG_MAPS, PODS, PROTOBUF_TYPES, Resource
from yurthub.filters.interface import Filter, Inputs, Kind

_MESSAGES = {PODS: "PodEnvironment", CONFIG_MAPS: "ConfigMap"} | {key: it.kind for key, it in PROTOBUF_TYPES.items()}


class Results:
    """What each filter last made of each entry, for as long as that entry lives."""

    def __init__(self) -> None:
        # True and False stand for the entry itself, which must not keep itself alive, and for a hidden one.
        self._made: defaultdict[str, WeakKeyDictionary[Entry, tuple[Any, Entry | bool]]] = defaultdict(
            WeakKeyDictionary
        )

    def of(self, step: Filter[Any], setting: Any, entry: Entry, encoding: Encoding, message: str) -> Entry | None:
        made = self._made[step.name]
        earlier, result = made.get(entry, (None, True))
        if earlier != setting:
            raw = edited(entry.raw, encoding, message, lambda body: step.apply(body, setting))
            result = raw is not None and (raw is entry.raw or dataclasses.replace(entry, raw=raw, converted=None))
            made[entry] = (setting, result)
        return result if isinstance(result, Entry) else entry if result else None


@dataclass(frozen=True, slots=True)
class Chain:
    """Some filters of one resource, under fixed inputs."""

    resource: Resource
    filters: tuple[Filter[Any], ...]
    inputs: Inputs
    services: Container[str]
    results: Results

    def show(self, entry: Entry, encoding: Encoding) -> Entry | None:
        """The entry itself if it is left alone, and None if it is hidden. Raises WireError."""
        for step in self.filters:
            if step.only and step.only != (entry.namespace, entry.name):
                continue
            if (setting := step.setting(Kind(self.resource, encoding), entry, self.inputs, self.services)) is not None:
                if (shown := self.results.of(step, setting, entry, encoding, _MESSAGES[self.resource])) is None:
                    return None
                entry = shown
        return entry

    @property
    def dependencies(self) -> dict[str, Any]:
        """Chains with equal ones show the same, unless a Service has come or gone."""
        found = {step.name: step.depends_on(self.inputs) for step in self.filters}
        return {name: value for name, value in found.items() if value is not None}
