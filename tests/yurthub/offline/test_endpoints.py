import json

import pytest

from kubewire import protobuf
from kubewire.entries import Shape, item_bytes, make_entry
from kubewire.negotiation import Encoding
from kubewire.resources import ENDPOINT_SLICES, ENDPOINTS, PROTOBUF_TYPES
from yurthub.offline.endpoints import LivePod, overlaid

METADATA = {"name": "web", "namespace": "ns", "resourceVersion": "7"}


@pytest.fixture(params=list(Encoding))
def show(request):
    def shown(resource, body, pods, publishes_unready=False):
        """None if the entry is left alone."""
        kind = PROTOBUF_TYPES[resource].kind
        shape, whole = Shape(PROTOBUF_TYPES[resource], request.param, f"{kind}List"), {"metadata": METADATA} | body
        as_json = request.param is Encoding.JSON
        entry = make_entry(shape, json.dumps(whole).encode() if as_json else protobuf.serialize(kind, whole))
        result = overlaid(shape, entry, {uid: LivePod("ns", *each) for uid, each in pods.items()}, publishes_unready)
        return None if result is entry else json.loads(item_bytes(shape, result, Encoding.JSON))

    return shown


def endpoint(uid, address, ready=True, **more):
    return {"addresses": [address], "conditions": {"ready": ready, "serving": ready} | more, "targetRef": {"uid": uid}}


@pytest.mark.parametrize(
    ("listed", "pods", "expected"),
    [
        ([endpoint("a", "10.0.0.1")], {"a": (("10.0.0.1",), True)}, None),
        ([endpoint("other", "10.0.0.1")], {"a": (("10.0.0.9",), True)}, None),
        ([endpoint("a", "10.0.0.1")], {"a": (("fd00::9", "10.0.0.9"), True)}, [endpoint("a", "10.0.0.9")]),
        ([endpoint("a", "fd00::1")], {"a": (("10.0.0.9", "fd00::9"), True)}, [endpoint("a", "fd00::9")]),
        ([endpoint("a", "10.0.0.1", False)], {"a": (("10.0.0.1",), True)}, [endpoint("a", "10.0.0.1")]),
        ([endpoint("a", "10.0.0.1")], {"a": ((), True)}, [endpoint("a", "10.0.0.1", False)]),
        (
            [endpoint("dead", "10.0.0.1"), endpoint("b", "10.0.0.2")],
            {"dead": ((), False), "b": (("10.0.0.1",), True)},
            [endpoint("b", "10.0.0.1")],
        ),
        (
            [endpoint("a", "10.0.0.1", False, terminating=True)],
            {"a": (("10.0.0.9",), True)},
            [endpoint("a", "10.0.0.9", False, serving=True, terminating=True)],
        ),
    ],
)
def test_a_slice_shows_live_pods(show, listed, pods, expected):
    shown = show(ENDPOINT_SLICES, {"addressType": "IPv4", "endpoints": listed}, pods)
    assert (shown and shown["endpoints"]) == expected


def test_a_service_that_publishes_unready_addresses_gets_live_ones_only(show):
    body = {"endpoints": [endpoint("a", "10.0.0.1"), endpoint("b", "10.0.0.2")]}
    shown = show(ENDPOINT_SLICES, body, {"a": (("10.0.0.9",), False), "b": ((), False)}, publishes_unready=True)
    assert shown["endpoints"] == [endpoint("a", "10.0.0.9", serving=False), endpoint("b", "10.0.0.2", False)]


def test_endpoints_move_between_the_ready_and_the_unready(show):
    def address(uid, ip):
        return {"ip": ip, "targetRef": {"uid": uid}}

    subset = {"addresses": [address("a", "10.0.0.1")], "notReadyAddresses": [address("b", "10.0.0.2")]}
    shown = show(ENDPOINTS, {"subsets": [subset]}, {"a": ((), False), "b": (("10.0.0.9",), True)})
    assert shown["subsets"] == [{"addresses": [address("b", "10.0.0.9")], "notReadyAddresses": subset["addresses"]}]
