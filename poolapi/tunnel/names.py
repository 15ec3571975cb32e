"""The names and limits that the chart, the egress proxy, the gateway and hubs agree on."""

from __future__ import annotations

from collections.abc import Mapping

from poolapi.contract import POOL_LABEL

SERVER_NAME = "yurthub-tunnel"
"""The name in the gateway's certificate, whatever its address. It is also the name of its Service."""
RELAY_TARGET = "yurthub-tunnel.invalid"
"""The host that a relayed hub asks its neighbour for. The neighbour chooses the gateway's address."""
EGRESS_PORT_NAME = "egress"
EGRESS_SERVICE = "yurthub-tunnel-egress"
"""The Service whose endpoints are the gateways' ports for egress proxies."""
EGRESS_GROUP = "yurthub:egress"
EGRESS_USER_PREFIX = "yurthub:egress:"
ANNOTATION = "yurthub.io/tunnel"
"""A hub sets this to "true" on its own Node once it has a tunnel. The node's addresses are then not dialled."""
MOST_STREAMS_OF_A_NODE = 64


def is_in_cloud(labels: Mapping[str, str]) -> bool:
    """Whether a Node may run the gateway. Such a node is always dialled directly, and cannot give itself the labels."""
    trusted = (
        "node-role.kubernetes.io/control-plane" in labels
        or labels.get("node-restriction.kubernetes.io/cloud") == "true"
    )
    return trusted and POOL_LABEL not in labels and labels.get("openyurt.io/is-edge-worker") != "true"
