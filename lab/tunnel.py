"""Runs the tunnel as real processes: an apiserver with an egress selector, its proxy, and two gateways.

The chart is installed, but no pod runs. So the lab writes the gateways' EndpointSlices, and a relay stands in for their
Service.
"""

from __future__ import annotations

import asyncio
import base64
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from coordinator.egress.install import credential, layout, service
from kubewire.client.apiclient import ApiClient
from kubewire.client.kubeconfig import load_kubeconfig
from lab.api import Api
from lab.cluster import Cluster, Identity, start_cluster
from lab.manager import NAMESPACE, install_chart
from lab.processes import Daemon, as_flags, eventually, free_port
from lab.relay import Relay
from poolapi.tunnel.names import EGRESS_PORT_NAME, EGRESS_SERVICE

_PROGRAM = Path(sys.executable).parent / "pool-coordinator"
_LOOPBACK = "127.1"
"""An EndpointSlice may not have a loopback address, but takes this spelling for a domain name."""


class _Program:
    """One of the cloud's programs, with a client of its management port."""

    def __init__(self, cluster: Cluster, name: str, *arguments: object) -> None:
        port = free_port()
        self.api = Api(f"http://127.0.0.1:{port}")
        log = cluster.folder / f"{name}-{port}.log"
        self.process = Daemon(log, _PROGRAM, *arguments, "--serve-port", port, ready=self.status)
        cluster.on_close(self.api.close)
        cluster.on_close(self.process.kill)

    async def status(self) -> Any:
        return await self.api.read("/v1/status")


class TunnelGateway(_Program):
    """Runs a gateway for the tunnel alone, with the chart's account and certificate."""

    def __init__(self, cluster: Cluster, kubeconfig: Path, pki: Path) -> None:
        self.hub_port, self.egress_port = free_port(), free_port()
        settings = {"kubeconfig": kubeconfig, "bind-address": "127.0.0.1", "client-ca-file": cluster.ca_file}
        settings |= {"tunnel-pki-dir": pki, "tunnel-port": self.hub_port, "tunnel-egress-port": self.egress_port}
        super().__init__(cluster, "gateway", "gateway", *as_flags(settings))

    async def holds(self, node: str) -> None:
        async def is_connected() -> bool:
            return node in (await self.status())["tunnel"]["hubs"]

        await eventually(is_connected, f"{node} to connect to the gateway")


class TunnelLab:
    """The cloud's side of the tunnel. Hubs reach the first gateway through `service`, unless that is moved."""

    def __init__(self, cluster: Cluster, socket: Path) -> None:
        self.cluster, self.socket, self.hosts_file = cluster, socket, cluster.folder / "hosts"
        self.pki, self.kubeconfig = cluster.folder / "tunnel-pki", cluster.folder / "egress.kubeconfig"
        self.identity = Identity(cluster.folder / "egress.crt", cluster.folder / "egress.key")
        account = cluster.folder / "gateway.kubeconfig"
        self._account, self.gateways = account, [TunnelGateway(cluster, account, self.pki) for _ in range(2)]
        settings = {"socket": socket, "kubeconfig": self.kubeconfig, "hosts-file": self.hosts_file}
        self.egress = _Program(cluster, "egress", "egress", "serve", *as_flags(settings))
        self.service = Relay(self.gateways[0].hub_port)
        cluster.on_close(self.service.cut)

    async def set_tunnel(self, *, enabled: bool) -> None:
        values = {"enabled": enabled, "host": "127.0.0.1", "port": self.service.port}
        await install_chart(self.cluster, {"tunnel": values})

    async def start(self) -> None:
        await asyncio.gather(self.set_tunnel(enabled=True), self.service.restore(), self._make_credential())
        cluster, own = self.cluster, f"/api/v1/namespaces/{NAMESPACE}"
        self.pki.mkdir()
        for name, content in (await cluster.admin.read(f"{own}/secrets/yurthub-tunnel-tls"))["data"].items():
            (self.pki / name).write_bytes(base64.b64decode(content))
        issued = await cluster.admin.write("POST", f"{own}/serviceaccounts/yurthub-gateway/token", {"spec": {}})
        cluster.kubeconfig(self._account, cluster.url, {"token": issued["status"]["token"]})
        for each in self.gateways:
            endpoints = {
                "metadata": {"generateName": "gateway-", "labels": {"kubernetes.io/service-name": EGRESS_SERVICE}},
                "addressType": "FQDN",
                "endpoints": [{"addresses": [_LOOPBACK]}],
                "ports": [{"name": EGRESS_PORT_NAME, "port": each.egress_port}],
            }
            await cluster.admin.write(
                "POST", f"/apis/discovery.k8s.io/v1/namespaces/{NAMESPACE}/endpointslices", endpoints
            )
        await asyncio.gather(*(each.process.start() for each in (*self.gateways, self.egress)))

    async def _make_credential(self) -> None:
        """Does what `pool-coordinator egress install` does for that."""
        cluster, user = self.cluster, credential.user_of("lab")
        pair = credential.issue(user, cluster.ca_file)
        self.identity.certificate.write_bytes(pair.certificate.content)
        self.identity.key.write_bytes(pair.key.content)
        cluster.kubeconfig(self.kubeconfig, cluster.url, self.identity.embedded())
        client = ApiClient.from_files(lambda: load_kubeconfig(cluster.admin_kubeconfig), "lab")
        try:
            await credential.grant(client, user)
        finally:
            await client.close()


@asynccontextmanager
async def start_tunnel_lab(folder: Path) -> AsyncIterator[TunnelLab]:
    socket, selector = folder / "egress.sock", folder / "selector.yaml"
    selector.write_text(service.SELECTOR.replace(str(layout.SOCKET), str(socket)))
    flags = (f"--egress-selector-config-file={selector}", "--kubelet-preferred-address-types=Hostname,InternalIP")
    async with start_cluster(folder, *flags) as cluster:
        await (running := TunnelLab(cluster, socket)).start()
        yield running
