"""Does for a new node what the cluster's administrator and cloud provider would do."""

from __future__ import annotations

from typing import Any

from lab.cluster import Cluster
from lab.processes import eventually

_RBAC = "/apis/rbac.authorization.k8s.io/v1"


async def allow_add_ons(cluster: Cluster, node: str) -> None:
    """Grants this node alone what kube-proxy and CoreDNS need beyond a hub's own role."""
    user, about = f"system:node:{node}", {"name": f"lab-add-ons-{node}"}
    rules = [
        {"apiGroups": [group], "resources": [resource], "verbs": ["list", "watch"]}
        for group, resource in (("", "namespaces"), ("networking.k8s.io", "servicecidrs"))
    ]
    rules.append({"apiGroups": ["events.k8s.io"], "resources": ["events"], "verbs": ["create", "patch"]})
    binding = {"roleRef": {"kind": "ClusterRole", **about}, "subjects": [{"kind": "User", "name": user}]}
    await cluster.admin.write("POST", f"{_RBAC}/clusterroles", {"metadata": about, "rules": rules})
    await cluster.admin.write("POST", f"{_RBAC}/clusterrolebindings", {"metadata": about, **binding})
    await cluster.wait_for_access(user, [], {"verb": "list", "resource": "namespaces"})


async def admit(cluster: Cluster, node: str, address: str) -> None:
    """Waits for the Node to be Ready, then acts as its cloud provider.

    The apiserver can reach kubelet only on loopback, an address that kubelet refuses to report itself.
    """
    path = f"/api/v1/nodes/{node}"

    async def ready() -> bool:
        reply = await cluster.admin.get(path)
        conditions: Any = reply.json["status"].get("conditions", []) if reply.status == 200 else []
        return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)

    await eventually(ready, f"{node} to be Ready")
    addresses = [{"type": "InternalIP", "address": address}, {"type": "Hostname", "address": "127.0.0.1"}]
    await cluster.admin.write("PATCH", f"{path}/status", {"status": {"addresses": addresses}})
    # Removes a new node's taints, which say that it waits for its provider and is not ready.
    await cluster.admin.write("PATCH", path, {"spec": {"taints": None}})
