"""Installs OpenYurt's YurtHub on each node, with a leader that shares Services, EndpointSlices and Nodes.

The flags are those of `yurtadm join`. In place of yurt-manager, this module writes the objects that hubs read, and
approves their certificates.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from bench.shop.site import PORTS, Site, create, until
from bench.shop.workload import POOL
from lab.kubeadm import KubeadmNode
from lab.kubeadm.node import HOME
from lab.kubeadm.settings import APISERVER

_SHARED = ("/v1/nodes", "/v1/services", "discovery.k8s.io/v1/endpointslices")
_GROUP = "apps.openyurt.io"
_PROXY = "http://127.0.0.1:10261"
_FLAGS = (
    f"--server-addr=https://{APISERVER}:{PORTS['apiserver']} --nodepool-name={POOL} --namespace=kube-system "
    "--bootstrap-mode=kubeletcertificate --bind-address=127.0.0.1 --working-mode=edge --v=2 "
    "--enable-pool-service-topology=true"
)
_KUBECONFIG = {
    "clusters": [{"name": "hub", "cluster": {"server": _PROXY}}],
    "contexts": [{"name": "hub", "context": {"cluster": "hub"}}],
    "current-context": "hub",
}


def _config_map(name: str, data: dict[str, str]) -> dict[str, Any]:
    metadata = {"name": name, "namespace": "kube-system", "labels": {"openyurt.io/configmap-name": name}}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


async def _prepare_cloud(site: Site) -> None:
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    names = {"kind": "NodeBucket", "plural": "nodebuckets"}
    version = {"name": "v1alpha1", "served": True, "storage": True, "schema": anything}
    spec = {"group": _GROUP, "scope": "Cluster", "names": names, "versions": [version]}
    definition = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "spec": spec}
    await create(site.cluster, definition | {"metadata": {"name": f"nodebuckets.{_GROUP}"}})
    await site.cluster.sh(f"""
        kubectl wait crd/nodebuckets.{_GROUP} --for condition=Established --timeout 5m
        kubectl create clusterrole yurt-hub --verb get,list,watch \\
          --resource configmaps,endpoints,endpointslices,events,nodes,nodebuckets
        kubectl create clusterrolebinding yurt-hub --clusterrole yurt-hub --group system:nodes
    """)
    bucket = {"apiVersion": f"{_GROUP}/v1alpha1", "kind": "NodeBucket", "numNodes": len(site.nodes)}
    bucket |= {"metadata": {"name": POOL, "labels": {"openyurt.io/pool-name": POOL}}}
    leader = {
        "leaders": f"{site.nodes[0].name}/{site.nodes[0].addresses[0]}",
        "pool-scoped-metadata": ",".join(_SHARED),
    }
    await create(
        site.cluster,
        bucket | {"nodes": [{"name": each.name} for each in site.nodes]},
        _config_map("yurt-hub-cfg", {"cache_agents": ""}),
        _config_map(f"leader-hub-{POOL}", leader | {"interconnectivity": "true", "enable-leader-election": "true"}),
    )


async def _start(site: Site, node: KubeadmNode, program: Path) -> None:
    node.copy(program)
    # It keeps an interface of this name that it finds, and some kernels have no dummy ones.
    await node.sh(f"""
        ip link add hub-dummy0 up type bridge; ip address add 169.254.2.1/32 dev hub-dummy0
        systemd-run --unit yurthub -p Restart=always {HOME}/{program.name} --node-name={node.name} {_FLAGS}
    """)

    async def is_ready() -> bool:
        await site.cluster.run("""kubectl get csr -o json | jq -r '.items[] | select(.status == {}) | .metadata.name' |
            xargs -r kubectl certificate approve""")
        return not (await node.run(f"busybox wget -qO- {_PROXY}/version")).code

    await until(is_ready, f"OpenYurt's hub on {node.name}")


async def _move_kubelet(node: KubeadmNode) -> None:
    await node.machine.write("/etc/kubernetes/through-hub.conf", json.dumps(_KUBECONFIG))
    flags = f"--node-ip={node.addresses[0]} --kubeconfig=/etc/kubernetes/through-hub.conf --bootstrap-kubeconfig="
    await node.machine.write("/etc/default/kubelet", f"KUBELET_EXTRA_ARGS={flags} --rotate-certificates=false\n")
    await node.sh("systemctl restart kubelet")


async def install(site: Site, program: Path) -> None:
    await _prepare_cloud(site)
    # A hub that does not find its leader at once keeps its own watches on the cloud for minutes.
    await _start(site, site.nodes[0], program)

    async def follow(node: KubeadmNode) -> None:
        if node is not site.nodes[0]:
            await _start(site, node, program)
        await _move_kubelet(node)

    await site.on_each(follow)
    for pod in await site.pods():
        await site.admin.write("DELETE", "/api/v1/namespaces/{namespace}/pods/{name}".format_map(pod["metadata"]))
    await site.start_dns()


async def check(site: Site) -> None:
    """Raises RuntimeError if a follower has read Nodes or EndpointSlices from the cloud, and not from its leader."""
    readers = {
        each["user"]["username"]
        for each in site.audit.requests()
        if each.get("userAgent", "").startswith("multiplexer-proxy-")
        and each["objectRef"]["resource"] in ("nodes", "endpointslices")
    }
    if readers != {f"system:node:{site.nodes[0].name}"}:
        raise RuntimeError(f"OpenYurt's leader alone should read for the pool, but these did: {sorted(readers)}")
