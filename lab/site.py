"""Runs an edge site: hubs and a coordinator as real processes, each hub behind a link of its own."""

from __future__ import annotations

import asyncio
import ssl
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from lab.api import Api
from lab.cluster import AuditEvent, Cluster, Identity, client_tls
from lab.etcd import Etcd, start_etcd
from lab.processes import Daemon, Outcome, accepts_connections, as_flags, eventually, free_port, run
from lab.relay import Relay

_PROOFS = ("watch=1&", "limit=", "timeoutSeconds=")
"""The beginnings of the queries with which a hub proves that a mirror is fresh. They ask only for metadata."""


class Hub:
    """Holds one yurthub process, its link to the cloud, and clients of its proxy and management ports."""

    def __init__(self, site: Site, name: str, link: Relay) -> None:
        self._site, self.name, self.link = site, name, link
        self.cluster, self.folder = site.cluster, site.folder / name
        self.folder.mkdir()
        self.proxy_port, self.serve_port = free_port(), free_port()
        self.api = Api(f"http://127.0.0.1:{self.proxy_port}")
        self.management = Api(f"http://127.0.0.1:{self.serve_port}")
        self.identity = site.cluster.node_identity(name)
        self.kubeconfig = site.cluster.kubeconfig(self.folder / "node.kubeconfig", link.url, self.identity.embedded())
        self.process: Daemon

    async def start(self) -> None:
        await self.process.start()

    async def is_ready(self) -> bool:
        return (await self.management.get("/v1/readyz")).status == 200

    async def status(self) -> Any:
        return await self.management.read("/v1/status")

    async def reaches_cloud(self) -> bool:
        return bool((await self.status())["cloud"]["healthy"])

    async def becomes_healthy(self) -> None:
        """Waits until `yurthub health` passes. After a broken connection, a mirror needs a bookmark for that."""

        async def passes() -> bool:
            return (await self.command("health")).code == 0

        await eventually(passes, f"{self.name} to be healthy", longest_pause=1)

    async def cache_saved(self) -> None:
        """Waits until a crash would lose nothing of the offline cache."""

        async def saved() -> bool:
            return not (await self.status())["cache"]["unsaved"]

        await eventually(saved, f"{self.name} to write its cache")

    async def command(self, subcommand: str, *arguments: object) -> Outcome:
        port = ("--proxy-port", self.proxy_port) if subcommand == "kubeconfig" else ("--serve-port", self.serve_port)
        return await run(self._site.bin / "yurthub", subcommand, *port, *arguments)

    async def client_kubeconfig(self) -> Path:
        path = self.folder / "client.kubeconfig"
        path.write_text((await self.command("kubeconfig")).checked())
        return path

    async def reads_from(self, resource: str, source: str, *, narrowed: bool = False) -> None:
        """Waits until the resource's mirror is live and filled from that source."""

        async def live() -> bool:
            state = (await self.status())["resources"].get(resource, {})
            return bool(state.get("live") and (state["source"], state.get("narrowed", False)) == (source, narrowed))

        await eventually(live, f"{self.name} to read {resource}{' narrowed' * narrowed} from the {source}")

    def cloud_requests(self, verb: str, resource: str) -> list[AuditEvent]:
        """Returns this node's requests from the audit log, except those for one named object and freshness proofs."""
        wanted = (f"system:node:{self.name}", verb, resource, "")
        return [
            each
            for each in self._site.cluster.audited()
            if (each.user, each.verb, each.resource, each.name) == wanted
            and not (each.agent.startswith("yurthub/") and each.uri.partition("?")[2].startswith(_PROOFS))
        ]


class Site:
    """Starts the hubs and coordinators of one pool, and kills them when `start_site` ends."""

    def __init__(self, cluster: Cluster, folder: Path, pool: str, programs: Path, stack: AsyncExitStack) -> None:
        self.cluster, self.folder, self.pool, self.bin, self._stack = cluster, folder, pool, programs, stack
        self.pki = folder / "pki"
        self.coordinator_port = free_port()
        self.coordinator_url = f"https://127.0.0.1:{self.coordinator_port}"
        """The address that pooled hubs are given. Several can be joined with commas."""
        self.coordinator = self.make_coordinator(self.coordinator_port, "--data-dir", folder / "coordinator")
        self.hubs: list[Hub] = []
        self.hub_flags: Sequence[str] = ()
        """Given to each hub that has no `program` of its own."""

    @property
    def link_bytes(self) -> int:
        return sum(hub.link.bytes for hub in self.hubs)

    def node_name(self, short: str) -> str:
        return f"{self.pool}-{short}"

    def on_close(self, closing: Callable[[], Awaitable[object]]) -> None:
        self._stack.push_async_callback(closing)

    async def link(self, target_port: int | None = None, tls: ssl.SSLContext | None = None) -> Relay:
        relay = Relay(target_port or self.cluster.port, tls)
        self._stack.push_async_callback(relay.cut)
        await relay.restore()
        return relay

    async def issue_certificates(self, *short_names: str, hosts: Sequence[str] = ("127.0.0.1",)) -> None:
        nodes = [flag for short in short_names for flag in ("--node", self.node_name(short))]
        command = (self.bin / "pool-coordinator", "certs", "init", "--out", self.pki, "--pool", self.pool)
        (await run(*command, "--host", *hosts, *nodes)).checked()

    def make_coordinator(self, port: int, *store_flags: object) -> Daemon:
        settings = {"pool": self.pool, "pki-dir": self.pki / "coordinator", "bind-address": "127.0.0.1", "port": port}
        command = (self.bin / "pool-coordinator", "serve", *as_flags(settings), *store_flags)
        daemon = Daemon(self.folder / f"coordinator-{port}.log", *command, ready=lambda: accepts_connections(port))
        self._stack.push_async_callback(daemon.kill)
        return daemon

    async def start_coordinator(self) -> None:
        await self.coordinator.start()

    async def start_coordinators_on_etcd(self, count: int, members: int) -> tuple[list[Daemon], Etcd]:
        """Starts coordinators that share an etcd, in place of the single one. Hubs added later are given them all."""
        etcd = await self._stack.enter_async_context(start_etcd(self.folder / "etcd", members, tls=True))
        ports = [self.coordinator_port, *(free_port() for _ in range(count - 1))]
        coordinators = [self.make_coordinator(port, *etcd.coordinator_flags()) for port in ports]
        await asyncio.gather(*(each.start() for each in coordinators))
        self.coordinator_url = ",".join(f"https://127.0.0.1:{port}" for port in ports)
        return coordinators, etcd

    def pool_tls(self, pki_dir: Path) -> ssl.SSLContext:
        """Returns a client context that trusts the pool's CA and presents the certificate in `pki_dir`."""
        return client_tls(self.pki / "coordinator" / "ca.crt", Identity(pki_dir / "tls.crt", pki_dir / "tls.key"))

    def coordinator_client(self, pki_dir: Path | None = None) -> Api:
        api = Api(f"https://127.0.0.1:{self.coordinator_port}", self.pool_tls(pki_dir or self.pki / "coordinator"))
        self._stack.push_async_callback(api.close)
        return api

    async def make_hub(
        self,
        short: str,
        *flags: object,
        pooled: bool = False,
        env: Mapping[str, str] | None = None,
        program: Sequence[object] = (),
        join: Sequence[object] | None = None,
    ) -> Hub:
        """Prepares a hub without starting it, so that its kubeconfig can still be changed.

        `join` holds flags to use in place of that kubeconfig.
        """
        hub = Hub(self, self.node_name(short), await self.link())
        credential = ["--kubeconfig", hub.kubeconfig] if join is None else ["--server-addr", hub.link.url, *join]
        command = [*(program or [self.bin / "yurthub"]), *credential, "--node-name", hub.name]
        command += ["--root-dir", hub.folder, "--proxy-port", hub.proxy_port, "--serve-port", hub.serve_port]
        # In the machine's own network a hub must make no interface. A test that wants the port says so in `flags`.
        command += ["--proxy-secure-port", 0, "--enable-dummy-if=false"]
        command += () if program else self.hub_flags
        if pooled:
            pki_dir = self.pki / "nodes" / hub.name
            if not pki_dir.exists():
                await self.issue_certificates(short)
            command += ["--enable-coordinator", "--nodepool-name", self.pool, "--coordinator-pki-dir", pki_dir]
            command += ["--coordinator-server-addr", self.coordinator_url]
        hub.process = Daemon(hub.folder / "hub.log", *command, *flags, env=env, ready=hub.is_ready)
        for closing in (hub.process.kill, hub.api.close, hub.management.close):
            self._stack.push_async_callback(closing)
        self.hubs.append(hub)
        return hub

    async def add_hub(self, short: str, *flags: object, **settings: Any) -> Hub:
        hub = await self.make_hub(short, *flags, **settings)
        await hub.start()
        return hub

    async def start_pool(self, short_names: Sequence[str], *flags: object) -> list[Hub]:
        """Starts a coordinator and hubs, and waits for a leader. Returns the hubs, with the leader first."""
        await self.issue_certificates(*short_names)
        await self.start_coordinator()
        hubs = await asyncio.gather(*(self.add_hub(short, *flags, pooled=True) for short in short_names))
        leader = await self.leader()
        return sorted(hubs, key=lambda hub: hub is not leader)

    async def leader(self) -> Hub:
        """Waits until all running hubs agree on a leader that is running, and returns it."""

        async def agreed() -> Hub | None:
            running = [hub for hub in self.hubs if hub.process.running]
            statuses = [await hub.status() for hub in running]
            leaders = [hub for hub, status in zip(running, statuses, strict=True) if status["role"] == "leader"]
            return (
                leaders[0]
                if len(leaders) == 1 and all(each["leader"] == leaders[0].name for each in statuses)
                else None
            )

        hub: Hub = await eventually(agreed, f"pool {self.pool} to have one leader")
        return hub


def product_logs(folder: Path) -> list[Path]:
    """The logs of a site's hubs and coordinators, which are in its folder or one level down.

    The nodes' disks lie deeper. kubelet removes folders there at any time, and Python 3.11's `**` then raises.
    """
    found = (*folder.glob("*.log"), *folder.glob("*/*.log"))
    return [path for path in found if path.stem.startswith(("hub", "coordinator"))]


@asynccontextmanager
async def start_site(cluster: Cluster, pool: str, programs: Path | None = None) -> AsyncIterator[Site]:
    """Yields an empty site. `programs` is the folder of our commands, by default the one beside this Python."""
    folder = cluster.folder / pool
    folder.mkdir()
    async with AsyncExitStack() as stack:
        yield Site(cluster, folder, pool, programs or Path(sys.executable).parent, stack)
