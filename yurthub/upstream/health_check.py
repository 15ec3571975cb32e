"""Checks that the cloud really works, since an apiserver without etcd, or a bare load balancer, still answers.

Nothing here runs on an idle link. `Link` runs the check after a 5xx or a request that hangs, and while the link is not
healthy.
"""

from __future__ import annotations

import asyncio

from kubewire.client.session import Session
from kubewire.errors import ApiError, LinkError
from kubewire.runtime.tasks import first_of, now
from yurthub.upstream.client import CloudClient

ANSWER_SECONDS = 5.0
"""A working apiserver answers `/readyz` sooner, since it gives each of its checks 2 s."""
_ETCD_SECONDS = 3.0
_NEEDS_ETCD = "/api/v1/namespaces/default/services?fieldSelector=metadata.name%3D-"


class BrokenCloudError(LinkError):
    """Something answers at the apiserver's address, but cannot serve."""


async def require_working(cloud: CloudClient, session: Session) -> None:
    """Checks /readyz and, if that fails, a read that needs etcd. Raises LinkError, or the ApiError of a 401."""
    try:
        await first_of(cloud.probe("/readyz", session), _fail_when_overdue(session, cloud))
        return
    except ApiError as error:
        if error.code == 401:
            raise
        if error.code == 429:
            return  # it is busy, and has asked to be left alone
        unready = error
    # An apiserver that is starting, stopping or without its KMS is not ready either, and yet serves.
    lacks_etcd = "[-]etcd" in unready.message
    try:
        async with asyncio.timeout(_ETCD_SECONDS if unready.code >= 500 else None):
            await cloud.probe(_NEEDS_ETCD, session)
        return
    except ApiError as error:
        if (error.code == 429 or (error.reason and error.code < 500)) and not lacks_etcd:
            return  # the apiserver's own refusal
        why = f"it answers HTTP {error.code}" + ("" if error.reason else ", and is not an apiserver")
    except TimeoutError:
        why = f"it is not ready, and does not answer a read within {_ETCD_SECONDS:g}s"
    raise BrokenCloudError(f"{session.endpoint}: {'the apiserver cannot reach its etcd' if lacks_etcd else why}")


async def _fail_when_overdue(session: Session, cloud: CloudClient) -> None:
    """Raises BrokenCloudError once the connection is alive but the request has gone unanswered for too long.

    A load balancer in front of a frozen apiserver keeps its connections alive. A slow link must not be mistaken for
    that.
    """
    began = now()
    while True:
        await asyncio.sleep(1)
        # The first ping shows that the request has arrived, and the second that no reply is on its way.
        if await session.round_trip():
            await asyncio.sleep(ANSWER_SECONDS - 1)
            if await session.round_trip():
                break
        elif not session.http2_offered and now() - max(began, cloud.traffic.last_received_at) > ANSWER_SECONDS + 1:
            break
    raise BrokenCloudError(f"{session.endpoint}: it takes requests, and does not answer them")
