"""Keeps count of clients' open watches, and ends those that are passed on when they should be opened anew."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kubewire.errors import too_many_requests
from kubewire.runtime.metrics import Metric, gauge
from yurthub.component import Component
from yurthub.filters.manager import Filtering
from yurthub.mirrors.registry import Shares
from yurthub.proxy.from_mirror import MirrorReads
from yurthub.proxy.stale_watches import StaleWatches
from yurthub.request.context import Exchange
from yurthub.upstream.link import Link


class OpenWatches(Component):
    """Holds watches to --max-open-watches. A watch that it ends is resumed by its client, and so routed again."""

    def __init__(
        self,
        limit: int,
        link: Link,
        shares: Shares,
        from_mirror: MirrorReads,
        filtering: Filtering,
        stale_watches: StaleWatches,
    ) -> None:
        self._limit, self._link, self._shares, self._from_mirror = limit, link, shares, from_mirror
        self._filtering, self.stale = filtering, stale_watches
        # Kept apart by whether they are the node's, so that other callers cannot use up kubelet's.
        self._by_is_node: dict[bool, set[Exchange]] = {True: set(), False: set()}
        stale_watches.restores.on_stale_versions.append(self._end_where)
        shares.scope.on_change.append(lambda: self._end_where(self._is_newly_shared))
        filtering.on_change = lambda: self._end_where(self._has_other_filters)

    def metrics(self) -> Iterator[Metric]:
        yield gauge("yurthub_open_watches", "Clients' open watches.", sum(map(len, self._by_is_node.values())))

    @contextmanager
    def counting(self, exchange: Exchange) -> Iterator[None]:
        """Around one watch. Raises a 429 at the limit."""
        watches = self._by_is_node[exchange.caller.is_node]
        if len(watches) >= self._limit:
            raise too_many_requests(
                f"this hub has reached its limit of {self._limit} open watches (--max-open-watches)"
            )
        watches.add(exchange)
        try:
            yield
        finally:
            watches.discard(exchange)
            self.stale.ended(exchange)

    def end_all(self) -> None:
        """For a hub that is stopping."""
        self._shares.end_watches()
        self._link.end_waits()
        self._end_where()

    def _end_where(self, test: Callable[[Exchange], bool] = bool) -> None:
        for exchange in [*self._by_is_node[True], *self._by_is_node[False]]:
            if test(exchange) and exchange.recall:
                exchange.recall.ask()

    def _is_newly_shared(self, exchange: Exchange) -> bool:
        """A watch that is being passed on would go on crossing the link for up to an hour."""
        if exchange.query:
            return False
        self._from_mirror.parse_query(exchange)
        return self._from_mirror.wants_mirror(exchange)

    def _has_other_filters(self, exchange: Exchange) -> bool:
        return self._filtering.concerns(exchange) and not self._filtering.follow(exchange)
