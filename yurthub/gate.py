"""A request's way through the hub."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

import structlog

from kubewire import limits, web
from kubewire.client.http1 import Tunnel
from kubewire.client.messages import Response
from kubewire.errors import ApiError, LinkError, WireError, too_many_requests, unavailable
from kubewire.options import check_selector_sizes
from kubewire.requests import parse_request
from kubewire.server import Body, status_reply
from yurthub import forward, presentation
from yurthub.cloud import casts_doubt
from yurthub.exchange import Exchange
from yurthub.filters.filtering import Filtering
from yurthub.identity import Identifier
from yurthub.mirror_reads import MirrorReads, no_copy
from yurthub.offline.overlay import Overlay
from yurthub.offline.statuses import is_status_patch
from yurthub.offline.warning import offline_warning
from yurthub.share import Surroundings
from yurthub.shares import Shares
from yurthub.stale_watches import StaleWatches
from yurthub.websocket import as_plain_watch, is_websocket_watch

log = structlog.get_logger()

_LEASE_SECONDS = 8.0  # kubelet gives a renewal 10 s


class Gate:
    def __init__(self, around: Surroundings, shares: Shares, overlay: Overlay, filtering: Filtering) -> None:
        self._around, self._shares, self.filtering = around, shares, filtering
        self._mirrors = MirrorReads(around, shares, overlay, filtering)
        self.identifier = Identifier(around.settings.node_users)
        # Kept apart by whether they are the node's, so that other callers cannot use up kubelet's.
        self._watches: dict[bool, set[Exchange]] = {True: set(), False: set()}
        self._stale_watches = StaleWatches(around.restores)
        around.restores.on_stale_versions.append(self._recall_watches)
        around.scope.on_change.append(self._recall_newly_shared)
        filtering.on_change = self._follow_filters

    @property
    def open_watches(self) -> int:
        return sum(map(len, self._watches.values()))

    def end_watches(self) -> None:
        self._shares.end_watches()
        self._around.link.end_waits()
        self._recall_watches()

    def _recall_watches(self) -> None:
        for exchange in self._open_watches():
            if exchange.recall:
                exchange.recall.ask()

    def _open_watches(self) -> list[Exchange]:
        return [exchange for watches in self._watches.values() for exchange in watches]

    def _recall_newly_shared(self) -> None:
        """A watch that is being passed on would go on crossing the link for up to an hour."""
        for exchange in self._open_watches():
            if exchange.query is None and exchange.recall:
                self._mirrors.parse_query(exchange)
                if self._mirrors.wants_mirror(exchange):
                    exchange.recall.ask()

    def _follow_filters(self) -> None:
        for exchange in self._open_watches():
            if self.filtering.concerns(exchange) and not self.filtering.follow(exchange) and exchange.recall:
                exchange.recall.ask()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        api = parse_request(request.method, request.raw_path)
        headers = forward.lower_case_headers(request)
        if over_websocket := is_websocket_watch(request, api):
            headers = as_plain_watch(headers)
        exchange = Exchange(request, api, headers, await self.identifier.identify(request, headers))
        status = 499  # the client left first
        try:
            check_selector_sizes(api)
            presentation.negotiate(exchange, over_websocket=over_websocket)
            reply = await (self._watch(exchange) if api.verb == "watch" else self._answer(exchange))
            status = reply.status
            return reply
        except ApiError as error:
            status = error.code
            raise
        finally:
            self._around.meters.requests[api.verb or "other", exchange.answered_by, status] += 1
            # Never the query or a header, and no path past the name: a proxied URL can hold a token.
            log.debug(
                "request",
                verb=api.verb,
                resource=api.resource and str(api.resource),
                node=exchange.caller.is_node,
                answered_by=exchange.answered_by,
                status=status,
            )

    async def _watch(self, exchange: Exchange) -> web.StreamResponse:
        watches, limit = self._watches[exchange.caller.is_node], self._around.settings.max_open_watches
        if len(watches) >= limit:
            raise too_many_requests(f"this hub has reached its limit of {limit} open watches (--max-open-watches)")
        watches.add(exchange)
        try:
            return await self._answer(exchange)
        finally:
            watches.discard(exchange)
            self._stale_watches.ended(exchange)

    async def _answer(self, exchange: Exchange) -> web.StreamResponse:
        link = self._around.link
        self._around.cache.notice(exchange)
        if self._around.cache.reads_body(exchange):
            exchange.body = await Body(exchange.request, limits.REQUEST_BODY).whole()
        if link.unheard:
            await link.first_heartbeat()
        if refusal := self._stale_watches.refusal(exchange):
            return await forward.deliver(exchange.request, refusal, None, None)
        if self.filtering.concerns(exchange):
            await self.filtering.prepare(exchange)
            if self.filtering.applies_to(exchange):
                presentation.ask_for_whole_objects(exchange)
        self._mirrors.parse_query(exchange)
        if (reply := await self._mirrors.answer(exchange)) is not None:
            return reply
        # A node that boots on a silent link must not wait for each of its requests to time out.
        if link.unheard and not link.down and (reply := await self._early(exchange)) is not None:
            return reply
        # Refusals and mistakes go to the cloud too, so that the Status is the apiserver's own.
        problem = link.problem
        if not link.down:
            try:
                return await self._forward(exchange)
            except (LinkError, WireError) as error:
                problem = f"the cloud cannot be reached: {error}"
                if not exchange.api.reads and getattr(error, "sent", True):
                    problem = f"the link failed, and the write may or may not have been made: {error}"
        link.check()
        if (reply := await self._offline(exchange, problem)) is not None:
            return reply
        raise no_copy(problem) if exchange.api.reads else unavailable(problem)

    async def _sieve(self, exchange: Exchange, status: int) -> forward.Rewriter | None:
        return await self.filtering.sieve(exchange) if status < 300 and self.filtering.concerns(exchange) else None

    async def _forward(self, exchange: Exchange) -> web.StreamResponse:
        around, request, api = self._around, exchange.request, exchange.api
        outbound = await forward.outbound(request, api, exchange.headers, exchange.body)
        with ExitStack() as until_end:
            reply = until_end.enter_context(
                await around.cloud.send(exchange.caller, outbound, in_turn=True, parsed=api)
            )
            if casts_doubt(reply):
                await around.link.require_working(reply)
            if reply.status == 409 and exchange.caller.is_node and api.namespace == "kube-node-lease":
                # After a restore, kubelet's next renewal would overwrite the best evidence of it.
                await around.restores.settled(_LEASE_SECONDS)
            if refusal := await self._stale_watches.refusal_once_checked(exchange):
                return await forward.deliver(request, refusal, None, None)
            exchange.answered_by = "cloud"
            if reply.status == 401 and api.subresource != "proxy":
                await around.access.rejected(exchange.caller)
            if isinstance(reply, Tunnel):
                return await forward.join(request, reply)
            answer = None if api.reads else await self._take_write(exchange, reply)
            if answer is not None:
                await around.cache.save_write(exchange)
            sieve = await self._sieve(exchange, reply.status)
            if answer is None:
                gzipped = forward.passes_gzip(request, api, reply) and not sieve
                tap = await around.cache.tap(exchange, reply, until_end, gzipped=gzipped)
                answer = forward.passing_answer(reply, tap, gzipped=gzipped)
            return await forward.deliver(request, answer, exchange.recall, sieve)

    async def _take_write(self, exchange: Exchange, reply: Response) -> forward.Answer | None:
        """The reply, if it had to be read whole."""
        take = await self._around.cache.on_write(exchange, reply)
        body = await reply.read() if take else None
        if take and body:
            take(body)
        return None if body is None else forward.whole_answer(reply, body)

    async def _early(self, exchange: Exchange) -> web.StreamResponse | None:
        """While the link may only be slow, nothing is refused that the cloud might yet allow."""
        try:
            reply = await self._offline(exchange, self._around.link.problem)
        except ApiError as error:
            if error.code not in (403, 503):
                raise
            return None
        # Except this: kubelet sends its pods' statuses one at a time, and the overlay needs them all. It retries.
        if reply is None and exchange.caller.is_node and is_status_patch(exchange.api):
            raise unavailable(self._around.link.problem)
        return reply

    async def _offline(self, exchange: Exchange, problem: str) -> web.StreamResponse | None:
        try:
            return await self._last_known(exchange, problem)
        except ApiError as error:
            if error.code != 404 or exchange.request.writer.output_size:
                raise
            reply = status_reply(error, exchange.accept)
            reply.headers["Warning"] = offline_warning(exchange.request)
            return reply

    async def _last_known(self, exchange: Exchange, problem: str) -> web.StreamResponse | None:
        if exchange.mistake:
            raise exchange.mistake
        if query := exchange.query:
            exchange.query = replace(query, options=query.options.ignoring_unknown())
        if (reply := await self._mirrors.answer_offline(exchange, problem)) is not None:
            return reply
        if not self._mirrors.allows_cached(exchange):
            return None
        exchange.answered_by = "cache"
        if (answer := await self._around.cache.answer(exchange)) is None:
            exchange.answered_by = "hub"
            return None
        return await forward.deliver(
            exchange.request, answer, exchange.recall, await self._sieve(exchange, answer.status)
        )
