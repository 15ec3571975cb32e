"""Filters what mirrors serve."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary, ref

from kubewire.api.resources import Resource
from kubewire.codec.objects import CachedObject, Shape
from kubewire.errors import WireError
from kubewire.mirror import Mirror
from kubewire.runtime.logs import log
from kubewire.runtime.sliced_jobs import SlicedJob, Steps
from kubewire.runtime.tasks import TaskOwner
from kubewire.watchcache.cacher import Cacher
from kubewire.watchcache.transform_cache import Rule
from kubewire.watchcache.views import TransformedView
from yurthub.filters.chain import FilterChain
from yurthub.filters.list_history import ListHistory


@dataclass(slots=True)
class _ViewState:
    """One component's view of one mirror, with the job that moves it to a new chain."""

    view: TransformedView
    job: SlicedJob
    narrowing: str | None
    """That of the mirror when `formerly` was set; None to have it set again."""
    formerly: list[str]
    """The namespaces in which clients may hold objects that were changed in another way than this view would."""
    wanted: FilterChain | None = None
    chain: FilterChain | None = None
    """The chain that the view applies. It lags behind `wanted` while the job runs."""
    repeated: bool = False


class FilteredViews:
    """Keeps one filtered view of each mirror for each component that has, or has had, a filter on it."""

    def __init__(self, list_history: ListHistory) -> None:
        self._list_history = list_history
        self._of: WeakKeyDictionary[Cacher, dict[str, _ViewState]] = WeakKeyDictionary()
        self._last_read: dict[tuple[str, Resource], ref[Cacher]] = {}
        self._tasks = TaskOwner()

    async def close(self) -> None:
        await self._tasks.close()

    def chooser(self, cacher: Cacher, component: str) -> Callable[[], TransformedView]:
        """Returns a function that gives the component's current view.

        A watch calls it repeatedly, since the configuration can give its component a filter at any time.
        """
        states = self._of.setdefault(cacher, {})
        for closed in [each for each in self._of if each.closed]:
            del self._of[closed]  # its views refer to it, so it would never be collected
        return lambda: states[component].view if component in states else cacher.view

    def note_read(self, cacher: Cacher, component: str, resource: Resource) -> None:
        """Call it before `update_view`. A client that comes from another mirror has missed this view's corrections."""
        earlier, self._last_read[component, resource] = self._last_read.get((component, resource)), ref(cacher)
        if earlier and earlier() is not cacher and (state := self._of.get(cacher, {}).get(component)):
            state.narrowing = None

    def update_view(self, cacher: Cacher, component: str, chain: FilterChain, *, proven: bool) -> None:
        """Starts moving the component's view to that chain. Open watches keep the earlier chain until that is done."""
        states = self._of.setdefault(cacher, {})
        if not (shape := cacher.mirror.shape):
            return
        state, narrowing = states.get(component), shape.type.narrowing
        if state is None or state.narrowing != narrowing:
            formerly = self._list_history.altered(component, chain.resource)
            if not (state or chain.filters or formerly):
                return
            state = state or _ViewState(TransformedView(cacher.transform), SlicedJob(self._tasks), narrowing, formerly)
            states[component], state.narrowing, state.formerly, state.repeated = state, narrowing, formerly, False
            state.wanted = None
        if (
            not state.wanted == state.chain == chain
            or state.view.behind
            or (state.formerly and proven > state.repeated)
        ):
            state.wanted = chain
            state.job.ask(partial(self._changing_rule, cacher.mirror, component, state, chain, proven))

    async def settled(self, cacher: Cacher, component: str) -> None:
        """Waits until the component's view applies the chain last given, or a later one. Raises ApiError."""
        if state := self._of.get(cacher, {}).get(component):
            await state.job.done()

    def _changing_rule(
        self, mirror: Mirror, component: str, state: _ViewState, chain: FilterChain, proven: bool
    ) -> Steps:
        if changed := state.chain != chain:
            rule = self._rule(component, chain) if chain.filters else None
            yield from state.view.changing_rule(rule, chain.affected_since(state.chain))
            state.chain = chain
            if proven:
                self._list_history.forget_altered(
                    chain.resource, lambda namespace: not mirror.snapshot().span(namespace)
                )
        else:
            yield from state.view.catching_up()
        # Send again what an earlier run of the hub filtered, or another mirror or narrowing. A client may still hold
        # that, and at a later resourceVersion than a mirror from disk has.
        if state.formerly and not state.repeated and (proven or changed):
            state.view.repeat(_keys_in(mirror, state.formerly))
            state.repeated = proven

    def _rule(self, component: str, chain: FilterChain) -> Rule:
        def rule(shape: Shape, entry: CachedObject) -> CachedObject | None:
            try:
                shown = chain.show(entry, shape.encoding)
            except WireError as error:
                log.warning("an object that cannot be filtered is hidden", object=entry.key, error=str(error))
                shown = None
            if shown is not entry or shape.type.narrowing:
                self._list_history.note_altered(component, chain.resource, entry.namespace)
            return shown

        return rule


def _keys_in(mirror: Mirror, namespaces: Iterable[str]) -> Iterator[str]:
    snapshot = mirror.snapshot()
    for span in map(snapshot.span, namespaces):
        yield from snapshot.keys[span.start : span.stop]
