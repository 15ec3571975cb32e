"""The hub as a list of components, in the order in which they start."""

from __future__ import annotations

import asyncio
import faulthandler
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from kubewire.api.resources import Resource
from kubewire.errors import describe
from kubewire.runtime.clock import CLOCK
from kubewire.runtime.logs import configure_logs, log
from kubewire.runtime.program import EssentialTasks, release
from kubewire.runtime.tasks import first_of
from kubewire.server.listener import listen
from poolapi.topology import Narrowing
from yurthub.admin.control_socket import serve_control
from yurthub.admin.handler import AdminHandler
from yurthub.admin.ota import OtaHandler
from yurthub.authz.authenticator import LocalAuthenticator
from yurthub.authz.authorizer import DelegatingAuthorizer
from yurthub.authz.decisions import DecisionStore
from yurthub.certificates.component import Certificates
from yurthub.component import Components
from yurthub.config import Settings
from yurthub.config.openyurt_flags import warn_of
from yurthub.config.settings import CONTAINERD_FILE
from yurthub.credentials.node import NodeCredential
from yurthub.diskcache.cache import DiskCache
from yurthub.diskcache.origin import CacheOrigin, OriginGuard
from yurthub.diskcache.restores import RestoreDetector
from yurthub.diskcache.space import DiskSpace
from yurthub.diskcache.writes.handlers import WriteHandlers
from yurthub.diskcache.writes.objects import ObjectWrites
from yurthub.diskcache.writes.reviews import Reviews
from yurthub.diskcache.writes.token_requests import TokenRequests
from yurthub.filters.inputs import InputTracker
from yurthub.filters.manager import FilterManager
from yurthub.filters.readmission import RejectedPods
from yurthub.fleet.pool_settings import PoolSettings, SettingsChange
from yurthub.fleet.readiness import Readiness
from yurthub.fleet.reporter import Reporter, ReportMemory
from yurthub.fleet.usage import Usage
from yurthub.identity.component import NodeIdentity
from yurthub.identity.defaults import Learnt, recall, with_learnt, with_name
from yurthub.mirrors.controller import MirrorController
from yurthub.mirrors.registry import MirrorRegistry
from yurthub.mirrors.scope import PoolScope
from yurthub.overlay.local_pods import LivePods
from yurthub.overlay.overlay import Overlay
from yurthub.overlay.pod_reports import PodReportClient
from yurthub.pool.coordinators import Coordinators
from yurthub.pool.membership import Membership, NoPool
from yurthub.proxy.from_cloud import CloudBackend
from yurthub.proxy.from_disk import DiskBackend
from yurthub.proxy.from_mirror import MirrorBackend
from yurthub.proxy.handler import ProxyHandler
from yurthub.proxy.open_watches import OpenWatches
from yurthub.proxy.pods_port import PodsPort
from yurthub.proxy.prefetch import Prefetcher
from yurthub.proxy.stale_watches import StaleWatches
from yurthub.selections.registry import SharedWatches
from yurthub.site.events.handler import OfflineEvents
from yurthub.site.leases.component import SiteLeases
from yurthub.tunnel.component import Tunnel
from yurthub.upstream.apiservers import ApiserverChooser
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link
from yurthub.upstream.plugin import PluginRunner
from yurthub.upstream.published import PublishedSettings
from yurthub.upstream.timekeeping import Timekeeper

_StartAgain = Callable[[str, Learnt], None]
"""Asks for all components to be restarted, with the reason and with what they are to know of the node."""


async def _start_components(
    hub: Components, change: SettingsChange, learnt: Learnt, reports: ReportMemory, start_again: _StartAgain
) -> None:
    """Creates and starts every component.

    Problems are reported in this order too, so a cause should come before its effects.
    """
    given = change.settings
    settings = with_learnt(given, learnt)
    timekeeper = await hub.start(Timekeeper(settings.root_dir, CLOCK))

    # The connection to the cloud, and the hub's credentials.
    also_known_as = settings.host_name if "node_name" in settings.defaulted else ""
    origin = CacheOrigin(settings.disk_cache_path, settings.root_dir, settings.node_name, also_known_as)
    credential = NodeCredential(settings, has_run=origin.has_run)
    cloud = await hub.start(CloudClient(settings, credential))
    await hub.start(OriginGuard(origin, cloud, partial(start_again, "the cluster has another CA", Learnt())))
    link = Link(cloud, settings)
    timekeeper.is_offline = lambda: link.down
    await hub.start(PluginRunner(credential, cloud, link))
    published = await hub.start(PublishedSettings(cloud, link))
    moved = partial(start_again, "the node's pool, its coordinator or its addresses have changed")
    identity = await hub.start(NodeIdentity(given, learnt, cloud, link, published, moved))
    coordinators = Coordinators(settings.leader_elect_retry_period) if settings.enable_coordinator else None
    certificates = await hub.start(Certificates(credential, coordinators, settings, cloud, link, published, identity))
    await hub.start(link)
    await hub.start(ApiserverChooser(cloud, link, settings))

    # The pool. Features that few hubs use are imported only when they are turned on.
    membership = Membership(coordinators, settings, link) if coordinators else None
    if membership and settings.enable_relay:
        from yurthub.pool.relay.component import Relay

        await hub.start(Relay(settings, membership, cloud, link, published))
    if settings.embed_coordinator:
        from yurthub.pool.embedded import EmbeddedCoordinator

        await hub.start(EmbeddedCoordinator(settings, has_run=origin.has_run))
    if coordinators:
        await hub.start(coordinators)
    await hub.start(membership or NoPool())
    tunnel = await hub.start(Tunnel(settings, cloud, link, published, identity))

    # The offline cache, authentication and authorization.
    await hub.start(DiskSpace(settings.root_dir, settings.disk_cache_path))
    cache = await hub.start(DiskCache(settings, cloud, link))
    authorizer = await hub.start(
        DelegatingAuthorizer(cloud, link, DecisionStore(settings.disk_cache_path), cache.tokens)
    )
    authenticator = await hub.start(LocalAuthenticator(settings.node_users))
    restores = await hub.start(RestoreDetector(cloud, link, cache, authorizer.forget_all))
    token_requests = await hub.start(TokenRequests(cache, cloud, link))
    reviews = await hub.start(Reviews(cache, cloud, token_requests))
    events = await hub.start(OfflineEvents(settings, cache, cloud, link, restores))
    pods = LivePods(cache, settings.node_name)
    await pods.load()
    rejected = await hub.start(RejectedPods())
    # The handlers that record a write, or answer one offline. A new kind of write is one more handler in this list.
    handlers = [ObjectWrites(cache), token_requests, reviews, events, pods, rejected, identity]
    writes = await hub.start(WriteHandlers(cache, handlers))

    # The mirrors, and the overlay and filters that change what clients see.
    scope = await hub.start(PoolScope(settings, cloud, cache.store, identity))
    gateway = node_lease = None
    if settings.gateway_addr:
        from yurthub.mirrors.gateway import GatewayDialer
        from yurthub.node_lease.component import NodeLease

        gateway = await hub.start(GatewayDialer(settings.gateway_addr, settings, cloud))
        node_lease = await hub.start(NodeLease(settings.node_name, gateway, cloud, link))

    def make_controller(resource: Resource, narrowing: Narrowing | None) -> MirrorController:
        return MirrorController(
            resource, settings, cloud, link, authorizer, cache.mirrors, restores, membership, gateway, narrowing
        )

    registry = await hub.start(
        MirrorRegistry(
            settings, scope, membership, restores, cloud.meters, link, cache.mirrors, gateway, make_controller
        )
    )
    site = await hub.start(PodReportClient(settings, cache.store, pods, coordinators))
    if coordinators and not settings.coordinator_pki_dir:
        from yurthub.witness.component import Witness

        site.on_update = (await hub.start(Witness(settings.node_name, cloud, link, identity))).note_pool
    overlay = await hub.start(Overlay(pods, site, link, registry.controllers, registry.changed))
    inputs = InputTracker(settings, cloud, link, cache.store, registry, identity)
    overlay.on_dns, rejected.withhold = inputs.set_site_dns, inputs.withhold_pods
    filter_manager = await hub.start(FilterManager(settings, link, cache, registry, inputs))

    images = None
    follows_chart = "image_registries" in settings.defaulted and (settings.root_dir / CONTAINERD_FILE).exists()
    if settings.image_registries or follows_chart:
        from yurthub.images.component import ImageMirror

        images = await hub.start(ImageMirror(settings, link, published, identity, membership, cache))

    def bytes_saved() -> int:
        return registry.bytes_saved() + (images.bytes_saved() if images else 0)

    # What the cloud sees of this hub, and the settings that it sends.
    on_link = [cloud.traffic, tunnel.traffic, *(each.traffic for each in (gateway, images) if each)]
    usage = await hub.start(Usage(settings, cloud, link, CLOCK, on_link, bytes_saved))
    readiness = await hub.start(Readiness(reports.verdict, settings, cache, hub.problems))
    reporter = await hub.start(
        Reporter(hub, reports, cloud, link, published, identity, certificates, membership, usage, readiness, change)
    )
    await hub.start(
        PoolSettings(change, cloud, link, identity, reporter.write_now, lambda why: start_again(why, identity.learnt))
    )

    # The four back ends of the proxy, and the ports.
    from_site = await hub.start(SiteLeases(identity, coordinators, authorizer, cloud, link))
    stale_watches = StaleWatches(restores)
    from_mirror = MirrorBackend(settings, link, authorizer, cache, registry, overlay, filter_manager)
    shared = await hub.start(SharedWatches(cloud, cache, restores, gateway))
    from_cloud = CloudBackend(
        cloud, link, authorizer, cache, writes, filter_manager, restores, stale_watches, shared, node_lease
    )
    from_disk = DiskBackend(link, cache, writes, from_mirror, filter_manager)
    watches = await hub.start(
        OpenWatches(settings.max_open_watches, link, registry, from_mirror, filter_manager, stale_watches, from_site)
    )
    proxy = await hub.start(
        ProxyHandler(
            authenticator, link, writes, filter_manager, watches, from_site, from_mirror, from_cloud, from_disk
        )
    )
    await hub.start(Prefetcher(cache, authorizer, registry, link))
    ota = OtaHandler(settings, cloud, link, authenticator, proxy.handle)
    admin = AdminHandler(hub, settings, cloud, certificates, authenticator, ota)
    if cache.store.disk.writable:
        await hub.enter_async_context(serve_control(settings.disk_cache_path, cache.maintenance, site))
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
    if membership:
        hub.push_async_callback(membership.leave)


@asynccontextmanager
async def run_hub(settings: Settings, essentials: EssentialTasks) -> AsyncIterator[None]:
    """Runs the hub for as long as the `async with` block lasts. Raises ConfigError."""
    failed, restart = asyncio.Event(), asyncio.Event()
    warn_of(settings.unneeded_flags)
    faulthandler.register(signal.SIGUSR1)
    settings = with_name(settings)
    known, change, reports = recall(settings), SettingsChange(settings), ReportMemory()
    logging = settings.log_level, settings.log_format

    def start_again(why: str, learnt: Learnt) -> None:
        nonlocal known
        if not restart.is_set():
            log.info(f"{why}, so the hub begins again")
            known = learnt
            restart.set()

    async def start() -> None:
        nonlocal logging
        if logging != (logging := (change.settings.log_level, change.settings.log_format)):
            configure_logs(*logging)
        hub = await running.enter_async_context(Components())
        await _start_components(hub, change, known, reports, start_again)
        hub.run_loops(EssentialTasks(failed))
        log.info("the hub is serving", node=settings.node_name, release=release(), port=settings.proxy_port)

    async def restart_when_asked() -> None:
        """Restarts all components when what they take as fixed has changed. Returns if an essential loop fails."""
        while True:
            await first_of(failed.wait(), restart.wait())
            if failed.is_set():
                return
            reports.restarting = True
            await running.aclose()
            restart.clear()
            try:
                await start()
            except Exception as error:
                if not change.trial:
                    raise
                change.undo(f"the hub did not start: {describe(error)}")
                restart.set()
            reports.restarting = False

    async with AsyncExitStack() as running:
        await start()
        essentials.start(restart_when_asked())
        try:
            yield
        finally:
            await essentials.close()
    log.info("the hub has stopped")
