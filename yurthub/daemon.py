"""The hub as a list of components, in the order in which they start."""

from __future__ import annotations

import asyncio
import faulthandler
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

import structlog

from kubewire.api.resources import Resource
from kubewire.runtime.clock import CLOCK
from kubewire.runtime.program import Essentials, release
from kubewire.runtime.tasks import first_of
from kubewire.server.listener import listen
from yurthub.admin.control_socket import serve_control
from yurthub.admin.handler import Management
from yurthub.admin.ota import Ota
from yurthub.authz.authenticator import Identifier
from yurthub.authz.authorizer import Access
from yurthub.authz.decisions import Decisions
from yurthub.certificates.component import Certificates
from yurthub.component import Components
from yurthub.config import Settings
from yurthub.config.openyurt_flags import warn_of
from yurthub.credentials.node import NodeCredential
from yurthub.diskcache.cache import Cache
from yurthub.diskcache.origin import Origin, OriginGuard
from yurthub.diskcache.restores import RestoreDetector
from yurthub.diskcache.writes.handlers import WriteHandlers
from yurthub.diskcache.writes.objects import ObjectWrites
from yurthub.diskcache.writes.token_requests import Grants
from yurthub.filters.inputs import Gatherer
from yurthub.filters.manager import Filtering
from yurthub.mirrors.controller import Share
from yurthub.mirrors.registry import Shares
from yurthub.mirrors.scope import Scope
from yurthub.overlay.local_pods import LivePods
from yurthub.overlay.overlay import Overlay
from yurthub.overlay.pod_reports import Site
from yurthub.pool.coordinators import Coordinators
from yurthub.pool.membership import Membership, NoPool
from yurthub.proxy.from_cloud import CloudBackend
from yurthub.proxy.from_disk import DiskBackend
from yurthub.proxy.from_mirror import MirrorReads
from yurthub.proxy.handler import Gate
from yurthub.proxy.open_watches import OpenWatches
from yurthub.proxy.pods_port import PodsPort
from yurthub.proxy.stale_watches import StaleWatches
from yurthub.upstream.apiservers import ApiserverChooser
from yurthub.upstream.client import Cloud
from yurthub.upstream.link import Link
from yurthub.upstream.timekeeping import Timekeeper

log = structlog.get_logger()


async def _start_components(hub: Components, settings: Settings, on_other_cluster: Callable[[], None]) -> None:
    """Problems are reported in this order too, so a cause should come before its effects."""
    await hub.start(Timekeeper(settings.root_dir, CLOCK))

    # The way to the cloud, and the hub's credentials.
    origin = Origin(settings.disk_cache_path, settings.root_dir, settings.node_name)
    credential = NodeCredential(settings, has_run=origin.has_run)
    cloud = await hub.start(Cloud(settings, credential))
    await hub.start(OriginGuard(origin, cloud, on_other_cluster))
    link = Link(cloud, settings)
    coordinators = Coordinators(settings.leader_elect_retry_period) if settings.enable_coordinator else None
    certificates = await hub.start(Certificates(credential, coordinators, settings, cloud, link))
    await hub.start(link)
    await hub.start(ApiserverChooser(cloud, link, settings))

    # The pool. What few hubs use is imported only when it is turned on.
    membership = Membership(coordinators, settings, link) if coordinators else None
    if membership and settings.enable_relay:
        from yurthub.pool.relay.component import Relay

        await hub.start(Relay(settings, membership, cloud, link))
    if settings.embed_coordinator:
        from yurthub.pool.embedded import EmbeddedCoordinator

        await hub.start(EmbeddedCoordinator(settings, has_run=origin.has_run))
    if coordinators:
        await hub.start(coordinators)

    # The offline cache, and who may read what.
    cache = await hub.start(Cache(settings, cloud, link))
    access = await hub.start(Access(cloud, link, Decisions(settings.disk_cache_path), cache.tokens))
    identifier = await hub.start(Identifier(settings.node_users))
    restores = await hub.start(RestoreDetector(cloud, link, cache, access.forget_all))
    pods = LivePods(cache, settings.node_name)
    await pods.load()
    # What records a write, or answers one offline. A new kind of write is one more handler in this list.
    writes = WriteHandlers(cache, [ObjectWrites(cache), await hub.start(Grants(cache, cloud, link)), pods])

    # The mirrors, and what clients are shown of them.
    scope = await hub.start(Scope(settings, cloud, cache.store))
    gateway = None
    if settings.gateway_addr:
        from yurthub.mirrors.gateway import Gateway

        gateway = await hub.start(Gateway(settings.gateway_addr, settings, cloud))

    def make_controller(resource: Resource) -> Share:
        return Share(resource, settings, cloud, link, access, cache.mirrors, restores, membership, gateway)

    shares = await hub.start(Shares(settings, scope, membership, restores, cloud.meters, make_controller))
    site = await hub.start(Site(settings, cache.store, pods, coordinators))
    overlay = await hub.start(Overlay(pods, site, link, shares.running, shares.changed))
    inputs = Gatherer(settings, cloud, link, cache.store, shares)
    filtering = await hub.start(Filtering(settings, link, cache, shares, inputs))

    # The three back ends of the proxy, and the ports.
    stale_watches = StaleWatches(restores)
    from_mirror = MirrorReads(settings, link, access, cache, shares, overlay, filtering)
    from_cloud = CloudBackend(cloud, link, access, cache, writes, filtering, restores, stale_watches)
    from_disk = DiskBackend(link, cache, writes, from_mirror, filtering)
    watches = await hub.start(
        OpenWatches(settings.max_open_watches, link, shares, from_mirror, filtering, stale_watches)
    )
    proxy = await hub.start(Gate(identifier, link, writes, filtering, watches, from_mirror, from_cloud, from_disk))
    ota = Ota(settings, cloud, link, identifier, proxy.handle)
    admin = Management(hub, settings, cloud, certificates, identifier, ota)
    if cache.store.disk.writable:
        await hub.enter_async_context(serve_control(settings.disk_cache_path, cache.upkeep, site))
    await hub.enter_async_context(listen(admin.handle, settings.bind_address, settings.serve_port, flag="--serve-port"))
    await hub.enter_async_context(
        listen(
            proxy.handle, settings.bind_proxy_address, settings.proxy_port, flag="--proxy-port", on_stop=watches.end_all
        )
    )
    await hub.start(
        PodsPort(settings, certificates.serving, cloud, proxy.handle, watches.end_all, inputs.set_pods_port)
    )

    # Last, so that the lease is given up before the ports drain, and the pool is not kept waiting.
    await hub.start(membership or NoPool())


@asynccontextmanager
async def run_hub(settings: Settings, essentials: Essentials) -> AsyncIterator[None]:
    """Serves while the block runs. Raises ConfigError."""
    failed, moved = asyncio.Event(), asyncio.Event()
    warn_of(settings.unneeded_flags)
    faulthandler.register(signal.SIGUSR1)

    async def start() -> None:
        hub = await running.enter_async_context(Components())
        await _start_components(hub, settings, moved.set)
        hub.run_loops(Essentials(failed))
        log.info("the hub is serving", node=settings.node_name, release=release(), port=settings.proxy_port)

    async def restart_in_another_cluster() -> None:
        """Nothing that the hub holds is true there, in memory or on disk. Returns if an essential loop has failed."""
        while True:
            await first_of(failed.wait(), moved.wait())
            if failed.is_set():
                return
            moved.clear()
            log.warning("the cluster has another CA, so the hub begins again")
            await running.aclose()
            await start()

    async with AsyncExitStack() as running:
        await start()
        essentials.start(restart_in_another_cluster())
        try:
            yield
        finally:
            await essentials.close()
    log.info("the hub has stopped")
