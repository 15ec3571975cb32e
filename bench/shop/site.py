"""Sets up a kubeadm cluster with one real site behind a router, and what runs on each node of it."""

from __future__ import annotations

import asyncio
import json
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

from bench.shop import audit
from bench.shop.endpoints import Endpoints
from bench.shop.other_sites import NODES, POD_RANGE_BITS, OtherSites
from bench.shop.workload import CONFIG_MAP_BYTES, NODES_IN_SITE, POOL, SEED
from lab.api import Api
from lab.kubeadm import KubeadmCluster, KubeadmNode, images, start_kubeadm_cluster
from lab.kubeadm.meter import LinkMeter
from lab.kubeadm.network import IPV4
from lab.kubeadm.settings import POD_RANGES, Changes
from lab.processes import eventually

PORTS = {"apiserver": 6443, "gateway": 30272, "tunnel": 30279, "registry": 5000}
APPLICATION, FLANNEL, PRICES = "till", "kube-flannel", "/etc/till/prices.csv"
CONFIG_MAP = "/api/v1/namespaces/default/configmaps/prices"
PATIENCE_SECONDS = 300
_LINUX = {"kubernetes.io/os": "linux"}


def _flags(flags: Mapping[str, str]) -> dict[str, object]:
    return {"extraArgs": [{"name": name, "value": value} for name, value in flags.items()]}


_ALONE = {"leader-elect": "false"}
_CONTROLLERS = {
    "node-monitor-grace-period": "24h",  # the simulated Nodes renew no Leases
    "node-cidr-mask-size": str(POD_RANGE_BITS),
    "controllers": "*,bootstrapsigner,tokencleaner,-ttl",  # which would rewrite all Nodes twice as the cluster grows
    "kube-api-qps": "200",
}
_CHANGES = Changes(
    cluster={
        "apiServer": _flags(audit.FLAGS) | {"extraVolumes": [audit.VOLUME]},
        "controllerManager": _flags(_ALONE | _CONTROLLERS),
        "scheduler": _flags(_ALONE),
        "etcd": {"local": {"imageTag": images.ETCD_TAG} | _flags({"unsafe-no-fsync": "true"})},  # the disk is busy
    },
    kubelet={"syncFrequency": "10s"},  # how soon a mounted file follows kubelet's cache, which sends no request
    files=audit.FILES,
)


async def until(condition: Callable[[], Awaitable[object]], what: str) -> Any:
    """Asks only once a second, since most conditions start several processes on every node."""

    async def or_pause() -> object:
        if not (value := await condition()):
            await asyncio.sleep(1)
        return value

    return await eventually(or_pause, what, PATIENCE_SECONDS)


async def create(cluster: KubeadmCluster, *objects: object) -> None:
    """To validate, kubectl would wait for the whole OpenAPI schema, and on a busy machine give up."""
    listed = {"apiVersion": "v1", "kind": "List", "items": objects}
    await cluster.sh("kubectl create --validate=false -f -", json.dumps(listed))


@dataclass(frozen=True)
class Site:
    """Holds the real site, the cluster around it, and what measures its link."""

    cluster: KubeadmCluster
    admin: Api
    nodes: list[KubeadmNode]
    others: OtherSites
    endpoints: Endpoints
    meter: LinkMeter
    audit: audit.AuditLog

    async def on_each(self, work: Callable[[KubeadmNode], Awaitable[object]]) -> None:
        async with asyncio.TaskGroup() as tasks:

            async def on(node: KubeadmNode) -> None:
                await work(node)

            for each in self.nodes:
                tasks.create_task(on(each))

    async def pods(self) -> list[Any]:
        lists = [await self.admin.read(f"/api/v1/pods?fieldSelector=spec.nodeName={it.name}") for it in self.nodes]
        return [pod for each in lists for pod in each["items"]]

    async def all_run(self, *containers: str) -> None:
        """Waits until each node has a pod with each of these containers, and all the site's pods are ready."""

        async def are_ready() -> bool:
            pods = await self.pods()
            there = {(it["spec"]["nodeName"], it["spec"]["containers"][0]["name"]) for it in pods}
            return there >= {(it.name, name) for it in self.nodes for name in containers} and all(map(is_ready, pods))

        await until(are_ready, f"the site's pods to be ready, with {', '.join(containers)} on each node")

    async def start_dns(self) -> None:
        """Runs a copy of the cluster's CoreDNS on each node, in no Service, as our chart does."""
        spec = (await self.cluster.get("-n kube-system deployment coredns"))["spec"]["template"]["spec"]
        own = {name: value for name, value in spec.items() if name not in ("affinity", "tolerations", "nodeSelector")}
        await create(self.cluster, _daemon_set("site-dns", "kube-system", own))

    async def start_application(self) -> None:
        await self.admin.write("POST", CONFIG_MAP.rpartition("/")[0], config_map(price_list()))
        mount = {"name": "prices", "mountPath": str(Path(PRICES).parent)}
        container = {"name": APPLICATION, "image": images.TOOLS, "volumeMounts": [mount]}
        container["command"] = ["sh", "-c", "trap exit TERM; sleep 2147483647 & wait"]
        spec = {"containers": [container], "volumes": [{"name": "prices", "configMap": {"name": "prices"}}]}
        await create(self.cluster, _daemon_set(APPLICATION, "default", spec))


def is_ready(pod: Any) -> bool:
    ready = any((it["type"], it["status"]) == ("Ready", "True") for it in pod["status"].get("conditions", ()))
    return ready and "deletionTimestamp" not in pod["metadata"]


def price_list() -> list[str]:
    source = random.Random(SEED)
    words = ["".join(source.choices("abcdefghiklmnoprstuvw", k=7)) for _ in range(2000)]

    def line() -> str:
        return (
            f"{source.randrange(10**13):013},{' '.join(source.choices(words, k=3))},{source.randrange(10**5):05},A19\n"
        )

    return [line() for _ in range(CONFIG_MAP_BYTES // len(line()))]


def config_map(lines: list[str]) -> dict[str, Any]:
    return {"metadata": {"name": "prices"}, "data": {Path(PRICES).name: "".join(lines)}}


def _daemon_set(name: str, namespace: str, spec: dict[str, Any]) -> dict[str, Any]:
    template = {"metadata": {"labels": {"app": name}}, "spec": spec | {"nodeSelector": _LINUX}}
    at_once = {"rollingUpdate": {"maxUnavailable": "100%"}}
    about = {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": name, "namespace": namespace}}
    return about | {
        "spec": {"selector": {"matchLabels": {"app": name}}, "template": template, "updateStrategy": at_once}
    }


async def _install_flannel(cluster: KubeadmCluster, program: Path) -> None:
    image = await cluster.images.push("flannel:1", {"/flanneld": program})
    network = json.dumps({"Network": POD_RANGES[IPV4], "Backend": {"Type": "vxlan"}})
    await cluster.sh(f"""
        kubectl create namespace {FLANNEL}
        kubectl -n {FLANNEL} create serviceaccount flannel
        kubectl -n {FLANNEL} create configmap kube-flannel-cfg --from-literal 'net-conf.json={network}'
        kubectl create clusterrole flannel --verb get,list,watch,patch --resource pods,nodes,nodes/status
        kubectl create clusterrolebinding flannel --clusterrole flannel --serviceaccount {FLANNEL}:flannel
    """)
    folders = {"run": "/run/flannel", "cni": "/etc/cni/net.d"}
    volumes = [{"name": name, "hostPath": {"path": at, "type": "DirectoryOrCreate"}} for name, at in folders.items()]
    fields = {"POD_NAME": "metadata.name", "POD_NAMESPACE": "metadata.namespace"}
    container = {
        "name": FLANNEL,
        "image": image,
        "command": ["/flanneld", "--ip-masq", "--kube-subnet-mgr"],
        "env": [{"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in fields.items()],
        "volumeMounts": [{"name": it, "mountPath": at} for it, at in (folders | {"cfg": "/etc/kube-flannel"}).items()],
        "securityContext": {"capabilities": {"add": ["NET_ADMIN", "NET_RAW"]}},
    }
    spec = {"hostNetwork": True, "serviceAccountName": "flannel", "tolerations": [{"operator": "Exists"}]}
    spec |= {
        "containers": [container],
        "volumes": [*volumes, {"name": "cfg", "configMap": {"name": "kube-flannel-cfg"}}],
    }
    await create(cluster, _daemon_set("kube-flannel-ds", FLANNEL, spec))


async def _give_pods_a_network(admin: Api, node: KubeadmNode) -> str:
    """Configures the plugin `bridge`, as flannel's own CNI plugin would. Returns the node's range."""

    async def pod_range() -> object:
        return (await admin.read(f"{NODES}/{node.name}"))["spec"].get("podCIDR")

    subnet: str = await until(pod_range, f"{node.name} to be given a range")
    bridge = {"type": "bridge", "isDefaultGateway": True, "ipMasq": True, "mtu": 1450}
    plugins = [bridge | {"ipam": {"type": "host-local", "subnet": subnet}}]
    network = {"cniVersion": "1.0.0", "name": "pods", "plugins": plugins}
    await node.machine.write("/etc/cni/net.d/10-pods.conflist", json.dumps(network))
    return subnet


@asynccontextmanager
async def start_site(folder: Path, etcd: Path, flannel: Path | None) -> AsyncIterator[Site]:
    """Runs the cluster while the block runs. The site's nodes have joined, and have no hub yet."""
    async with start_kubeadm_cluster(folder, etcd, changes=_CHANGES) as cluster:
        admin, router = await cluster.connect(), await cluster.add_site()
        in_cloud = {"spec": {"template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": cluster.cloud.name}}}}}
        await admin.write("PATCH", "/apis/apps/v1/namespaces/kube-system/deployments/coredns", in_cloud)
        await _give_pods_a_network(admin, cluster.cloud)
        others = OtherSites(admin)
        machines = (cluster.add_machine(f"{POOL}-till-{each}", router, 10 + each) for each in range(NODES_IN_SITE))
        nodes, _ = await asyncio.gather(asyncio.gather(*machines), others.create())
        await asyncio.gather(*map(cluster.join, nodes))
        ranges = {each.name: IPv4Network(await _give_pods_a_network(admin, each)) for each in nodes}
        meter, log = LinkMeter(router), audit.AuditLog(cluster, router.public_address)
        await meter.start(cluster, nodes, PORTS)
        site = Site(cluster, admin, nodes, others, Endpoints(admin, ranges | others.pod_ranges), meter, log)
        if flannel:
            await site.all_run("kube-proxy")  # or flannel would crash, and wait longer each time
            await _install_flannel(cluster, flannel)
        yield site
