"""A machine with containerd, kubelet and kubeadm installed, which is plugged into a switch."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from lab.host.machine import SystemdMachine
from lab.kubeadm import settings
from lab.kubeadm.network import Switch, add_address
from lab.node import product
from lab.node.machine import ROOT_ID
from lab.node.network import CNI_PLUGINS
from lab.processes import Outcome
from lab.programs import program

HOME = "/var/lib/home"
_MOUNT_POINTS = ("lib/modules", "libexec/kubernetes/kubelet-plugins/volume/exec")
"""The folders in /usr that kubeadm's pods mount, and that the machine's root could not make."""


class KubeadmNode:
    """Powers the machine on and off, and runs commands on it as root."""

    def __init__(
        self,
        folder: Path,
        hostname: str,
        switch: Switch,
        number: int,
        families: Sequence[str],
        hosts: Mapping[str, str],
    ) -> None:
        """`hosts` has the address of each name in its /etc/hosts."""
        self.name, self.machine = hostname.partition(".")[0], SystemdMachine(folder, hostname)
        self.addresses = [switch.address(number, each) for each in families]
        self._gateways = [switch.address(1, each) for each in families]
        self._switch, self._number, self._hosts = switch, number, {**hosts, hostname: self.addresses[0]}
        self._usr, self._plugins = folder / "usr", folder / "cni"
        for each in _MOUNT_POINTS:
            (self._usr / each).mkdir(parents=True)
        self._egress_programs = folder / "egress"
        for own in (self._plugins, self._egress_programs):
            own.mkdir()
            os.chown(own, ROOT_ID, ROOT_ID)
        for plugin in CNI_PLUGINS.iterdir():
            (self._plugins / plugin.name).symlink_to(plugin)

    async def set_up(self) -> None:
        """Boots for the first time, and leaves the machine ready for kubeadm."""
        await self.power_on()
        files = settings.FILES | {
            "/etc/hosts": "127.0.0.1 localhost\n" + "".join(f"{at} {name}\n" for name, at in self._hosts.items()),
            "/etc/resolv.conf": f"nameserver {self._gateways[0]}\n",
            "/etc/default/kubelet": f"KUBELET_EXTRA_ARGS=--node-ip={','.join(self.addresses)}\n",
        }
        for path, text in files.items():
            await self.machine.write(path, text)
        (await self.machine.run("mkdir", HOME)).checked()
        await self.sh("""
            for each in kubelet kubeadm kubectl; do ln -s /opt/kubernetes/bin/$each /usr/local/bin; done
            systemctl daemon-reload && systemctl enable kubelet && systemctl enable --now containerd
        """)

    async def power_on(self) -> None:
        kubernetes = (await program("kubelet")).parent.parent
        own = {
            "/opt/kubernetes": kubernetes,
            "/opt/cni/bin": self._plugins,
            "/opt/yurthub-egress": self._egress_programs,
        }
        await self.machine.boot(own | product.FOLDERS, additions_to_usr=self._usr, before_systemd=self._bring_up)

    async def _bring_up(self) -> str:
        await self._switch.plug(self.machine.pid, self._number)
        steps = ["link set lo up", "link set eth0 up", *(add_address(each, "eth0") for each in self.addresses)]
        steps += [f"route add default via {each}" for each in self._gateways]
        forwarding = "sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1"
        return "\n".join([*(f"ip {each}" for each in steps), forwarding])

    async def power_off(self) -> None:
        await self.machine.halt()

    async def run(self, script: str, timeout: float = 400) -> Outcome:
        """Runs shell code in root's home folder."""
        return await self.machine.run("env", "-C", HOME, f"HOME={HOME}", "bash", "-ec", script, timeout=timeout)

    async def sh(self, script: str, timeout: float = 400) -> str:
        """Like `run`, but returns the output, and raises RuntimeError for a failure."""
        return (await self.run(script, timeout)).checked()

    async def running(self, container: str) -> list[str]:
        """Returns the ids of the running containers of that name, without asking the apiserver."""
        named = f"""'labels."io.kubernetes.container.name"=={container}'"""
        listed = await self.run(f"ctr -n k8s.io containers list --quiet {named}; ctr -n k8s.io tasks list", timeout=30)
        rows = [line.split() for line in listed.out.splitlines()]
        return [row[0] for row in rows if row[-1:] == ["RUNNING"] and row[:1] in rows]

    async def exec(self, container: str, script: str) -> Outcome:
        """Runs shell code in the container of that name."""
        for each in await self.running(container):
            return await self.machine.run(
                "runc", "--root", "/run/containerd/runc/k8s.io", "exec", each, "sh", "-c", script
            )
        return Outcome(1, "", f"no container {container} is running")

    def copy(self, source: Path) -> None:
        """Puts a file into root's home folder."""
        os.chown(shutil.copy(source, self.machine.var_lib / Path(HOME).name), ROOT_ID, ROOT_ID)

    async def kubeadm(self, command: str) -> str:
        """Runs a kubeadm command line, without the checks of cgroups and the kernel that a lab machine fails."""
        return await self.sh(f"{command.strip()} --ignore-preflight-errors=SystemVerification,Swap")
