"""Asks containerd what runs on a node, without the apiserver."""

from __future__ import annotations

import json
from dataclasses import dataclass

from lab.node.machine import Machine
from lab.node.network import Network
from lab.processes import Outcome


@dataclass(frozen=True)
class Container:
    """Describes a container of a pod, as containerd knows it."""

    namespace: str
    pod: str
    pod_uid: str
    name: str
    id: str
    running: bool
    address: str
    """The pod's IP address. Empty unless the container runs."""


class Runtime:
    """Imports images, lists containers and runs commands in them, with `ctr` and `runc`."""

    def __init__(self, machine: Machine, network: Network) -> None:
        self._machine, self._network = machine, network
        self._labels: dict[str, dict[str, str]] = {}

    async def _ctr(self, *arguments: object) -> Outcome:
        return await self._machine.run("ctr", "--namespace", "k8s.io", *arguments)

    async def import_image(self, archive: bytes) -> None:
        self._machine.write_config("image.tar", archive)
        (await self._ctr("images", "import", "/opt/config/image.tar")).checked()

    async def containers(self) -> list[Container]:
        listed = await self._ctr("containers", "list", "--quiet", 'labels."io.cri-containerd.kind"==container')
        ids = listed.checked().split()
        for new in set(ids) - self._labels.keys():
            # kubelet may have removed it since.
            if (described := await self._ctr("containers", "info", new)).code == 0:
                self._labels[new] = json.loads(described.out)["Labels"]
        tasks = [line.split() for line in (await self._ctr("tasks", "list")).checked().splitlines()]
        running = {task[0] for task in tasks if task[-1] == "RUNNING"}
        addresses, found = self._network.pod_addresses(), []
        for each in filter(self._labels.__contains__, ids):
            keys = ("pod.namespace", "pod.name", "pod.uid", "container.name")
            namespace, pod, uid, name = (self._labels[each][f"io.kubernetes.{key}"] for key in keys)
            address = addresses.get(uid, "") if each in running else ""
            found.append(Container(namespace, pod, uid, name, each, each in running, address))
        return found

    async def exec(self, namespace: str, pod: str, *command: object, timeout: float) -> Outcome:
        for each in await self.containers():
            if each.running and (each.namespace, each.pod) == (namespace, pod):
                runc = ("runc", "--root", "/run/containerd/runc/k8s.io")
                return await self._machine.run(*runc, "exec", each.id, *command, timeout=timeout)
        return Outcome(1, "", f"no container of {namespace}/{pod} is running")
