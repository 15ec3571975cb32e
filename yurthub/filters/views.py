"""Filtering what mirrors serve: one view of each mirror for each component that has, or has had, a filter on it."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import structlog

from kubewire.entries import Entry, Shape
from kubewire.errors import WireError
from kubewire.lens import HidingRule, View
from kubewire.mirror import Mirror
from kubewire.serving import ServedMirror
from yurthub.filters.chain import Chain
from yurthub.filters.listings import Listings

log = structlog.get_logger()


@dataclass(slots=True)
class _Focus:
    view: View
    chain: Chain | None = None
    repeated: bool = False


class Views:
    def __init__(self, listings: Listings) -> None:
        self._listings = listings
        self._of: WeakKeyDictionary[ServedMirror, dict[str, _Focus]] = WeakKeyDictionary()

    def chooser(self, served: ServedMirror, component: str) -> Callable[[], View]:
        """A watch asks again and again, since the configuration can give its component a filter at any time."""
        focuses = self._of.setdefault(served, {})
        return lambda: focuses[component].view if component in focuses else served.view

    def refocus(self, served: ServedMirror, component: str, chain: Chain, *, proven: bool) -> None:
        focuses, mirror = self._of.setdefault(served, {}), served.mirror
        formerly = self._listings.altered_in_earlier_run(component, chain.resource)
        if not (mirror.shape and (component in focuses or chain.filters or formerly)):
            return
        focus = focuses.get(component) or focuses.setdefault(component, _Focus(View(served.lens)))
        if focus.chain != chain:
            affected = _affected(mirror, focus.chain, chain)
            focus.view.refocus(self._rule(component, chain) if chain.filters else None, affected)
            focus.chain = chain
            if proven:
                self._listings.forget_altered(chain.resource, lambda namespace: not mirror.snapshot().span(namespace))
        # A client may still hold what an earlier run showed it, and at a later version than a mirror from disk has.
        if formerly and not focus.repeated and (proven or focus.chain is chain):
            focus.view.repeat(each.key for each in _touchable(mirror, formerly))
            focus.repeated = proven

    def _rule(self, component: str, chain: Chain) -> HidingRule:
        def rule(shape: Shape, entry: Entry) -> Entry | None:
            try:
                shown = chain.show(entry, shape.encoding)
            except WireError as error:
                log.warning("an object that cannot be filtered is hidden", object=entry.key, error=str(error))
                shown = None
            if shown is not entry:
                self._listings.note_altered(component, chain.resource, entry.namespace)
            return shown

        return rule


def _touchable(mirror: Mirror, namespaces: Iterable[str]) -> Iterator[Entry]:
    snapshot = mirror.snapshot()
    for namespace in namespaces:
        yield from snapshot.entries(snapshot.span(namespace))


def _affected(mirror: Mirror, before: Chain | None, after: Chain) -> Iterable[Entry]:
    """Services come and go all the time, and each of those changes only its own namespace."""
    if before and (before.filters, before.dependencies) == (after.filters, after.dependencies):
        keys = _difference(before.services, after.services)
        if keys is not None:
            return _touchable(mirror, {key.partition("/")[0] for key in keys})
    return mirror.snapshot().entries()


def _difference(before: Container[str], after: Container[str]) -> set[str] | None:
    if before is after:
        return set()
    return before.keys() ^ after.keys() if isinstance(before, dict) and isinstance(after, dict) else None
