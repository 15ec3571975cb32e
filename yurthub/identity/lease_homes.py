"""Which Leases live in this node's site, and which did a moment ago."""

from __future__ import annotations

from collections.abc import Callable

from kubewire.runtime.tasks import now
from yurthub.identity.defaults import Learnt

Patterns = tuple[str, ...]

REMEMBER_SECONDS = 600.0
"""How long former patterns are kept, and so the longest that a Lease which has moved can be held off."""


class LeaseHomes:
    """Holds the chart's `pools.siteLeases` as it applies to this node, and its recent values."""

    def __init__(self, learnt: Learnt, *, in_pool: bool) -> None:
        self._has_run = bool(learnt.node)
        self.known = learnt.site_leases is not None or (self._has_run and not in_pool)
        """False until the cluster has first said what the node's pool and the chart's settings are."""
        self.heard = False
        """Whether the cluster has said so since the hub started."""
        self.patterns = learnt.site_leases or ()
        # No clock tells how long ago the hub stopped, so these count as having held until now.
        self.former: dict[Patterns, float] = dict.fromkeys(learnt.former_site_leases, now())
        """Earlier patterns, each with the monotonic time until which it held."""
        self.on_change: Callable[[], None] = lambda: None

    @property
    def all(self) -> list[Patterns]:
        return [self.patterns, *self.former]

    def learn(self, patterns: Patterns) -> bool:
        """Takes what the cluster says now. Returns whether that is news."""
        has_changed, is_first = patterns != self.patterns, not self.heard
        if has_changed and self._has_run:
            self.former[self.patterns] = now()
        self.known = self.heard = self._has_run = True
        self.patterns = patterns
        if has_changed:
            self.on_change()
        return has_changed or is_first

    def forget_old(self) -> None:
        self.former = {each: until for each, until in self.former.items() if now() < until + REMEMBER_SECONDS}
