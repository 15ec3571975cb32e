"""The reply to kubelet's status report, behind a proxy that drops the apiserver's Audit-Id."""

from types import SimpleNamespace

from kubewire.api.negotiation import Encoding
from kubewire.client.messages import BufferedResponse, Request, make_headers
from kubewire.codec.encoding import encode_event
from kubewire.runtime.tasks import Signal
from yurthub.selections import node_status
from yurthub.selections.history import History

NODE = b"k8s\0a Node"


async def report(status, body):
    async def send(_):
        return BufferedResponse(status, make_headers({"content-type": "application/json"}), body)

    watch = SimpleNamespace(history=History(1), changed=Signal(), ended=False)
    watch.history.add(2, b"".join(encode_event("MODIFIED", [NODE], Encoding.PROTOBUF)))
    reply = await node_status.report(watch, Request("PATCH", "/api/v1/nodes/a/status"), send)
    return reply.status, await reply.read()


async def test_kubelet_never_gets_the_table():
    assert await report(200, b'{"kind":"Table","metadata":{"resourceVersion":"2"}}') == (200, NODE)


async def test_a_balancers_error_is_passed_on():
    assert await report(502, b'{"error":"no backend"}') == (502, b'{"error":"no backend"}')
