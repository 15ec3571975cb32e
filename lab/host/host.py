"""Sets up a node as kubeadm leaves it: kubelet is a unit, renews its certificate, and talks directly to the cloud."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from lab.host import checkout
from lab.host.machine import SystemdMachine, missing
from lab.node import product, settings
from lab.node.image import image_archive
from lab.node.network import Network
from lab.node.registration import admit
from lab.node.runtime import Runtime
from lab.processes import Outcome, eventually
from lab.programs import program
from lab.relay import Relay
from lab.site import Site

KUBELET_KUBECONFIG = "/etc/kubernetes/kubelet.conf"
KUBELET_CERTIFICATE = "/var/lib/kubelet/pki/kubelet-client-current.pem"
_CONTAINERD_UNIT = """
[Service]
Type=notify
ExecStart=/usr/bin/env containerd --config /opt/config/containerd.toml
KillMode=process
Delegate=yes
[Install]
WantedBy=multi-user.target
"""
_KUBELET_UNIT = """
[Unit]
StartLimitIntervalSec=0
[Service]
ExecStart=/opt/kubernetes/bin/kubelet
Restart=always
RestartSec=1
[Install]
WantedBy=multi-user.target
"""
_KUBELET_DROP_IN = f"""
[Service]
Environment="KUBELET_KUBECONFIG_ARGS=--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --kubeconfig={KUBELET_KUBECONFIG}"
Environment="KUBELET_CONFIG_ARGS=--config=/var/lib/kubelet/config.yaml"
EnvironmentFile=-/etc/default/kubelet
ExecStart=
ExecStart=/opt/kubernetes/bin/kubelet $KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS $KUBELET_EXTRA_ARGS
"""  # noqa: E501


class Host:
    """Powers a machine with systemd on and off, joins it to the cluster, and runs commands on it."""

    def __init__(self, site: Site, name: str, link: Relay) -> None:
        self._cluster, self.name, self.link = site.cluster, name, link
        self.machine = SystemdMachine(site.folder / f"{name}-machine", name)
        self.network = Network(self.machine, next(site.cluster.node_numbers))
        self.runtime = Runtime(self.machine, self.network)
        self.downloads = site.folder / f"{name}-downloads"
        """A folder that the machine sees as /opt/downloads."""
        self.downloads.mkdir()

    async def run(self, *command: object, timeout: float = 280) -> Outcome:
        return await self.machine.run(*command, timeout=timeout)

    def bundle(self, release: str, prelude: str = "") -> str:
        """Puts a bundle of this checkout on the machine, and returns the path of its `yurthub` command."""
        checkout.make_bundle(self.downloads / release, release, prelude)
        return f"/opt/downloads/{release}/bin/yurthub"

    async def power_on(self) -> None:
        kubernetes = (await program("kubelet")).parent.parent
        own = {"/opt/kubernetes": kubernetes, "/opt/downloads": self.downloads}
        await self.machine.boot(own | product.FOLDERS)
        self.network.configure_pods(new_addresses=True)
        await self.network.bring_up()
        await self.link.move(self.machine.socket)

    async def power_off(self) -> None:
        await self.machine.halt()
        await self.link.move(None)

    async def write_kubeconfig(self, path: str = KUBELET_KUBECONFIG, **cluster: str) -> None:
        user = {"client-certificate": KUBELET_CERTIFICATE, "client-key": KUBELET_CERTIFICATE}
        written = self._cluster.kubeconfig(self.downloads / "kubeconfig", self.link.url, user, cluster)
        await self.machine.write(path, written.read_text(), "600")

    async def write_credential(self) -> None:
        """Writes kubelet's credential as kubelet keeps it: certificate and key in one file, behind a symlink."""
        identity = self._cluster.node_identity(self.name, days=365)  # as long as the hub's, as with kubeadm
        dated = KUBELET_CERTIFICATE.replace("current", "first")
        await self.machine.write(dated, identity.certificate.read_text() + identity.key.read_text(), "600")
        (await self.run("ln", "-sf", dated, KUBELET_CERTIFICATE)).checked()
        await self.write_kubeconfig()

    async def join(self) -> None:
        """Starts containerd and kubelet, and waits until the Node is Ready."""
        serving = self._cluster.identity(self.name, hosts=("127.0.0.1", self.network.address))
        shown = {"ca.crt": self._cluster.ca_file, "kubelet.crt": serving.certificate, "kubelet.key": serving.key}
        for name, source in shown.items():
            self.machine.write_config(name, Path(source).read_bytes())
        self.machine.write_config("containerd.toml", settings.containerd().encode())
        kubelet: dict[str, Any] = json.loads(settings.kubelet(self.network.address, 10250))
        kubelet |= {"rotateCertificates": True, "nodeLeaseDurationSeconds": 8}  # renewed every 2 s
        files = {
            "/etc/systemd/system/containerd.service": _CONTAINERD_UNIT,
            "/etc/systemd/system/kubelet.service": _KUBELET_UNIT,
            "/etc/systemd/system/kubelet.service.d/10-kubeadm.conf": _KUBELET_DROP_IN,
            "/etc/default/kubelet": f"KUBELET_EXTRA_ARGS=--node-ip={self.network.address} --cloud-provider=external\n",
            "/var/lib/kubelet/config.yaml": json.dumps(kubelet),
        }
        for path, text in files.items():
            await self.machine.write(path, text)
        await self.write_credential()
        await self.machine.systemctl("daemon-reload")
        await self.machine.systemctl("enable", "--now", "containerd")
        await self.runtime.import_image(await image_archive())
        await self.machine.systemctl("enable", "--now", "kubelet")
        try:
            await admit(self._cluster, self.name, self.network.address)
        except TimeoutError as error:
            error.add_note(f"kubelet's log ends:\n{(await self.journal('kubelet'))[-3000:]}")
            raise

    async def journal(self, unit: str, *flags: str) -> str:
        return (await self.run("journalctl", "--output", "cat", "--unit", unit, *flags)).checked()

    async def unit_is(self, unit: str, state: str) -> None:
        async def reached() -> bool:
            return await self.machine.show(unit, "ActiveState") == state

        await eventually(reached, f"{unit} to be {state}")


async def start_host(site: Site, short: str) -> Host:
    """Boots a machine with nothing installed and no kubelet running. It is powered off with the site."""
    if lacking := missing():
        raise RuntimeError(f"a machine with systemd needs {'; '.join(lacking)}")
    host = Host(site, site.node_name(short), await site.link())
    site.on_close(host.power_off)
    await host.power_on()
    return host
