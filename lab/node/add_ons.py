"""Runs kube-proxy, CoreDNS and a CNI daemon as pods. Each has its own account, and finds the hub as any pod does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lab.cluster import Cluster
from lab.node import settings
from lab.node.image import IMAGE
from lab.node.lifecycle import Node
from lab.node.machine import PATH
from lab.node.product import host_folders
from lab.processes import eventually

NAMESPACE = "kube-system"
DNS_ADDRESS = "10.96.0.10"
TOKEN_SECONDS = 600
"""The shortest lifetime that the apiserver gives a token."""
_SYSTEM = f"/api/v1/namespaces/{NAMESPACE}"
_RBAC = "/apis/rbac.authorization.k8s.io/v1"


def _rule(verbs: str, *resources: str) -> dict[str, Any]:
    return {"apiGroups": ["", "discovery.k8s.io"], "resources": resources, "verbs": verbs.split()}


_RULES = {
    "coredns": [_rule("list watch", "services", "endpoints", "endpointslices", "namespaces")],
    "cni": [_rule("get", "pods"), _rule("get list watch", "nodes"), _rule("patch", "nodes/status")],
}
_ROLES = {"kube-proxy": "system:node-proxier", "coredns": "lab-coredns", "cni": "lab-cni"}


async def prepare_add_ons(cluster: Cluster) -> None:
    write = cluster.admin.write
    for account, rules in _RULES.items():
        await write("POST", f"{_RBAC}/clusterroles", {"metadata": {"name": _ROLES[account]}, "rules": rules})
    for account, role in _ROLES.items():
        await write("POST", f"{_SYSTEM}/serviceaccounts", {"metadata": {"name": account}})
        binding = {
            "metadata": {"name": f"lab-{account}"},
            "roleRef": {"kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "namespace": NAMESPACE, "name": account}],
        }
        await write("POST", f"{_RBAC}/clusterrolebindings", binding)
    await write(
        "POST", f"{_SYSTEM}/configmaps", {"metadata": {"name": "coredns"}, "data": {"Corefile": settings.coredns()}}
    )
    ports = [{"port": 53, "protocol": "UDP"}]
    service = {"clusterIP": DNS_ADDRESS, "selector": {"k8s-app": "kube-dns"}, "ports": ports}
    await write("POST", f"{_SYSTEM}/services", {"metadata": {"name": "kube-dns"}, "spec": service})


async def start_add_ons(cluster: Cluster, node: Node, cni: Sequence[str] = ()) -> None:
    """Creates the add-ons' pods on a node. `cni` is the command of a CNI daemon in /opt/config, if one is wanted."""

    async def knows_the_hub() -> bool:
        """A pod gets the hub's address from kubelet's copy of the Services, which has it once the port serves."""
        status = await node.hub.status()
        services = status["resources"].get("/v1/services", {})
        return bool(status["identity"]["settled"] and status["podsPort"]["serving"] and services.get("watchers"))

    await eventually(knows_the_hub, "kubelet to learn of the pods' port", 300)
    proxy = {"metadata": {"name": f"kube-proxy-{node.name}"}, "data": {"config": settings.kube_proxy(node.name, "")}}
    await cluster.admin.write("POST", f"{_SYSTEM}/configmaps", proxy)
    await cluster.admin.write("PATCH", f"/api/v1/nodes/{node.name}", {"spec": {"podCIDR": node.network.pod_range}})
    dns = _pod("coredns", node, ["/opt/dns/bin/coredns", "-conf", "/config/Corefile"], "/opt/dns", "coredns")
    dns["metadata"]["labels"] = {"k8s-app": "kube-dns"}
    dns["spec"]["containers"][0]["readinessProbe"] = {"httpGet": {"path": "/ready", "port": 8181}, "periodSeconds": 2}
    command = ["/opt/kubernetes/bin/kube-proxy", "--config=/config/config"]
    daemons = [
        _pod("kube-proxy", node, command, "/opt/kubernetes", f"kube-proxy-{node.name}"),
        *([_pod("cni", node, cni, cni[0])] if cni else []),
    ]
    for daemon in daemons:
        daemon["spec"]["hostNetwork"] = True
        daemon["spec"]["containers"][0]["securityContext"] = {"capabilities": {"add": ["NET_ADMIN"]}}
    for pod in (*daemons, dns):
        await cluster.admin.write("POST", f"{_SYSTEM}/pods", pod)


def use_short_token(spec: dict[str, Any]) -> None:
    """Mounts a short-lived token in the pod, in place of the usual one, which the apiserver makes last a year."""
    sources = [
        {"serviceAccountToken": {"path": "token", "expirationSeconds": TOKEN_SECONDS}},
        {"configMap": {"name": "kube-root-ca.crt"}},
    ]
    spec["volumes"].append({"name": "account", "projected": {"sources": sources}})
    mount = {"name": "account", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"}
    spec["containers"][0]["volumeMounts"].append(mount)


def _pod(account: str, node: Node, command: Sequence[str], program: str, config_map: str = "") -> dict[str, Any]:
    volumes, mounts = host_folders(program)
    if config_map:
        volumes.append({"name": "config", "configMap": {"name": config_map}})
        mounts.append({"name": "config", "mountPath": "/config"})
    name = f"{account}-{node.name}"
    env = {"PATH": PATH, "POD_NAME": name, "POD_NAMESPACE": NAMESPACE, "NODE_IP": node.network.address}
    container = {"name": account, "image": IMAGE, "imagePullPolicy": "Never", "command": list(command)}
    spec: dict[str, Any] = {
        "nodeName": node.name,
        "serviceAccountName": account,
        "dnsPolicy": "Default",
        "tolerations": [{"operator": "Exists"}],  # as a DaemonSet's pods nearly have
        "containers": [
            container | {"env": [{"name": key, "value": value} for key, value in env.items()], "volumeMounts": mounts}
        ],
        "volumes": volumes,
    }
    use_short_token(spec)
    return {"metadata": {"name": name}, "spec": spec}
