"""Counts clients' open watches, and ends proxied ones that should be routed or filtered anew."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kubewire.errors import too_many_requests
from kubewire.runtime.metrics import Metric, gauge
from yurthub.component import Component
from yurthub.filters.manager import FilterManager
from yurthub.mirrors.registry import MirrorRegistry
from yurthub.proxy.from_mirror import MirrorBackend
from yurthub.proxy.stale_watches import StaleWatches
from yurthub.request.context import RequestContext
from yurthub.site.leases.component import SiteLeases
from yurthub.upstream.link import Link


class OpenWatches(Component):
    """Enforces --max-open-watches, and ends proxied watches after a restore or a change of scope or filters.

    It also ends those of a Lease that has moved to or from the site.
    The client then resumes its watch, which is routed again.
    """

    def __init__(
        self,
        limit: int,
        link: Link,
        registry: MirrorRegistry,
        from_mirror: MirrorBackend,
        filter_manager: FilterManager,
        stale_watches: StaleWatches,
        site_leases: SiteLeases,
    ) -> None:
        self._limit, self._link, self._registry, self._from_mirror = limit, link, registry, from_mirror
        self._filter_manager, self.stale = filter_manager, stale_watches
        # The node's watches are counted separately, so that other callers cannot use up kubelet's allowance.
        self._by_is_node: dict[bool, set[RequestContext]] = {True: set(), False: set()}
        stale_watches.restores.on_stale_versions.append(
            lambda: self._end_where(lambda each: each.answered_by != "site")
        )
        registry.scope.on_change.append(lambda: self._end_where(self._is_newly_shared))
        filter_manager.on_change = lambda: self._end_where(self._has_other_filters)
        site_leases.on_change = lambda: self._end_where(site_leases.has_moved)

    def metrics(self) -> Iterator[Metric]:
        yield gauge("yurthub_open_watches", "Clients' open watches.", sum(map(len, self._by_is_node.values())))

    @contextmanager
    def counting(self, context: RequestContext) -> Iterator[None]:
        """Counts one watch for the duration of the block. Raises a 429 at the limit."""
        watches = self._by_is_node[context.caller.is_node]
        if len(watches) >= self._limit:
            raise too_many_requests(
                f"this hub has reached its limit of {self._limit} open watches (--max-open-watches)"
            )
        watches.add(context)
        try:
            yield
        finally:
            watches.discard(context)
            self.stale.ended(context)

    def end_all(self) -> None:
        """Ends every watch, when the hub is stopping."""
        self._registry.end_watches()
        self._link.end_waits()
        self._end_where()

    def _end_where(self, test: Callable[[RequestContext], bool] = bool) -> None:
        for context in [*self._by_is_node[True], *self._by_is_node[False]]:
            if test(context) and context.stopper:
                context.stopper.ask()

    def _is_newly_shared(self, context: RequestContext) -> bool:
        """Whether a mirror could take over this proxied watch, which would otherwise use the link for up to an hour."""
        if context.query:
            return False
        self._from_mirror.parse_query(context)
        return self._from_mirror.wants_mirror(context)

    def _has_other_filters(self, context: RequestContext) -> bool:
        return self._filter_manager.concerns(context) and not self._filter_manager.follow(context)
