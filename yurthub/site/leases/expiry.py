"""Tells a client that its watch cannot resume, because its resourceVersion is from another home of the Lease."""

from __future__ import annotations

from multidict import CIMultiDict

from kubewire.api.negotiation import Encoding, clauses
from kubewire.codec.encoding import encode_event, encode_status
from kubewire.errors import expired
from kubewire.server import web
from yurthub.request import replies
from yurthub.request.context import RequestContext


async def expire_watch(context: RequestContext, why: str) -> web.StreamResponse:
    """Answers with one ERROR event of code 410, after which an informer lists again."""
    encoding = next((each.encoding for each in clauses(context.accept) if each.encoding), Encoding.JSON)
    event = b"".join(encode_event("ERROR", encode_status(expired(why), encoding), encoding))
    headers = CIMultiDict({"Content-Type": encoding.watch_content_type})
    return await replies.deliver(
        context.request, replies.PendingReply(200, headers, replies.one_chunk(event)), None, None
    )
