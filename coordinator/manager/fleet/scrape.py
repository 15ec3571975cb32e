"""Reads the whole fleet from the manager's caches for one scrape."""

from __future__ import annotations

import time

from coordinator.manager.fleet import sites
from coordinator.manager.fleet.metrics import FleetMetrics
from coordinator.manager.state import ClusterState
from kubewire.runtime.clock import rfc3339
from kubewire.runtime.program import release
from kubewire.runtime.tasks import paced


async def scrape_fleet(state: ClusterState) -> bytes:
    """Lets the controllers run between pools. A node that moves meanwhile still appears at most once in each pool."""
    metrics = FleetMetrics(rfc3339(time.time())[:10], release())
    async for pool in paced(list(state.members)):
        if nodes := sites.site_nodes(state, pool):
            metrics.add_pool(pool, nodes, sites.plan_for(state, pool, nodes, sites.config_map_of(state, pool)))
    async for name in paced(list(state.hubs.items)):
        if name in state.nodes.items and not state.pool_of(name):
            metrics.add_hub(sites.site_node(state, name, ""))
    return metrics.text()
