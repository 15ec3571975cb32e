"""Nodes are pool-scope by default, and a read of a small part of a resource starts no mirror."""

import asyncio
import time
from functools import partial

import pytest

from kubewire.runtime.tasks import TaskOwner
from lab.api import JSON, PROTOBUF
from lab.gateway import start_gateway
from lab.many_sites import NODES, add_node, report
from lab.processes import eventually
from lab.rollout import SLICES, SLICES_PATH, Rollout, slices_in
from lab.simulated_hubs import STRATEGIC_MERGE
from lab.watchers import Watcher, list_version, watch_from
from tests.robustness.history import Client, History
from tests.robustness.promises import violations
from tests.robustness.recorders import inform, list_once, listed, poll, record_truth
from tests.support.accounts import grant, make_account
from tests.support.audience import QUICK
from tests.support.objects import small_slice
from tests.support.offline import KUBELET, go_online, names, reboot_offline

SHARED = "/v1/nodes"
READ_NODES = {"apiGroups": [""], "resources": ["nodes"], "verbs": ["list", "watch", "get"]}


@pytest.fixture
async def nodes(cluster, default_site):
    made = [default_site.node_name(each) for each in "abcdef"]
    for name in made:
        await add_node(cluster.admin, name, default_site.pool)
    yield made
    for name in made:
        await cluster.admin.write("DELETE", f"{NODES}/{name}")


@pytest.fixture
async def flannel(cluster, namespace):
    return (await make_account(cluster, namespace, "flannel", READ_NODES)).headers


async def allow(cluster, *nodes):
    for name in nodes:
        await grant(cluster, f"system:node:{name}", READ_NODES)


async def answered_by_mirror(hub):
    return await hub.management.metric("yurthub_requests_total", answered_by="mirror")


async def test_a_pool_reads_nodes_once_and_kubelet_its_own_from_the_cloud(cluster, default_site, nodes, flannel):
    await allow(cluster, *nodes[:2])
    route = await (await start_gateway(default_site)).add_route()
    leader, follower = await default_site.start_pool("ab", *route.flags)
    own = f"{NODES}?fieldSelector=metadata.name%3D{follower.name}&resourceVersion=0"
    assert names(await follower.api.get(own, flannel)) == [follower.name]
    assert (await follower.status())["resources"] == {}, "as kube-proxy reads its Node"

    target = watch_from(NODES, await list_version(follower.api, NODES))
    async with Watcher(follower.api, target, headers=flannel) as ours, Watcher(cluster.admin, target) as theirs:
        await leader.reads_from(SHARED, "gateway")
        await follower.reads_from(SHARED, "coordinator")
        from_gateway = partial(leader.management.metric, "yurthub_link_bytes_total", source="gateway")
        before = await from_gateway()
        for name in nodes:
            await report(cluster.admin, name, time.time())
        assert (await follower.api.get(NODES, flannel)).json["items"] == (await cluster.admin.read(NODES))["items"]
        await asyncio.gather(ours.wait_for(len(nodes)), theirs.wait_for(len(nodes)))
        assert ours.events == theirs.events
        assert await from_gateway() - before < 150 * len(nodes)

        mirrored = await answered_by_mirror(follower)
        for target in (own, f"{NODES}/{follower.name}?resourceVersion=0"):
            assert (await follower.api.get(target, KUBELET)).headers["Content-Type"] == PROTOBUF
        assert await answered_by_mirror(follower) == mirrored
        assert names(await follower.api.get(own, flannel)) == [follower.name]
        assert await answered_by_mirror(follower) == mirrored + 1
    assert [hub.cloud_requests(verb, "nodes") for hub in (leader, follower) for verb in ("list", "watch")] == [[]] * 4


@pytest.mark.parametrize("lacking", ["the node", pytest.param("the gateway", marks=pytest.mark.long)])
async def test_a_hub_is_healthy_under_a_chart_that_does_not_grant_nodes(
    cluster, default_site, namespace, nodes, flannel, lacking
):
    account = await make_account(cluster, namespace, "gateway", READ_NODES | {"resources": ["services"]})
    reviews = {"apiGroups": ["authorization.k8s.io"], "resources": ["subjectaccessreviews"], "verbs": ["create"]}
    await grant(cluster, account.user, reviews)
    await allow(cluster, *(nodes[:1] if lacking == "the gateway" else ()))
    hub, _ = await (await start_gateway(default_site, account=(account.user, account.token))).add_hub("a")
    for _ in range(2):
        assert set(nodes) <= set(names(await hub.api.get(f"{NODES}?resourceVersion=0", flannel)))
        assert (await hub.status())["problems"] == []
    if lacking == "the gateway":
        await hub.reads_from(SHARED, "cloud")
    else:
        assert (await hub.status())["resources"] == {}, "and it does not keep asking"
    await hub.becomes_healthy()
    await reboot_offline(hub)
    assert set(nodes) <= set(names(await hub.api.get(f"{NODES}?resourceVersion=0", flannel)))


@pytest.mark.long
async def test_a_power_cut_loses_only_heartbeats_and_is_not_taken_for_a_restore(cluster, default_site, nodes, flannel):
    await allow(cluster, nodes[0])
    hub, client, tasks = await default_site.add_hub("a"), Client("flannel"), TaskOwner()

    async def is_level():
        return client.cache() == listed(await cluster.admin.read(NODES)).items

    tasks.spawn(inform(hub.api, NODES, client, headers=flannel))
    await eventually(is_level, "the list")
    await report(cluster.admin, nodes[1], time.time())
    await cluster.admin.write("PATCH", f"{NODES}/{nodes[2]}", {"metadata": {"annotations": {"mac": "new"}}})
    await eventually(is_level, "the changes")
    await reboot_offline(hub)
    offline = (await hub.api.get(f"{NODES}/{nodes[2]}", flannel)).checked().json
    assert offline["metadata"]["annotations"]["mac"] == "new"
    client = Client("after the reboot")
    assert await list_once(hub.api, NODES, client, flannel, consistent=False)
    tasks.spawn(inform(hub.api, NODES, client, headers=flannel))
    await go_online(hub)
    await eventually(is_level, "the report that was not saved")
    await tasks.close()
    assert "restored" not in hub.process.log()


@pytest.mark.long
async def test_no_promise_is_broken_when_the_gateway_dies_among_batches(cluster, default_site, nodes, flannel):
    await allow(cluster, *nodes[:3])
    gateway, history, tasks = (
        await start_gateway(default_site),
        History(listed(await cluster.admin.read(NODES))),
        TaskOwner(),
    )
    route = await gateway.add_route()
    hubs = await default_site.start_pool("abc", *route.flags, *QUICK)
    tasks.spawn(record_truth(cluster.admin, NODES, history))
    for hub in hubs[1:]:
        history.clients += (clients := [Client(hub.name), Client(hub.name), Client(hub.name, keeps_up=False)])
        tasks.spawn(inform(hub.api, NODES, clients[0], headers=flannel))
        tasks.spawn(inform(hub.api, NODES, clients[1], headers=flannel, timeout=1))
        tasks.spawn(poll(hub.api, NODES, clients[2], lambda: 7, headers=flannel))

    async def reports():
        for number in range(10**6):
            await asyncio.gather(report(cluster.admin, nodes[number % len(nodes)], number), asyncio.sleep(0.05))

    async def more_events():
        enough = len(history.truth) + 120
        await eventually(lambda: len(history.truth) > enough, "more reports")

    reporting = tasks.spawn(reports())
    for process in (gateway.process, default_site.coordinator, hubs[0].process):
        await (await default_site.leader()).reads_from(SHARED, "gateway")
        await more_events()
        await process.kill()
        await more_events()
        await process.start()
    reporting.cancel()

    async def caught_up():
        final = listed(await cluster.admin.read(NODES)).items
        return all(each.cache() == final for each in history.clients if each.keeps_up)

    await eventually(caught_up, "every client")
    await tasks.close()
    assert violations(history) == []
    assert [len(each.runs()) for each in history.clients if each.keeps_up] == [1] * 4


async def test_a_selective_read_starts_no_mirror_and_is_answered_offline(cluster, default_site, namespace):
    hub, path = await default_site.add_hub("a"), slices_in(namespace)
    await cluster.admin.write("POST", path, small_slice("web"))
    targets = (path, f"{SLICES_PATH}?fieldSelector=metadata.namespace%3D{namespace}")
    stranger = await make_account(cluster, namespace, "stranger")
    for _ in range(2):
        assert [names(await hub.api.get(each)) for each in targets] == [["web"]] * 2
        assert (await hub.api.get(path, stranger.headers)).status == 403
        assert (await hub.status())["resources"] == {}
        await reboot_offline(hub)
    assert (await hub.api.get(slices_in("default"))).status == 503


@pytest.mark.long
async def test_a_selective_watch_uses_the_pools_mirror_and_does_not_keep_it(cluster, default_site, namespace):
    leader, follower = await default_site.start_pool("ab", "--mirror-idle-timeout=5s")
    rollout, client, tasks = Rollout(cluster.admin, namespace, large=1, small=5), Client("selective"), TaskOwner()
    await rollout.create()
    history = History(listed(await cluster.admin.read(rollout.path)), clients=[client])

    async def sees_updates():
        await rollout.update(5)
        final = listed(await cluster.admin.read(rollout.path)).items
        await eventually(lambda: client.cache() == final, "the updates")

    async def mirrors():
        return [(await each.status())["resources"] for each in (leader, follower)]

    async def has_a_watcher():
        await rollout.update(1)  # or a client that began at the cloud would stay ahead of the mirror
        return (await mirrors())[1].get(SLICES, {}).get("watchers")

    async def none_runs():
        return not any(await mirrors())

    tasks.spawn(record_truth(cluster.admin, rollout.path, history))
    async with Watcher(leader.api, watch_from(SLICES_PATH, await list_version(leader.api, SLICES_PATH))):
        # As with the defaults, the mirror that a watch has started must outlast that watch.
        tasks.spawn(inform(follower.api, rollout.path, client, timeout=1))
        await eventually(has_a_watcher, "the follower to use the pool's copy")
        await sees_updates()
    await eventually(none_runs, "the mirrors to stop")
    await sees_updates()
    await tasks.close()
    assert violations(history) == []
    # The follower may list for its client, and for the cache once the mirror has gone, but only the namespace.
    lists = [[each.uri for each in hub.cloud_requests("list", "endpointslices")] for hub in (leader, follower)]
    assert lists[0] == [SLICES_PATH]
    assert len(lists[1]) <= 2
    assert all(each.startswith(rollout.path) for each in lists[1])


@pytest.mark.long
async def test_after_a_power_cut_a_callers_own_entries_do_not_outrank_the_saved_nodes(
    cluster, default_site, namespace, nodes, flannel
):
    await allow(cluster, nodes[0])
    rule = READ_NODES | {"resources": ["nodes", "nodes/status"], "verbs": ["list", "patch"]}
    writer = (await make_account(cluster, namespace, "cni", rule)).headers | {"Accept": f"{PROTOBUF},{JSON}"}
    hub, listing = await default_site.add_hub("a"), f"{NODES}?resourceVersion=0"
    for headers in (writer, flannel):
        (await hub.api.get(listing, headers)).checked()
    await hub.cache_saved()
    await report(cluster.admin, nodes[1], time.time())
    (await hub.api.get(f"{NODES}?fieldSelector=spec.unschedulable%3Dfalse", flannel)).checked()
    await cluster.admin.write("DELETE", f"{NODES}/{nodes[5]}")
    beat = {"status": {"conditions": [{"type": "Ready", "lastHeartbeatTime": "2027-01-01T12:00:00Z"}]}}
    (await hub.api.call("PATCH", f"{NODES}/{nodes[0]}/status", beat, writer | STRATEGIC_MERGE)).checked()
    assert nodes[5] not in names(await hub.api.get(NODES, flannel))
    await reboot_offline(hub)
    assert nodes[5] not in names(await hub.api.get(listing, flannel))
    assert (await hub.api.get(listing, writer)).status == 200
    await add_node(cluster.admin, nodes[5], default_site.pool)


@pytest.mark.long
async def test_a_client_that_only_polls_busy_nodes_soon_costs_no_more_than_its_lists(
    cluster, default_site, nodes, flannel
):
    await allow(cluster, nodes[0])
    hub, listing = await default_site.add_hub("a"), f"{NODES}?resourceVersion=0"
    (await hub.api.get(listing, flannel)).checked()
    for number in range(45):
        await report(cluster.admin, nodes[number % len(nodes)], number)

    async def has_no_mirror():
        return not (await hub.status())["resources"]

    await eventually(has_no_mirror, "the mirror to stop")
    (await hub.api.get(listing, flannel)).checked()
    assert await has_no_mirror()
    async with Watcher(hub.api, watch_from(NODES, await list_version(hub.api, NODES)), headers=flannel):
        await hub.reads_from(SHARED, "cloud")
