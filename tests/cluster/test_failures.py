"""Sharing is an optimisation: when a part of it fails, clients keep their watches and miss nothing."""

import asyncio
import shutil
import signal
import sys

import pytest

from lab.api import JSON, PROTOBUF
from lab.processes import eventually
from lab.rollout import SLICES, SLICES_PATH, slices_in
from lab.watchers import Watcher, list_version, watch_from
from tests.support.audience import QUICK, audience_of, lists_on_the_link
from tests.support.needs import long_cases
from tests.support.objects import small_slice


@pytest.mark.parametrize("data", ["lost", *long_cases("kept", "damaged")])
async def test_reads_continue_from_the_cloud_when_the_coordinator_is_killed(cluster, site, namespace, data):
    hubs = await site.start_pool("abc")
    async with audience_of(cluster, namespace, hubs) as audience:
        await site.coordinator.kill()
        await audience.sees_updates()
        truth = (await cluster.admin.read(SLICES_PATH))["items"]
        for hub in hubs:
            await hub.reads_from(SLICES, "cloud")
            assert (await hub.api.read(SLICES_PATH))["items"] == truth
        assert (await hubs[1].command("health")).code == 1

        if data != "kept":
            shutil.rmtree(site.folder / "coordinator")
        if data == "damaged":
            (site.folder / "coordinator").mkdir()
            (site.folder / "coordinator" / "store.db").write_bytes(b"not a database" * 1000)
        await site.start_coordinator()
        leader = await site.leader()
        for hub in hubs:
            await hub.reads_from(SLICES, "cloud" if hub is leader else "coordinator")
        await audience.sees_updates()
    assert lists_on_the_link(site) == 1


async def test_a_coordinator_that_falls_silent_is_left(cluster, site, namespace):
    hubs = await site.start_pool("ab", *QUICK)
    async with audience_of(cluster, namespace, hubs) as audience:
        site.coordinator.send_signal(signal.SIGSTOP)
        await audience.sees_updates()
        site.coordinator.send_signal(signal.SIGCONT)
        leader = await site.leader()
        await next(hub for hub in hubs if hub is not leader).reads_from(SLICES, "coordinator")
        await audience.sees_updates()
    assert lists_on_the_link(site) == 1


@pytest.mark.parametrize(
    "how", [signal.SIGKILL, *long_cases(signal.SIGSEGV, signal.SIGTERM, signal.SIGSTOP)], ids=lambda how: how.name
)
async def test_a_new_leader_takes_over_without_a_list_or_a_lost_event(cluster, site, namespace, how):
    # Only a frozen leader's lease has to run out.
    timings = QUICK if how == signal.SIGSTOP else ["--leader-elect-lease-duration=1h"]
    leader, *followers = await site.start_pool("abc", *timings)
    async with audience_of(cluster, namespace, followers) as audience:
        leader.process.send_signal(how)
        await audience.sees_updates()
        leader.process.send_signal(signal.SIGCONT)
        assert await site.leader() is not leader
        await audience.sees_updates()
    assert lists_on_the_link(site) == 1
    assert sum(bool(hub.cloud_requests("watch", "endpointslices")) for hub in followers) == 1


async def test_a_leader_that_loses_the_cloud_steps_down(cluster, site, namespace):
    leader, follower = await site.start_pool("ab", "--leader-elect-lease-duration=1h", "--heartbeat-interval-seconds=1")
    async with audience_of(cluster, namespace, [leader, follower]) as audience:
        await leader.link.cut()
        # Its own clients are then fed by the pool.
        await audience.sees_updates()
        assert await site.leader() is follower
    assert lists_on_the_link(site) == 1


async def test_with_no_leader_a_hub_reads_from_the_cloud_after_the_grace_period(cluster, site, namespace):
    await site.issue_certificates("a", "b")
    await site.start_coordinator()
    leader = await site.add_hub("a", pooled=True)
    follower = await site.add_hub("b", "--leader-elect=false", "--coordinator-grace-period=2s", pooled=True)
    await site.leader()
    async with audience_of(cluster, namespace, [follower]) as audience:
        await leader.process.stop()
        await audience.sees_updates()
        await follower.reads_from(SLICES, "cloud")
        assert (await follower.status())["leader"] is None
        await leader.start()
        await follower.reads_from(SLICES, "coordinator")
        await audience.sees_updates()
    assert lists_on_the_link(site) == 1


@pytest.mark.parametrize("coordinator", ["absent", "leaderless"])
async def test_a_hub_that_starts_without_a_working_pool_serves_from_the_cloud(site, coordinator):
    hub = await site.add_hub("a", "--leader-elect=false", *QUICK, pooled=True)
    if coordinator == "leaderless":
        await site.start_coordinator()
        await eventually(lambda: "joined the pool" in hub.process.log(), "the hub to join")
    assert (await hub.api.read("/api/v1/services"))["items"]
    await hub.reads_from("/v1/services", "cloud")


OLDER_RELEASE = """
from kubewire.codec import schema
schema.MESSAGES["Endpoint"] = schema.MESSAGES["Endpoint"].replace(", 7 zone? string", "")
import {package}.__main__
"""


@pytest.mark.parametrize("older", ["coordinator", *long_cases("leader", "follower")])
async def test_a_field_that_one_program_does_not_know_is_never_dropped(cluster, site, namespace, older):
    def program(role, package):
        return [sys.executable, "-c", OLDER_RELEASE.format(package=package)] if role == older else []

    site.coordinator.command[:1] = program("coordinator", "coordinator") or site.coordinator.command[:1]
    await site.issue_certificates("a", "b")
    await site.start_coordinator()
    await site.add_hub("a", pooled=True, program=program("leader", "yurthub"))
    follower = await site.add_hub(
        "b", "--leader-elect=false", *site.hub_flags, pooled=True, program=program("follower", "yurthub")
    )
    await site.leader()
    slices = slices_in(namespace)
    async with Watcher(follower.api, watch_from(slices, await list_version(follower.api, slices))) as watcher:
        zoned = small_slice("zoned") | {"endpoints": [{"addresses": ["10.0.0.1"], "zone": "north"}]}
        await cluster.admin.write("POST", slices, zoned)
        await watcher.wait_until_ended()
    assert [each["type"] for each in watcher.events] == ["ERROR"]
    await follower.reads_from(SLICES, "coordinator")
    reply = await follower.api.get(f"{slices}?resourceVersion=0", {"Accept": f"{PROTOBUF},{JSON}"})
    assert reply.json["items"] == (await cluster.admin.read(slices))["items"]
    only_protobuf = await follower.api.get(f"{slices}?resourceVersion=0", {"Accept": PROTOBUF})
    assert b"north" in only_protobuf.body


def elections(site):
    return sum(hub.process.log().count("event='leading the pool'") for hub in site.hubs)


def follower_watches(hubs):
    return [each for hub in hubs for each in hub.cloud_requests("watch", "endpointslices")]


async def test_a_cut_shorter_than_the_grace_period_sends_no_follower_to_the_cloud(cluster, site, namespace):
    await site.issue_certificates("a", "b", "c")
    await site.start_coordinator()
    leader = await site.add_hub("a", pooled=True)
    followers = [await site.add_hub(name, "--leader-elect=false", pooled=True) for name in "bc"]
    await site.leader()
    async with audience_of(cluster, namespace, followers) as audience:
        await leader.link.cut()
        await audience.update()

        async def leaderless():
            return (await followers[0].status())["leader"] is None

        await eventually(leaderless, "the leader to step down")
        status = await followers[0].status()
        assert "--leader-elect=false" in status["reason"]
        assert "no leader is feeding the pool; waiting" in status["resources"][SLICES]["reason"]
        await leader.link.restore()
        await audience.sees_updates()
    assert (follower_watches(followers), lists_on_the_link(site)) == ([], 1)


async def test_a_flapping_site_link_causes_no_election_and_no_storm(cluster, site, namespace):
    leader, *followers = await site.start_pool("abc")

    async def noticed():
        return not await leader.reaches_cloud()

    async with audience_of(cluster, namespace, followers) as audience:
        for _ in range(4):
            for hub in site.hubs:
                await hub.link.cut()
            await eventually(noticed, "the leader to notice")
            for hub in site.hubs:
                await hub.link.restore()
            await audience.sees_updates()
            await eventually(leader.reaches_cloud, "the leader's link to be healthy")
    assert (elections(site), follower_watches(followers), lists_on_the_link(site)) == (1, [], 1)


async def test_a_paused_leader_that_wakes_after_its_successor_changes_nothing(cluster, site, namespace):
    leader, follower = await site.start_pool("ab")
    coordinator = site.coordinator_client()

    async def held():
        view = await coordinator.read("/pool/v1/view")
        head = view["heads"][SLICES]
        return view["leader"], head["generation"], head["writer"], (await coordinator.read(SLICES_PATH))["items"]

    async with audience_of(cluster, namespace, [follower]) as audience:
        await leader.api.read(SLICES_PATH)  # so that it keeps its mirror when it no longer leads
        # These events wait in its socket, so it wakes with something to write.
        leader.process.send_signal(signal.SIGSTOP)
        await audience.sees_updates()
        latest = (await cluster.admin.read(SLICES_PATH))["items"]

        async def published():
            return (await held())[3] == latest

        await eventually(published, "the successor to have written everything")
        before = await held()
        leader.process.send_signal(signal.SIGCONT)
        await leader.reads_from(SLICES, "coordinator")
        assert await held() == before
        assert before[0]["node"] == follower.name
        await audience.sees_updates()


@pytest.mark.long
async def test_two_coordinators_on_etcd_outlast_the_loss_of_one_and_of_a_member(cluster, site, namespace):
    await site.issue_certificates("a", "b", "c")
    coordinators, etcd = await site.start_coordinators_on_etcd(2, members=3)
    hubs = [await site.add_hub(name, pooled=True) for name in "ab"]
    # This one prefers the other coordinator, so the two serve the pool together.
    site.coordinator_url = ",".join(reversed(site.coordinator_url.split(",")))
    hubs.append(await site.add_hub("c", pooled=True))
    leader = await site.leader()
    async with audience_of(cluster, namespace, hubs) as audience:
        await asyncio.gather(audience.update(100), coordinators[0].kill(), etcd.members[0].kill())
        await audience.sees_updates()
        assert await site.leader() is leader
        assert follower_watches([hub for hub in hubs if hub is not leader]) == []

        # With no quorum the coordinator says that it has failed, and the hubs go to the cloud.
        await etcd.members[1].kill()
        await audience.sees_updates()
        await etcd.restore(None)
        leader = await site.leader()
        for hub in hubs:
            await hub.reads_from(SLICES, "cloud" if hub is leader else "coordinator")
        await audience.sees_updates()
    assert lists_on_the_link(site) == 1


@pytest.mark.long
async def test_a_rebuilt_coordinator_is_refilled_by_the_one_hub_that_has_the_resource(cluster, site, namespace):
    *_, reader = await site.start_pool("abc")
    async with audience_of(cluster, namespace, [reader]) as audience:
        await site.coordinator.kill()
        await reader.reads_from(SLICES, "cloud")
        shutil.rmtree(site.folder / "coordinator")
        await site.start_coordinator()
        assert await site.leader() is reader
        await audience.sees_updates()
        assert (await site.coordinator_client().read(SLICES_PATH))["items"] == (await cluster.admin.read(SLICES_PATH))[
            "items"
        ]
    assert lists_on_the_link(site) == 1
