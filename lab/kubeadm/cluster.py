"""Runs `kubeadm init`, adds sites and nodes, and acts as the administrator's workstation."""

from __future__ import annotations

import itertools
import json
import os
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import lab.host
from lab.api import Api
from lab.kubeadm import registry, settings
from lab.kubeadm.images import Images
from lab.kubeadm.network import IPV4, Internet, Router, Switch
from lab.kubeadm.node import KubeadmNode
from lab.node.machine import PATH
from lab.processes import Daemon, Outcome, run
from lab.programs import HELM_PACKAGES, program

_COMMANDS = ("buildah", "docker-registry", "iptables", "jq", "mmdebstrap", "skopeo")
"""Each is also the name of its Debian package."""
_CLOUD = 2


def missing() -> list[str]:
    """Returns what `lab.host.missing` does, and what else this computer lacks to run kubeadm."""
    return lab.host.missing() + [
        f"the Debian package {each}" for each in _COMMANDS if not shutil.which(each, path=PATH)
    ]


class KubeadmCluster:
    """One control-plane node in the cloud, and whatever sites a test adds. It has no CNI until a test installs one."""

    cloud: KubeadmNode

    def __init__(self, folder: Path, families: Sequence[str], stack: AsyncExitStack) -> None:
        self.folder, self.families, self._stack = folder, families, stack
        self.internet = Internet(folder)
        self.registry = registry.Registry(folder, self.internet)
        self.images = Images(self.registry)
        self.kubeconfig = folder / "admin.conf"
        self._routers = itertools.count(100)
        self._environment: dict[str, str] = {}

    async def start(self, etcd: Path, features: Sequence[str], changes: settings.Changes) -> None:
        self._stack.push_async_callback(self.internet.close)
        await self.internet.start()
        self._stack.push_async_callback((await self.registry.start()).kill)
        version = (await run(await program("kubeadm"), "version", "-o", "short")).checked().strip()
        await self.images.push_kubernetes(version, etcd)
        cloud = self.cloud = await self.add_machine("cloud", self.internet, _CLOUD)
        for_init = settings.for_init(version, cloud.addresses[0], self.families, features, changes)
        for path, text in {"/etc/kubeadm.yaml": for_init, **changes.files}.items():
            await cloud.machine.write(path, text)
        await cloud.kubeadm("kubeadm init --config /etc/kubeadm.yaml")
        await self._set_up_workstation()
        # conda-forge's CoreDNS is older than kubeadm's Corefile.
        await self.sh("""
            kubectl -n kube-system get configmap coredns -o json |
              jq '.data.Corefile |= sub("cache 30 {[^}]*}"; "cache 30")' | kubectl replace -f -
        """)

    async def _set_up_workstation(self) -> None:
        self.kubeconfig.write_text(await self.cloud.sh("cat /etc/kubernetes/admin.conf"))
        (self.folder / "hosts").write_text(await self.cloud.sh("cat /etc/hosts"))
        registries = self.folder / ".config" / "containers" / "registries.conf"
        registries.parent.mkdir(parents=True)
        registries.write_text(f'[[registry]]\nlocation = "{registry.HOST}"\ninsecure = true\n')
        folders = [(await each).parent for each in (program("kubectl"), program("helm", HELM_PACKAGES))]
        self._environment = {
            "PATH": os.pathsep.join([*map(str, folders), PATH]),
            "HOME": str(self.folder),
            "KUBECONFIG": str(self.kubeconfig),
        }

    async def add_site(self) -> Router:
        router = Router(self.folder, self.internet, next(self._routers))
        self._stack.push_async_callback(router.close)
        await router.start()
        return router

    async def add_machine(self, hostname: str, switch: Switch, number: int) -> KubeadmNode:
        """Boots a machine that has not joined yet. `number` is the last part of its address."""
        named = {settings.APISERVER: _CLOUD, registry.HOST.partition(":")[0]: 1}
        hosts = {name: self.internet.address(at, self.families[0]) for name, at in named.items()}
        node = KubeadmNode(self.folder / hostname, hostname, switch, number, self.families, hosts)
        # Its images take most of a gigabyte. Its logs stay.
        self._stack.callback(shutil.rmtree, node.machine.var_lib, ignore_errors=True)
        self._stack.push_async_callback(node.power_off)
        await node.set_up()
        return node

    async def join(self, node: KubeadmNode) -> None:
        command = await self.cloud.sh("kubeadm token create --print-join-command")
        await node.kubeadm(f"{command.strip()} --node-name {node.name}")
        # kubeadm returns once kubelet has its certificate, which can be before it has registered.
        await self.sh(f"kubectl wait --for create node/{node.name} --timeout 120s")

    async def run(self, script: str, stdin: str = "", timeout: float = 400) -> Outcome:
        """Runs shell code on the workstation, which has kubectl, helm, jq and skopeo."""
        with_hosts = ("unshare", "--mount", "sh", "-c", 'mount --no-mtab --bind hosts /etc/hosts && exec "$@"', "sh")
        shell = (*self.internet.inside(), *with_hosts, "bash", "-eo", "pipefail", "-c", script)
        return await run(*shell, stdin=stdin, timeout=timeout, env=self._environment, cwd=self.folder)

    async def sh(self, script: str, stdin: str = "", timeout: float = 400) -> str:
        """Like `run`, but returns the output, and raises RuntimeError for a failure."""
        return (await self.run(script, stdin, timeout)).checked()

    async def connect(self) -> Api:
        """Returns the administrator's client, for more requests than kubectl could be started for."""
        path = self.folder / "admin.socket"
        server = ("--kubeconfig", self.kubeconfig, "--server", f"https://{self.cloud.addresses[0]}:6443")
        command = (*self.internet.inside(), await program("kubectl"), *server, "proxy", "--unix-socket", path)
        proxy = Daemon(self.folder / "kubectl-proxy.log", *command, ready=path.exists)
        self._stack.push_async_callback(proxy.kill)
        await proxy.start()
        api = Api("http://localhost", unix_socket=path)
        self._stack.push_async_callback(api.close)
        return api

    async def get(self, what: str) -> Any:
        """Returns the JSON of `kubectl get` with these arguments."""
        return json.loads(await self.sh(f"kubectl get {what} -o json"))

    async def apply(self, *objects: object) -> None:
        await self.sh("kubectl apply -f -", json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))


@asynccontextmanager
async def start_kubeadm_cluster(
    folder: Path,
    etcd: Path,
    families: Sequence[str] = (IPV4,),
    features: Sequence[str] = (),
    changes: settings.Changes | None = None,
) -> AsyncIterator[KubeadmCluster]:
    """Runs a cluster while the block runs. `etcd` is a program of version 3.5, and the first family is the primary."""
    if lacking := missing():
        raise RuntimeError(f"kubeadm needs {'; '.join(lacking)}")
    async with AsyncExitStack() as stack:
        cluster = KubeadmCluster(folder, families, stack)
        await cluster.start(etcd, features, changes or settings.Changes())
        yield cluster
