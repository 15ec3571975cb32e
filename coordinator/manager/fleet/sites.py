"""Reads one pool from the manager's caches, and says when what it reads has changed."""

from __future__ import annotations

from collections.abc import Callable

import msgspec

from coordinator.manager.fleet import turns
from coordinator.manager.fleet.objects import NO_REPORT, SiteNode
from coordinator.manager.state import ClusterState
from kubewire.client.rest import Object
from kubewire.errors import WireError
from poolapi import releases
from poolapi.contract import pool_object_name
from poolapi.pool_settings import SettingsRollout


def site_node(state: ClusterState, name: str, pool: str) -> SiteNode:
    hub = state.hubs.items.get(name)
    return SiteNode(name, pool, state.nodes.items[name].member.heard, hub.status if hub else NO_REPORT)


def site_nodes(state: ClusterState, pool: str) -> list[SiteNode]:
    return [site_node(state, name, pool) for name in sorted(state.members.get(pool, ()))]


def config_map_of(state: ClusterState, pool: str) -> Object | None:
    return state.config_maps.get(pool_object_name(pool))


def published_in(config_map: Object | None) -> SettingsRollout | None:
    try:
        return SettingsRollout.of(config_map)
    except WireError:  # hubs cannot read it either, so it gives nobody a turn
        return None


def claim_in(config_map: Object | None) -> releases.Claim | None:
    """One that cannot be read names no node, and is therefore soon withdrawn."""
    if (text := ((config_map or {}).get("data") or {}).get(releases.KEY)) is None:
        return None
    try:
        return msgspec.json.decode(text, type=releases.Claim)
    except (msgspec.DecodeError, RecursionError):
        return releases.Claim("", "", "", "", 0)


def plan_for(state: ClusterState, pool: str, nodes: list[SiteNode], config_map: Object | None) -> turns.Plan:
    known = state.pools.items.get(pool)
    settings = state.settings.pool_settings | (known.settings if known else {})
    planned = turns.plan(settings, known.retry if known else "", published_in(config_map), nodes)
    return turns.after_upgrade(planned, claim.node) if (claim := claim_in(config_map)) else planned


def on_change(state: ClusterState, handler: Callable[[str], None]) -> None:
    """Calls the handler with a pool's name when its Pool, its ConfigMap, or one of its Nodes or Hubs changes."""

    def of_node(name: str, *_: object) -> None:
        handler(state.pool_of(name))

    state.membership_handlers.append(handler)
    state.nodes.handlers.append(of_node)
    state.hubs.handlers.append(of_node)
    state.pools.handlers.append(lambda name, old, new: handler(name))
    state.config_maps.pool_handlers.append(handler)
