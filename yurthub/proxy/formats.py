"""Lets a client have YAML, metadata or a WebSocket while the filters, mirrors and cache see only JSON or protobuf.

The request's Accept header is narrowed on the way in, and the reply is converted on the way out.
"""

from __future__ import annotations

import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from urllib.parse import unquote

from multidict import CIMultiDict

from kubewire.api.negotiation import Clause, Encoding, clauses
from kubewire.api.request_info import RequestInfo
from kubewire.codec import conversion, forms
from kubewire.errors import ApiError
from kubewire.server import web
from kubewire.server.listener import DELIVERY, Delivery
from yurthub.diskcache.cache_request import OBJECT_SUBRESOURCES
from yurthub.proxy import websocket
from yurthub.request import replies
from yurthub.request.context import RequestContext

_YAML, _CBOR = "application/yaml", "application/cbor"
_DISCOVERY = re.compile(r"/apis?(/.*)?")


@dataclass(slots=True)
class ReplyConverter:
    """Converts one reply to what its client asked for, and sends it."""

    info: RequestInfo
    request: web.BaseRequest
    as_metadata: bool = False
    as_yaml: bool = False
    over_websocket: bool = False

    async def __call__(
        self, status: int, headers: CIMultiDict[str], chunks: AsyncIterator[bytes]
    ) -> web.StreamResponse:
        info, encoding = self.info, Encoding.of(headers.get("Content-Type", ""))
        if self.as_metadata and encoding and status < 300:
            headers.popall("Content-Length", None)
            if info.verb == "watch":
                chunks = conversion.metadata_events(chunks, encoding, info)
            else:
                chunks = replies.one_chunk(
                    await conversion.metadata_reply(await replies.joined(chunks), encoding, info)
                )
        if self.as_yaml and encoding is Encoding.JSON:
            from yurthub.proxy.yaml_replies import as_yaml  # few clients ask for it

            headers.popall("Content-Length", None)
            headers["Content-Type"] = headers["Content-Type"].replace(Encoding.JSON.value, _YAML)
            chunks = as_yaml(await replies.joined(chunks))
        answer = replies.PendingReply(status, headers, chunks)
        if self.over_websocket and encoding and status == 200:
            return await websocket.send_watch(self.request, answer, encoding)
        return await replies.stream(self.request, answer)


def _converter(context: RequestContext) -> ReplyConverter:
    if not isinstance(found := context.request.get(DELIVERY), ReplyConverter):
        found = ReplyConverter(context.info, context.request)
        delivery: Delivery = found
        context.request[DELIVERY] = delivery
    return found


def negotiate(context: RequestContext, *, over_websocket: bool) -> None:
    """Narrows a request's Accept header, and arranges for the reply's conversion. Raises ApiError.

    Call it for each request. The hub treats CBOR like an apiserver that has it turned off.
    """
    info = context.info
    if over_websocket:
        _converter(context).over_websocket = True
    if info.subresource == "token" and context.request.content_type == _CBOR:
        # client-go then sends JSON, in which the request can be recognised offline.
        raise ApiError(415, "UnsupportedMediaType", "the body must be application/json or protobuf")
    if _YAML not in context.accept and _CBOR not in context.accept:
        return
    if info.subresource not in (*OBJECT_SUBRESOURCES, "scale", "token") or not _DISCOVERY.fullmatch(unquote(info.path)):
        return
    refused = (_CBOR, _YAML) if info.verb == "watch" else (_CBOR,)  # the apiserver has no watch in YAML
    offered = [each for each in clauses(context.accept) if not each.media_type.startswith(refused)]
    if not offered:
        raise replies.not_acceptable("this")
    text = [each for each in offered if each.media_type == _YAML or each.encoding is Encoding.JSON]
    if text and text[0].media_type == _YAML:
        _converter(context).as_yaml = True
    _ask_for(context, [Clause(Encoding.JSON.value, each.parameters) if each in text else each for each in offered])


def ask_for_whole_objects(context: RequestContext) -> None:
    """Asks for whole objects if the client wants only metadata, because filters need whole objects.

    The metadata is then cut from the filtered objects. A Table cannot be made that way, so this raises ApiError if the
    client accepts nothing else.
    """
    if "as=" not in context.accept:
        return
    usable = [form for form in forms.accepted(context.accept, context.info) if not form.is_table]
    if not usable:
        raise replies.not_acceptable("a filtered view")
    if usable[0].view:
        _converter(context).as_metadata = True
    _ask_for(context, [Clause(form.encoding.value, {}) for form in usable if form.view == usable[0].view])


def _ask_for(context: RequestContext, wanted: list[Clause]) -> None:
    context.ask_for(",".join(map(str, wanted)))
