"""Combines the relay's client and server into one component."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from kubewire.runtime.metrics import Metric, counter, gauge
from kubewire.runtime.tasks import Signal, now
from poolapi.protocol import RelayStatus
from yurthub.component import Component, Loops
from yurthub.config import Settings
from yurthub.pool.membership import Membership
from yurthub.pool.relay.client import RelayClient
from yurthub.pool.relay.roster import RelayRoster
from yurthub.pool.relay.server import RelayServer
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link
from yurthub.upstream.published import PublishedSettings

_LOOK_SECONDS = 1.0


class Relay(Component):
    """Runs both sides of relaying, and adds this hub's `RelayStatus` to its reports to the coordinator."""

    def __init__(
        self, settings: Settings, membership: Membership, cloud: CloudClient, link: Link, published: PublishedSettings
    ) -> None:
        self._coordinators = coordinators = membership.coordinators
        self._changed = Signal(link.changed)
        """Notified when the link changes, and when this hub's offer or a neighbour's does."""
        self._roster = RelayRoster(settings.node_name, settings.leader_elect_lease_duration)
        self.client = RelayClient(settings, self._roster, coordinators, cloud, link, self._changed)
        self.server = RelayServer(settings, self._roster, coordinators, cloud, link, published, self._changed)
        membership.relay_status = self.note
        membership.report_changed.follow(self._changed)

    def loops(self) -> Loops:
        return {
            "the relay's roster": self._follow_pool,
            "the relay's client": self.client.run,
            "the relay's port": self.server.run,
        }

    async def close(self) -> None:
        await self.server.close()

    def problems(self) -> Iterable[str]:
        return self.client.problem, self.server.problem

    def note(self) -> RelayStatus:
        return self.server.offer or RelayStatus(via=self.client.via or "")

    async def _follow_pool(self) -> None:
        coordinators, roster = self._coordinators, self._roster
        while True:
            view, offers = coordinators.view, roster.offers
            if view:
                roster.take(view.relays or {}, coordinators.client.session.endpoint.host, now())
            if roster.offers != offers:
                self._changed.notify()
            await coordinators.changed.until(lambda: coordinators.view is not view, _LOOK_SECONDS)  # noqa: B023

    def status(self) -> dict[str, Any]:
        found = {
            "via": self.client.via,
            "reason": self.client.reason,
            "neighbours": sorted(self._roster.offers),
            "address": self.server.address,
            "offering": self.server.offer is not None,
            "tunnels": dict(sorted(self.server.tunnels.items())),
            "carriedBytes": self.server.traffic.received + self.server.traffic.sent,
        }
        return {"relay": found}

    def metrics(self) -> Iterator[Metric]:
        client, traffic = self.client, self.server.traffic
        yield gauge("yurthub_relayed", "1 while this hub goes through a neighbour.", bool(client.via))
        yield counter("yurthub_relay_attempts", "Tries of a neighbour's link.", client.attempts)
        yield gauge("yurthub_relay_tunnels", "Tunnels that neighbours have open here.", self.server.tunnels.total())
        yield counter(
            "yurthub_relay_bytes", "Neighbours' bytes on this hub's link.", traffic.by_direction(), "direction"
        )
