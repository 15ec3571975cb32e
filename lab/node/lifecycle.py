"""Installs a node once, and then powers it on and off."""

from __future__ import annotations

import asyncio
import base64
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lab.cluster import Cluster, Identity
from lab.node import product, settings
from lab.node.image import image_archive
from lab.node.lan import Lan
from lab.node.machine import ROOT_ID, Machine
from lab.node.network import Network
from lab.node.registration import admit, allow_add_ons
from lab.node.requirements import missing
from lab.node.runtime import Container, Runtime
from lab.processes import Daemon, Outcome, as_flags, free_port
from lab.programs import DNS_PACKAGES, program
from lab.relay import Relay, Tap
from lab.site import Hub, Site
from yurthub.credentials.kubelet import kubelet_folder


class Node:
    """Runs a hub, containerd, kubelet, kube-proxy and CoreDNS on one lab machine."""

    def __init__(self, cluster: Cluster, folder: Path, machine: Machine, hub: Hub, tls_port: int = 0) -> None:
        """With `tls_port`, kubelet uses that port of the hub, and the credential that the hub has made for it."""
        self._tls_port = tls_port
        self._cluster, self.folder, self.machine, self.hub, self.name = cluster, folder, machine, hub, hub.name
        self.network = Network(machine, next(cluster.node_numbers))
        self.programs: dict[str, Daemon] = {}
        """The latest boot's containerd, kubelet, kube-proxy and coredns. Nothing restarts one that ends."""
        self.kubelet_started_at = 0.0
        """When kubelet was last started, by `time.monotonic`."""
        self._runtime = Runtime(machine, self.network)
        self._kubelet_port = free_port()
        ports = (hub.proxy_port, hub.serve_port, self._kubelet_port)
        self._ways_in = [Relay(port, port=port, far=machine.socket) for port in ports]
        self._installed = False
        self.lan: Lan | None = None
        self.cluster_dns = ""
        """The address of a DNS Service. With one, kube-proxy and CoreDNS are left to pods."""

    async def power_on(self, new_addresses: bool = True) -> None:
        """Returns once kubelet is started, and needs no cloud. Each pod gets a new address, or else its last one."""
        kubernetes, dns = await program("kubelet"), await program("coredns", DNS_PACKAGES)
        await self.machine.boot(
            {"/opt/kubernetes": kubernetes.parent.parent, "/opt/dns": dns.parent.parent, **product.FOLDERS}
        )
        self.network.configure_pods(new_addresses)
        await self.network.bring_up()
        if self.lan:
            await self.lan.plug(self.network)
        await self.hub.link.move(self.machine.socket)
        for way in self._ways_in:
            await way.restore()
        await self.hub.start()
        if not self._installed:
            await self._write_settings()
        socket = Path(f"/proc/{self.machine.pid}/root{settings.CONTAINERD_SOCKET}")
        await self._start("containerd", {"config": "/opt/config/containerd.toml"}, socket.exists)
        if not self._installed:
            await self.import_image(await image_archive())
            self._installed = True
        kubelet = {
            "config": "/opt/config/kubelet.json",
            "kubeconfig": "/opt/config/kubelet.kubeconfig" if self._tls_port else settings.KUBECONFIG,
            "node-ip": self.network.address,
            "cloud-provider": "external",  # see `admit`
            "v": 2,
        }
        self.kubelet_started_at = time.monotonic()
        await self._start("/opt/kubernetes/bin/kubelet", kubelet)
        if self.cluster_dns:
            return
        await self._start("/opt/kubernetes/bin/kube-proxy", {"config": "/opt/config/kube-proxy.json"})
        await self._start("/opt/dns/bin/coredns", {"conf": "/opt/config/Corefile"})

    async def power_off(self) -> None:
        """Kills everything. Only the disk and the state of the link stay."""
        self.hub.process.send_signal(signal.SIGKILL)
        await self.machine.halt()
        await asyncio.gather(*(each.kill() for each in (self.hub.process, *self.programs.values())))
        await self.hub.link.move(None)
        for way in self._ways_in:
            await way.cut()

    async def import_image(self, archive: bytes) -> None:
        await self._runtime.import_image(archive)

    async def containers(self) -> list[Container]:
        """Returns the containers, including those that have ended until kubelet removes them, but no sandboxes."""
        return await self._runtime.containers()

    async def exec(self, namespace: str, pod: str, *command: object, timeout: float = 60) -> Outcome:
        """Runs a command in a running container of the pod. If there is none, the outcome is a failure that says so."""
        return await self._runtime.exec(namespace, pod, *command, timeout=timeout)

    async def run(self, *command: object, stdin: str = "", timeout: float = 60) -> Outcome:
        """Runs a command as the node's root, in all its namespaces."""
        return await self.machine.run(*command, stdin=stdin, timeout=timeout)

    async def _start(self, path: str, flags: dict[str, Any], ready: Callable[[], object] = lambda: True) -> None:
        name = Path(path).name
        command = (*self.machine.inside(), path, *as_flags(flags))
        self.programs[name] = Daemon(self.folder / f"{name}.log", *command, ready=ready)
        await self.programs[name].start()

    async def _write_settings(self) -> None:
        serving = self._cluster.identity(self.name, hosts=("127.0.0.1", self.network.address))
        files = {
            "kubeconfig": (await self.hub.command("kubeconfig")).checked(),
            "ca.crt": self._cluster.ca_file.read_text(),
            "kubelet.crt": serving.certificate.read_text(),
            "kubelet.key": serving.key.read_text(),
            "containerd.toml": settings.containerd(),
            "kubelet.json": settings.kubelet(self.cluster_dns or self.network.address, self._kubelet_port),
            "kube-proxy.json": settings.kube_proxy(self.name),
            "Corefile": settings.coredns(self.network.address),
        }
        if self._tls_port:
            own = kubelet_folder(self.hub.folder)
            user, server = Identity(own / "tls.crt", own / "tls.key").embedded(), f"https://127.0.0.1:{self._tls_port}"
            trust = {"certificate-authority-data": base64.b64encode((own / "ca.crt").read_bytes()).decode()}
            made = self._cluster.kubeconfig(self.folder / "kubelet.kubeconfig", server, user, trust)
            files[made.name] = made.read_text()
        for name, text in files.items():
            self.machine.write_config(name, text.encode())


async def start_node(
    site: Site,
    short: str,
    *hub_flags: object,
    tls_port: int = 0,
    lan: Lan | None = None,
    cluster_dns: str = "",
    tap: Callable[[], Tap] | None = None,
    **hub_settings: Any,
) -> Node:
    """Returns when the Node is Ready. It ends with the site. `hub_settings` are those of `Site.make_hub`.

    With `tls_port`, the hub serves pods and kubelet there, and makes its interface in the node's network.
    """
    if lacking := missing():
        raise RuntimeError(f"a real node needs {'; '.join(lacking)}")
    name = site.node_name(short)
    folder = site.folder / f"{name}-machine"
    machine = Machine(folder, name)
    secure = ("--proxy-secure-port", tls_port, "--enable-dummy-if") if tls_port else ()
    hub = await site.make_hub(short, "--node-users", f"0,{ROOT_ID}", *secure, *hub_flags, **hub_settings)
    hub.process.command[:0] = machine.beside()
    hub.link.tap = tap or hub.link.tap
    node = Node(site.cluster, folder, machine, hub, tls_port)
    site.on_close(node.power_off)
    node.lan, node.cluster_dns = lan, cluster_dns
    if not cluster_dns:
        await allow_add_ons(site.cluster, name)
    await node.power_on()
    try:
        await admit(site.cluster, name, node.network.address)
    except TimeoutError as error:
        error.add_note(f"kubelet's log ends:\n{node.programs['kubelet'].log()[-3000:]}")
        raise
    return node


async def add_hub_beside(site: Site, node: Node, short: str, *flags: object, **hub_settings: Any) -> Hub:
    """Starts another node's hub, with no kubelet, in this node's network as if it were on the same LAN.

    That lasts until this node is powered off.
    """
    hub = await site.make_hub(short, *flags, **hub_settings)
    await move_beside(site, node.machine, hub)
    await hub.start()
    return hub


async def move_beside(site: Site, machine: Machine, hub: Hub) -> None:
    """Makes a hub that has not started yet run in the machine's network."""
    hub.process.command[:0] = machine.beside()
    await hub.link.move(machine.socket)
    for port in (hub.proxy_port, hub.serve_port):
        way_in = Relay(port, port=port, far=machine.socket)
        site.on_close(way_in.cut)
        await way_in.restore()
