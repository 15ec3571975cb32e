"""Starting and stopping the hub's parts, in order."""

from __future__ import annotations

import asyncio
import faulthandler
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import structlog

from kubewire.clock import CLOCK
from kubewire.program import Essentials, release
from kubewire.restarts import Restarter
from kubewire.server import listen
from kubewire.tasks import Signal, first_of
from yurthub.access import Access
from yurthub.apiservers import choose_apiservers
from yurthub.certificates.keeper import Certificates
from yurthub.certificates.node import NodeCredential
from yurthub.certificates.origin import Origin
from yurthub.cloud import Cloud
from yurthub.config import Settings
from yurthub.coordinators import Coordinators
from yurthub.decisions import Decisions
from yurthub.filters.filtering import Filtering
from yurthub.gate import Gate
from yurthub.link import Link
from yurthub.management import Management, MayHaveProblem
from yurthub.membership import Membership
from yurthub.meters import Meters
from yurthub.offline.cache import Cache
from yurthub.offline.control import serve_control
from yurthub.offline.overlay import Overlay
from yurthub.offline.purging import Loss
from yurthub.offline.reissue import prompt_kubelet
from yurthub.offline.site import Site
from yurthub.openyurt.cloud_mode import CloudCache
from yurthub.openyurt.flags import warn_of
from yurthub.openyurt.ota import Ota
from yurthub.restores import RestoreDetector
from yurthub.scope import Scope
from yurthub.share import Surroundings
from yurthub.shares import Shares
from yurthub.timekeeping import Timekeeper

log = structlog.get_logger()


@asynccontextmanager
async def run_hub(settings: Settings, essentials: Essentials) -> AsyncIterator[None]:
    """Serves while the block runs. Raises ConfigError."""
    stop, moved = asyncio.Event(), asyncio.Event()
    parts = Essentials(stop)
    warn_of(settings.unneeded_flags)
    faulthandler.register(signal.SIGUSR1)

    async def begin_again() -> None:
        """In another cluster nothing that the hub holds is true, in memory or on disk."""
        while not stop.is_set():
            await first_of(stop.wait(), moved.wait())
            if not stop.is_set():
                moved.clear()
                log.warning("the cluster has another CA, so the hub begins again")
                await running.aclose()
                await running.enter_async_context(_run_parts(settings, parts, moved))

    async with AsyncExitStack() as running:
        await running.enter_async_context(_run_parts(settings, parts, moved))
        essentials.start(begin_again())
        try:
            yield
        finally:
            await essentials.close()
    log.info("the hub has stopped")


@asynccontextmanager
async def _run_parts(settings: Settings, essentials: Essentials, moved: asyncio.Event) -> AsyncIterator[None]:
    meters, changed = Meters(), Signal()
    async with AsyncExitStack() as stack:
        timekeeper = Timekeeper(settings.root_dir, CLOCK)
        origin = Origin(settings.disk_cache_path, settings.root_dir, settings.node_name)
        node = NodeCredential(settings, has_run=origin.has_run)
        cloud = Cloud(settings, meters, node, changed)
        stack.push_async_callback(cloud.close)
        origin.claim(cloud.authority)
        link = Link(cloud, settings, changed)
        coordinators = (
            Coordinators(settings.leader_elect_retry_period, changed) if settings.enable_coordinator else None
        )
        certificates = Certificates(node, coordinators, settings, cloud, link, changed)
        membership = Membership(coordinators, settings, link, changed) if coordinators else None
        troubled: list[MayHaveProblem] = [link, cloud, cloud.tenant]
        relay = None
        if settings.enable_relay and membership:
            from yurthub.relay.part import Relay  # off by default

            relay = Relay(settings, membership.coordinators, cloud, link, changed)
            membership.relay_note = relay.note
            troubled += (relay.borrower, relay.lender)
            stack.push_async_callback(relay.lender.close)
        if settings.embed_coordinator:
            from yurthub.embedding import EmbeddedCoordinator  # most hubs never need the server's code

            embedded = EmbeddedCoordinator(settings, has_run=origin.has_run)
            stack.push_async_callback(embedded.close)
            await embedded.start()
            troubled.append(embedded)
        if coordinators:
            stack.push_async_callback(coordinators.close)

        stack.push_async_callback(timekeeper.save)
        cache = (CloudCache if settings.working_mode == "cloud" else Cache)(settings, cloud, link)
        stack.push_async_callback(cache.close)
        await cache.open()
        site = Site(settings, cache.store, cache.pods, coordinators)
        if cache.store.disk.writable:
            await stack.enter_async_context(serve_control(settings.disk_cache_path, cache.upkeep, site))
        decisions = Decisions(settings.disk_cache_path)
        access = Access(cloud, link, decisions, cache.tokens)
        scope = Scope(settings.pool_scope_resources, cache.store)
        if settings.nodepool_name:
            scope.recall(settings.nodepool_name)

        async def purge(loss: Loss) -> None:
            if not loss.shared_up_to:
                await access.forget_all()
            await cache.purger.purge(loss)

        restores = RestoreDetector(cloud, cache.store, cache.upkeep.gather, purge)
        cloud.node_session.on_interrupted = link.on_failure = restores.interrupted
        link.confirm_cluster = restores.check
        gateway = None
        if settings.gateway_addr:
            from yurthub.gateway import Gateway  # a hub with no gateway never needs the stream's code

            gateway = Gateway(settings.gateway_addr, settings, cloud, changed)
            stack.push_async_callback(gateway.close)
        around = Surroundings(
            settings, scope, cloud, link, access, cache, restores, meters, membership, changed, gateway
        )
        shares = Shares(around)
        for part in (decisions, access, shares):
            stack.push_async_callback(part.close)

        overlay = Overlay(cache.pods, site, link, shares.running)
        stack.push_async_callback(overlay.close)
        filtering = Filtering(around, shares, certificates.pods_port)
        stack.push_async_callback(filtering.close)
        gate = Gate(around, shares, overlay, filtering)
        optional = Restarter()
        troubled += (scope, cache, decisions, filtering, overlay, optional)
        management = Management(around, shares, gate, certificates, overlay, relay, troubled)
        ota = Ota(around, gate.handle, management.handle)
        await stack.enter_async_context(
            listen(ota.handle, settings.bind_address, settings.serve_port, flag="--serve-port")
        )
        scope.on_change.append(changed.notify)
        await stack.enter_async_context(
            listen(
                gate.handle,
                settings.bind_proxy_address,
                settings.proxy_port,
                flag="--proxy-port",
                on_stop=gate.end_watches,
            )
        )
        stack.push_async_callback(certificates.pods_port.close)
        await certificates.pods_port.open(gate.handle, gate.end_watches)
        # The lease goes before the proxy drains, so that the pool is not kept waiting.
        if membership:
            stack.push_async_callback(membership.leave)
        stack.push_async_callback(essentials.close)

        log.info("the hub is serving", node=settings.node_name, release=release(), port=settings.proxy_port)
        essentials.start(_follow_authority(origin, cloud, changed, moved))
        essentials.start(link.monitor(), cloud.follow_credential(), shares.manage())
        essentials.start(
            optional.run_together("the certificates' upkeep", certificates.work),
            optional.run("the timekeeper", timekeeper.run),
            optional.run("the cache's upkeep", cache.upkeep.run),
            optional.run("the overlay", partial(overlay.run, changed)),
            optional.run("the filters' inputs", filtering.run),
            optional.run("the renewal of pods' tokens", partial(prompt_kubelet, cache.grants, cloud, link, changed)),
            optional.run("the choice of an apiserver", partial(choose_apiservers, cloud, link, settings)),
            optional.run("the check for a restore", partial(restores.run, lambda: link.healthy, changed)),
        )
        if settings.nodepool_name:
            essentials.start(optional.run("the pool's scope", partial(scope.follow, cloud, settings.nodepool_name)))
        if coordinators and membership:
            essentials.start(
                optional.run("the coordinator's client", coordinators.follow),
                optional.run(
                    "the choice of a coordinator", partial(coordinators.return_to_preferred, membership.leave)
                ),
                optional.run("the election", partial(membership.take_part, shares.needs)),
                optional.run("the site's view", partial(site.run, changed)),
            )
        if relay:
            essentials.start(optional.run_together("the relay", relay.work))
        management.started = True
        stack.callback(setattr, management, "started", False)
        yield


async def _follow_authority(origin: Origin, cloud: Cloud, changed: Signal, moved: asyncio.Event) -> None:
    while True:
        seen = cloud.authority
        if origin.differs(seen):
            moved.set()
        else:
            origin.record(seen)
        await changed.until(lambda: cloud.authority != seen)  # noqa: B023
