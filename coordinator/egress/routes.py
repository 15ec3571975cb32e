"""Decides where one of the apiserver's connections goes. Pure.

The apiserver names a node by the `Hostname` in its status, which the node writes itself. So only a Node's own name
selects a tunnel, and no claim of one node changes the route to another's name.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kubewire.api.resources import parse_ip
from kubewire.client.rest import Object
from poolapi.tunnel.names import ANNOTATION, is_in_cloud


@dataclass(frozen=True, slots=True)
class NodeRecord:
    """What routing needs of a Node."""

    name: str
    host_name: str = ""
    address: str = ""
    """Its first InternalIP, or else ExternalIP: what kubeadm's apiserver would dial by itself."""
    kubelet_port: int = 10250
    in_cloud: bool = False
    has_tunnel: bool = False

    @classmethod
    def of(cls, node: Object) -> NodeRecord:
        metadata, status = node["metadata"], node.get("status") or {}
        first = {each.get("type"): each.get("address", "") for each in reversed(status.get("addresses") or ())}
        address = parse_ip(first.get("InternalIP") or first.get("ExternalIP") or "")
        port = ((status.get("daemonEndpoints") or {}).get("kubeletEndpoint") or {}).get("Port")
        in_cloud = is_in_cloud(metadata.get("labels") or {})
        has_tunnel = not in_cloud and (metadata.get("annotations") or {}).get(ANNOTATION) == "true"
        host_name = first.get("Hostname", "").lower()
        return cls(metadata["name"], host_name, str(address or ""), port or 10250, in_cloud, has_tunnel)


@dataclass(frozen=True, slots=True)
class Direct:
    """Dial these hosts, each in turn if the one before does not resolve."""

    hosts: tuple[str, ...]
    node: NodeRecord | None = None
    refusal: str = ""
    """What to answer, with 403, if none of them resolves."""


@dataclass(frozen=True, slots=True)
class ToHub:
    node: str


def choose_route(host: str, port: int, nodes: Mapping[str, NodeRecord], tunnel_is_on: bool) -> Direct | ToHub:
    if parse_ip(host):
        return Direct((host,))
    if node := nodes.get(host):
        # On any port but kubelet's DNS comes first, since a node may be named like the host of an ExternalName Service.
        if node.has_tunnel and tunnel_is_on:
            why_not = f"node {host}: its tunnel leads only to kubelet's port, {node.kubelet_port}"
            return ToHub(host) if port == node.kubelet_port else Direct((host,), refusal=why_not)
        by_name = () if node.in_cloud or port == node.kubelet_port or not node.address else (host,)
        return Direct((*by_name, node.address or host), node)
    dialled = (each for each in nodes.values() if not (each.has_tunnel and tunnel_is_on))
    return _by_host_name(host, [each for each in dialled if each.host_name == host])


def _by_host_name(host: str, claimants: list[NodeRecord]) -> Direct:
    """Routes a host that is no Node's name. With a cloud provider, a node's `Hostname` may be such a one."""
    trusted = [each for each in claimants if each.in_cloud and each.address]
    if len(trusted) == 1:
        return Direct((trusted[0].address,), trusted[0])
    # DNS comes first: any node can claim the host of a Service of type ExternalName.
    if len(claimants) == 1 and claimants[0].address:
        return Direct((host, claimants[0].address))
    return Direct((host,))
