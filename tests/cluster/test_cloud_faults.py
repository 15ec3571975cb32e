"""Faults of the cloud and of the link to it."""

import asyncio
import contextlib
from itertools import pairwise

import pytest
from aiohttp import web

from kubewire.runtime.tasks import TaskOwner, first_of
from kubewire.server.listener import listen
from lab.api import JSON
from lab.processes import eventually, free_port
from lab.rollout import SLICES, SLICES_PATH, Rollout, slices_in
from lab.watchers import Watcher, list_version, watch_from
from tests.support.audience import audience_of, lists_on_the_link
from tests.support.needs import long_cases
from tests.support.objects import small_slice
from tests.support.offline import go_online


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
    # It is not cached, so nothing keeps it open.
    async with Watcher(hub.api, "/apis/node.k8s.io/v1/runtimeclasses?watch=1&resourceVersion=0&new=1") as proxied:
        hub.link.stall()
        await proxied.wait_until_ended()
    assert (await hub.api.get("/version")).status == 503
    await go_online(hub)


async def test_a_link_that_is_slower_than_a_heartbeat_comes_back(site):
    hub = await site.add_hub("a", "--heartbeat-timeout-seconds=1")
    await hub.link.cut()

    async def down():
        await hub.api.get("/version")
        return "cannot be reached" in " ".join((await hub.status())["problems"])

    await eventually(down, "the link to be down")
    hub.link.round_trip = 1.2
    await hub.link.restore()
    await eventually(hub.reaches_cloud, "the link to be up")


async def test_a_slow_link_is_not_taken_for_dead(cluster, site, namespace):
    await Rollout(cluster.admin, namespace, small=390).create()
    hub = await site.add_hub("a", "--heartbeat-interval-seconds=1", "--heartbeat-timeout-seconds=1")
    await hub.api.read("/version")
    hub.link.throttle(256_000)
    assert len((await hub.api.read(slices_in(namespace)))["items"]) == 400
    assert (hub.link.connections, lists_on_the_link(site)) == (1, 1)
    assert "not healthy" not in hub.process.log()


async def test_after_an_outage_past_the_clouds_history_one_hub_lists_for_the_pool(own_cluster, own_site):
    hubs = leader, early, late = await own_site.start_pool("abc")
    slices = slices_in("default")
    await own_cluster.admin.write("POST", slices, small_slice("old"))
    async with contextlib.AsyncExitStack() as stack:
        targets = [watch_from(slices, await list_version(hub.api, slices)) for hub in hubs]
        watchers = [
            await stack.enter_async_context(Watcher(hub.api, to)) for hub, to in zip(hubs, targets, strict=True)
        ]
        for hub in hubs:
            await hub.link.cut()
        await own_cluster.admin.write("DELETE", f"{slices}/old")
        await own_cluster.admin.write("POST", slices, small_slice("new"))
        await own_cluster.restart_apiserver()

        async def role_of(hub, wanted):
            return (await hub.status())["role"] == wanted

        await eventually(lambda: role_of(leader, "follower"), "the leader to step down")
        await early.link.restore()
        await eventually(lambda: role_of(early, "leader"), "the first hub with a link to lead")
        for hub in (leader, late):
            await hub.link.restore()
        for watcher in watchers:
            await watcher.wait_until_ended()
            assert [(each["type"], each["object"]["code"]) for each in watcher.events] == [("ERROR", 410)]
    for hub in hubs:
        assert [each["metadata"]["name"] for each in (await hub.api.read(f"{slices}?resourceVersion=0"))["items"]] == [
            "new"
        ]
    assert [len(hub.cloud_requests("list", "endpointslices")) for hub in hubs] == [1, 1, 0]


@pytest.mark.long
async def test_followers_wait_for_a_leader_that_lists_over_a_slow_link(own_cluster, own_site):
    hubs = await own_site.start_pool("ab", "--coordinator-grace-period=3s", "--heartbeat-failed-retry=1000")
    for hub in hubs:
        await hub.api.read(SLICES_PATH)
    # Stalled, so that the follower's grace period begins only when the leader finds its history gone.
    hubs[0].link.stall()
    await Rollout(own_cluster.admin, "default", large=0, small=400).create()
    await own_cluster.restart_apiserver()
    await hubs[0].link.cut()
    await hubs[0].link.restore()
    hubs[0].link.throttle(128_000)

    async def has_all():
        return len((await hubs[1].api.read(f"{SLICES_PATH}?resourceVersion=0"))["items"]) == 400

    await eventually(has_all, "the follower to have the new state")
    assert [len(hub.cloud_requests("list", "endpointslices")) for hub in hubs] == [2, 0]


@pytest.mark.long
async def test_what_an_apiserver_refuses_while_it_starts_costs_neither_a_mirror_nor_a_permission(own_cluster, own_site):
    hub = await own_site.add_hub("a")
    target = f"{SLICES_PATH}?resourceVersion=0&labelSelector=app"
    await hub.api.read(target)

    async def keep_asking():
        while True:
            await hub.api.get(target)
            await asyncio.sleep(0.01)

    async def restart():
        for _ in range(3):
            await own_cluster.restart_apiserver()
            await hub.reads_from(SLICES, "cloud")

    await first_of(keep_asking(), restart())
    await hub.link.cut()
    assert (await hub.api.get(target)).status == 200
    assert "may not list" not in hub.process.log()


async def test_a_balancer_with_no_apiserver_behind_it_is_left_whenever_another_answers(cluster, site):
    async def unavailable(_):
        return web.Response(status=503)

    tls, port, working = cluster.server_tls(), free_port(), await site.link()
    await working.cut()
    async with listen(unavailable, "127.0.0.1", port, flag="--port", tls=tls):
        hub = await site.add_hub(
            "a", "--server-addr", f"https://127.0.0.1:{port},{working.url}", "--heartbeat-interval-seconds=1"
        )
        await eventually(lambda: "HTTP 503" in hub.process.log(), "the link to be down")
        await working.restore()
        await eventually(lambda: "the link is healthy" in hub.process.log(), "the other server to be found")


@pytest.mark.long
async def test_a_restored_cluster_is_a_new_epoch_and_the_pool_converges_on_it(own_cluster, own_site):
    slices = slices_in("default")
    await own_cluster.admin.write("POST", slices, small_slice("kept"))
    backup = await own_cluster.etcd.snapshot()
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


@pytest.mark.parametrize("changed", [*long_cases(False), True], ids=["nothing changed", "a little changed"])
async def test_after_an_apiserver_restart_the_pool_fetches_only_what_differs(own_cluster, own_site, changed):
    rollout = Rollout(own_cluster.admin, await own_cluster.create_namespace("rollout"))
    await rollout.create()
    hubs = await own_site.start_pool("abc")
    async with contextlib.AsyncExitStack() as stack:
        watchers = []
        for hub in hubs:
            target = watch_from(SLICES_PATH, await list_version(hub.api, SLICES_PATH))
            watchers.append(await stack.enter_async_context(Watcher(hub.api, target)))
        one_list = await hubs[0].management.metric("yurthub_link_bytes_total", resource=SLICES, source="cloud")
        before = own_site.link_bytes
        for hub in hubs:
            await hub.link.cut()
        if changed:
            await rollout.update(2)
            await own_cluster.admin.write("DELETE", f"{rollout.path}/svc-0500")
            await own_cluster.admin.write("POST", slices_in("default"), small_slice("new"))
        await own_cluster.create_namespace("moves-the-version-on")
        await own_cluster.restart_apiserver()
        for hub in hubs:
            await hub.link.restore()
        for watcher in watchers:
            await watcher.wait_until_ended()
            assert [each["object"]["code"] for each in watcher.events] == [410]
    truth = (await own_cluster.admin.read(SLICES_PATH))["items"]
    for hub in hubs:
        assert (await hub.api.read(f"{SLICES_PATH}?resourceVersion=0"))["items"] == truth
    assert one_list > 450_000
    assert own_site.link_bytes - before <= one_list / (4 if changed else 5)


@pytest.mark.long
async def test_a_leader_that_steps_down_as_the_link_returns_leaves_the_list_to_its_successor(own_cluster, own_site):
    await Rollout(own_cluster.admin, await own_cluster.create_namespace("rollout")).create()
    await own_site.issue_certificates("a", "b")
    await own_site.start_coordinator()
    # Its link will work again before its deadline, but will not count as up by then.
    slow_to_trust = ("--heartbeat-healthy-threshold=100", "--leader-elect-renew-deadline=40s")
    first = await own_site.add_hub("a", *slow_to_trust, "--leader-elect-lease-duration=45s", pooled=True)
    await own_site.leader()
    second = await own_site.add_hub("b", pooled=True)

    async def fetched():
        return await first.management.metric("yurthub_link_bytes_total", resource=SLICES, source="cloud")

    async with Watcher(second.api, watch_from(SLICES_PATH, await list_version(second.api, SLICES_PATH))) as watcher:
        one_list = await fetched()
        for hub in (first, second):
            await hub.link.cut()
        await eventually(lambda: "the link is not healthy" in first.process.log(), "the leader to notice")
        await own_cluster.create_namespace("moves-the-version-on")
        await own_cluster.restart_apiserver()
        await first.link.restore()
        await eventually(lambda: "no longer has our version" in first.process.log(), "the leader to need a list")
        await eventually(lambda: "no longer leading" in first.process.log(), "the leader to step down", timeout=90)
        await second.link.restore()
        await watcher.wait_until_ended()
    assert await own_site.leader() is second
    assert await fetched() - one_list < one_list / 100


@pytest.mark.long
async def test_a_version_from_before_a_restore_gets_410_and_a_rebuilt_cluster_is_seen_too(own_cluster, own_site):
    slices = slices_in("default")
    await Rollout(own_cluster.admin, "default", large=0, small=200).create()
    hub = await own_site.add_hub("a")
    old = await list_version(hub.api, slices)
    await hub.link.cut()
    await own_cluster.rebuild()
    await own_cluster.admin.write("POST", slices, small_slice("new"))
    await hub.link.restore()

    async def names():
        return [
            each["metadata"]["name"]
            for each in (await hub.api.get(f"{slices}?resourceVersion=0")).json.get("items", [])
        ]

    async def converged():
        return await names() == ["new"]

    await eventually(converged, "the new cluster's state")
    await eventually(hub.reaches_cloud, "the link to be healthy")
    await hub.reads_from(SLICES, "cloud")
    # This client was between two watches just then.
    async with Watcher(hub.api, watch_from(slices, old)) as late:
        await late.wait_until_ended()
    assert [each["object"]["code"] for each in late.events] == [410]
    assert (await hub.api.get(f"{slices}?resourceVersion={old}")).status == 410

    # Rebuilt again, and this time already past the mirror's version: only its UID gives it away.
    await hub.link.cut()
    await own_cluster.rebuild()
    await Rollout(own_cluster.admin, "default", large=0, small=300).create()
    await hub.link.restore()

    async def converged_again():
        return len(await names()) == 300

    await eventually(converged_again, "the third cluster's state")
    assert "new" not in await names()


async def test_a_429_is_retried_no_sooner_than_the_apiserver_asks(cluster, site, namespace):
    hub = await site.add_hub("a")
    flow = "/apis/flowcontrol.apiserver.k8s.io/v1"
    limited = {"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}}
    level = {"metadata": {"name": site.pool}, "spec": {"type": "Limited", "limited": limited}}
    reads = {"verbs": ["list", "watch"], "apiGroups": ["discovery.k8s.io"], "resources": ["*"], "clusterScope": True}
    reviews = reads | {"verbs": ["create"], "apiGroups": ["authentication.k8s.io"]}
    rule = {
        "subjects": [{"kind": "User", "user": {"name": f"system:node:{hub.name}"}}],
        "resourceRules": [reads, reviews],
    }
    spec = {"priorityLevelConfiguration": {"name": site.pool}, "matchingPrecedence": 2, "rules": [rule]}
    await cluster.admin.write("POST", f"{flow}/prioritylevelconfigurations", level)
    await cluster.admin.write("POST", f"{flow}/flowschemas", {"metadata": {"name": site.pool}, "spec": spec})

    async def endless():
        yield b"{"
        await asyncio.Future()

    # Even this level has one seat, which a request whose body never ends keeps taken.
    node, occupying = cluster.client(hub.identity), TaskOwner()

    async def refused():
        occupying.spawn(
            node.call("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", endless(), {"Content-Type": JSON})
        )
        reply = await hub.api.get(f"{SLICES_PATH}?pretty=true")
        return reply.status == 429 and int(reply.headers["Retry-After"])

    wait = await eventually(refused, "the apiserver to refuse this node")
    assert (await hub.api.get(SLICES_PATH)).status == 429

    def attempts():
        return [each.at for each in hub.cloud_requests("list", "endpointslices") if each.agent.startswith("yurthub")]

    await eventually(lambda: len(attempts()) >= 3, "the hub to try again")
    # A lower bound, by the apiserver's own clock: a slow machine cannot fail it.
    assert min(later - earlier for earlier, later in pairwise(attempts())) >= wait - 0.01
    await occupying.close()
    await cluster.admin.write("DELETE", f"{flow}/flowschemas/{site.pool}")
    await hub.reads_from(SLICES, "cloud")


async def test_an_apiserver_that_falls_behind_is_left_for_one_that_has_not(cluster, site, namespace):
    to_etcd, port = await site.link(cluster.etcd.ports[0]), free_port()
    lagging = await cluster.start_apiserver(port, etcd_url=f"http://127.0.0.1:{to_etcd.port}")
    try:
        first, second = await site.link(port), await site.link()
        hub = await site.add_hub("a", "--server-addr", f"{first.url},{second.url}", "--heartbeat-interval-seconds=1")
        await hub.api.read(SLICES_PATH)
        async with audience_of(cluster, namespace, [hub]) as audience:
            assert second.bytes == 0
            to_etcd.stall()
            await audience.sees_updates()
        assert ((await hub.status())["cloud"]["server"], lists_on_the_link(site)) == (second.url, 1)
    finally:
        await lagging.kill()


@pytest.mark.long
async def test_an_outage_on_a_silent_link_logs_each_state_once(site):
    hub = await site.add_hub("a", "--heartbeat-interval-seconds=1", "--heartbeat-timeout-seconds=1")
    await hub.api.read("/api/v1/services?resourceVersion=0")
    before, dials = len(hub.process.log()), hub.link.connections
    hub.link.stall()
    await eventually(lambda: hub.link.connections > dials + 8, "the hub to have retried often", timeout=200)
    lines = [line.partition(" ")[2] for line in hub.process.log()[before:].splitlines()]
    assert 1 < len(lines) == len(set(lines))
