"""Real coordinators keep a real etcd for the site's Leases, with no cloud."""

import asyncio
import shutil
import signal

import pytest

from coordinator.server.leases.local_etcd import LocalEtcd
from coordinator.server.store import Put, StoreError
from kubewire.errors import ApiError, suppress_codes
from kubewire.runtime.files import stamp
from lab import clocks
from lab.processes import eventually
from lab.site_etcd import HOSTS, start_etcd_pods
from poolapi.client import PoolClient
from poolapi.identity import PoolCredential
from poolapi.site_leases import LeaseWrite
from tests.support.needs import etcd_binary, need
from yurthub.site.leases.client import LeaseStoreClient


class Writer:
    """Counts up in one key, as a hub would."""

    def __init__(self, site):
        credential = PoolCredential.load(site.pki / "nodes" / site.node_name("a"))
        self.servers = [PoolClient(url, credential) for url in site.coordinator_url.split(",")]
        for each in self.servers:
            site.on_close(each.close)
        self.client = LeaseStoreClient(lambda: self.servers, str)

    async def read(self):
        update = await self.client.read("", 0)
        return update.store, next(iter(update.records), None)

    async def count(self):
        """Returns the store's id and the new number, once a write has been acknowledged."""

        async def written():
            with suppress_codes(ApiError, 409, 503):
                store, held = await self.read()
                number = int(held.body) + 1 if held else 1
                await self.client.write(LeaseWrite(store, "a/b", held.version if held else 0, str(number)))
                return store, number
            return None

        return await eventually(written, "a write", 90)

    async def refusal(self):
        with pytest.raises(ApiError) as refused:
            await self.read()
        assert refused.value.code == 503
        return refused.value.message


async def start(site, count):
    pods = await start_etcd_pods(site, etcd_binary("etcd-3.5"), count, "a")
    return pods, Writer(site)


async def says(pod, text):
    async def so():
        return text in await pod.reason()

    await eventually(so, f"{pod.host} to say {text!r}", 90)


@pytest.mark.long
async def test_three_outlast_the_loss_of_any_one_and_take_back_one_that_was_wiped(site):
    pods, writer = await start(site, 3)
    store, number = await writer.count()
    for pod in pods.pods:
        await pod.power_off()
        found, later = await writer.count()
        assert (found, later > number) == (store, True)
        number = later
        if pod is pods.pods[0]:  # the one that founded the cluster, and would again
            pod.wipe()
        await pod.power_on()
        await pods.settled(3)


@pytest.mark.long
async def test_a_wiped_majority_waits_for_the_survivor_and_then_begins_a_new_store(site):
    pods, writer = await start(site, 3)
    first, second, survivor = pods.pods
    store, _ = await writer.count()
    await asyncio.gather(*(each.power_off() for each in pods.pods))
    for pod in (first, second):
        pod.wipe()
        await pod.power_on()
    await says(first, f"no answer from {survivor.host}")
    assert f"no answer from {survivor.host}" in await writer.refusal()

    await survivor.power_on()
    found, number = await writer.count()
    assert (found != store, number) == (True, 1)
    with pytest.raises(ApiError, match="an earlier holder may act"):
        await writer.client.write(LeaseWrite(found, "a/c", 0, "x", 3600))
    with pytest.raises(ApiError, match="has been replaced"):
        await writer.client.write(LeaseWrite(store, "a/c", 0, "x"))
    await pods.settled(3)


@pytest.mark.long
async def test_etcd_cannot_start_as_its_old_self_without_its_data(site):
    pods, writer = await start(site, 3)
    store, _ = await writer.count()
    pod = pods.pods[0]
    await pod.power_off()
    shutil.rmtree(pod.data / "etcd" / "data")
    await pod.etcd.start(wait=False)
    await eventually(lambda: not pod.etcd.running, "etcd to give up")
    assert "couldn't find local name" in pod.etcd.log()
    await pod.power_on()
    await pods.settled(3)

    shutil.rmtree(pods.pods[1].data / "etcd")  # and under one that runs
    await eventually(lambda: "its etcd's files are gone" in pods.pods[1].coordinator.log(), "the loss to be noticed")
    await pods.settled(3)
    assert await writer.count() == (store, 2)


@pytest.mark.long
async def test_a_pool_grows_is_rolled_and_loses_a_node_for_good_with_one_store(site):
    pods, writer = await start(site, 1)
    store, _ = await writer.count()
    for replicas, voters in ((2, 1), (3, 3)):
        pods.replicas = replicas
        await pods.add(HOSTS[replicas - 1])
        await pods.settled(voters)
    for pod in list(pods.pods):
        await pods.delete(pod)
        await pods.add(pod.host)
        await pods.settled(3)
    dead = pods.pods[0]
    await dead.power_off()
    pods.evict(dead)
    await pods.add(HOSTS[3])
    await pods.settled(3)
    await pods.pods[1].power_off()
    assert await writer.count() == (store, 2)

    # The replaced one learns from the others that it is out.
    await dead.power_on()
    await says(dead, "this pod is being deleted")
    assert not dead.etcd.running


@pytest.mark.long
async def test_a_pool_of_two_outlasts_only_the_node_that_has_no_vote(site):
    pods, writer = await start(site, 2)
    voter, spare = pods.pods
    store, _ = await writer.count()
    await spare.power_off()
    assert await writer.count() == (store, 2)
    await voter.power_off()
    await spare.power_on()
    await says(spare, f"no answer from {voter.host}")
    assert f"no answer from {voter.host}" in await writer.refusal()

    await pods.delete(voter)  # as when its Node is deleted
    found, number = await writer.count()
    assert (found != store, number) == (True, 1)


@pytest.mark.long
async def test_a_pool_of_two_keeps_its_store_while_both_pods_are_replaced(site):
    pods, writer = await start(site, 2)
    store, _ = await writer.count()
    for number, pod in enumerate(list(pods.pods), 2):
        pods.evict(pod)
        await pods.delete(pod)
        assert await writer.count() == (store, number)
        await pods.add(pod.host)
        await pods.settled(1)


@pytest.mark.long
async def test_a_pool_that_shrinks_to_two_keeps_its_store_with_one_voter(site):
    pods, writer = await start(site, 3)
    store, _ = await writer.count()
    pods.replicas = 2
    await pods.delete(pods.pods[0])
    await pods.settled(1)
    assert await writer.count() == (store, 2)


@pytest.mark.long
async def test_coordinators_whose_clocks_are_decades_apart_rejoin_and_serve(site):
    need(clocks.library(), "libfaketime")
    pods, writer = await start(site, 3)
    store, _ = await writer.count()
    behind, ahead, right = pods.pods
    for pod, clock in ((behind, clocks.in_1970()), (ahead, clocks.a_month_ahead())):
        await pod.power_off()
        pod.wipe()
        pod.coordinator.env = clock
        await pod.power_on()
        await pods.settled(3)
    await right.power_off()
    assert await writer.count() == (store, 2)


@pytest.mark.long
async def test_an_etcd_that_was_filled_takes_writes_again(site):
    pods, writer = await start(site, 2)
    store, _ = await writer.count()
    voter = pods.pods[0]
    # With its coordinator running, etcd would be made smaller before it is full.
    voter.coordinator.send_signal(signal.SIGSTOP)
    own = LocalEtcd(voter.data / "etcd", voter.host, pods.etcd_port)
    await own.open()
    direct = own.open_store()
    for closing in (own.close, direct.close):
        site.on_close(closing)

    async def fill():
        while True:
            await direct.transact([], [Put("/ballast", b"x" * 2**20)])

    # A new member is then sent a snapshot. From a short log it would get all of the ballast again.
    for _ in range(130):
        await asyncio.gather(*(direct.transact([], [Put("/ballast", b"")]) for _ in range(50)))
    with pytest.raises(StoreError, match="space exceeded"):
        await fill()
    voter.coordinator.send_signal(signal.SIGCONT)
    assert await writer.count() == (store, 2)

    async def are_small():
        sizes = [stamp(each.data / "etcd/data/member/snap/db") for each in pods.pods]
        return all(each and each[2] < 2**26 for each in sizes)

    await eventually(are_small, "the learner to begin again too")
    await pods.settled(1)
    assert await writer.count() == (store, 3)
