"""Makes kubelet replace the old tokens that it was given offline, as soon as the link is back.

kubelet looks at a pod's tokens only when it syncs the pod: up to 90 s apart, but at once when an annotation changes.
A node may change its pods' annotations through their status.
"""

from __future__ import annotations

import asyncio
from typing import NamedTuple
from urllib.parse import quote

from kubewire.errors import PEER_ERRORS, ApiError, describe
from kubewire.reflector.metadata import METADATA_OF_ONE
from kubewire.runtime.clock import rfc3339
from kubewire.runtime.logs import log
from yurthub.diskcache.keys import Key
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link

ANNOTATION = "yurthub.io/tokens-due"
_ANSWER_SECONDS, _PAUSE_SECONDS, _AT_ONCE = 20.0, 5.0, 8


class ReplayedToken(NamedTuple):
    """A pod for which kubelet was given a cached token offline."""

    namespace: str
    name: str
    uid: str
    due: float
    """The time from which kubelet wants a new token, by the cloud's clock."""


async def prompt_kubelet(replayed: dict[Key, ReplayedToken], cloud: CloudClient, link: Link) -> None:
    """Runs for ever. While the link is healthy, it annotates each pod in `replayed` whose token is due."""
    while True:
        if not await link.changed.until(lambda: link.healthy and replayed, _PAUSE_SECONDS):
            continue
        waiting = dict(replayed)
        due = list({each.uid: each for each in waiting.values() if each.due <= cloud.time}.values())
        failed = set()
        for start in range(0, len(due), _AT_ONCE):
            some = due[start : start + _AT_ONCE]
            settled = await asyncio.gather(*(_annotate(cloud, each) for each in some))
            failed |= {each.uid for each, done in zip(some, settled, strict=True) if not done}
        for key in (key for key, each in waiting.items() if each.uid not in failed):
            replayed.pop(key, None)
        await asyncio.sleep(_PAUSE_SECONDS)


async def _annotate(cloud: CloudClient, pod: ReplayedToken) -> bool:
    """Sets the annotation on the pod. Returns False if that failed and is worth retrying."""
    path = f"/api/v1/namespaces/{quote(pod.namespace, safe='')}/pods/{quote(pod.name, safe='')}/status"
    body = {"metadata": {"uid": pod.uid, "annotations": {ANNOTATION: rfc3339(cloud.time)}}}
    try:
        await cloud.call("PATCH", path, body, accept=METADATA_OF_ONE, seconds=_ANSWER_SECONDS)
    except PEER_ERRORS as error:
        log.info("cannot prompt kubelet for a new token", pod=f"{pod.namespace}/{pod.name}", error=describe(error))
        return isinstance(error, ApiError) and error.code < 500 and error.code != 429
    return True
