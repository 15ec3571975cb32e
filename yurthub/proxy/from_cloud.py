"""The second back end: passes a request on to the cloud, and lets the offline cache see the reply."""

from __future__ import annotations

from contextlib import ExitStack

from kubewire.client.http1 import Tunnel
from kubewire.server import web
from yurthub.authz.authorizer import Access
from yurthub.diskcache.cache import Cache
from yurthub.diskcache.restores import RestoreDetector
from yurthub.diskcache.writes.handlers import WriteHandlers
from yurthub.filters.manager import Filtering
from yurthub.proxy import forwarding
from yurthub.proxy.stale_watches import StaleWatches
from yurthub.request import replies
from yurthub.request.context import Exchange
from yurthub.upstream.client import Cloud, casts_doubt
from yurthub.upstream.link import Link

_LEASE_SECONDS = 8.0  # kubelet gives a renewal 10 s


class CloudBackend:
    """Answers a request with the cloud's own reply."""

    def __init__(
        self,
        cloud: Cloud,
        link: Link,
        access: Access,
        cache: Cache,
        writes: WriteHandlers,
        filtering: Filtering,
        restores: RestoreDetector,
        stale_watches: StaleWatches,
    ) -> None:
        self._cloud, self._link, self._access, self._cache, self._writes = cloud, link, access, cache, writes
        self._filtering, self._restores, self._stale_watches = filtering, restores, stale_watches

    async def answer(self, exchange: Exchange) -> web.StreamResponse:
        """Raises LinkError or WireError if the cloud gives no reply, or one that shows it to be broken."""
        request, api = exchange.request, exchange.api
        outbound = await forwarding.outbound(request, api, exchange.headers, exchange.body)
        with ExitStack() as until_end:
            reply = until_end.enter_context(await self._cloud.send(exchange.caller, outbound, in_turn=True, parsed=api))
            if casts_doubt(reply):
                await self._link.require_working(reply)
            if reply.status == 409 and exchange.caller.is_node and api.namespace == "kube-node-lease":
                # After a restore, kubelet's next renewal would overwrite the best evidence of it.
                await self._restores.settled(_LEASE_SECONDS)
            if refusal := await self._stale_watches.refusal_once_checked(exchange):
                return await replies.deliver(request, refusal, None, None)
            exchange.answered_by = "cloud"
            if reply.status == 401 and api.subresource != "proxy":
                await self._access.rejected(exchange.caller)
            if isinstance(reply, Tunnel):
                return await forwarding.join(request, reply)
            record = None if api.reads else await self._writes.recording(exchange, reply)
            answer = await forwarding.recorded_answer(reply, record) if record else None
            sieve = await self._filtering.sieve(exchange, reply.status)
            if answer is None:
                gzipped = forwarding.passes_gzip(request, api, reply) and not sieve
                tap = await self._cache.tap(exchange, reply, until_end, gzipped=gzipped)
                answer = forwarding.passing_answer(reply, tap, gzipped=gzipped)
            return await replies.deliver(request, answer, exchange.recall, sieve)
