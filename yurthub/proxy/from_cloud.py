"""The second back end: passes a request on to the cloud, and lets the offline cache see the reply.

Bodies are streamed both ways, with back-pressure. A watch may be read from one that `yurthub.selections` shares.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from multidict import CIMultiDict

from kubewire import limits
from kubewire.api.negotiation import accepts_gzip
from kubewire.api.request_info import RequestInfo
from kubewire.client.http1 import Tunnel
from kubewire.client.messages import Headers, Replayable, Request, Response
from kubewire.errors import LinkError, bad_request, too_large
from kubewire.runtime.tasks import first_of
from kubewire.server import web
from kubewire.server.listener import DELIVERY, Body
from yurthub.authz.authorizer import DelegatingAuthorizer
from yurthub.diskcache.cache import DiskCache
from yurthub.diskcache.recording import LARGEST_REPLY
from yurthub.diskcache.restores import RestoreDetector
from yurthub.diskcache.watch_recorder import FindInitialEvents
from yurthub.diskcache.writes.handlers import WriteHandlers
from yurthub.filters.manager import FilterManager
from yurthub.node_lease import renewals
from yurthub.proxy.stale_watches import StaleWatches
from yurthub.request import replies
from yurthub.request.context import RequestContext
from yurthub.selections.deferred import DeferredReply
from yurthub.selections.reader import Reader
from yurthub.selections.registry import SharedWatches
from yurthub.upstream.client import CloudClient, casts_doubt
from yurthub.upstream.link import Link

if TYPE_CHECKING:
    from yurthub.node_lease.component import NodeLease

_LEASE_SECONDS = 8.0  # kubelet gives a renewal 10 s
_HOP_BY_HOP = frozenset(
    [
        b"connection",
        b"expect",
        b"host",
        b"http2-settings",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
    ]
)


_HELD_BODY = 64 * limits.KIB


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
        shared_watches: SharedWatches,
        node_lease: NodeLease | None,
    ) -> None:
        self._cloud, self._link, self._authorizer, self._cache, self._writes = cloud, link, authorizer, cache, writes
        self._filter_manager, self._restores, self._stale_watches = filter_manager, restores, stale_watches
        self._shared_watches, self._node_lease = shared_watches, node_lease

    async def answer(self, context: RequestContext) -> web.StreamResponse:
        """Proxies the request. Raises LinkError or WireError if the cloud gives no reply, or proves to be broken."""
        request, info = context.request, context.info
        outbound = await _outbound_request(request, info, context.headers, context.body)
        with ExitStack() as until_end:
            reply = until_end.enter_context(await self._send(context, outbound))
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
                return await _join_tunnel(request, reply)
            record = None if info.reads else await self._writes.recording(context, reply)
            answer = await _recorded_answer(reply, record) if record else None
            response_filter = await self._filter_manager.response_filter(context, reply.status)
            if answer is None:
                gzipped = _passes_gzip(request, info, reply) and not response_filter
                tap = await self._cache.tap(context, reply, until_end, gzipped=gzipped, initial=_initial_events(reply))
                answer = _passing_answer(reply, tap, gzipped=gzipped)
            return await replies.deliver(request, answer, context.stopper, response_filter)

    async def _send(self, context: RequestContext, outbound: Request) -> Response:
        context.may_have_been_made = True
        try:
            if context.info.verb == "watch" and (shared := await self._shared_watches.open(context, outbound)):
                return shared
            if context.info.verb == "patch" and (reply := await self._shared_watches.report_status(context, outbound)):
                return reply
            send = partial(self._cloud.send, context.caller, in_turn=True, parsed=context.info)
            if not renewals.is_renewal(context):
                return await send(outbound)
            directly = partial(send, renewals.shortened(outbound))
            return await (self._node_lease.send(outbound, directly) if self._node_lease else directly())
        except LinkError as error:
            context.may_have_been_made = error.sent
            raise


def _initial_events(reply: Response) -> FindInitialEvents | None:
    return reply.initial_events if isinstance(reply, Reader | DeferredReply) else None


def _end_to_end(headers: Headers) -> Headers:
    # Headers that Connection names are kept: dropping a credential would change who the caller is.
    return [each for each in headers if each[0] not in _HOP_BY_HOP]


def _adds_gzip(request: web.BaseRequest, info: RequestInfo) -> bool:
    """Whether the hub asks for gzip itself, so that a list crosses the link compressed for any client."""
    return info.method == "GET" and info.verb == "list" and not accepts_gzip(request.headers.get("Accept-Encoding", ""))


def _passes_gzip(request: web.BaseRequest, info: RequestInfo, reply: Response) -> bool:
    """Whether the client gets the body still compressed.

    It does not if the hub asked for gzip itself, or has to read the body, as it must to see where a watch's events end.
    """
    has_to_be_read = info.verb == "watch" or DELIVERY in request
    return reply.header("content-encoding") == "gzip" and not (_adds_gzip(request, info) or has_to_be_read)


async def _outbound_request(
    request: web.BaseRequest, info: RequestInfo, headers: Headers, body: bytes | None
) -> Request:
    """Builds the request to the cloud, with `body` if that has already been read.

    Raises ApiError if the request cannot be forwarded.
    """
    if not request.raw_path.startswith("/") or not request.raw_path.isascii():
        raise bad_request("the request's target must be a path in ASCII, with other characters percent-encoded")
    headers = _end_to_end(headers)
    if replies.asks_upgrade(request):
        headers += [(b"connection", b"Upgrade"), (b"upgrade", request.headers["Upgrade"].encode(errors="replace"))]
    elif _adds_gzip(request, info):
        headers = [*(each for each in headers if each[0] != b"accept-encoding"), (b"accept-encoding", b"gzip")]

    # The apiserver's size limit does not apply to a body that is proxied on to a pod or a node.
    limit = None if info.subresource == "proxy" else limits.REQUEST_BODY
    size = request.content_length
    if size and limit and size > limit:
        raise too_large(limit)
    incoming = Body(request, limit)
    if body is None and request.body_exists and (size is None or size > _HELD_BODY):
        return Request(info.method, request.raw_path, headers, Replayable(incoming.read) if limit else incoming)
    if body is None:
        body = await incoming.whole() if request.body_exists else b""
    return Request(info.method, request.raw_path, [each for each in headers if each[0] != b"content-length"], body)


def _reply_headers(reply: Response, *, decoded: bool) -> CIMultiDict[str]:
    dropped = (b"content-encoding", b"content-length") if decoded else ()
    return CIMultiDict(
        (name.decode().title(), value.decode(errors="replace"))
        for name, value in _end_to_end(reply.headers)
        if name not in dropped
    )


def _passing_answer(reply: Response, tap: replies.Tap | None, *, gzipped: bool) -> replies.PendingReply:
    decoded = reply.header("content-encoding") == "gzip" and not gzipped
    chunks = reply.plain_chunks() if decoded else reply.chunks()
    return replies.PendingReply(reply.status, _reply_headers(reply, decoded=decoded), tap(chunks) if tap else chunks)


async def _recorded_answer(reply: Response, record: Callable[[bytes], Awaitable[None]]) -> replies.PendingReply:
    """Reads the reply whole, and has it recorded before the client gets any of it.

    Only a deletecollection's can be too large for that. It is then passed on unrecorded.
    """
    headers, chunks, held, size = _reply_headers(reply, decoded=True), reply.plain_chunks(), list[bytes](), 0

    async def the_rest() -> AsyncIterator[bytes]:
        yield b"".join(held)
        async for chunk in chunks:
            yield chunk

    async for chunk in chunks:
        held.append(chunk)
        if (size := size + len(chunk)) > LARGEST_REPLY:
            return replies.PendingReply(reply.status, headers, the_rest())
    await record(body := b"".join(held))
    headers["Content-Length"] = str(size)
    return replies.PendingReply(reply.status, headers, replies.one_chunk(body))


async def _join_tunnel(request: web.BaseRequest, tunnel: Tunnel) -> web.StreamResponse:
    """Pipes bytes between the client and the tunnel after a 101, for WebSocket and SPDY alike.

    The client's connection is taken over from aiohttp.
    """
    transport = request.transport
    if transport is None:
        raise ConnectionResetError
    reader = asyncio.StreamReader(limit=_HELD_BODY)
    protocol = asyncio.StreamReaderProtocol(reader)
    transport.set_protocol(protocol)
    protocol.connection_made(transport)
    writer = asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop())

    async def upward() -> None:
        while data := await reader.read(_HELD_BODY):
            await tunnel.write(data)

    async def downward(chunks: AsyncIterator[bytes]) -> None:
        async for chunk in chunks:
            writer.write(chunk)
            await writer.drain()

    try:
        lines = [b"HTTP/1.1 101 Switching Protocols", *(b"%b: %b" % each for each in tunnel.headers), b"", b""]
        writer.write(b"\r\n".join(lines))
        await first_of(upward(), downward(tunnel.chunks()))
    except (LinkError, OSError):
        transport.abort()
    finally:
        transport.close()
        # aiohttp no longer hears from the transport, and would keep the connection on its books for ever.
        asyncio.get_running_loop().call_soon(request.protocol.connection_lost, None)
    return web.Response(status=101)  # never sent
