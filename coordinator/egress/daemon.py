"""A running egress proxy: its parts, and a port for health, status and metrics."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from coordinator.egress.cluster import ClusterView
from coordinator.egress.gateways import Gateways
from coordinator.egress.hosts_file import HostsFile
from coordinator.egress.server import EgressServer, listen_at
from kubewire.client.apiclient import ApiClient
from kubewire.client.kubeconfig import Kubeconfig, load_kubeconfig
from kubewire.errors import ConfigError
from kubewire.runtime import flags
from kubewire.runtime.logs import log
from kubewire.runtime.metrics import Metric, counter, gauge
from kubewire.runtime.program import EssentialTasks, release
from kubewire.server import web
from kubewire.server.listener import json_reply, listen
from kubewire.server.management import ManagementHandler


@dataclass(frozen=True, slots=True)
class EgressSettings:
    """The parsed flags of `pool-coordinator egress serve`."""

    socket: Path
    kubeconfig: Path
    hosts_file: Path | None
    serve_host: str
    serve_port: int


class _Management(ManagementHandler):
    """Serves the egress proxy's health, status and metrics."""

    def __init__(self, cluster: ClusterView, server: EgressServer, hosts: HostsFile | None) -> None:
        self._cluster, self._server, self._hosts = cluster, server, hosts

    def _problems(self) -> list[str]:
        cluster, hosts = self._cluster, self._hosts.problem if self._hosts else ""
        lacks_gateway = cluster.has_read_all and cluster.tunnel and not cluster.gateways
        return list(filter(None, [*cluster.problems(), hosts, "no gateway is running" if lacks_gateway else ""]))

    async def why_not_ready(self) -> str:
        return "" if self._cluster.has_read_all else "; ".join(self._problems()) or "it has yet to read the cluster"

    def status(self) -> web.Response:
        nodes = self._cluster.nodes.items.values()
        found = {
            "release": release(),
            "problems": self._problems(),
            "nodes": len(nodes),
            "nodesWithTunnel": sum(each.has_tunnel for each in nodes),
            "gateways": sorted(flags.authority(*each) for each in self._cluster.gateways),
            "connections": dict(self._server.open),
        }
        return json_reply(found)

    def metrics(self) -> Iterator[Metric]:
        server = self._server
        yield gauge("yurthub_egress_connections", "The apiserver's open connections.", server.open.items(), "route")
        answers = [(*labels, count) for labels, count in server.answers.items()]
        yield counter("yurthub_egress_requests", "The apiserver's CONNECTs, by the answer.", answers, "route", "code")
        yield gauge("yurthub_egress_problems", "The problems that its status lists.", len(self._problems()))


@asynccontextmanager
async def run_egress(settings: EgressSettings, essentials: EssentialTasks) -> AsyncIterator[None]:
    """Runs the proxy while the block runs. Raises ConfigError only if it cannot have its socket.

    Webhooks depend on it, so it starts with no apiserver, with a broken credential, and without its management port.
    """

    async def load() -> Kubeconfig:
        return load_kubeconfig(settings.kubeconfig)

    async with AsyncExitStack() as stack:
        client = ApiClient(load, f"yurthub-egress/{release()}")
        cluster = ClusterView(client)
        gateways = Gateways(cluster, lambda: load_kubeconfig(settings.kubeconfig))
        server = EgressServer(listen_at(settings.socket), cluster, gateways)
        hosts = HostsFile(settings.hosts_file, cluster) if settings.hosts_file else None
        for part in (client, gateways, server, hosts, essentials):
            if part:
                stack.push_async_callback(part.close)
        if settings.serve_port:
            handle = _Management(cluster, server, hosts).handle
            try:
                await stack.enter_async_context(
                    listen(handle, settings.serve_host, settings.serve_port, flag="--serve-port")
                )
            except ConfigError as error:
                log.warning("going on without health and metrics", error=str(error))
        essentials.start(server.run(), *cluster.loops(), *([hosts.run()] if hosts else []))
        log.info("the egress proxy is serving", socket=str(settings.socket), release=release())
        yield
    log.info("the egress proxy has stopped")
