from coordinator.egress.routes import Direct, NodeRecord, ToHub, choose_route
from poolapi.contract import POOL_LABEL
from poolapi.tunnel.names import ANNOTATION

CONTROL_PLANE = {"node-role.kubernetes.io/control-plane": ""}


def node(name, address, host_name="", labels=None, tunnel=False):
    metadata = {"name": name, "labels": labels, "annotations": {ANNOTATION: "true"} if tunnel else None}
    pairs = [("ExternalIP", "203.0.113.1"), ("InternalIP", address), ("Hostname", host_name or name)]
    return NodeRecord.of({"metadata": metadata, "status": {"addresses": [{"type": a, "address": b} for a, b in pairs]}})


def route(host, *nodes, port=10250, on=True):
    found = choose_route(host, port, {each.name: each for each in nodes}, on)
    return found.hosts if isinstance(found, Direct) else found


def test_only_a_nodes_own_name_leads_to_its_hub():
    till, liar = node("till", "192.168.1.10", tunnel=True), node("liar", "192.168.1.10", "till", tunnel=True)
    assert route("till", liar, till) == ToHub("till")
    assert route("192.168.1.10", liar, till) == ("192.168.1.10",)
    assert route("till", liar) == ("till",)
    assert route("10.96.0.5", node("10.96.0.5", "192.168.1.10", tunnel=True)) == ("10.96.0.5",)
    other_port = choose_route("till", 443, {"till": till}, True)
    assert other_port == Direct(("till",), refusal="node till: its tunnel leads only to kubelet's port, 10250")


def test_a_node_with_no_tunnel_or_in_the_cloud_is_dialled_at_its_address():
    assert route("a", node("a", "10.0.0.1"), port=9100) == ("a", "10.0.0.1")
    assert route("a", node("a", "10.0.0.1")) == ("10.0.0.1",)
    assert route("a", node("a", "10.0.0.1", tunnel=True), on=False) == ("10.0.0.1",)
    assert route("a", node("a", "10.0.0.1", labels=CONTROL_PLANE, tunnel=True)) == ("10.0.0.1",)
    assert route("a", node("a", "10.0.0.1", labels=CONTROL_PLANE | {POOL_LABEL: "shop"}, tunnel=True)) == ToHub("a")
    assert route("a", NodeRecord.of({"metadata": {"name": "a"}})) == ("a",)


def test_a_claimed_host_name_takes_nothing_from_dns_or_from_another_node():
    worker, liar = node("i-1", "10.0.0.1", "Host"), node("liar", "10.6.6.6", "host")
    assert route("host", worker) == ("host", "10.0.0.1")
    assert route("host", worker, liar) == ("host",)
    assert route("host", worker, node("till", "10.6.6.6", "host", tunnel=True)) == ("host", "10.0.0.1")
    assert route("host", node("i-1", "10.0.0.1", "host", CONTROL_PLANE), liar) == ("10.0.0.1",)
