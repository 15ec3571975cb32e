"""Random kills, pauses and partitions of real processes, with every client's history checked."""

import asyncio
import math
import os
import random
import signal
from contextlib import AsyncExitStack
from functools import partial

import pytest

from coordinator.server.store.etcd import EtcdStore
from kubewire.runtime.tasks import TaskOwner, now
from lab.outages import OUTAGES
from lab.processes import eventually, free_port
from lab.rollout import SLICES, Rollout
from tests.robustness.history import Client, Conditions, History, Watched, during
from tests.robustness.promises import NOTICE_SECONDS, violations
from tests.robustness.recorders import inform, listed, poll, record_store, record_truth, write_through
from tests.support.accounts import make_account
from tests.support.audience import QUICK
from tests.support.needs import long_cases

ROUNDS = int(os.environ.get("YURTHUB_TEST_FAULTS", "10"))
SEED = os.environ.get("YURTHUB_TEST_FAULT_SEED", "1")
# The long run uses the default timings; the short one has to fit its failovers into less time.
TIMINGS = () if ROUNDS > 10 else (*QUICK, "--coordinator-grace-period=3s", "--heartbeat-interval-seconds=1")
UPDATES_IN_A_FAULT = [20, 100, 400, 900] if ROUNDS > 10 else [10, 60, 150]
ALWAYS = ((-math.inf, math.inf),)


async def as_coroutine(call):
    call()


def faults_of(processes, relays):
    """Each is what it strikes, how, and how that is undone."""
    faults = []
    for process in processes:
        pause, resume = (
            partial(as_coroutine, partial(process.send_signal, each)) for each in (signal.SIGSTOP, signal.SIGCONT)
        )
        faults += [
            (process, process.kill, process.start),
            (process, process.stop, process.start),
            (process, pause, resume),
        ]
    for relay in relays:
        faults += [(relay, relay.cut, relay.restore), (relay, partial(as_coroutine, relay.stall), relay.restore)]
    return faults


async def catch_up(cluster, rollout, history):
    async def caught_up():
        final = listed(await cluster.admin.read(rollout.path)).items
        return history.state_at(math.inf) == final and all(
            each.cache() == final for each in history.clients if each.allowed
        )

    await eventually(caught_up, "every client to catch up")


@pytest.mark.timeout(120 + 60 * ROUNDS)
@pytest.mark.parametrize("store", ["embedded", *long_cases("etcd")])
async def test_no_promise_is_broken_by_random_faults(cluster, site, namespace, admin_account, store):
    rng, rollout = random.Random(f"{SEED}{store}"), Rollout(cluster.admin, namespace, large=3, small=20)
    await rollout.create()
    await site.issue_certificates("a", "b", "c")
    history = History(listed(await cluster.admin.read(rollout.path)))
    stranger = await make_account(cluster, namespace, "stranger")
    processes, relays, ports = [], [], [site.coordinator_port, free_port()]
    async with AsyncExitStack() as stack:
        tasks, writers = TaskOwner(), TaskOwner()
        stack.push_async_callback(writers.close)
        if store == "etcd":
            coordinators, etcd = await site.start_coordinators_on_etcd(2, members=3)
            ports = [int(url.rpartition(":")[2]) for url in site.coordinator_url.split(",")]
            processes += [*coordinators, etcd.members[0]]
            stack.push_async_callback((reader := EtcdStore(etcd.settings(), site.pool)).close)
            tasks.spawn(record_store(reader, history))
        stack.push_async_callback(tasks.close)
        for name, embedded_port in zip("abc", [*ports, None], strict=True):
            lan = [await site.link(port) for port in ports]
            site.coordinator_url = ",".join(relay.url for relay in lan)
            embedding = (
                ("--embed-coordinator", f"127.0.0.1:{embedded_port}") if store == "embedded" and embedded_port else ()
            )
            hub = await site.add_hub(name, *TIMINGS, *embedding, pooled=True)
            processes.append(hub.process)
            relays += [hub.link, lan[0]]
        tasks.spawn(record_truth(cluster.admin, rollout.path, history))
        for number, hub in enumerate(site.hubs):
            steady, restless, forbidden = (
                Client(f"{hub.name} steady"),
                Client(f"{hub.name} restless"),
                Client(f"{hub.name} stranger", False),
            )
            poller = Client(f"{hub.name} poller", conditions=Conditions(ALWAYS, ALWAYS, ALWAYS))
            history.clients += [steady, restless, forbidden, poller]
            tasks.spawn(poll(hub.api, rollout.path, poller, lambda: 1))
            tasks.spawn(inform(hub.api, rollout.path, steady))
            tasks.spawn(inform(hub.api, rollout.path, restless, timeout=1))
            tasks.spawn(inform(hub.api, rollout.path, forbidden, headers=stranger.headers))
            writers.spawn(write_through(hub.api, f"{rollout.path}/svc-001{number}", admin_account.headers, history))
        await site.leader()

        async def updates(count):
            # The workload is the clock: a fault lasts for so many updates, at about 30 a second.
            for _ in range(count):
                await asyncio.gather(rollout.update(1), asyncio.sleep(1 / 30))

        faults = faults_of(processes, relays)
        for _ in range(ROUNDS):
            struck = {fault[0]: fault for fault in rng.sample(faults, rng.randint(1, 3))}.values()
            await asyncio.gather(*(strike() for _, strike, _ in struck), updates(rng.choice(UPDATES_IN_A_FAULT)))
            await asyncio.gather(*(undo() for _, _, undo in struck), updates(rng.choice(UPDATES_IN_A_FAULT[:2])))

        await writers.close()

        async def one_hub_reads_the_cloud():
            await rollout.update(1)
            states = [(await hub.status())["resources"].get(SLICES, {}) for hub in site.hubs]
            return sorted(each.get("source", "") for each in states if each.get("live")) == [
                "cloud",
                "coordinator",
                "coordinator",
            ]

        await eventually(one_hub_reads_the_cloud, "the pool to form again", timeout=90)
        await catch_up(cluster, rollout, history)
    assert violations(history) == []
    watched = [read for client in history.clients for read in client.reads if isinstance(read, Watched)]
    seen = sum(len(each.events) for each in watched)
    print(
        f"{len(history.truth)} changes, {len(watched)} watches, {seen} events, {len(history.store_writes)} store writes"
    )
    assert seen > 3 * len(history.truth)
    assert history.acknowledged
    assert history.store_writes or store == "embedded"


@pytest.mark.long
@pytest.mark.parametrize("outage", OUTAGES)
async def test_no_promise_is_broken_on_slow_links_by_a_cloud_that_answers_and_is_broken(own_cluster, own_site, outage):
    rollout = Rollout(own_cluster.admin, "default", large=1, small=10)
    await rollout.create()
    history, conditions = History(listed(await own_cluster.admin.read(rollout.path))), Conditions()
    hubs, tasks = await own_site.start_pool("ab"), TaskOwner()

    async def each_poller_reads(count, since, *, warned):
        def enough(client):
            return sum(each.began > since and each.warned == warned for each in client.reads) >= count

        await eventually(lambda: all(map(enough, history.clients[::2])), "answers", timeout=2 * NOTICE_SECONDS)

    async def updates_while(waiting):
        done = tasks.spawn(waiting)
        while not (await asyncio.wait([done], timeout=0.5))[0]:
            await rollout.update(1)
        await done

    try:
        tasks.spawn(record_truth(own_cluster.admin, rollout.path, history))
        for hub in hubs:
            hub.link.throttle(512_000)
            hub.link.round_trip = 0.1
            poller, informer = (Client(f"{hub.name} {role}", conditions=conditions) for role in ("poller", "informer"))
            history.clients += [poller, informer]
            tasks.spawn(poll(hub.api, rollout.path, poller, lambda: 0.5))
            tasks.spawn(inform(hub.api, rollout.path, informer))
        await updates_while(each_poller_reads(10, now(), warned=False))
        async with OUTAGES[outage](own_cluster, [hub.link for hub in hubs]):
            with during(conditions.outages):
                await each_poller_reads(3, now() + NOTICE_SECONDS, warned=True)
        await eventually(hubs[0].reaches_cloud, "the cloud to work again")
        await updates_while(each_poller_reads(10, now(), warned=False))
        await catch_up(own_cluster, rollout, history)
    finally:
        await tasks.close()
    assert violations(history) == []
    assert len(history.truth) > 10
