"""Filtering what mirrors serve: one view of each mirror for each component that has, or has had, a filter on it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import structlog

from kubewire.codec.objects import Entry, Shape
from kubewire.errors import WireError
from kubewire.mirror import Mirror
from kubewire.runtime.sliced_jobs import Chore, Work
from kubewire.runtime.tasks import Owner
from kubewire.watchcache.cacher import ServedMirror
from kubewire.watchcache.transform_cache import Rule
from kubewire.watchcache.views import View
from yurthub.filters.chain import Chain
from yurthub.filters.list_history import Listings

log = structlog.get_logger()


@dataclass(slots=True)
class _Focus:
    view: View
    chore: Chore
    wanted: Chain | None = None
    chain: Chain | None = None
    """What the view shows by."""
    repeated: bool = False


class Views:
    def __init__(self, listings: Listings) -> None:
        self._listings = listings
        self._of: WeakKeyDictionary[ServedMirror, dict[str, _Focus]] = WeakKeyDictionary()
        self._tasks = Owner()

    async def close(self) -> None:
        await self._tasks.close()

    def chooser(self, served: ServedMirror, component: str) -> Callable[[], View]:
        """A watch asks again and again, since the configuration can give its component a filter at any time."""
        focuses = self._of.setdefault(served, {})
        for closed in [each for each in self._of if each.closed]:
            del self._of[closed]  # its views refer to it, so it would never be collected
        return lambda: focuses[component].view if component in focuses else served.view

    def refocus(self, served: ServedMirror, component: str, chain: Chain, *, proven: bool) -> None:
        """Where that is long work, open watches go on under the earlier chain until it is done."""
        focuses = self._of.setdefault(served, {})
        formerly = self._listings.altered_in_earlier_run(component, chain.resource)
        if not (served.mirror.shape and (component in focuses or chain.filters or formerly)):
            return
        if (focus := focuses.get(component)) is None:
            focus = focuses[component] = _Focus(View(served.lens), Chore(self._tasks))
        if not focus.wanted == focus.chain == chain or focus.view.behind or (formerly and proven > focus.repeated):
            focus.wanted = chain
            focus.chore.ask(partial(self._refocusing, served.mirror, component, focus, chain, proven))

    async def settled(self, served: ServedMirror, component: str) -> None:
        """Until its view shows by the chain last given, or a later one. Raises ApiError."""
        if focus := self._of.get(served, {}).get(component):
            await focus.chore.done()

    def _refocusing(self, mirror: Mirror, component: str, focus: _Focus, chain: Chain, proven: bool) -> Work:
        if changed := focus.chain != chain:
            rule = self._rule(component, chain) if chain.filters else None
            yield from focus.view.refocusing(rule, chain.affected_since(focus.chain))
            focus.chain = chain
            if proven:
                self._listings.forget_altered(chain.resource, lambda namespace: not mirror.snapshot().span(namespace))
        else:
            yield from focus.view.catching_up()
        # A client may still hold what an earlier run showed it, and at a later version than a mirror from disk has.
        formerly = self._listings.altered_in_earlier_run(component, chain.resource)
        if formerly and not focus.repeated and (proven or changed):
            focus.view.repeat(_keys_in(mirror, formerly))
            focus.repeated = proven

    def _rule(self, component: str, chain: Chain) -> Rule:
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


def _keys_in(mirror: Mirror, namespaces: Iterable[str]) -> Iterator[str]:
    snapshot = mirror.snapshot()
    for span in map(snapshot.span, namespaces):
        yield from snapshot.keys[span.start : span.stop]
