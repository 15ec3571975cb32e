"""Sharing is an optimisation: when a part of it fails, clients keep their watches and miss nothing."""

import contextlib
import shutil
import signal
import sys

import pytest

from lab.api import JSON, PROTOBUF
from lab.processes import eventually
from lab.rollout import SLICES, SLICES_PATH, Rollout, slices_in
from lab.watchers import Watcher, list_version, watch_from
from tests.support.objects import small_slice

QUICK = ("--leader-elect-lease-duration=4s", "--leader-elect-renew-deadline=3s", "--leader-elect-retry-period=500ms")


class Audience:
    """A watch on each hub, and one on the apiserver to hold them to."""

    def __init__(self, rollout, truth, watchers):
        self.rollout, self.truth, self.watchers = rollout, truth, watchers
        self.expected = 0

    async def update(self, count=20):
        await self.rollout.update(count)
        self.expected += count

    async def sees_updates(self):
        await self.update()
        for watcher in (self.truth, *self.watchers):
            await watcher.wait_for(self.expected)
        assert all(watcher.digests == self.truth.digests and not watcher.ended for watcher in self.watchers)


@contextlib.asynccontextmanager
async def audience_of(cluster, namespace, hubs):
    rollout = Rollout(cluster.admin, namespace, large=2, small=5)
    await rollout.create()
    versions = [int(await list_version(hub.api, SLICES_PATH)) for hub in hubs]
    target = watch_from(rollout.path, max(versions))
    async with contextlib.AsyncExitStack() as stack:
        apis = (cluster.admin, *(hub.api for hub in hubs))
        truth, *watchers = [await stack.enter_async_context(Watcher(api, target, keep=False)) for api in apis]
        audience = Audience(rollout, truth, watchers)
        await audience.sees_updates()
        yield audience


def lists_on_the_link(site):
    return sum(len(hub.cloud_requests("list", "endpointslices")) for hub in site.hubs)


@pytest.mark.parametrize("data", ["kept", "lost", "damaged"])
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


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
async def test_a_new_leader_takes_over_without_a_list_or_a_lost_event(cluster, site, namespace, how):
    # With a lease of an hour, only a handover can pass the test for SIGTERM.
    timings = ["--leader-elect-lease-duration=1h"] if how == signal.SIGTERM else QUICK
    leader, *followers = await site.start_pool("abc", *timings)
    async with audience_of(cluster, namespace, followers) as audience:
        leader.process.send_signal(how)
        await audience.sees_updates()
        leader.process.send_signal(signal.SIGCONT)
        assert await site.leader() is not leader
        await audience.sees_updates()
    assert lists_on_the_link(site) == 1
    assert sum(len(hub.cloud_requests("watch", "endpointslices")) for hub in followers) == 1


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


async def test_a_cut_link_leaves_watches_open_and_they_go_on_without_a_gap(cluster, site, namespace):
    hub = await site.add_hub("a", "--heartbeat-interval-seconds=1")
    await hub.api.read(slices_in(namespace))
    async with audience_of(cluster, namespace, [hub]) as audience:
        await hub.link.cut()
        await audience.update()
        await eventually(lambda: "the link is not healthy" in hub.process.log(), "the hub to notice")
        assert (await hub.command("health")).code == 1

        table = {"Accept": f"{JSON};as=Table;v=v1;g=meta.k8s.io,{JSON}"}
        plain = await hub.api.get(slices_in(namespace), table)
        assert (plain.json["kind"], "out of date" in plain.headers["Warning"]) == ("EndpointSliceList", True)
        never_seen = await hub.api.get("/api/v1/services?resourceVersion=0")
        write = await hub.api.call("POST", slices_in(namespace), small_slice("one"))
        for refused in (never_seen, write):
            assert (refused.status, refused.json["kind"]) == (503, "Status")
            assert "the cloud cannot be reached" in refused.json["message"]
        assert (await hub.api.get(f"{slices_in(namespace)}?limit=many")).status == 400

        await hub.link.restore()
        await audience.sees_updates()
    assert lists_on_the_link(site) == 1


async def test_a_silent_link_is_noticed_and_no_request_hangs_on_it(site):
    hub = await site.add_hub("a", "--heartbeat-interval-seconds=1", "--heartbeat-timeout-seconds=1")
    async with Watcher(hub.api, "/apis/node.k8s.io/v1/runtimeclasses?watch=1&resourceVersion=0") as proxied:
        hub.link.stall()
        await proxied.wait_until_ended()
    assert (await hub.api.get("/version")).status == 503
    await hub.link.restore()

    async def answers():
        return (await hub.api.get("/version")).status == 200

    await eventually(answers, "the link to be used again")


async def test_a_slow_link_is_not_taken_for_dead(cluster, site, namespace):
    await Rollout(cluster.admin, namespace, small=390).create()
    hub = await site.add_hub("a", "--heartbeat-interval-seconds=1", "--heartbeat-timeout-seconds=1")
    await hub.api.read("/version")
    hub.link.throttle(256_000)
    assert len((await hub.api.read(slices_in(namespace)))["items"]) == 400
    assert (hub.link.connections, lists_on_the_link(site)) == (1, 1)
    assert "not healthy" not in hub.process.log()


async def test_when_the_clouds_history_is_gone_watchers_get_410_and_list_again_locally(own_cluster, own_site):
    leader, follower = await own_site.start_pool("ab", "--coordinator-grace-period=1h", "--heartbeat-failed-retry=1000")
    slices = slices_in("default")
    await own_cluster.admin.write("POST", slices, small_slice("old"))
    async with Watcher(follower.api, watch_from(slices, await list_version(follower.api, slices))) as watcher:
        await leader.link.cut()
        await own_cluster.admin.write("DELETE", f"{slices}/old")
        await own_cluster.admin.write("POST", slices, small_slice("new"))
        await own_cluster.restart_apiserver()
        await leader.link.restore()
        await watcher.wait_until_ended()
    assert [(each["type"], each["object"]["code"]) for each in watcher.events] == [("ERROR", 410)]
    assert [each["metadata"]["name"] for each in (await follower.api.read(f"{slices}?resourceVersion=0"))["items"]] == [
        "new"
    ]
    assert not follower.cloud_requests("list", "endpointslices")


async def test_a_restored_cluster_is_a_new_epoch_and_the_pool_converges_on_it(own_cluster, own_site):
    slices = slices_in("default")
    await own_cluster.admin.write("POST", slices, small_slice("kept"))
    backup = await own_cluster.back_up()
    rollout = Rollout(own_cluster.admin, "default", large=1, small=200)
    await rollout.create()
    hubs = await own_site.start_pool("ab")
    async with Watcher(hubs[1].api, watch_from(slices, await list_version(hubs[1].api, slices))) as watcher:
        await own_cluster.restore(backup)
        await watcher.wait_until_ended()
    assert watcher.events[-1]["object"]["code"] == 410

    async def converged():
        listed = [(await hub.api.get(f"{slices}?resourceVersion=0")).json.get("items", []) for hub in hubs]
        return [[each["metadata"]["name"] for each in items] for items in listed] == [["kept"], ["kept"]]

    await eventually(converged, "both hubs to show the restored state")


OLDER_RELEASE = """
import sys
from kubewire import schema
schema.MESSAGES["Endpoint"] = schema.MESSAGES["Endpoint"].replace(", 7 zone? string", "")
from {package}.cli import main
sys.exit(main())
"""


@pytest.mark.parametrize("older", ["leader", "coordinator", "follower"])
async def test_a_field_that_one_program_does_not_know_is_never_dropped(cluster, site, namespace, older):
    def program(role, package):
        return [sys.executable, "-c", OLDER_RELEASE.format(package=package)] if role == older else []

    site.coordinator.command[:1] = program("coordinator", "coordinator") or site.coordinator.command[:1]
    await site.issue_certificates("a", "b")
    await site.start_coordinator()
    await site.add_hub("a", pooled=True, program=program("leader", "yurthub"))
    follower = await site.add_hub("b", "--leader-elect=false", pooled=True, program=program("follower", "yurthub"))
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
