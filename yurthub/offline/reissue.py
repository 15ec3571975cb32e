"""Has kubelet replace, as soon as the link is back, the old tokens that it was given offline.

kubelet looks at a pod's tokens only when it syncs the pod: up to 90 s apart, but at once when an annotation changes.
A node may change its pods' annotations through their status.
"""

from __future__ import annotations

import asyncio
from urllib.parse import quote

import msgspec
import structlog

from kubewire.client.messages import Request, make_headers
from kubewire.errors import PEER_ERRORS, ApiError, describe
from kubewire.tasks import Signal
from yurthub.certificates.slots import when
from yurthub.cloud import Cloud
from yurthub.identity import NODE
from yurthub.link import Link
from yurthub.offline.grants import Grants, Replayed

log = structlog.get_logger()

ANNOTATION = "yurthub.io/tokens-due"
_HEADERS = {
    "content-type": "application/merge-patch+json",
    "accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json",
    "user-agent": "yurthub",
}
_ANSWER_SECONDS, _PAUSE_SECONDS, _AT_ONCE = 20.0, 5.0, 8


async def prompt_kubelet(grants: Grants, cloud: Cloud, link: Link, changed: Signal) -> None:
    while True:
        if not await changed.until(lambda: link.healthy and grants.replayed, _PAUSE_SECONDS):
            continue
        waiting = dict(grants.replayed)
        due = list({each.uid: each for each in waiting.values() if each.due <= cloud.time}.values())
        failed = set()
        for start in range(0, len(due), _AT_ONCE):
            some = due[start : start + _AT_ONCE]
            settled = await asyncio.gather(*(_annotate(cloud, each) for each in some))
            failed |= {each.uid for each, done in zip(some, settled, strict=True) if not done}
        for key in (key for key, each in waiting.items() if each.uid not in failed):
            grants.replayed.pop(key, None)
        await asyncio.sleep(_PAUSE_SECONDS)


async def _annotate(cloud: Cloud, pod: Replayed) -> bool:
    """False if it is worth trying again."""
    path = f"/api/v1/namespaces/{quote(pod.namespace, safe='')}/pods/{quote(pod.name, safe='')}/status"
    body = msgspec.json.encode({"metadata": {"uid": pod.uid, "annotations": {ANNOTATION: when(cloud.time)}}})
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            with await cloud.send(NODE, Request("PATCH", path, make_headers(_HEADERS), body)) as reply:
                await (await reply.successful()).read()
    except (*PEER_ERRORS, TimeoutError) as error:
        log.info("cannot prompt kubelet for a new token", pod=f"{pod.namespace}/{pod.name}", error=describe(error))
        return isinstance(error, ApiError) and error.code < 500 and error.code != 429
    return True
