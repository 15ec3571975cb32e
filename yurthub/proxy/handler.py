"""The proxy's request handler, which shows the path of every request from top to bottom."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext

from kubewire.api.options import check_selector_sizes
from kubewire.api.request_info import parse_request
from kubewire.errors import ApiError, LinkError, WireError, unavailable
from kubewire.runtime.logs import log
from kubewire.runtime.metrics import Metric, counter
from kubewire.server import web
from yurthub.authz.authenticator import LocalAuthenticator
from yurthub.component import Component
from yurthub.diskcache.writes.handlers import WriteHandlers
from yurthub.filters.manager import FilterManager
from yurthub.proxy import formats
from yurthub.proxy.from_cloud import CloudBackend
from yurthub.proxy.from_disk import DiskBackend
from yurthub.proxy.from_mirror import MirrorBackend, no_copy
from yurthub.proxy.open_watches import OpenWatches
from yurthub.proxy.websocket import as_plain_watch, is_websocket_watch
from yurthub.request import replies
from yurthub.request.context import RequestContext
from yurthub.site.leases.component import SiteLeases
from yurthub.upstream.link import Link


class ProxyHandler(Component):
    """Authenticates a request, and has one of four back ends answer it: the site, a mirror, the cloud, or the disk.

    Each of the last three applies the caller's filters to what it sends.
    """

    def __init__(
        self,
        authenticator: LocalAuthenticator,
        link: Link,
        writes: WriteHandlers,
        filter_manager: FilterManager,
        watches: OpenWatches,
        from_site: SiteLeases,
        from_mirror: MirrorBackend,
        from_cloud: CloudBackend,
        from_disk: DiskBackend,
    ) -> None:
        self._authenticator, self._link, self._writes = authenticator, link, writes
        self._filter_manager, self._watches, self._from_site = filter_manager, watches, from_site
        self._from_mirror, self._from_cloud, self._from_disk = from_mirror, from_cloud, from_disk
        self._requests: Counter[tuple[str, str, int]] = Counter()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        info = parse_request(request.method, request.raw_path)
        headers = replies.lower_case_headers(request)
        if over_websocket := is_websocket_watch(request, info):
            headers = as_plain_watch(headers)
        context = RequestContext(request, info, headers, await self._authenticator.identify(request, headers))
        status = 499  # the client left first
        try:
            check_selector_sizes(info)
            formats.negotiate(context, over_websocket=over_websocket)
            with self._watches.counting(context) if info.verb == "watch" else nullcontext():
                reply = await self._answer(context)
            status = reply.status
            return reply
        except ApiError as error:
            status = error.code
            raise
        finally:
            self._count(context, status)

    async def _answer(self, context: RequestContext) -> web.StreamResponse:
        # 1. The site, if the request is for one of its own Leases. Nothing below may see such a request.
        if (reply := await self._from_site.answer(context)) is not None:
            return reply

        link = self._link
        await self._writes.notice(context)
        if link.unheard:
            await link.first_heartbeat()
        if refusal := self._watches.stale.refusal(context):
            return await replies.deliver(context.request, refusal, None, None)
        if self._filter_manager.concerns(context):
            await self._filter_manager.prepare(context)
            if self._filter_manager.applies_to(context):
                formats.ask_for_whole_objects(context)

        # 2. A mirror, if the resource is pool-scope, the caller may read it, and the answer would be the cloud's.
        self._from_mirror.parse_query(context)
        if (reply := await self._from_mirror.answer(context)) is not None:
            return reply

        # A node that boots on a silent link must not wait for each of its requests to time out.
        if link.unheard and not link.down and (reply := await self._from_disk.answer_early(context)) is not None:
            return reply

        # 3. The cloud. Forbidden and invalid requests go there too, so that the Status is the apiserver's own.
        problem = link.problem
        if not link.down:
            try:
                return await self._from_cloud.answer(context)
            except (LinkError, WireError) as error:
                problem = f"the cloud cannot be reached: {error}"
                if not context.info.reads and getattr(error, "sent", True):
                    problem = f"the link failed, and the write may or may not have been made: {error}"
        link.check()

        # 4. The disk.
        if (reply := await self._from_disk.answer(context, problem)) is not None:
            return reply
        raise no_copy(problem) if context.info.reads else unavailable(problem)

    def _count(self, context: RequestContext, status: int) -> None:
        info, by = context.info, context.answered_by
        self._requests[info.verb or "other", by, status] += 1
        # Never the query or a header, and no path past the name: a proxied URL can hold a token.
        resource = info.resource and str(info.resource)
        log.debug(
            "request", verb=info.verb, resource=resource, node=context.caller.is_node, answered_by=by, status=status
        )

    def metrics(self) -> Iterator[Metric]:
        text = "Requests that have ended. Code 499 is one whose client left first."
        rows = [(*labels, count) for labels, count in self._requests.items()]
        yield counter("yurthub_requests", text, rows, "verb", "answered_by", "code")
