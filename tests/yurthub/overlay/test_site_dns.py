from poolapi.pod_reports import PodState
from yurthub.overlay.pod_reports import NodePods
from yurthub.overlay.site_dns import dns_addresses


def node(number, *, ready=True, silent=False, namespace="kube-system", name="yurthub-dns-x"):
    return NodePods(str(number), silent, (PodState("u", namespace, name, (f"10.0.0.{number}",), ready),))


def test_a_node_uses_its_own_pod_alone():
    assert dns_addresses("2", [node(1), node(2)]) == ("10.0.0.2",)


def test_otherwise_a_few_that_are_ready_on_nodes_that_are_heard():
    unfit = [node(1, ready=False), node(2, silent=True), node(3, namespace="default"), node(4, name="coredns-x")]
    assert dns_addresses("1", [*unfit, NodePods("5", False, None)]) == ()
    assert dns_addresses("1", [*unfit, *map(node, range(6, 12))]) == ("10.0.0.6", "10.0.0.7", "10.0.0.8")
