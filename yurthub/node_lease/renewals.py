"""Recognizes kubelet's renewal of its Lease, and shortens one that goes to the apiserver."""

from __future__ import annotations

from dataclasses import replace

from kubewire.api.negotiation import Encoding
from kubewire.client.messages import Request
from kubewire.codec import protobuf
from kubewire.codec.decoding import open_envelope
from kubewire.codec.encoding import encode_typed
from kubewire.errors import WireError
from poolapi.site_leases import NODE_LEASES
from yurthub.request.context import RequestContext

_LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{NODE_LEASES}/leases/"


def is_renewal(context: RequestContext) -> bool:
    """Whether the request is kubelet's update of a node's Lease, in protobuf and with no option but a timeout."""
    info = context.info
    if info.method != "PUT" or info.path != _LEASES + info.name or not context.is_from_kubelet:
        return False
    encodings = {context.accept.partition(",")[0], context.request.headers.get("Content-Type")}
    is_plain = info.plain and info.query.keys() <= {"timeout"} and not context.caller.impersonation
    return is_plain and encodings == {Encoding.PROTOBUF.value}


def shortened(renewal: Request) -> Request:
    """Leaves out `managedFields`, which are half of the body.

    kubelet only sends back those of the version that it replaces. An update that has none keeps exactly those.
    """
    if not isinstance(renewal.body, bytes):
        return renewal
    try:
        api_version, kind, raw = open_envelope(renewal.body)
        lease = protobuf.parse("Lease", raw)
    except WireError:
        return renewal  # the apiserver says what is wrong with it
    if not all(each.manager for each in lease.metadata.managedFields):  # an empty entry asks to remove them all
        return renewal
    lease.metadata.ClearField("managedFields")
    body = encode_typed(api_version, kind, lease.SerializeToString(), Encoding.PROTOBUF)
    return replace(renewal, body=b"".join(body))
