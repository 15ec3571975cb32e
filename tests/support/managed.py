"""A cluster with the chart and its manager, and a stand-in for kubelet that runs a coordinator's pod as a process."""

import asyncio
import base64
import contextlib

from kubewire.runtime.files import replace_file
from kubewire.runtime.tasks import TaskOwner
from lab.cluster import start_cluster
from lab.joining import start_signers
from lab.manager import NAMESPACE, install_chart, invite_to, register, start_manager
from lab.processes import Daemon, eventually, free_port
from lab.rollout import slices_in
from tests.support.certificates import pool_flags

OWN = f"/api/v1/namespaces/{NAMESPACE}"
DEPLOYMENTS = f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments"


@contextlib.asynccontextmanager
async def managed_cluster(folder, values=None, lifetime="8760h"):
    async with start_cluster(folder) as cluster:
        cluster.values = {"coordinator": {"port": free_port()}} | (values or {})
        cluster.controllers, _ = await asyncio.gather(
            start_signers(cluster, lifetime=lifetime), install_chart(cluster, cluster.values)
        )
        cluster.manager = await start_manager(cluster)
        yield cluster
        assert not [log for log in folder.glob("manager-*.log") if "Traceback" in log.read_text()]


async def when_there(cluster, path, condition=lambda found: True):
    async def there():
        reply = await cluster.admin.get(path)
        return reply.status == 200 and condition(reply.json) and reply.json

    return await eventually(there, path)


async def join_pool(site, short, *flags):
    hub = await site.add_hub(short, *pool_flags(site), *flags, join=(await invite_to(site.cluster, site.pool)).flags)
    await register(site.cluster, hub.name)
    return hub


class CoordinatorPod:
    """With the command line and the Secret that the manager made, on an address of loopback."""

    def __init__(self, site, address):
        self._site, self._address, self._name = site, address, f"pool-{site.pool}"
        self.folder = site.folder / f"pod-{address}"
        self.path = f"{OWN}/pods/{self._name}-{address}"

    async def start(self):
        site, admin = self._site, self._site.cluster.admin
        template = (await when_there(site.cluster, f"{DEPLOYMENTS}/{self._name}"))["spec"]["template"]
        (container,) = template["spec"]["containers"]
        await self._mount()
        words = " ".join([*container["command"][1:], *container["args"]]).replace("$(HOST_IP)", self._address)
        for mount in container["volumeMounts"]:
            words = words.replace(mount["mountPath"], str(self.folder / mount["name"]))
        self.process = Daemon(self.folder / "coordinator.log", site.bin / container["command"][0], *words.split())
        tasks = TaskOwner()
        site.on_close(self.process.kill)
        site.on_close(tasks.close)
        tasks.spawn(self._keep_mounted())
        await self.process.start()
        template["metadata"]["name"] = self.path.rpartition("/")[2]
        await admin.write("POST", f"{OWN}/pods", template)
        await admin.write("PATCH", f"{self.path}/status", {"status": {"hostIP": self._address, "phase": "Running"}})
        self.url = f"https://{self._address}:{container['ports'][0]['containerPort']}"
        return self

    async def _mount(self):
        secret = await self._site.cluster.admin.get(f"{OWN}/secrets/{self._name}")
        for name, content in secret.json.get("data", {}).items():
            replace_file(self.folder / "pki" / name, base64.b64decode(content))

    async def _keep_mounted(self):
        while True:
            await asyncio.sleep(1)
            await self._mount()


async def serve_kubernetes_service(site, node):
    """For a node whose only way out is on its loopback."""
    onward = ("/bin/busybox", "nc", "127.0.0.1", node.hub.link.port)
    relay = Daemon(site.folder / "nc.log", *node.machine.inside(), *onward[:2], "-ll", "-p", 6443, "-e", *onward)
    site.on_close(relay.kill)
    await relay.start()
    about = {"name": "kubernetes", "labels": {"kubernetes.io/service-name": "kubernetes"}}
    backend = {"endpoints": [{"addresses": [node.network.address]}], "ports": [{"name": "https", "port": 6443}]}
    await site.cluster.admin.write("POST", slices_in("default"), {"metadata": about, "addressType": "IPv4", **backend})
