"""A running coordinator: its store, and one mutual-TLS port for both of its APIs."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from coordinator.server import layout
from coordinator.server.authentication import PeerAuthenticator
from coordinator.server.pool_api import PoolApi
from coordinator.server.read_api import ReadApi
from coordinator.server.replica import Replica
from coordinator.server.store import Delete, Store, StoreError, prefix_end
from coordinator.server.store.embedded import EmbeddedStore
from coordinator.server.store.etcd import EtcdStore
from coordinator.server.store.etcd_gateway import EtcdSettings
from coordinator.server.writer import FencedWriter
from kubewire.api.request_info import parse_request
from kubewire.errors import ConfigError, MachineError, unavailable
from kubewire.runtime.logs import log
from kubewire.runtime.metrics import Metric, counter, gauge
from kubewire.runtime.tasks import TaskOwner
from kubewire.server import web
from kubewire.server.listener import listen
from kubewire.server.management import metrics_reply
from poolapi import protocol, site_leases
from poolapi.identity import PoolCredential

if TYPE_CHECKING:
    from coordinator.server.leases.service import LeaseService

_STREAMS = f"{protocol.PREFIX}/streams/"


@dataclass(frozen=True, slots=True)
class CoordinatorSettings:
    """What a coordinator needs to start, whether from `pool-coordinator serve` or embedded in a hub."""

    credential: PoolCredential
    host: str
    port: int
    store: Path | EtcdSettings
    """A data folder for the embedded store, or an etcd."""
    address_flag: str = "--port"
    members_file: Path | None = None
    roster_file: Path | None = None
    """Given if this coordinator's pod runs an etcd for the site's Leases, on `etcd_port`."""
    etcd_port: int = 0


class _Coordinator:
    """Authenticates each request and routes it to the pool API or the read API. It also serves health and metrics."""

    def __init__(
        self,
        pool: str,
        authenticator: PeerAuthenticator,
        store: Store,
        replica: Replica,
        leases: LeaseService | None,
        tasks: TaskOwner,
    ) -> None:
        writer, self._leases = FencedWriter(store, replica), leases
        self._authenticator, self._store, self._replica = authenticator, store, replica
        self._pool_api = PoolApi(pool, replica, writer, tasks, lambda: not self._trouble(reading=True))
        self._read_api = ReadApi(replica, writer)
        self._following = tasks.spawn(replica.follow())
        tasks.spawn(writer.check_store())
        for files in authenticator.reloaders:
            tasks.spawn(files.run())

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        caller = self._authenticator.admit(request)
        info = parse_request(request.method, request.raw_path)
        if info.path == "/metrics":
            return metrics_reply(self._metrics())
        protocol.check_versions(request.headers.get(protocol.VERSIONS_HEADER))
        if info.path.startswith(protocol.PREFIX + site_leases.ROUTE):
            if not self._leases:
                raise unavailable("this coordinator has no etcd in which to keep the site's Leases")
            return await self._leases.handle(request, info, caller)
        if trouble := self._trouble(reading=info.method == "GET" or info.path.startswith(_STREAMS)):
            raise unavailable(trouble)
        if info.path in ("/healthz", "/readyz"):
            return web.Response(text="ok\n")
        try:
            if info.path.startswith(protocol.PREFIX + "/"):
                return await self._pool_api.handle(request, info, caller)
            return await self._read_api.handle(request, info)
        except StoreError as error:
            raise unavailable(f"the coordinator has failed: {error}") from None

    def _trouble(self, *, reading: bool) -> str:
        """Says why the store is unusable. A leader's end would then go unseen, and followers would trust a dead one."""
        if self._following.done() or self._replica.behind:
            return "the coordinator is not following its store"
        return f"the coordinator has failed: {self._store.failure}" if self._store.failure and reading else ""

    def stop(self) -> None:
        self._pool_api.close()
        for copy in self._replica.copies.values():
            copy.cacher.close()

    def _metrics(self) -> Iterator[Metric]:
        status = self._pool_api.status()
        resources = status.resources.items()
        yield gauge("pool_coordinator_members", "Hubs that are reporting.", len(status.members))
        yield gauge("pool_coordinator_has_leader", "1 while a hub holds the lease.", status.leader is not None)
        objects = [(name, each.objects) for name, each in resources]
        yield gauge("pool_coordinator_objects", "Objects held.", objects, "resource")
        watches = [(name, each.watchers) for name, each in resources]
        yield gauge("pool_coordinator_watches", "Open watches.", watches, "resource")
        live = [(name, each.state is protocol.FeedState.LIVE) for name, each in resources]
        yield gauge("pool_coordinator_feed_live", "1 while the leader feeds the resource.", live, "resource")
        served = [(name, copy.cacher.bytes_served) for name, copy in self._replica.copies.items()]
        yield counter("pool_coordinator_served_bytes", "Body bytes sent to readers.", served, "resource")


@asynccontextmanager
async def run_coordinator(settings: CoordinatorSettings) -> AsyncIterator[None]:
    """Runs the coordinator while the block runs. Raises ConfigError."""
    credential = settings.credential
    pool = credential.identity.pool
    authenticator = PeerAuthenticator(credential, settings.members_file)
    async with AsyncExitStack() as stack:
        where = settings.store
        store: Store = (
            await EmbeddedStore.open(where, layout.IN_MEMORY) if isinstance(where, Path) else EtcdStore(where, pool)
        )
        stack.push_async_callback(store.close)
        replica = Replica(store, pool)
        try:
            if isinstance(where, Path):
                # Reports from before this start would vouch for a copy that may be long out of date.
                await store.transact([], [Delete(layout.MEMBERS, prefix_end(layout.MEMBERS))])
            await replica.load()
        except (StoreError, ConfigError) as error:
            kind = MachineError if isinstance(error, StoreError) else ConfigError
            raise kind(f"{where if isinstance(where, Path) else '--etcd-servers'}: {error}") from None
        leases, tasks = await _start_leases(stack, settings, authenticator), TaskOwner()
        stack.push_async_callback(tasks.close)
        coordinator = _Coordinator(pool, authenticator, store, replica, leases, tasks)
        await stack.enter_async_context(
            listen(
                coordinator.handle,
                settings.host,
                settings.port,
                flag=settings.address_flag,
                tls=authenticator.tls.front,
                on_stop=coordinator.stop,
            )
        )
        log.info("the coordinator is serving", pool=pool, host=settings.host, port=settings.port)
        yield
    log.info("the coordinator has stopped")


async def _start_leases(
    stack: AsyncExitStack, settings: CoordinatorSettings, authenticator: PeerAuthenticator
) -> LeaseService | None:
    """The site's Leases need an etcd: two coordinators with a store each could give a Lease two holders."""
    where = settings.store
    if isinstance(where, Path) and not settings.roster_file:
        return None
    from coordinator.server.leases import service

    if isinstance(where, EtcdSettings):
        return await stack.enter_async_context(service.leases_in_given_etcd(where, settings.credential.identity.pool))
    assert settings.roster_file
    own = service.OwnEtcdSettings(where.absolute() / "etcd", settings.roster_file, settings.etcd_port)
    return await stack.enter_async_context(
        service.leases_in_own_etcd(own, settings.host, lambda: authenticator.credential)
    )
