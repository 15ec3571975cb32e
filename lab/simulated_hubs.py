"""Stands in for a node and its hub, as the manager sees them: a Node's Ready condition, and the reports in its Hub."""

from __future__ import annotations

import time
from typing import Any

import msgspec

from kubewire.runtime.clock import rfc3339
from kubewire.version import VERSION
from lab.api import Api
from lab.cluster import Cluster
from poolapi import fleet
from poolapi.contract import POOL_LABEL
from poolapi.fleet import Condition, HubStatus, LinkBytes, Outage, Summary, as_time, in_words

STRATEGIC_MERGE = {"Content-Type": "application/strategic-merge-patch+json"}
_YEAR = 365 * 86400


def hub_status(pool: str, at: float | None = None, *, month_bytes: int = 50_000_000, **changes: Any) -> HubStatus:
    """Returns the whole report of a healthy follower, with these fields changed."""
    at = time.time() if at is None else at
    counts = LinkBytes(rfc3339(at)[:10], month_bytes // 10, month_bytes, month_bytes // 5, month_bytes * 2)
    words = map(in_words, (counts.today, counts.this_month, counts.saved_this_month))
    problems = changes.get("problems", ())
    status = HubStatus(
        pool=pool,
        release=VERSION,
        role="follower",
        health=fleet.DEGRADED if problems else fleet.HEALTHY,
        offline_ready=True,
        certificates={kind: as_time(at + _YEAR) for kind in ("node", "serving", "pool", "ca")},
        last_outage=Outage(as_time(at - 86400), 90),
        link_bytes=counts,
        summary=Summary(problems[0] if problems else "", *words),
        reported_at=as_time(at),
        conditions=tuple(Condition(kind, "True", kind, as_time(at)) for kind in (fleet.RUNNING, fleet.OFFLINE_READY)),
    )
    return msgspec.structs.replace(status, **changes)


def stopped_status(pool: str, at: float | None = None, **changes: Any) -> HubStatus:
    """Returns the last report of a hub that was stopped."""
    stopped = Condition(fleet.RUNNING, "False", "Stopped", as_time(time.time() if at is None else at))
    changes |= {"health": fleet.OFFLINE, "problems": ("the hub was stopped",), "conditions": (stopped,)}
    return hub_status(pool, at, **changes)


class SimulatedHub:
    """Writes what one node would, with the client that it is given."""

    def __init__(self, api: Api, name: str, uid: str, pool: str, headers: dict[str, str] | None = None) -> None:
        self._api, self._headers = api, headers or {}
        self.name, self.uid, self.pool = name, uid, pool
        self.path = f"{fleet.HUBS}/{name}"

    async def apply(self, status: object, field_manager: str = fleet.FIELD_MANAGER) -> None:
        body, target = fleet.hub_object(self.name, self.uid, status), f"{self.path}?fieldManager={field_manager}"
        headers = self._headers | {"Content-Type": fleet.APPLY}
        (await self._api.call("PATCH", f"{target}&force=true", body, headers)).checked()

    async def report(self, at: float | None = None, **changes: Any) -> None:
        await self.apply(hub_status(self.pool, at, **changes))

    async def set_ready(self, status: str) -> None:
        """With `Unknown`, it does what the node lifecycle controller does once kubelet's Lease has run out."""
        ready = {"type": "Ready", "status": status, "lastHeartbeatTime": rfc3339(time.time())}
        path, headers = f"/api/v1/nodes/{self.name}/status", self._headers | STRATEGIC_MERGE
        (await self._api.call("PATCH", path, {"status": {"conditions": [ready]}}, headers)).checked()


async def add_simulated_hub(cluster: Cluster, name: str, pool: str) -> SimulatedHub:
    """Registers a Ready Node, and returns a hub that has its credential and has not reported yet."""
    metadata = {"name": name, "labels": {POOL_LABEL: pool} if pool else {}}
    status = {"conditions": [{"type": "Ready", "status": "True"}]}
    node = await cluster.admin.write("POST", "/api/v1/nodes", {"metadata": metadata, "status": status})
    return SimulatedHub(cluster.client(cluster.node_identity(name)), name, node["metadata"]["uid"], pool)
