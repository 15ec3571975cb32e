"""Leaving an apiserver that answers but has fallen behind, for another that has not."""

from __future__ import annotations

import asyncio

import structlog

from kubewire.client.dial import Endpoint
from kubewire.errors import PEER_ERRORS, ApiError
from yurthub.cloud import Cloud
from yurthub.link import Link

log = structlog.get_logger()

_ANSWER_SECONDS = 10.0


async def prefer_ready_apiserver(cloud: Cloud, link: Link, interval: float) -> None:
    """One that is cut off from etcd keeps its watches open and silent, and only its readiness shows it."""
    while True:
        await asyncio.sleep(interval)
        current = cloud.node_session.endpoint
        others = [each for each in cloud.node_session.route.endpoints if each != current]
        if not others or link.down or await _is_ready(cloud, None) is not False:
            continue
        for other in others:
            if await _is_ready(cloud, other):
                log.warning("leaving an apiserver that is not ready", server=str(current), next=str(other))
                cloud.disconnect("the apiserver is not ready", other)
                break


async def _is_ready(cloud: Cloud, endpoint: Endpoint | None) -> bool | None:
    """None if it did not say, which a slow link is enough to explain."""
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            await cloud.probe("/readyz", endpoint)
    except (*PEER_ERRORS, TimeoutError) as error:
        return False if isinstance(error, ApiError) and error.code >= 500 else None
    return True
