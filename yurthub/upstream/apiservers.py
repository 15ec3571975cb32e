"""Chooses among several apiservers, as `--lb-mode` says.

An apiserver that is cut off from etcd keeps its watches open and silent, and only /readyz shows the fault. So in every
mode the hub leaves an apiserver that is not ready for one that is.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Sequence
from functools import partial

from kubewire.client.dial import Endpoint
from kubewire.errors import PEER_ERRORS, ApiError
from kubewire.runtime.logs import log
from yurthub.component import Component, Loops
from yurthub.config import Settings
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link

_ANSWER_SECONDS = 10.0
_NOT_READY = "the apiserver is not ready"


class ApiserverChooser(Component):
    """Checks the readiness of the apiservers, if there are several, and moves requests between them."""

    def __init__(self, cloud: CloudClient, link: Link, settings: Settings) -> None:
        self._run = partial(_choose, cloud, link, settings)

    def loops(self) -> Loops:
        return {"the choice of an apiserver": self._run}


async def _choose(cloud: CloudClient, link: Link, settings: Settings) -> None:
    streaks: Counter[Endpoint] = Counter()
    """How many times in a row each apiserver has been found ready."""
    pause = 1 if settings.lb_mode == "rr" else settings.heartbeat_interval_seconds
    while True:
        await asyncio.sleep(pause)
        pause = settings.heartbeat_interval_seconds
        endpoints = cloud.node_session.route.endpoints
        if len(endpoints) == 1 or link.down:
            streaks.clear()
            continue
        await _leave_if_not_ready(cloud)
        if settings.lb_mode == "rr":
            others = [each for each in endpoints if each != cloud.node_session.endpoint]
            await asyncio.gather(*(_check_lane(cloud, each) for each in others))
            cloud.balancer.move_to(cloud.node_session.endpoint)  # or other callers could stay on an unready one
            continue
        if settings.lb_mode == "priority":
            await _return_to_earlier(cloud, endpoints, streaks, settings.heartbeat_healthy_threshold)
        cloud.balancer.leave("it was only for a check")  # an idle connection would cost pings on the link


async def _leave_if_not_ready(cloud: CloudClient) -> None:
    current = cloud.node_session.endpoint
    if await _is_ready(cloud, None) is not False:
        return
    for other in cloud.node_session.route.endpoints:
        if other != current and await _is_ready(cloud, other):
            log.warning("leaving an apiserver that is not ready", server=str(current), next=str(other))
            cloud.disconnect(_NOT_READY, other)
            return


async def _check_lane(cloud: CloudClient, endpoint: Endpoint) -> None:
    if ready := await _is_ready(cloud, endpoint):
        cloud.balancer.ready.add(endpoint)
    elif ready is None:
        cloud.balancer.ready.discard(endpoint)
    else:
        cloud.balancer.leave(_NOT_READY, endpoint)


async def _return_to_earlier(
    cloud: CloudClient, endpoints: Sequence[Endpoint], streaks: Counter[Endpoint], threshold: int
) -> None:
    for endpoint in endpoints:
        if endpoint == cloud.node_session.endpoint:
            cloud.balancer.move_to(endpoint)  # other callers' connections fail over by themselves
            return
        streaks[endpoint] = streaks[endpoint] + 1 if await _is_ready(cloud, endpoint) else 0
        if streaks[endpoint] >= threshold:
            log.info("returning to a preferred apiserver", server=str(endpoint))
            streaks.clear()
            cloud.balancer.move_to(endpoint)
            return


async def _is_ready(cloud: CloudClient, endpoint: Endpoint | None) -> bool | None:
    """Probes /readyz. Returns None if there was no clear answer, which a slow link is enough to explain."""
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            await cloud.probe("/readyz", cloud.balancer.to(endpoint) if endpoint else None)
    except (*PEER_ERRORS, TimeoutError) as error:
        return False if isinstance(error, ApiError) and error.code >= 500 else None
    return True
