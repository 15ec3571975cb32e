import json
import random

import pytest

from kubewire.api.negotiation import Encoding
from kubewire.api.resources import ENDPOINT_SLICES, ENDPOINTS, PROTOBUF_TYPES
from kubewire.codec import protobuf
from kubewire.codec.objects import Shape, item_bytes, parse_object
from yurthub.overlay.endpoints import LiveNode, LivePod, OverlayCache, SitePods, overlaid

METADATA = {"name": "web", "namespace": "ns", "resourceVersion": "7"}


@pytest.fixture(params=list(Encoding))
def show(request):
    def shown(resource, body, pods, publishes_unready=False, **nodes):
        """None if the entry is left alone."""
        kind = PROTOBUF_TYPES[resource].kind
        shape, whole = Shape(PROTOBUF_TYPES[resource], request.param, f"{kind}List"), {"metadata": METADATA} | body
        as_json = request.param is Encoding.JSON
        entry = parse_object(shape, json.dumps(whole).encode() if as_json else protobuf.serialize(kind, whole))
        site_pods = SitePods({uid: LivePod("ns", *each) for uid, each in pods.items()}, nodes)
        result = overlaid(shape, entry, site_pods, publishes_unready)
        assert result is entry or site_pods.concerns(entry)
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


def test_another_controllers_slice_keeps_its_addresses_and_follows_its_pods_readiness(show):
    metadata = METADATA | {"labels": {"endpointslice.kubernetes.io/managed-by": "second-network.example.com"}}
    body = {"metadata": metadata, "endpoints": [endpoint("a", "192.168.0.1"), endpoint("b", "192.168.0.2")]}
    shown = show(ENDPOINT_SLICES, body, {"a": (("10.0.0.1",), True), "b": (("10.0.0.2",), False)})
    assert shown["endpoints"] == [endpoint("a", "192.168.0.1"), endpoint("b", "192.168.0.2", False)]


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


def on(node, listed):
    return listed | {"nodeName": node}


def test_a_nodes_word_counts_only_for_the_endpoints_on_that_node(show):
    listed = [on("b", endpoint("p", "10.0.2.1")), on("c", endpoint("q", "10.0.3.1")), endpoint("r", "10.0.4.1")]
    claims = LiveNode({uid: LivePod("ns", ("10.0.2.9",), True) for uid in "pqr"})
    shown = show(ENDPOINT_SLICES, {"endpoints": listed}, {}, b=claims)
    assert shown["endpoints"] == [on("b", endpoint("p", "10.0.2.9")), *listed[1:]]


def test_a_silent_nodes_pods_are_unready_whether_or_not_they_were_heard_of(show):
    by_hand = on("b", {"addresses": ["10.9.9.9"], "conditions": {"ready": True}})
    listed = [on("b", endpoint("p", "10.0.2.1")), on("b", endpoint("q", "10.0.2.2")), by_hand]
    silent = LiveNode({"p": LivePod("ns", ("10.0.2.9",), True)}, silent=True)
    shown = show(ENDPOINT_SLICES, {"endpoints": listed}, {}, b=silent)
    expected = [on("b", endpoint("p", "10.0.2.9", False)), on("b", endpoint("q", "10.0.2.2", False)), by_hand]
    assert shown["endpoints"] == expected

    address = {"ip": "10.0.2.2", "nodeName": "b", "targetRef": {"uid": "q"}}
    shown = show(ENDPOINTS, {"subsets": [{"addresses": [address]}]}, {}, b=silent)
    assert shown["subsets"] == [{"notReadyAddresses": [address]}]
    assert show(ENDPOINTS, {"subsets": [{"addresses": [address]}]}, {}, publishes_unready=True, b=silent) is None


@pytest.mark.parametrize("seed", range(20))
def test_what_is_remembered_of_an_entry_never_hides_a_change(seed):
    chance, overlays = random.Random(seed), OverlayCache()
    shape = Shape(PROTOBUF_TYPES[ENDPOINT_SLICES], Encoding.JSON, "EndpointSliceList")
    listed = [on(node, endpoint(f"uid-{node}", f"10.0.0.{number}")) for number, node in enumerate("abc")]
    entry = parse_object(shape, json.dumps({"metadata": METADATA, "endpoints": listed}).encode())

    def pods(node):
        return {f"uid-{node}": LivePod("ns", chance.choice([(), ("10.0.0.1",)]), chance.random() < 0.5)}

    own, nodes, publishes_unready = {}, {}, False
    for _ in range(100):
        match chance.choice("abcp"):
            case "a":
                own = chance.choice([{}, pods("a")])
            case "p":
                publishes_unready = not publishes_unready
            case node:
                nodes = nodes | {node: LiveNode(pods(node), chance.random() < 0.3)}
        given = (shape, entry, SitePods(own, nodes), publishes_unready)
        assert overlays.show(*given).raw == overlaid(*given).raw
