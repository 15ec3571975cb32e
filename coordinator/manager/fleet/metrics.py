"""The fleet's metrics, in Prometheus' text format.

They are written out here because prometheus_client would hold the event loop for most of a second at 5,000 hubs. No
label needs escaping: names are DNS names, and whatever else a node claims is replaced unless it is a word that we know.
The label is `hub` and not `node`, which the usual scrape configurations set to the node that runs the manager.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from coordinator.manager.fleet import overview
from coordinator.manager.fleet.objects import LEADER, SiteNode
from coordinator.manager.fleet.turns import Plan
from poolapi.fleet import HEALTHY, LinkBytes
from poolapi.pool_settings import APPLIED, APPLYING, REFUSED, UNDONE

_HELP = {
    "yurthub_fleet_hubs": "Nodes that are in a pool or have a Hub.",
    "yurthub_fleet_hub_info": "Always 1, with what the hub last reported.",
    "yurthub_fleet_hub_online": "1 while the cloud hears the node, and its hub is not offline.",
    "yurthub_fleet_hub_healthy": "1 while the hub is online and has no problem.",
    "yurthub_fleet_hub_offline_ready": "1 if the node would get through an outage.",
    "yurthub_fleet_hub_not_reporting": "1 for a node with no report. Absent for others.",
    "yurthub_fleet_hub_wrong_pool": "1 for a hub whose pool is not that of its Node. Absent for others.",
    "yurthub_fleet_hub_old_release": "1 for a hub that is older than the manager. Absent for others.",
    "yurthub_fleet_hub_certificate_expiry_timestamp_seconds": "When a certificate in use ends.",
    "yurthub_fleet_hub_link_bytes": "Bytes across the link, in this day or month of UTC.",
    "yurthub_fleet_hub_saved_bytes": "Bytes that sharing kept off the link, in this day or month of UTC.",
    "yurthub_fleet_hub_last_outage_seconds": "How long the last outage took.",
    "yurthub_fleet_hub_last_outage_end_timestamp_seconds": "When the last outage ended.",
    "yurthub_fleet_pool_nodes": "Nodes in the pool.",
    "yurthub_fleet_pool_nodes_online": "Those that are online.",
    "yurthub_fleet_pool_nodes_offline_ready": "Those that would get through an outage.",
    "yurthub_fleet_pool_nodes_settings_applied": "Those that have the pool's settings.",
    "yurthub_fleet_pool_has_leader": "1 while an online hub leads the pool.",
    "yurthub_fleet_pool_settings": "Always 1, with the reason of the Pool's condition SettingsApplied.",
    "yurthub_fleet_pool_link_bytes": "The sum of its hubs' bytes across the link.",
    "yurthub_fleet_pool_saved_bytes": "The sum of what sharing saved its hubs.",
}
_ROLES = ("", LEADER, "follower", "standalone")
_SETTINGS_STATES = ("", APPLYING, APPLIED, REFUSED, UNDONE)
_CERTIFICATES = ("node", "serving", "pool", "ca")
_RELEASE = re.compile(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})[-+.\w]{0,24}", re.ASCII)
_OTHER = "other"


class FleetMetrics:
    """Collects the samples of one scrape."""

    def __init__(self, day: str, own_release: str) -> None:
        """`day` is today in UTC, as YYYY-MM-DD."""
        self._day, self._own_release = day, _numbers(own_release)
        self._lines: dict[str, bytearray] = defaultdict(bytearray)
        self._hubs = 0

    def add_pool(self, pool: str, nodes: Sequence[SiteNode], plan: Plan) -> None:
        labels = f'pool="{pool}"'
        self._add("yurthub_fleet_pool_nodes", labels, len(nodes))
        self._add("yurthub_fleet_pool_nodes_online", labels, sum(each.online for each in nodes))
        ready = sum(bool(each.status.offline_ready) for each in nodes)
        self._add("yurthub_fleet_pool_nodes_offline_ready", labels, ready)
        self._add("yurthub_fleet_pool_nodes_settings_applied", labels, plan.applied)
        self._add("yurthub_fleet_pool_has_leader", labels, bool(overview.leader(nodes)))
        self._add("yurthub_fleet_pool_settings", f'{labels},reason="{plan.reason}"', 1)
        counts = [each.link_bytes(self._day) for each in nodes]
        self._add_bytes("yurthub_fleet_pool_link_bytes", "yurthub_fleet_pool_saved_bytes", labels, counts)
        for node in nodes:
            self.add_hub(node)

    def add_hub(self, node: SiteNode) -> None:
        status, labels = node.status, f'hub="{node.name}",pool="{node.pool}"'
        self._hubs += 1
        self._add("yurthub_fleet_hub_online", labels, node.online)
        if not node.reports:
            self._add("yurthub_fleet_hub_not_reporting", labels, 1)
            return
        self._add("yurthub_fleet_hub_info", f"{labels},{_claims(node)}", 1)
        self._add("yurthub_fleet_hub_healthy", labels, node.online and status.health == HEALTHY)
        if status.offline_ready is not None:
            self._add("yurthub_fleet_hub_offline_ready", labels, status.offline_ready)
        if node.in_wrong_pool:
            self._add("yurthub_fleet_hub_wrong_pool", labels, 1)
        if () < _numbers(status.release) < self._own_release:
            self._add("yurthub_fleet_hub_old_release", labels, 1)
        for kind in _CERTIFICATES:
            if end := status.certificates.get(kind):
                which = f'certificate="{kind}",{labels}'
                self._add("yurthub_fleet_hub_certificate_expiry_timestamp_seconds", which, end.timestamp())
        if status.link_bytes:
            counts = [node.link_bytes(self._day)]
            self._add_bytes("yurthub_fleet_hub_link_bytes", "yurthub_fleet_hub_saved_bytes", labels, counts)
        if outage := status.last_outage:
            self._add("yurthub_fleet_hub_last_outage_seconds", labels, outage.seconds)
            self._add("yurthub_fleet_hub_last_outage_end_timestamp_seconds", labels, outage.ended_at.timestamp())

    def text(self) -> bytes:
        lines = self._lines | {"yurthub_fleet_hubs": f"yurthub_fleet_hubs {self._hubs}\n".encode()}
        parts: list[bytes | bytearray] = []
        for name, about in _HELP.items():
            parts += f"# HELP {name} {about}\n# TYPE {name} gauge\n".encode(), lines.get(name, b"")
        return b"".join(parts)

    def _add_bytes(self, link: str, saved: str, labels: str, counts: Sequence[LinkBytes]) -> None:
        day, month = f'{labels},period="day"', f'{labels},period="month"'
        self._add(link, day, sum(each.today for each in counts))
        self._add(link, month, sum(each.this_month for each in counts))
        self._add(saved, day, sum(each.saved_today for each in counts))
        self._add(saved, month, sum(each.saved_this_month for each in counts))

    def _add(self, name: str, labels: str, value: float) -> None:
        self._lines[name] += f"{name}{{{labels}}} {int(value)}\n".encode()


def _claims(node: SiteNode) -> str:
    status = node.status
    release = status.release if _numbers(status.release) else _OTHER
    role = "" if not node.online else status.role if status.role in _ROLES else _OTHER
    state = status.settings.state if status.settings else ""
    return f'release="{release}",role="{role}",settings="{state if state in _SETTINGS_STATES else _OTHER}"'


@lru_cache(maxsize=64)
def _numbers(release: str) -> tuple[int, ...]:
    """Returns a release's three numbers, or none if the text is not a release."""
    found = _RELEASE.fullmatch(release)
    return tuple(map(int, found.groups())) if found else ()
