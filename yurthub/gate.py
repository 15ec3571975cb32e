"""A request's way through the hub."""

from __future__ import annotations

import structlog
from aiohttp import web

from kubewire.client.messages import Headers
from kubewire.decoding import object_stamp
from kubewire.errors import ApiError, LinkError, WireError, forbidden, too_many_requests, unavailable
from kubewire.negotiation import Encoding
from kubewire.options import check_selector_sizes, parse_options
from kubewire.queries import Query
from kubewire.requests import ApiRequest, parse_request
from kubewire.server import accept_header
from kubewire.tasks import now
from yurthub import forward, routing
from yurthub.access import attributes_of
from yurthub.identity import Caller, Identifier
from yurthub.routing import Way
from yurthub.share import Share, Surroundings
from yurthub.shares import Shares

log = structlog.get_logger()

_PATIENCE = {Way.FILLING: 30.0, Way.LAGGING: 0.5}
_OFFLINE = '299 - "the cloud cannot be reached, so this answer from the node\'s mirror may be out of date"'


class _Exchange:
    """One request, and what has been learnt of it so far."""

    def __init__(self, request: web.BaseRequest, api: ApiRequest, headers: Headers, caller: Caller) -> None:
        self.request, self.api, self.headers, self.caller = request, api, headers, caller
        self.query: Query | None = None
        """If it is a valid read of a pool-scope resource."""
        self.mistake: ApiError | None = None
        """If it is an invalid one."""
        self.answered_by = "hub"
        self.recall = forward.Recall() if api.verb == "watch" else None


class Gate:
    def __init__(self, around: Surroundings, shares: Shares) -> None:
        self._around, self._shares = around, shares
        self._identifier = Identifier(around.settings.node_users)
        self._strict = around.settings.consistent_reads == "cloud"
        self._watches: set[_Exchange] = set()
        around.scope.on_change.append(self._recall_newly_shared)

    def end_watches(self) -> None:
        self._shares.end_watches()
        for exchange in self._watches:
            if exchange.recall:
                exchange.recall.ask()

    def _recall_newly_shared(self) -> None:
        """A watch that is being passed on would go on crossing the link for up to an hour."""
        for exchange in self._watches:
            if exchange.query is None and exchange.recall:
                self._parse_query(exchange)
                if exchange.query and routing.wants_mirror(exchange.query, consistent_from_cloud=self._strict):
                    exchange.recall.ask()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        api = parse_request(request.method, request.raw_path)
        headers = forward.lower_case_headers(request)
        exchange = _Exchange(request, api, headers, self._identifier.identify(request, headers))
        status = 499  # the client left first
        try:
            check_selector_sizes(api)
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

    async def _watch(self, exchange: _Exchange) -> web.StreamResponse:
        # Counted apart, so that other callers cannot use up kubelet's watches.
        counts, is_node = self._around.meters.open_watches, exchange.caller.is_node
        limit = self._around.settings.max_open_watches
        if counts[is_node] >= limit:
            raise too_many_requests(f"this hub has reached its limit of {limit} open watches (--max-open-watches)")
        counts[is_node] += 1
        self._watches.add(exchange)
        try:
            return await self._answer(exchange)
        finally:
            counts[is_node] -= 1
            self._watches.discard(exchange)

    async def _answer(self, exchange: _Exchange) -> web.StreamResponse:
        self._parse_query(exchange)
        query = exchange.query
        if query and (share := await self._exact_mirror(exchange.caller, query)):
            exchange.answered_by = "mirror"
            return await share.served.serve(exchange.request, query)
        # Refusals and mistakes go to the cloud too, so that the Status is the apiserver's own.
        problem = self._around.link.problem
        if not self._around.link.down:
            try:
                return await self._forward(exchange)
            except (LinkError, WireError) as error:
                problem = f"the cloud cannot be reached: {error}"
                if not exchange.api.reads and getattr(error, "sent", True):
                    problem = f"the link failed, and the write may or may not have been made: {error}"
        self._around.link.check()
        return await self._offline(exchange, problem)

    def _parse_query(self, exchange: _Exchange) -> None:
        request, api = exchange.request, exchange.api
        pool_scope = self._around.scope
        if routing.is_pool_scope_read(api, pool_scope, from_node=exchange.caller.is_node) and not forward.asks_upgrade(
            request
        ):
            try:
                exchange.query = Query(api, parse_options(api), accept_header(request))
            except ApiError as error:
                exchange.mistake = error

    async def _exact_mirror(self, caller: Caller, query: Query) -> Share | None:
        """The share whose mirror gives this caller what the cloud would."""
        resource, starts = query.request.resource, query.request.verb != "get"
        assert resource
        if not routing.wants_mirror(query, consistent_from_cloud=self._strict):
            return None
        if not (starts or resource in self._shares.running):
            return None
        if not await self._around.access.allows(caller, attributes_of(query)):
            return None
        share = self._shares.use(resource, start=starts)
        deadlines: dict[Way, float] = {}
        while share and not share.served.closed:
            way = routing.route(query, share.state()).way
            if way in (Way.MIRROR, Way.CLOUD):
                return share if way is Way.MIRROR else None
            left = deadlines.setdefault(way, now() + _PATIENCE[way]) - now()
            if left <= 0 and way is Way.FILLING:
                # As the apiserver says of its own cache. A second list would only halve the link's speed.
                raise too_many_requests(f"the mirror of {resource.qualified_name} is still being filled")
            if left <= 0:
                break
            await share.served.changed.wait(min(left, routing.EVENT_SECONDS))
        return None

    async def _forward(self, exchange: _Exchange) -> web.StreamResponse:
        around, api = self._around, exchange.api
        outbound = await forward.outbound(exchange.request, api, exchange.headers)
        # Until the reply says otherwise, a write has to be taken as made, at a version that is unknown.
        written = around.freshness.begin(api)
        try:
            with await around.cloud.send(exchange.caller, outbound) as reply:
                exchange.answered_by = "cloud"
                if reply.status == 401 and api.subresource != "proxy":
                    await around.access.rejected(exchange.caller)
                if written and reply.status < 300 and not api.verb.startswith("delete"):
                    body = await reply.read()
                    around.freshness.wrote(written, _version_written(body, reply.header("content-type")))
                    written = None
                    return forward.whole_reply(reply, body)
                # A conflict shows that the cloud holds something which the mirror may not have yet.
                if written and (reply.status == 409 or not 400 <= reply.status < 500):
                    around.freshness.wrote(written, None)
                written = None
                return await forward.relay(exchange.request, api, reply, exchange.recall)
        except LinkError as error:
            written = written if error.sent else None
            raise
        finally:
            if written:
                around.freshness.wrote(written, None)

    async def _offline(self, exchange: _Exchange, problem: str) -> web.StreamResponse:
        query, resource = exchange.query, exchange.api.resource
        if exchange.mistake:
            raise exchange.mistake
        if query and resource:
            allowed = await self._around.access.remembers(exchange.caller, attributes_of(query))
            if allowed is False:
                raise forbidden(f"{resource.qualified_name} is forbidden: so the apiserver last said, and {problem}")
            share = self._shares.use(resource, start=False) if allowed else None
            if share and routing.serves_offline(query, share.state(), consistent_from_cloud=self._strict):
                exchange.answered_by = "mirror"
                return await share.served.serve(exchange.request, query, [_OFFLINE])
        raise unavailable(problem)


def _version_written(body: bytes, content_type: str) -> int | None:
    encoding = Encoding.of(content_type)
    try:
        stamp = object_stamp(body, encoding) if encoding else None
    except WireError:
        return None
    # Removing the last finalizer deletes the object, under a version that the reply does not have.
    return stamp.version if stamp and not stamp.deleting else None
