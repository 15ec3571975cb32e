"""Runs a gateway as a real process, with links to it and simulated pools that read from it."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from msgspec.structs import replace

from kubewire.api.resources import ResourceType
from kubewire.client.dial import Endpoint, Traffic, dial
from kubewire.codec.objects import CachedObject, Shape
from kubewire.errors import PEER_ERRORS, ApiError
from kubewire.mirror import Event, Mirror
from kubewire.reflector.reflector import Reflector, SourcePosition
from kubewire.runtime.tasks import TaskOwner
from lab.api import Api
from lab.cluster import AuditEvent, Identity, client_tls
from lab.processes import Daemon, as_flags, free_port
from lab.relay import Relay
from lab.site import Hub, Site
from poolapi.deltastream.client import GatewayConnection
from poolapi.deltastream.receiver import Receiver
from poolapi.topology import Narrowing

_TRIES = 10
_LISTED: WeakValueDictionary[bytes, CachedObject] = WeakValueDictionary()
"""The listed objects, shared so that a thousand simulated pools do not each hold a copy."""


@dataclass(frozen=True)
class GatewayRoute:
    """Holds a link to a gateway, and the flags that make a hub use that link."""

    link: Relay

    @property
    def flags(self) -> tuple[str, ...]:
        return ("--gateway-addr", self.link.url)


class Gateway:
    """Runs `pool-coordinator gateway`, and connects hubs to it."""

    def __init__(self, site: Site, server: str, user: str, credential: dict[str, str], *flags: object) -> None:
        cluster = site.cluster
        self.site, self.user, self.port, serve_port = site, user, free_port(), free_port()
        self.api = Api(f"http://127.0.0.1:{serve_port}")
        self.serving = cluster.identity("gateway", hosts=("127.0.0.1", "localhost"))
        self.client_ca = site.folder / f"gateway-{self.port}-clients.crt"
        self.client_ca.write_bytes(cluster.ca_file.read_bytes())
        settings = {
            "kubeconfig": cluster.kubeconfig(site.folder / f"gateway-{self.port}.kubeconfig", server, credential),
            "bind-address": "127.0.0.1",
            "port": self.port,
            "serve-port": serve_port,
            "tls-cert-file": self.serving.certificate,
            "tls-private-key-file": self.serving.key,
            "client-ca-file": self.client_ca,
        }
        command = (site.bin / "pool-coordinator", "gateway", *as_flags(settings), *flags)
        self.process = Daemon(site.folder / f"coordinator-gateway-{self.port}.log", *command, ready=self._is_ready)
        site.on_close(self.api.close)
        site.on_close(self.process.kill)

    async def _is_ready(self) -> bool:
        return (await self.api.get("/v1/readyz")).status == 200

    async def status(self) -> Any:
        return await self.api.read("/v1/status")

    async def add_route(self) -> GatewayRoute:
        return GatewayRoute(await self.site.link(self.port))

    async def add_hub(self, short: str, *flags: object, **settings: Any) -> tuple[Hub, Relay]:
        """Starts a hub that uses this gateway, and returns it with its link to the gateway.

        That link shares the rate and the delay of `hub.link`, but is cut and counted separately.
        """
        port = free_port()
        hub = await self.site.make_hub(short, "--gateway-addr", f"https://127.0.0.1:{port}", *flags, **settings)
        link = Relay(self.port, port=port, wire=hub.link)
        self.site.on_close(link.cut)
        await link.restore()
        await hub.start()
        return hub, link

    def cloud_requests(self, verb: str, resource: str) -> list[AuditEvent]:
        wanted = (self.user, verb, resource, "")
        audited = self.site.cluster.audited()
        return [each for each in audited if (each.user, each.verb, each.resource, each.name) == wanted]


async def start_gateway(
    site: Site, *flags: object, account: tuple[str, str] | None = None, server: str = ""
) -> Gateway:
    """Starts a gateway. `account` is a user and its token; without one, the gateway may read anything."""
    cluster = site.cluster
    user = account[0] if account else f"gateway-{free_port()}"
    if not account:  # not of system:masters, whose requests the audit log leaves out
        role, subject = {"kind": "ClusterRole", "name": "cluster-admin"}, {"kind": "User", "name": user}
        binding = {"metadata": {"name": user}, "roleRef": role, "subjects": [subject]}
        await cluster.admin.write("POST", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", binding)
        await cluster.wait_for_access(user, [], {"verb": "list", "resource": "endpoints"})
    credential = {"token": account[1]} if account else cluster.identity(user).embedded()
    gateway = Gateway(site, server or cluster.url, user, credential, *flags)
    await gateway.process.start()
    return gateway


class DigestMirror(Mirror):
    """Mirrors a resource, but keeps a digest of the events in place of their history."""

    def __init__(self) -> None:
        super().__init__(history_limit=0)
        self.events, self.digest = 0, hashlib.sha256()

    def replace(self, shape: Shape, epoch: str, version: int, entries: Iterable[CachedObject]) -> None:
        super().replace(shape, epoch, version, [_LISTED.setdefault(each.raw, each) for each in entries])

    def apply(self, event_type: str, entry: CachedObject) -> list[Event]:
        self.events += 1
        self.digest.update(event_type.encode() + entry.raw)
        return super().apply(event_type, entry)


class SimulatedPool:
    """Reads from the gateway as a pool's leader does, with its own certificate and connection, but serves nobody."""

    def __init__(
        self,
        gateway: Gateway,
        identity: Identity | None,
        resource_type: ResourceType,
        narrowing: Narrowing | None = None,
    ) -> None:
        self._gateway, self._narrowing = gateway, narrowing
        self._type = replace(resource_type, narrowing=narrowing.id if narrowing else "")
        self.stream_bytes = 0
        """Those of the subscription's messages."""
        self._tls = client_tls(gateway.site.cluster.ca_file, identity)
        self.mirror = DigestMirror()
        self.reflector = Reflector(resource_type.resource, self.mirror)
        self.traffic = Traffic()
        self.failure: Exception | None = None
        self._tasks = TaskOwner()
        gateway.site.on_close(self.close)

    async def close(self) -> None:
        await self._tasks.close()

    async def subscribe(self, cluster_uid: str = "") -> None:
        """Connects and subscribes. If the gateway refuses, raises its ApiError."""
        channel = await dial(Endpoint("127.0.0.1", self._gateway.port), self._tls, self.traffic, 60)
        connection = GatewayConnection(channel, 10, 60)
        self._tasks.spawn(connection.run())
        for tries_left in reversed(range(_TRIES)):
            receiver = Receiver(self.reflector, SourcePosition(self._type, cluster_uid, 0), narrowing=self._narrowing)
            try:
                await receiver.open(connection, self._count)
                break
            except ApiError as error:
                receiver.close()
                if error.code != 503 or not tries_left:  # a real hub also retries when the gateway is busy
                    raise
                await asyncio.sleep(1)
        self._tasks.spawn(self._read(receiver))

    def _count(self, size: int) -> None:
        self.stream_bytes += size

    async def _read(self, receiver: Receiver) -> None:
        with contextlib.closing(receiver):
            try:
                await receiver.run()
            except PEER_ERRORS as error:
                self.failure = error
