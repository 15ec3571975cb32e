"""Creates what kubeadm leaves in a cluster so that nodes can join it: cluster-info, signers and tokens."""

from __future__ import annotations

import base64
import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from kubewire.pki.pem import Pem
from lab.cluster import Cluster
from lab.processes import Daemon, eventually
from poolapi.contract import POOL_GROUP_PREFIX, config_maps

CONTROLLERS = ("csrapproving", "csrsigning", "bootstrapsigner", "serviceaccount-token")
KUBEADM_GROUP = "system:bootstrappers:kubeadm:default-node-token"
_RBAC = "/apis/rbac.authorization.k8s.io/v1"
_APPROVALS = "system:certificates.k8s.io:certificatesigningrequests"


@dataclass(frozen=True)
class Invitation:
    """Holds what a node needs to join: a bootstrap token, and the hash of the cluster's CA."""

    token: str
    ca_hash: str

    @property
    def flags(self) -> list[str]:
        return ["--join-token", self.token, "--discovery-token-ca-cert-hash", self.ca_hash]

    @property
    def secret(self) -> str:
        """The path of the Secret whose deletion ends the token."""
        return f"/api/v1/namespaces/kube-system/secrets/bootstrap-token-{self.token[:6]}"


async def start_signers(cluster: Cluster, *more: str, lifetime: str = "8760h", flags: Sequence[str] = ()) -> Daemon:
    """Runs `Cluster.start_controllers`, adding the controllers that approve and sign nodes' certificates."""
    return await cluster.start_controllers(
        *CONTROLLERS, *more, flags=[f"--cluster-signing-duration={lifetime}", *flags]
    )


async def prepare_like_kubeadm(cluster: Cluster) -> None:
    about = {"server": cluster.url, "certificate-authority-data": base64.b64encode(cluster.authority.pem).decode()}
    kubeconfig = json.dumps({"apiVersion": "v1", "kind": "Config", "clusters": [{"name": "", "cluster": about}]})
    named, public = {"metadata": {"name": "cluster-info"}}, f"{_RBAC}/namespaces/kube-public"
    rule = {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": ["cluster-info"], "verbs": ["get"]}
    anyone = {
        "roleRef": {"kind": "Role", **named["metadata"]},
        "subjects": [{"kind": "User", "name": "system:anonymous"}],
    }
    await cluster.admin.write("POST", config_maps("kube-public"), {**named, "data": {"kubeconfig": kubeconfig}})
    await cluster.admin.write("POST", f"{public}/roles", {**named, "rules": [rule]})
    await cluster.admin.write("POST", f"{public}/rolebindings", {**named, **anyone})
    for role, group in (
        ("system:node-bootstrapper", KUBEADM_GROUP),
        (f"{_APPROVALS}:nodeclient", KUBEADM_GROUP),
        (f"{_APPROVALS}:selfnodeclient", "system:nodes"),
    ):
        binding = {"roleRef": {"kind": "ClusterRole", "name": role}, "subjects": [{"kind": "Group", "name": group}]}
        await cluster.admin.write(
            "POST", f"{_RBAC}/clusterrolebindings", {"metadata": {"name": f"kubeadm:{role}"}, **binding}
        )


async def invite(cluster: Cluster, pool: str = "", group: str = KUBEADM_GROUP) -> Invitation:
    """Creates a join token. With `pool`, the manager puts the nodes that use it into that pool."""
    name, secret = secrets.token_hex(3), secrets.token_hex(8)
    data = {
        "token-id": name,
        "token-secret": secret,
        "usage-bootstrap-authentication": "true",
        "usage-bootstrap-signing": "true",
        "auth-extra-groups": ",".join([group, *([POOL_GROUP_PREFIX + pool] if pool else [])]),
    }
    made = {
        "metadata": {"name": f"bootstrap-token-{name}"},
        "type": "bootstrap.kubernetes.io/token",
        "stringData": data,
    }
    await cluster.admin.write("POST", "/api/v1/namespaces/kube-system/secrets", made)
    (ca_hash,) = Pem("", cluster.authority.pem).pins()
    invitation, anyone = Invitation(f"{name}.{secret}", ca_hash), cluster.client(None)

    async def accepted() -> bool:
        return (await anyone.get("/version", {"Authorization": f"Bearer {invitation.token}"})).status == 200

    await eventually(accepted, "the apiserver to know the token")
    return invitation
