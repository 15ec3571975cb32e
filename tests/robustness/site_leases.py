"""A site whose applications elect a leader through its own Lease, under faults, on virtual time.

Real: the hub's handling of a Lease and its failover, each coordinator's table and its care of its etcd, and the
manager's roster. Models: etcd, the network, kubelet and the Deployment, and client-go's leader election.
"""

import asyncio
import contextlib
import dataclasses
import json
import random
import uuid

from coordinator.manager import rosters
from coordinator.manager.manifests import Placement
from coordinator.server.leases.member import EtcdMember
from coordinator.server.store import StoreError
from kubewire.api.request_info import parse_request
from kubewire.errors import ApiError, LinkError, unavailable
from kubewire.runtime.tasks import Signal, TaskOwner, now
from poolapi.etcd_roster import Roster, host_of
from tests.robustness.history import History, Listed, Term
from tests.robustness.model_etcd import ModelEtcd
from yurthub.site.leases import writes
from yurthub.site.leases.client import LeaseStoreClient
from yurthub.site.leases.replica import LeaseReplica

DURATION, RENEW_DEADLINE, RETRY, CALL_SECONDS = 15, 10, 2, 5
LEASES = "/apis/coordination.k8s.io/v1/namespaces/shop/leases"


class Wire:
    """Calls from one node to the coordinator on another. A request outlives a caller that gives up."""

    def __init__(self, world, source, target=""):
        self._world, self._source, self._target = world, source, target

    async def _call(self, host, work, seconds):
        world = self._world

        async def serve(member):
            await asyncio.sleep(world.latency())
            try:
                return await work(member)
            except StoreError as error:
                return unavailable(str(error))
            except ApiError as error:
                return error

        pod, deadline = world.nodes[host].pod, now() + seconds
        if world.connected(self._source, host) and world.nodes[host].on:
            if not (pod and pod.member):
                raise LinkError("refused", sent=False)
            await asyncio.wait([serving := pod.tasks.spawn(serve(pod.member))], timeout=seconds)
            await asyncio.sleep(world.latency())
            if serving.done() and not serving.cancelled() and world.connected(self._source, host) and now() < deadline:
                if isinstance(answer := serving.result(), ApiError):
                    raise answer
                return answer
        await asyncio.sleep(deadline - now())
        raise LinkError("timed out")

    async def greet(self, url, roster):
        return await self._call(host_of(url), lambda member: member.greet(roster), 4)

    async def apply(self, url, application):
        return await self._call(host_of(url), lambda member: member.admit(application), 12)

    async def read_leases(self, store, after, wait):
        return await self._call(self._target, lambda member: member.table().read(store, after, wait), wait + 5)

    async def write_lease(self, write):
        return await self._call(self._target, lambda member: member.table().write(write), 5)


class Pod:
    def __init__(self, world, host):
        uid = world.fresh_uid()
        self._world, self.etcd = world, ModelEtcd(world, host)
        self.placement = Placement(False, f"{now():012.0f}", uid, "shop", f"https://{host}:10270", uid, "")
        self.roster_file, self.member, self.tasks = "", None, TaskOwner()

    def start(self):
        self.member = EtcdMember(self.etcd, Wire(self._world, self.etcd.host), lambda: Roster.parse(self.roster_file))
        self.etcd.runs_from = min(self.etcd.runs_from, now() + self._world.rng.uniform(0.5, 5))
        self.tasks.spawn(self.member.run())

    async def stop(self, *, etcd_too=True):
        self.member = None
        if etcd_too:
            self.etcd.runs_from = float("inf")
        await self.tasks.close()


class Node:
    """Its hub, and a candidate that behaves as client-go's `LeaderElector`."""

    def __init__(self, world, host):
        self._world, self.host = world, host
        self.on = self.linked = False
        self.group, self.pod, self._candidate = 0, None, TaskOwner()

    def start_hub(self):
        wires = {host: Wire(self._world, self.host, host) for host in self._world.nodes}
        self._hub = LeaseReplica(LeaseStoreClient(lambda: list(wires.values()), str))

    def power_on(self):
        if not self.on:
            self.on = True
            self.start_hub()
            self._candidate.spawn(self._elect())
            if self.pod:
                self.pod.start()

    async def power_off(self):
        self.on = False
        await asyncio.gather(self._candidate.close(), *([self.pod.stop()] if self.pod else []))

    async def _elect(self):
        while True:
            self._lease, self._seen_at = None, now()
            while not await self._try():
                await asyncio.sleep(RETRY * self._world.rng.uniform(1, 2.2))
            self._world.history.terms.append(term := Term(self.host, now()))
            try:
                while True:
                    async with asyncio.timeout(RENEW_DEADLINE):
                        while not await self._try():
                            await asyncio.sleep(RETRY)
                    await asyncio.sleep(RETRY)
            except TimeoutError:
                pass
            finally:
                term.ended = now()

    async def _try(self):
        def is_valid():
            return now() < self._seen_at + DURATION

        def holder():
            return self._lease and self._lease["spec"]["holderIdentity"]

        with contextlib.suppress(ApiError, TimeoutError):
            if holder() == self.host and is_valid():
                return await self._write("PUT", self._lease)
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(CALL_SECONDS):
                await self._hub.confirm()
            if not (found := self._hub.get("shop/orders")):
                return await self._write("POST", {"metadata": {"name": "orders"}})
            if not self._lease or found["spec"] != self._lease["spec"]:
                self._seen_at = now()
            self._lease = found
            return (holder() == self.host or not is_valid()) and await self._write("PUT", found)
        return False

    async def _write(self, method, lease):
        # Each node's wall clock says anything at all.
        stamp = f"{self._world.rng.randint(1970, 2200)}-01-01T00:00:00.{self._world.rng.randrange(10**6):06d}Z"
        spec = {"holderIdentity": self.host, "leaseDurationSeconds": DURATION, "renewTime": stamp}
        fresh = writes.Fresh(f"{stamp[:19]}Z", self._world.fresh_uid())
        info = parse_request(method, LEASES if method == "POST" else f"{LEASES}/orders")
        write = writes.parse_write(info, "application/json", json.dumps(lease | {"spec": spec}).encode(), "app", fresh)
        async with asyncio.timeout(CALL_SECONDS):
            outcome = await self._hub.swap(write.key, lambda old: writes.decide(write, old, fresh))
        self._lease, self._seen_at = outcome.reply, now()
        return True


class World:
    def __init__(self, seed, size, replicas=3):
        self.rng, self.history = random.Random(seed), History(Listed(0, {}))
        self.changed, self.clusters, self._tasks = Signal(), {}, TaskOwner()
        self.nodes = {host: Node(self, host) for host in (f"10.0.0.{each + 1}" for each in range(size))}
        self.replicas, self._slow = min(size, replicas), False

    def fresh_uid(self):
        return str(uuid.UUID(int=self.rng.getrandbits(128)))

    def latency(self):
        return self.rng.uniform(0, 2.5) if self._slow and self.rng.random() < 0.2 else 0.002

    def connected(self, one, other):
        return self.nodes[one].group == self.nodes[other].group

    @property
    def holders(self):
        return [each.holder for each in self.history.terms if each.ended > now()]

    @property
    def with_pods(self):
        return [each for each in self.nodes.values() if each.pod]

    async def __aenter__(self):
        self.heal()
        self._tasks.spawn(self._run_the_cloud())
        return self

    async def __aexit__(self, *_):
        await self._tasks.close()
        for each in self.nodes.values():
            await each.power_off()

    def heal(self):
        self._slow = False
        for each in self.nodes.values():
            each.group, each.linked = 0, True
            each.power_on()

    async def _run_the_cloud(self):
        """The Deployment, the manager, and each kubelet that hears from them."""
        while True:
            heard = [each for each in self.nodes.values() if each.on and each.linked and self.rng.random() < 0.6]
            for node in heard:
                if node.pod and node.pod.placement.leaving:
                    if node.pod.member and self.rng.random() < 0.7:
                        await node.pod.member.hand_over()
                    pod, node.pod = node.pod, None
                    await pod.stop()
                    pod.etcd.wipe()
                elif not node.pod and sum(not each.pod.placement.leaving for each in self.with_pods) < self.replicas:
                    node.pod = Pod(self, node.host)
                    if node.on:
                        node.pod.start()
            pods = {each.pod.placement.uid: each.pod for each in self.with_pods}
            for placed, text in rosters.rosters_to_give(
                [each.placement for each in pods.values()], self.replicas, int(now())
            ):
                pods[placed.uid].placement = dataclasses.replace(placed, roster=text)
            for pod in (each.pod for each in heard if each.pod):
                pod.roster_file = pod.placement.roster
            self.changed.notify()
            await asyncio.sleep(1)

    async def storm(self, seconds):
        faults = [getattr(self, name) for name in sorted(dir(self)) if name.startswith("_fault_")]
        nodes, end = list(self.nodes.values()), now() + seconds
        while now() < end:
            some = self.rng.sample(nodes, self.rng.choice([1, 1, self.rng.randint(1, len(nodes))]))
            await self.rng.choice(faults)(some)
            await asyncio.sleep(self.rng.expovariate(1 / 12))

    async def _fault_partition(self, nodes):
        group, loses_link = self.rng.randint(1, 2), self.rng.random() < 0.5
        for each in nodes:
            each.group, each.linked = group, each.linked and not loses_link

    async def _fault_power(self, nodes):
        await asyncio.gather(*(each.power_off() for each in nodes))

    async def _fault_boot(self, nodes):
        for each in nodes:
            each.power_on()

    async def _fault_link(self, _):
        for each in self.nodes.values():
            each.linked = False

    async def _fault_slow_network(self, _):
        self._slow = True

    async def _fault_restart_hubs(self, nodes):
        for each in nodes:
            each.start_hub()

    async def _fault_restart_coordinators(self, nodes, *, wiped=False):
        for node in nodes:
            if pod := node.pod:
                await pod.stop(etcd_too=wiped)
                if wiped:
                    pod.etcd.wipe()
                if node.on and node.pod is pod:
                    pod.start()

    async def _fault_wipe_coordinators(self, nodes):
        await self._fault_restart_coordinators(nodes, wiped=True)

    async def _fault_evict(self, nodes):
        """Also from a node that is alive, and cut off."""
        for pod in (each.pod for each in nodes if each.pod):
            pod.placement = dataclasses.replace(pod.placement, leaving=True)

    async def _fault_split_and_evict(self, _):
        """The nodes with the pods lose the others and the cloud, which replaces those pods."""
        nodes = self.with_pods
        for each in nodes:
            each.group, each.linked = 1, False
        await self._fault_evict(nodes)

    async def _fault_uplink(self, nodes):
        """Their kubelets then keep an old roster."""
        for each in nodes:
            each.linked = False

    async def _fault_resize(self, _):
        self.replicas = self.rng.randint(1, min(len(self.nodes), 5))
        staying = [each for each in self.with_pods if not each.pod.placement.leaving]
        await self._fault_evict(self.rng.sample(staying, max(0, len(staying) - self.replicas)))

    async def _fault_grow_unheard_and_reboot(self, _):
        """The first pod's node misses the news of all later pods, and then boots alone."""
        for node in self.with_pods[:1]:
            node.linked, self.replicas = False, max(self.replicas, min(len(self.nodes), 3))
            await asyncio.sleep(self.rng.uniform(0, 60))
            await node.power_off()
            if node.pod and self.rng.random() < 0.5:
                node.pod.etcd.wipe()
            node.group = 3
            node.power_on()

    async def _fault_heal(self, _):
        self.heal()

    _fault_heal_again = _fault_heal_too = _fault_heal_as_well = _fault_heal
