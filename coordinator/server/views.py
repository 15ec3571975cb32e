"""What hubs need to know of the pool, drawn from its members' reports."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

import msgspec

from poolapi.protocol import NEWEST, FeedState, Leader, MemberReport, PoolView


def make_view(
    store: str,
    leader: Leader | None,
    members: Mapping[str, MemberReport],
    demand: set[str],
    generations: Mapping[str, str],
) -> PoolView:
    """Builds the pool's view and its tag. `heads` is left empty, because the heads move with every event."""
    reports = members.values()
    leading = members.get(leader.node) if leader else None
    if leader and leading and leading.lease != leader.lease:
        leading = None  # the leader's report is from before this term
    feeds = {name: leading.feeds.get(name, FeedState.STARTING) for name in leading.offers} if leading else {}
    lost = {
        name: FeedState.STALLED for name, state in feeds.items() if state is FeedState.LIVE and name not in generations
    }
    offline = bool(leading and not leading.cloud_healthy)
    epochs: dict[str, set[str]] = {}
    awaited: dict[str, int] = {}
    for report in reports:
        awaited |= {name: max(version, awaited.get(name, 0)) for name, version in report.awaits.items()}
        for name, epoch in report.held.items():
            epochs.setdefault(name, set()).add(epoch)
    view = PoolView(
        tag="",
        store=store,
        leader=leader,
        wanted=tuple(sorted(demand.union(*(each.wants for each in reports)))),
        heads={},
        feeds=feeds | lost,
        leader_heard=leading is not None,
        leader_offline=offline,
        has_successor=bool(offline and leader and any(each.succeeds == leader.lease for each in reports)),
        held_epochs={name: sorted(found) for name, found in epochs.items()},
        candidates_hold=tuple(
            sorted({name for each in reports if each.candidate and each.cloud_healthy for name in each.held})
        ),
        protocol=min([NEWEST, *(each.protocol for each in reports)]),
        relays={node: each.relay for node, each in members.items() if each.relay},
        image_ports={node: each.image_port for node, each in members.items() if each.image_port},
        awaited=awaited,
        streams=True,
        has_linked_candidate=any(
            each.candidate and each.cloud_healthy and not (each.relay and each.relay.via) for each in reports
        ),
    )
    digest = hashlib.sha256(msgspec.json.encode([view, generations], order="sorted")).hexdigest()
    return msgspec.structs.replace(view, tag=digest[:16])
