"""Decides whether the node works with the settings that the hub has just started with."""

from __future__ import annotations

import asyncio

from kubewire.errors import PEER_ERRORS, describe
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link

REACH_SECONDS = 25.0
"""Short enough for the earlier settings to be back before the cloud takes the node for gone, which is after 40 s."""
RENEW_SECONDS = 60.0
_LOOK_SECONDS = 2.0


async def why_not_working(node: str, cloud: CloudClient, link: Link, renewals: int, *, may_relay: bool) -> str:
    """Returns "" once the hub has reached the cloud, and has seen kubelet renew the node's Lease that many times.

    It asks the cloud for the Lease, so that this holds for a kubelet that goes round the hub too.
    """

    def reaches_cloud() -> bool:
        return link.healthy and (may_relay or not link.relayed)

    if not await link.changed.until(reaches_cloud, REACH_SECONDS):
        return f"the hub did not reach the cloud within {REACH_SECONDS:g}s: {link.problem or 'only a neighbour does'}"
    path, seen, cause = f"/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node}", set(), ""
    try:
        async with asyncio.timeout(RENEW_SECONDS):
            while True:
                try:
                    seen.add(((await cloud.call("GET", path)).get("spec") or {}).get("renewTime"))
                    cause = ""
                except PEER_ERRORS as error:
                    cause = f": {describe(error)}"
                if len(seen) > renewals and reaches_cloud():
                    return ""
                await asyncio.sleep(_LOOK_SECONDS)
    except TimeoutError:
        return f"kubelet did not keep renewing its Lease within {RENEW_SECONDS:g}s{cause}"
