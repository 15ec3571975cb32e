"""Whole hubs with their default settings, on virtual time, while the cloud fails in every way that it can.

The hubs and their coordinator are the product, from its ports down to its files. They run in this process, and reach
the model of the apiserver through the lab's relays.
"""

import asyncio
import random
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from coordinator import cli as coordinator_cli
from kubewire.runtime.program import EssentialTasks
from kubewire.runtime.tasks import TaskOwner, now
from lab.api import Api
from lab.cluster import Cluster
from lab.outages import failing_balancer
from lab.processes import free_port
from lab.relay import Relay
from tests.robustness.history import Client, Conditions, History, Listed, during
from tests.robustness.model_apiserver import Apiserver
from tests.robustness.promises import NOTICE_SECONDS, violations
from tests.robustness.recorders import change, inform, list_once, poll, renew_lease, restart_from_zero
from yurthub.cli.main import daemon_parser
from yurthub.config import load_settings
from yurthub.daemon import run_hub

# One is served from a mirror. The other is passed on, and cached.
PATHS = {"services": "/api/v1/services", "configmaps": "/api/v1/namespaces/default/configmaps"}
LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
POD = {"Authorization": "Bearer a-pods-token"}
OUTAGES = ("etcd dead", "etcd frozen", "apiserver frozen", "failing balancer", "link cut", "link stalled")
OTHER_FAULTS = ("restore", "restore", "slow link", "slow link", "lagging cache", "apiserver restart", "hub restart")
SLOW_BITS, SLOW_ROUND_TRIP = 512_000, 0.1


class Hub:
    def __init__(self, world, name, *flags):
        self.name, self.link, self.conditions = name, Relay(world.cluster.port), Conditions()
        self.rare_reader = Client(f"{name}'s rare reader of configmaps", keeps_up=False, conditions=self.conditions)
        folder, port = world.folder / name, free_port()
        folder.mkdir()
        identity = world.cluster.node_identity(name).embedded()
        kubeconfig = world.cluster.kubeconfig(folder / "kubeconfig", self.link.url, identity)
        flags += ("--kubeconfig", kubeconfig, "--node-name", name, "--root-dir", folder, "--proxy-port", port)
        flags += ("--serve-port", free_port(), "--proxy-secure-port", 0, "--enable-dummy-if=false")
        self._settings = load_settings(daemon_parser(), list(map(str, flags)))
        self.api, self._running = Api(f"http://127.0.0.1:{port}"), AsyncExitStack()

    async def start(self):
        await self._running.enter_async_context(run_hub(self._settings, EssentialTasks(asyncio.Event())))

    async def stop(self):
        await self._running.aclose()

    async def read_rarely(self):
        """As a program that reads only when it starts. It is the node, so no other client renews its cache."""
        await list_once(self.api, PATHS["configmaps"], self.rare_reader, None, consistent=True)


class World:
    def __init__(self, seed, folder, stack, *, pooled):
        self.rng, self.folder, self._stack, self._pooled = random.Random(seed), folder, stack, pooled
        self.cluster, self.apiserver = Cluster(folder, stack), Apiserver(self._record)
        self.apiserver.streams_lists = seed % 4 < 2
        self.histories = {resource: History(Listed(0, {})) for resource in PATHS}
        self.hubs, self.story, self._writing = [], [], True

    def _record(self, write):
        if write.resource in self.histories:
            self.histories[write.resource].truth.append(change({"type": write.type, "object": write.object}))

    async def start_hubs(self):
        tls, stack = self.cluster.server_tls(), self._stack
        tls.set_alpn_protocols(["h2"])
        stack.callback(
            (await asyncio.start_server(self.apiserver.accept, "127.0.0.1", self.cluster.port, ssl=tls)).close
        )
        stack.push_async_callback(self.apiserver.restart)
        # Enough Services that a proof needs its watch.
        for resource, name in [*(("services", each) for each in ("kubernetes", "x", "y", "z")), ("configmaps", "z")]:
            self.apiserver.write(resource, "default", name)
        for name, flags in self._members().items():
            self.hubs.append(hub := Hub(self, name, *flags))
            self.apiserver.write("leases", "kube-node-lease", name)
            for closing in (hub.link.cut, hub.stop, hub.api.close):
                stack.push_async_callback(closing)
            await hub.link.restore()
            await hub.start()

    async def start_clients(self):
        self._stack.push_async_callback((tasks := TaskOwner()).close)
        tasks.spawn(self._write())
        for hub in self.hubs:
            self.histories["configmaps"].clients.append(hub.rare_reader)
            tasks.spawn(renew_lease(hub.api, f"{LEASES}/{hub.name}"))
            for resource, path in PATHS.items():
                informer, poller = (
                    Client(f"{hub.name}'s {role} of {resource}", conditions=hub.conditions)
                    for role in ("informer", "poller")
                )
                self.histories[resource].clients += [informer, poller]
                tasks.spawn(inform(hub.api, path, informer, headers=POD, timeout=100, retry=2))
                tasks.spawn(poll(hub.api, path, poller, partial(self.rng.uniform, 3, 15), headers=POD))

    def start_sharers(self):
        """Clients that share the informers' watch of ConfigMaps: another informer, and one that keeps starting anew."""
        self._stack.push_async_callback((tasks := TaskOwner()).close)
        for hub in self.hubs:
            informer = Client(f"{hub.name}'s second informer of configmaps", conditions=hub.conditions)
            restless = Client(f"{hub.name}'s restless watcher of configmaps", keeps_up=False, conditions=hub.conditions)
            self.histories["configmaps"].clients += [informer, restless]
            tasks.spawn(inform(hub.api, PATHS["configmaps"], informer, timeout=65, retry=2))
            tasks.spawn(restart_from_zero(hub.api, PATHS["configmaps"], restless, partial(self.rng.randint, 1, 20)))

    def _members(self):
        if not self._pooled:
            return {"a": ()}
        pki, address = self.folder / "pki", f"127.0.0.1:{free_port()}"
        issuing = ["certs", "init", "--out", str(pki), "--pool", "shop", "--host", "127.0.0.1"]
        assert coordinator_cli.main([*issuing, "--node", "a", "--node", "b"]) == 0
        pool = ("--enable-coordinator", "--nodepool-name", "shop", "--coordinator-server-addr", f"https://{address}")
        flags = {name: (*pool, "--coordinator-pki-dir", pki / "nodes" / name) for name in "ab"}
        return flags | {"a": (*flags["a"], "--embed-coordinator", address)}

    async def _write(self):
        """Some sites see a change every few seconds, and some hardly any."""
        rng, pause = self.rng, self.rng.choice([2, 6, 60])
        while self._writing:
            if self.apiserver.etcd == "up":
                self._write_one(rng.choice([*PATHS, "leases"]), rng.choice([0, 0, 0, 0, 0, 60_000]))
            await asyncio.sleep(rng.expovariate(1 / pause))

    def _write_one(self, resource, size=0):
        self.apiserver.write(resource, "default", self.rng.choice("vwx"), delete=self.rng.random() < 0.25, size=size)

    async def run(self, faults):
        await asyncio.sleep(20)
        for number, fault in enumerate(faults):
            for hub in self.hubs if number == 0 or fault == "restore" else ():
                await hub.read_rarely()
            seconds = self.rng.choice([2, 8, 25, 70, 70])
            self.story.append(f"{now():.0f}s: {fault}, for {seconds}s")
            async with self._inflicted(fault):
                await asyncio.sleep(seconds)
            await asyncio.sleep(self.rng.choice([0, 5, 20, 60]))
        await asyncio.sleep(NOTICE_SECONDS)
        self._writing = False
        await asyncio.sleep(20)
        # What a restore has undone must not come back from the disk.
        async with self._inflicted("link cut", self.hubs):
            await asyncio.sleep(20)
            for hub in self.hubs:
                await hub.read_rarely()
        self.story.append(f"{now():.0f}s: the end")

    @asynccontextmanager
    async def _inflicted(self, fault, hubs=None):
        hubs = hubs or (
            self.rng.sample(self.hubs, self.rng.randint(1, len(self.hubs))) if "link" in fault else self.hubs
        )
        async with AsyncExitStack() as undo:
            for hub in hubs if fault in OUTAGES else ():
                undo.enter_context(during(hub.conditions.outages))
            await self._begin(fault, hubs, undo)
            yield

    async def _begin(self, fault, hubs, undo):
        apiserver = self.apiserver
        if fault.startswith("etcd"):
            apiserver.set_etcd(fault.split()[1])
            undo.callback(apiserver.set_etcd, "up")
        elif fault == "failing balancer":
            links = [hub.link for hub in hubs]
            await undo.enter_async_context(failing_balancer(self.cluster, links, self.rng.choice([500, 503])))
        elif fault == "lagging cache":
            apiserver.watch_lag = 4
            undo.callback(setattr, apiserver, "watch_lag", 0)
        elif fault == "apiserver restart":
            apiserver.compacted = apiserver.version
            await self._interrupt(apiserver.restart())
        elif fault == "restore":
            await self._restore(undo)
        elif fault == "hub restart":
            hub = self.rng.choice(hubs)
            with during(hub.conditions.restarts):
                await hub.stop()
                await hub.start()
        else:
            for hub in hubs:
                await _impair(hub.link, fault, undo)

    async def _interrupt(self, restarting):
        for hub in self.hubs:
            hub.conditions.outages.append((now(), now()))
        await restarting

    async def _restore(self, undo):
        """To a backup of half a minute ago. Half the time, the site is cut off until the cluster has moved on."""
        apiserver, reached = self.apiserver, self.apiserver.version
        backup = max(each.version for each in apiserver.log if each.at <= max(0, now() - 30))
        if unseen := self.rng.random() < 0.5:
            await undo.enter_async_context(self._inflicted("link cut", self.hubs))
        for history in self.histories.values():
            history.restore(backup, now())
        await self._interrupt(apiserver.restore(backup))
        while unseen and apiserver.version <= reached:
            self._write_one(self.rng.choice([*PATHS, "leases", "leases", "leases"]))


async def _impair(link, fault, undo):
    undo.push_async_callback(link.restore)
    if fault == "slow link":
        link.throttle(SLOW_BITS)
        link.round_trip = SLOW_ROUND_TRIP
        undo.callback(setattr, link, "round_trip", 0)
    elif fault == "link cut":
        await link.cut()
    else:
        link.stall()  # a frozen apiserver's kernel takes connections and bytes, as this does


async def run_schedule(seed, folder, faults=None, *, sharers=False):
    """Returns the promises that were broken, and the world. Every eighth seed has a pool of two hubs."""
    random.seed(seed)
    async with AsyncExitStack() as stack:
        world = World(seed, folder, stack, pooled=seed % 8 == 4)
        await world.start_hubs()
        await world.start_clients()
        if sharers:
            world.start_sharers()
        await world.run(faults or world.rng.choices(OUTAGES + OTHER_FAULTS, k=3))
    return [each for history in world.histories.values() for each in violations(history)], world
