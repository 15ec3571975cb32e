"""The proxy's handler: the way of every request, from top to bottom."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext

import structlog

from kubewire.api.options import check_selector_sizes
from kubewire.api.request_info import parse_request
from kubewire.errors import ApiError, LinkError, WireError, unavailable
from kubewire.runtime.metrics import Metric, counter
from kubewire.server import web
from yurthub.authz.authenticator import Identifier
from yurthub.component import Component
from yurthub.diskcache.writes.handlers import WriteHandlers
from yurthub.filters.manager import Filtering
from yurthub.proxy import formats
from yurthub.proxy.from_cloud import CloudBackend
from yurthub.proxy.from_disk import DiskBackend
from yurthub.proxy.from_mirror import MirrorReads, no_copy
from yurthub.proxy.open_watches import OpenWatches
from yurthub.proxy.websocket import as_plain_watch, is_websocket_watch
from yurthub.request import replies
from yurthub.request.context import Exchange
from yurthub.upstream.link import Link

log = structlog.get_logger()


class Gate(Component):
    """Authenticates a request, and has one of three back ends answer it: a mirror, the cloud, or the disk.

    Each back end applies the caller's filters to what it sends.
    """

    def __init__(
        self,
        identifier: Identifier,
        link: Link,
        writes: WriteHandlers,
        filtering: Filtering,
        watches: OpenWatches,
        from_mirror: MirrorReads,
        from_cloud: CloudBackend,
        from_disk: DiskBackend,
    ) -> None:
        self._identifier, self._link, self._writes = identifier, link, writes
        self._filtering, self._watches = filtering, watches
        self._from_mirror, self._from_cloud, self._from_disk = from_mirror, from_cloud, from_disk
        self._requests: Counter[tuple[str, str, int]] = Counter()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        api = parse_request(request.method, request.raw_path)
        headers = replies.lower_case_headers(request)
        if over_websocket := is_websocket_watch(request, api):
            headers = as_plain_watch(headers)
        exchange = Exchange(request, api, headers, await self._identifier.identify(request, headers))
        status = 499  # the client left first
        try:
            check_selector_sizes(api)
            formats.negotiate(exchange, over_websocket=over_websocket)
            with self._watches.counting(exchange) if api.verb == "watch" else nullcontext():
                reply = await self._answer(exchange)
            status = reply.status
            return reply
        except ApiError as error:
            status = error.code
            raise
        finally:
            self._count(exchange, status)

    async def _answer(self, exchange: Exchange) -> web.StreamResponse:
        link = self._link
        await self._writes.notice(exchange)
        if link.unheard:
            await link.first_heartbeat()
        if refusal := self._watches.stale.refusal(exchange):
            return await replies.deliver(exchange.request, refusal, None, None)
        if self._filtering.concerns(exchange):
            await self._filtering.prepare(exchange)
            if self._filtering.applies_to(exchange):
                formats.ask_for_whole_objects(exchange)

        # 1. A mirror, if the resource is pool-scope, the caller may read it, and the answer would be the cloud's.
        self._from_mirror.parse_query(exchange)
        if (reply := await self._from_mirror.answer(exchange)) is not None:
            return reply

        # A node that boots on a silent link must not wait for each of its requests to time out.
        if link.unheard and not link.down and (reply := await self._from_disk.answer_early(exchange)) is not None:
            return reply

        # 2. The cloud. Refusals and mistakes go there too, so that the Status is the apiserver's own.
        problem = link.problem
        if not link.down:
            try:
                return await self._from_cloud.answer(exchange)
            except (LinkError, WireError) as error:
                problem = f"the cloud cannot be reached: {error}"
                if not exchange.api.reads and getattr(error, "sent", True):
                    problem = f"the link failed, and the write may or may not have been made: {error}"
        link.check()

        # 3. The disk.
        if (reply := await self._from_disk.answer(exchange, problem)) is not None:
            return reply
        raise no_copy(problem) if exchange.api.reads else unavailable(problem)

    def _count(self, exchange: Exchange, status: int) -> None:
        api, by = exchange.api, exchange.answered_by
        self._requests[api.verb or "other", by, status] += 1
        # Never the query or a header, and no path past the name: a proxied URL can hold a token.
        resource = api.resource and str(api.resource)
        log.debug(
            "request", verb=api.verb, resource=resource, node=exchange.caller.is_node, answered_by=by, status=status
        )

    def metrics(self) -> Iterator[Metric]:
        text = "Requests that have ended. Code 499 is one whose client left first."
        rows = [(*labels, count) for labels, count in self._requests.items()]
        yield counter("yurthub_requests", text, rows, "verb", "answered_by", "code")
