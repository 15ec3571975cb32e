"""The second back end: passes a request on to the cloud, and lets the offline cache see the reply."""

from __future__ import annotations

from contextlib import ExitStack

from kubewire.client.http1 import Tunnel
from kubewire.server import web
from yurthub.authz.authorizer import DelegatingAuthorizer
from yurthub.diskcache.cache import DiskCache
from yurthub.diskcache.restores import RestoreDetector
from yurthub.diskcache.writes.handlers import WriteHandlers
from yurthub.filters.manager import FilterManager
from yurthub.proxy import forwarding
from yurthub.proxy.stale_watches import StaleWatches
from yurthub.request import replies
from yurthub.request.context import RequestContext
from yurthub.upstream.client import CloudClient, casts_doubt
from yurthub.upstream.link import Link

_LEASE_SECONDS = 8.0  # kubelet gives a renewal 10 s


class CloudBackend:
    """Answers a request with the cloud's own reply."""

    def __init__(
        self,
        cloud: CloudClient,
        link: Link,
        authorizer: DelegatingAuthorizer,
        cache: DiskCache,
        writes: WriteHandlers,
        filter_manager: FilterManager,
        restores: RestoreDetector,
        stale_watches: StaleWatches,
    ) -> None:
        self._cloud, self._link, self._authorizer, self._cache, self._writes = cloud, link, authorizer, cache, writes
        self._filter_manager, self._restores, self._stale_watches = filter_manager, restores, stale_watches

    async def answer(self, context: RequestContext) -> web.StreamResponse:
        """Proxies the request. Raises LinkError or WireError if the cloud gives no reply, or proves to be broken."""
        request, info = context.request, context.info
        outbound = await forwarding.outbound(request, info, context.headers, context.body)
        with ExitStack() as until_end:
            reply = until_end.enter_context(await self._cloud.send(context.caller, outbound, in_turn=True, parsed=info))
            if casts_doubt(reply):
                await self._link.require_working(reply)
            if reply.status == 409 and context.caller.is_node and info.namespace == "kube-node-lease":
                # Let the restore check finish first, since kubelet's next renewal would overwrite its best witness.
                await self._restores.settled(_LEASE_SECONDS)
            if refusal := await self._stale_watches.refusal_once_checked(context):
                return await replies.deliver(request, refusal, None, None)
            context.answered_by = "cloud"
            if reply.status == 401 and info.subresource != "proxy":
                await self._authorizer.rejected(context.caller)
            if isinstance(reply, Tunnel):
                return await forwarding.join(request, reply)
            record = None if info.reads else await self._writes.recording(context, reply)
            answer = await forwarding.recorded_answer(reply, record) if record else None
            response_filter = await self._filter_manager.response_filter(context, reply.status)
            if answer is None:
                gzipped = forwarding.passes_gzip(request, info, reply) and not response_filter
                tap = await self._cache.tap(context, reply, until_end, gzipped=gzipped)
                answer = forwarding.passing_answer(reply, tap, gzipped=gzipped)
            return await replies.deliver(request, answer, context.stopper, response_filter)
