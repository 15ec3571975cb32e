"""What the tests on a kubeadm cluster put into it: a CNI, an application, and yurthub as the manual says."""

import asyncio
import contextlib
import json

from kubewire.version import VERSION
from lab.kubeadm import images, registry, start_kubeadm_cluster
from lab.processes import eventually
from tests.support.manual import commands
from tests.support.needs import etcd_binary

POOL_LABEL = "node-restriction.kubernetes.io/nodepool"
BUNDLE = f"yurthub-{VERSION}-linux-amd64"
READY = "This node is offline-ready.\n"
_SERVES = "hostname > /www/index.html; trap exit TERM; httpd -f -h /www -p 8080 & wait"


async def until(condition, what, timeout=180):
    return await eventually(condition, what, timeout, longest_pause=1)


def host_folders(*paths):
    """The volumes and the mounts, for a pod's spec and its container."""
    named = {f"host-{number}": path for number, path in enumerate(paths)}
    volumes = [{"name": name, "hostPath": {"path": path, "type": "DirectoryOrCreate"}} for name, path in named.items()]
    return volumes, [{"name": name, "mountPath": path} for name, path in named.items()]


def from_fields(**fields):
    return [{"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in fields.items()]


def daemon_set(name, namespace, spec):
    labels = {"app": name}
    template = {"metadata": {"labels": labels}, "spec": spec}
    about = {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": name, "namespace": namespace}}
    return about | {"spec": {"selector": {"matchLabels": labels}, "template": template}}


def web_pod(name, node, container=(), **spec):
    """Its one container is named like it, and serves the pod's name on port 8080."""
    own = {"name": name, "image": images.TOOLS, "command": ["sh", "-c", _SERVES]} | dict(container)
    spec = {"nodeSelector": {"kubernetes.io/hostname": node.name}, "containers": [own]} | spec
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"app": name}}, "spec": spec}


async def install_cni(cluster, image, command, env=(), **more):
    """Runs a CNI's daemon on every node, with the rights that flannel has."""
    await cluster.sh("""
        kubectl -n kube-system create serviceaccount cni
        kubectl create clusterrole cni --verb get,list,watch,patch --resource pods,nodes,nodes/status
        kubectl create clusterrolebinding cni --clusterrole cni --serviceaccount kube-system:cni
    """)
    volumes, mounts = host_folders("/etc/cni/net.d", "/run/flannel")
    fields = from_fields(POD_NAME="metadata.name", POD_NAMESPACE="metadata.namespace", NODE_IP="status.hostIPs")
    container = {"name": "cni", "image": image, "command": command, "env": [*fields, *env], "volumeMounts": mounts}
    container["securityContext"] = {"capabilities": {"add": ["NET_ADMIN", "NET_RAW"]}}
    spec = {"hostNetwork": True, "serviceAccountName": "cni", "tolerations": [{"operator": "Exists"}]}
    await cluster.apply(daemon_set("cni", "kube-system", spec | {"containers": [container], "volumes": volumes} | more))


async def install_routes(cluster, programs):
    image = await cluster.images.push("routes:1", {"/routes": programs / "routes"})
    await install_cni(cluster, image, ["/routes"], [{"name": "CNI_CONFIG", "value": "/etc/cni/net.d/10-pods.conflist"}])


async def add_nodes(cluster, router, *hostnames, first=10):
    nodes = [await cluster.add_machine(each, router, number) for number, each in enumerate(hostnames, first)]
    await asyncio.gather(*map(cluster.join, nodes))
    return nodes


async def pods_ready(cluster, node=None):
    async def are_ready():
        pods = (await cluster.get("pods -A"))["items"]
        own = [each for each in pods if not node or each["spec"].get("nodeName") == node.name]
        ready = {"type": "Ready", "status": "True"}.items()
        return own and all(any(it.items() >= ready for it in each["status"].get("conditions", ())) for each in own)

    await until(are_ready, "all pods to be ready", 300)


@contextlib.asynccontextmanager
async def routed_cluster(folder, programs, **settings):
    """A cluster whose CNI works. kubeadm's own DNS pods run in the cloud, which is then its only node."""
    async with start_kubeadm_cluster(folder, etcd_binary("etcd-3.5"), **settings) as cluster:
        await install_routes(cluster, programs)
        await pods_ready(cluster)
        yield cluster


async def start_stock(cluster):
    """A pod on each node outside the cloud, behind the Service `stock`."""
    spec = web_pod("stock", cluster.cloud)["spec"]
    del spec["nodeSelector"]
    await cluster.apply(daemon_set("stock", "default", spec))
    await cluster.sh("kubectl create service clusterip stock --tcp 80:8080")
    await cluster.sh(*commands("clients", "Filters"))


async def install_chart(cluster, release):
    """Returns what Helm printed."""
    await cluster.sh(f"mkdir dist && ln -s {release}/* dist")
    return await cluster.sh(commands("get-started", "Once for the cluster", REGISTRY=registry.HOST)[1])


async def install_hub(node, release, *flags):
    """Returns what the installer printed."""
    node.copy(release / f"{BUNDLE}.tar.gz")
    said = await node.sh(" ".join([commands("get-started", "For each site")[1].strip(), *flags]))
    print(f"--- {node.name}\n{said}")
    return said


async def status(node):
    return json.loads(await node.sh("yurthub status -o json"))


async def findings(node, flags="--offline-ready"):
    """By verdict, doctor's findings as `check: message`."""
    outcome, found = await node.run(f"yurthub doctor -o json {flags}"), {"fault": [], "warning": []}
    for each in json.loads(outcome.out)["findings"]:
        found.setdefault(each["verdict"], []).append(f"{each['check']}: {each['message']}")
    assert outcome.code == bool(found["fault"])
    return found


async def stock_answers(node):
    """The pods that answer the Service's name, asked six times from a pod on that node. Empty if one try fails."""
    # A static wget cannot resolve names itself.
    resolves = "timeout 3 nslookup stock.default.svc.cluster.local | sed -n '/^Name/,$ s/^Address: //p' | head -1"
    once = f"""at=$({resolves}); case $at in '') exit 1;; *:*) at=[$at];; esac; timeout 2 wget -qO- http://$at"""
    asked = await node.exec("stock", f"set -e; for each in 1 2 3 4 5 6; do {once}; done")
    return set() if asked.code else set(asked.out.split())


async def reaches_stock(node, timeout=180):
    return await until(lambda: stock_answers(node), f"{node.name} to reach a Service by name", timeout)


async def reboot(*nodes):
    for step in ("power_off", "power_on"):
        await asyncio.gather(*(getattr(each, step)() for each in nodes))


async def is_healthy(node):
    return (await node.run("yurthub health")).code == 0


async def start_shop(cluster, release):
    """Follows the manual from two joined nodes on. Returns their router, the nodes, and what each installer said."""
    router = await cluster.add_site()
    tills = await add_nodes(cluster, router, "till-1", "till-2")
    await start_stock(cluster)
    for each in tills:
        await until(lambda each=each: each.running("stock"), "the application")
    await cluster.sh(commands("get-started", "For each site")[0])
    return router, tills, await asyncio.gather(*(install_hub(each, release) for each in tills))


async def saved(node):
    async def is_saved():
        return (await node.sh("yurthub status -o json | jq .cache.unsaved")) == "0\n"

    await until(is_saved, "the cache to be saved")
