"""Both sides of relaying, as the daemon starts them and the management port shows them."""

from __future__ import annotations

from collections.abc import Coroutine, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric

from coordinator.protocol import RelayNote
from kubewire.exposition import family
from kubewire.tasks import Signal, now
from yurthub.cloud import Cloud
from yurthub.config import Settings
from yurthub.coordinators import Coordinators
from yurthub.link import Link
from yurthub.relay.borrower import Borrower
from yurthub.relay.lender import Lender
from yurthub.relay.roster import Roster

_LOOK_SECONDS = 1.0


class Relay:
    def __init__(
        self, settings: Settings, coordinators: Coordinators, cloud: Cloud, link: Link, changed: Signal
    ) -> None:
        self._coordinators, self._changed = coordinators, changed
        self._roster = Roster(settings.node_name, settings.leader_elect_lease_duration)
        self.borrower = Borrower(settings, self._roster, coordinators, cloud, link, changed)
        self.lender = Lender(settings, self._roster, coordinators, cloud, link, changed)

    def work(self) -> list[Coroutine[Any, Any, None]]:
        return [self._follow_pool(), self.borrower.run(), self.lender.run()]

    def note(self) -> RelayNote:
        return self.lender.offer or RelayNote(via=self.borrower.via or "")

    async def _follow_pool(self) -> None:
        coordinators, roster = self._coordinators, self._roster
        while True:
            view, offers = coordinators.view, roster.offers
            if view:
                roster.take(view.relays or {}, coordinators.client.session.endpoint.host, now())
            if roster.offers != offers:
                self._changed.notify()
            await self._changed.until(lambda: coordinators.view is not view, _LOOK_SECONDS)  # noqa: B023

    def status(self) -> dict[str, Any]:
        return {
            "via": self.borrower.via,
            "reason": self.borrower.reason,
            "neighbours": sorted(self._roster.offers),
            "address": self.lender.address,
            "offering": self.lender.offer is not None,
            "tunnels": dict(sorted(self.lender.tunnels.items())),
            "carriedBytes": self.lender.traffic.received + self.lender.traffic.sent,
        }

    def metrics(self) -> Iterator[Metric]:
        borrower, traffic = self.borrower, self.lender.traffic
        yield Gauge("yurthub_relayed", "1 while this hub goes through a neighbour.", bool(borrower.via))
        yield Counter("yurthub_relay_attempts", "Tries of a neighbour's link.", borrower.attempts)
        yield Gauge("yurthub_relay_tunnels", "Tunnels that neighbours have open here.", self.lender.tunnels.total())
        directions = [("received", traffic.received), ("sent", traffic.sent)]
        yield family(Counter, "yurthub_relay_bytes", "Neighbours' bytes on this hub's link.", ["direction"], directions)
