"""The numbers of the workload: one site's day, and the sample that is run in its place."""

from __future__ import annotations

from enum import StrEnum

SITES, NODES_IN_SITE = 100, 5
OTHER_NODES = (SITES - 1) * NODES_IN_SITE
POOL = "shop-000"
SEED = 1
DAY_SECONDS, DAYS_IN_MONTH = 86400, 30
LEASE_SECONDS, STATUS_SECONDS = 10, 300

IDLE_MINUTES = 10
SETTLING_SECONDS = 60
"""The least time from the site's being ready to the idle part."""
SERVICES, ENDPOINTS_IN_SLICE = 4, 100
REPLACED_PODS = 100
"""Each takes four updates. One of the pods is in the site."""
UPDATE_GAP_SECONDS = 0.2
"""Linux delays an acknowledgement by no more than this, so updates do not share one."""
NODE_REPORTS = OTHER_NODES
"""A whole round. Whatever the idle site does every five minutes then falls into the sample once, and is subtracted."""
CONFIG_MAP_BYTES, EDITS = 500_000, 3
LAYER_BYTES = 30_000_000


class Part(StrEnum):
    IDLE = "idle"
    ENDPOINTS = "endpoints"
    NODES = "nodes"
    CONFIGURATION = "configuration"
    RELEASE = "release"

    @property
    def label(self) -> str:
        return "A release" if self is Part.RELEASE else self.capitalize()


EVENTS_A_DAY = {
    Part.ENDPOINTS: 2000,
    Part.NODES: OTHER_NODES * DAY_SECONDS // STATUS_SECONDS,
    Part.CONFIGURATION: 10,
    Part.RELEASE: 1,
}
