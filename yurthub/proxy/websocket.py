"""Serves watches over a WebSocket. The hub terminates the WebSocket, and treats the watch as an ordinary one."""

from __future__ import annotations

import base64
import binascii
import logging
import re
from collections.abc import AsyncIterator

from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.api.request_info import RequestInfo
from kubewire.client.messages import Headers
from kubewire.codec.framing import Framer
from kubewire.errors import ApiError, LinkError, WireError, bad_request, forbidden
from kubewire.runtime.tasks import first_of
from kubewire.server import web
from kubewire.server.listener import abort
from yurthub.request import replies

_PROTOCOL = b"sec-websocket-protocol"
_TOKEN_PREFIX = b"base64url.bearer.authorization.k8s.io."
_CLOSE_SECONDS = 1.0
_LARGEST_MESSAGE = 64 * limits.KIB  # the client has nothing to say


def is_websocket_watch(request: web.BaseRequest, info: RequestInfo) -> bool:
    is_watch = (info.method, info.verb) == ("GET", "watch")
    return is_watch and replies.asks_upgrade(request) and request.headers["Upgrade"].strip().lower() == "websocket"


def as_plain_watch(headers: Headers) -> Headers:
    """Returns the headers without the handshake. A token among the subprotocols becomes an Authorization header.

    Raises the 401 that the apiserver gives for such a token if it is malformed.
    """
    plain = [each for each in headers if not each[0].startswith(b"sec-websocket-")]
    tokens, others = _subprotocols(headers)
    if not tokens or any(name == b"authorization" for name, _ in plain):
        return plain
    try:
        token = base64.b64decode(tokens[0] + b"=" * (-len(tokens[0]) % 4), b"-_", validate=True)
    except binascii.Error:
        token = b""
    if len(tokens) > 1 or not others or not re.fullmatch(rb"[!-~]+", token):
        raise ApiError(401, "Unauthorized", "Unauthorized")
    return [*plain, (b"authorization", b"Bearer " + token)]


def _subprotocols(headers: Headers) -> tuple[list[bytes], list[bytes]]:
    """Splits the offered subprotocols into the encoded bearer tokens and the rest."""
    offered = [each.strip() for name, value in headers if name == _PROTOCOL for each in value.split(b",")]
    tokens = [each.partition(_TOKEN_PREFIX)[2] for each in offered if _TOKEN_PREFIX in each]
    return tokens, [each for each in offered if each and _TOKEN_PREFIX not in each]


async def send_watch(request: web.BaseRequest, answer: replies.PendingReply, encoding: Encoding) -> web.StreamResponse:
    """Sends a watch over a WebSocket, one event to a message.

    Raises ApiError for a handshake that the apiserver would refuse.
    """
    from aiohttp import WSMsgType
    from aiohttp.web_ws import WebSocketResponse  # most hubs never need it

    logging.getLogger("aiohttp.websocket").disabled = True  # it would log the subprotocols, and so a token
    socket = WebSocketResponse(timeout=_CLOSE_SECONDS, compress=False, max_msg_size=_LARGEST_MESSAGE)
    _, protocols = _subprotocols(replies.lower_case_headers(request))
    if len(protocols) > 1 or not socket.can_prepare(request):
        raise bad_request("not a valid WebSocket handshake with at most one subprotocol")
    if not request.headers.get("Origin"):
        raise forbidden("a WebSocket handshake must have an Origin header")
    socket.headers.extend(("Sec-WebSocket-Protocol", each.decode(errors="replace")) for each in protocols)
    socket.headers.extend(("Warning", each) for each in answer.headers.getall("Warning", ()))

    async def send(chunks: AsyncIterator[bytes]) -> None:
        framer = Framer(encoding)
        async for chunk in chunks:
            for frame in framer.feed(chunk):
                if encoding is Encoding.JSON:
                    await socket.send_frame(frame + b"\n", WSMsgType.TEXT)
                else:
                    await socket.send_bytes(frame)

    async def answer_pings() -> None:
        async for _ in socket:
            pass

    await socket.prepare(request)
    try:
        await first_of(send(answer.chunks), answer_pings())
    except (LinkError, WireError):
        abort(request)
    return socket
