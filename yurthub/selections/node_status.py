"""Keeps a Node from crossing the link twice at each of kubelet's reports: in the reply, and again in kubelet's watch.

The patch goes to the apiserver as it is, but asks for a Table row in reply. That names the version which it wrote, and
kubelet gets the Node of that version from the watch.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace

from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.api.resources import NODES
from kubewire.client.messages import BufferedResponse, Headers, Request, Response
from kubewire.codec import forms
from kubewire.codec.decoding import decode_status, split_event
from kubewire.codec.encoding import encode_status
from kubewire.codec.framing import Framer
from kubewire.codec.objects import parse_version
from kubewire.errors import ApiError, LinkError, WireError, describe
from yurthub.request.context import RequestContext
from yurthub.selections.shared_watch import ROWS, SharedWatch

WORTH_A_ROW = 4 * limits.KIB
"""A smaller Node comes in the reply, since a Table describes its columns in about 3 KB."""
_PROTOBUF = Encoding.PROTOBUF
_EVENT_SECONDS = 2.0


def is_status_report(context: RequestContext) -> bool:
    """Whether the request is kubelet's patch of a Node's status, with no option but a timeout."""
    info = context.info
    if (info.method, info.resource, info.subresource) != ("PATCH", NODES, "status") or not context.is_from_kubelet:
        return False
    is_plain = info.plain and info.query.keys() <= {"timeout"} and not context.caller.impersonation
    return is_plain and context.accept.partition(",")[0] == _PROTOBUF.value


async def report(watch: SharedWatch, patch: Request, send: Callable[[Request], Awaitable[Response]]) -> Response:
    """Returns the reply that the apiserver would have given. `watch` is of that Node in protobuf. Raises LinkError."""
    headers = [each for each in patch.headers if each[0] not in (b"accept", b"accept-encoding")]
    target = f"{patch.target}{'&' if '?' in patch.target else '?'}includeObject=None"
    reply = await send(replace(patch, target=target, headers=[*headers, (b"accept", ROWS.encode())]))
    is_json = Encoding.of(reply.header("content-type")) is Encoding.JSON
    if not (is_json and (reply.status == 200 or reply.header("audit-id"))):
        return reply  # a balancer's
    try:
        with reply:
            body = await reply.read()
        if reply.status == 200:
            version = parse_version(forms.table_version(body))
            body = await _from_watch(watch, version) or await _from_list(watch, version)
        else:
            body = b"".join(encode_status(decode_status(body, Encoding.JSON), _PROTOBUF))
    except (ApiError, LinkError, WireError) as error:
        raise LinkError(f"the reply to it was lost: {describe(error)}", sent=True) from None
    return BufferedResponse(reply.status, _in_protobuf(reply.headers), body)


def _in_protobuf(headers: Headers) -> Headers:
    return [
        *(each for each in headers if not each[0].startswith(b"content-")),
        (b"content-type", _PROTOBUF.value.encode()),
    ]


async def _from_watch(watch: SharedWatch, version: int) -> bytes | None:
    history = watch.history
    await watch.changed.until(lambda: history.version >= version or watch.ended, _EVENT_SECONDS)
    for event in history.read(history.offset_after(version - 1), 0):
        event_type, body = split_event(Framer(_PROTOBUF).feed(event.frame)[0], _PROTOBUF)
        if (event_type, event.version) == ("MODIFIED", version):
            return body
    return None


async def _from_list(watch: SharedWatch, version: int) -> bytes:
    """A get cannot ask for an exact version, so this is a list of one. A patch that changed nothing has no event."""
    request, form = watch.request, watch.form
    exact = {"resourceVersion": version, "resourceVersionMatch": "Exact"}
    try:
        reply = await request.list(exact, form.list_accept)
    except ApiError as error:
        if error.code != 410:
            raise
        reply = await request.list({}, form.list_accept)  # the Node is older than etcd's history
    with reply:
        listed = forms.split_list(await reply.read(), reply.encoding, request.info)
    if listed.form != form or len(listed.items) != 1:
        raise WireError("the Node is not in its list")
    return b"".join(forms.join_object(form, listed.layout, forms.describe(form, listed.items[0]).entry))
