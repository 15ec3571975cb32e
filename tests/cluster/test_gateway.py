"""Deltas on the link: what they cost, and that no failure of the gateway shows to a client."""

import asyncio
import contextlib
import signal

import pytest

from kubewire.api.resources import ENDPOINT_SLICES, PROTOBUF_TYPES, Resource, ResourceType
from kubewire.errors import ApiError, LinkError
from lab.api import JSON, PROTOBUF
from lab.comparison import direct, measure, through
from lab.gateway import SimulatedPool, start_gateway
from lab.processes import eventually
from lab.rollout import SLICES, SLICES_PATH, Rollout, slices_in
from lab.watchers import Watcher, list_version, watch_from
from tests.support.accounts import grant
from tests.support.audience import QUICK, audience_of, lists_on_the_link
from tests.support.definitions import define
from tests.support.objects import small_slice

SLICE_TYPE = PROTOBUF_TYPES[ENDPOINT_SLICES]
EAGER = ("--heartbeat-interval-seconds=1", "--heartbeat-timeout-seconds=1")


@pytest.fixture(scope="module")
async def shared_gateway(shared_site):
    return await start_gateway(shared_site, "--review-interval=1s")


async def has_problem(hub, text):
    async def shown():
        return text in " ".join((await hub.status())["problems"])

    await eventually(shown, f"{hub.name} to report {text!r}")


async def same_objects(hub, cluster, path=SLICES_PATH):
    truth = (await cluster.admin.read(path))["items"]

    async def same():
        return (await hub.api.read(f"{path}?resourceVersion=0"))["items"] == truth

    await eventually(same, f"{hub.name} to hold the cloud's objects")


@pytest.mark.long
async def test_the_rollout_costs_a_quarter_megabyte_and_an_outage_a_tenth_of_a_list(own_cluster, own_site):
    admin = own_cluster.admin
    rollout = Rollout(admin, await own_cluster.create_namespace("rollout"))
    await rollout.create()
    gateway = await start_gateway(own_site)
    route = await gateway.add_route()
    leader, follower = await own_site.start_pool("ab", *route.flags)
    one_watcher, pool = await direct(own_site, "direct", 1, [PROTOBUF]), through([leader, follower], "", [route.link])
    await measure(admin, rollout, [one_watcher, pool])
    print(f"lists {one_watcher.list_bytes} and {pool.list_bytes}; updates {pool.update_bytes}")

    assert one_watcher.update_bytes > 12_000_000, "this is not the standard workload"
    assert pool.update_bytes <= 250_000
    assert pool.exact == 4
    assert pool.list_bytes < one_watcher.list_bytes
    assert (lists_on_the_link(own_site), leader.cloud_requests("watch", "endpointslices")) == (0, [])
    await leader.reads_from(SLICES, "gateway")
    await follower.reads_from(SLICES, "coordinator")
    status = await leader.status()
    traffic, metric = status["traffic"][SLICES], leader.management.metric
    assert (status["health"], status["gateway"]) == ("healthy", {"connected": True, "server": route.link.url})
    assert 0.9 * route.link.bytes < traffic["linkBytes"] < route.link.bytes
    assert traffic["deliveredBytes"] == await metric("yurthub_mirror_served_bytes_total", resource=SLICES) > 38e6
    assert await metric("yurthub_link_bytes_total", source="gateway") >= 0.99 * traffic["linkBytes"]
    rebuilt = await metric("yurthub_delta_rebuilt_bytes_total")
    assert 14e6 < rebuilt <= await gateway.api.metric("yurthub_gateway_sent_bytes_total", form="objects")
    assert "MB on the link" in (await leader.command("status")).checked()
    assert (await follower.status())["traffic"][SLICES]["linkBytes"] == 0

    # An outage that the history of neither the apiserver nor the gateway covers.
    await follower.process.stop()
    target = watch_from(SLICES_PATH, await list_version(leader.api, SLICES_PATH, PROTOBUF))
    async with Watcher(leader.api, target) as watcher:
        for link in (leader.link, route.link):
            await link.cut()
        for index in range(100, 1000, 90):
            change = {"ports": [{"name": "http", "port": 9090, "protocol": "TCP"}]}
            await admin.write("PATCH", f"{rollout.path}/svc-{index:04d}", change)
        await gateway.process.kill()
        await own_cluster.restart_apiserver()
        await gateway.process.start()
        before = pool.bytes
        for link in (route.link, leader.link):
            await link.restore()
        await watcher.wait_until_ended()
    assert [event["object"]["code"] for event in watcher.events] == [410]
    await leader.reads_from(SLICES, "gateway")
    await same_objects(leader, own_cluster)
    print(f"resynchronising {pool.bytes - before}")
    assert pool.bytes - before <= one_watcher.list_bytes / 10
    assert lists_on_the_link(own_site) == 0


async def test_killing_the_gateway_loses_no_event_and_hubs_come_back(cluster, site, namespace):
    gateway = await start_gateway(site)
    route = await gateway.add_route()
    leader, _ = hubs = await site.start_pool("ab", *route.flags)
    async with audience_of(cluster, namespace, hubs) as audience:
        await leader.api.read("/api/v1/services")
        for resource in (SLICES, "/v1/services"):
            await leader.reads_from(resource, "gateway")
        assert route.link.connections == 1
        await asyncio.gather(audience.update(40), gateway.process.kill())
        await audience.sees_updates()
        await leader.reads_from(SLICES, "cloud")
        await has_problem(leader, "the gateway is not used")

        await gateway.process.start()
        while (await leader.status())["resources"][SLICES]["source"] != "gateway":
            await audience.update(1)  # the change of source happens among events
        await audience.sees_updates()
        await leader.reads_from("/v1/services", "gateway")  # although no event takes it into the gateway's history
    assert (await leader.status())["health"] == "healthy"
    assert lists_on_the_link(site) == len(leader.cloud_requests("list", "services")) == 0
    assert await gateway.process.stop() == 0


async def test_a_node_that_may_not_list_a_resource_gets_nothing(cluster, shared_gateway):
    namespaces = ResourceType(Resource("", "v1", "namespaces"), "Namespace", False, ("ns",))
    node, user = cluster.node_identity("curious"), "system:node:curious"
    rule = {"apiGroups": [""], "resources": ["namespaces"]}

    async def refusal(identity, resource_type=namespaces, cluster_uid=""):
        pool = SimulatedPool(shared_gateway, identity, resource_type)
        with pytest.raises((ApiError, LinkError)) as refused:
            await pool.subscribe(cluster_uid)
        assert (pool.mirror.shape, pool.traffic.received < 200) == (None, True)
        await pool.close()
        return str(refused.value)

    assert await refusal(node) == f"{user} may not list and watch namespaces"
    revoke = await grant(cluster, user, rule | {"verbs": ["list"]})
    assert "may not list and watch" in await refusal(node)
    assert "namespaces" not in str(await shared_gateway.status())
    assert "127.0.0.1" in await refusal(None)
    secrets = ResourceType(Resource("", "v1", "secrets"), "Secret", True)
    assert "never pool-scope" in await refusal(cluster.identity("root", "system:masters"), secrets)
    assert "another cluster" in await refusal(node, SLICE_TYPE, "some-other-uid")

    await grant(cluster, user, rule | {"verbs": ["watch"]})
    pool = SimulatedPool(shared_gateway, node, namespaces)

    async def admitted():
        with contextlib.suppress(ApiError):
            return await pool.subscribe() or True

    await eventually(admitted, "the earlier answer to lapse")
    await eventually(lambda: pool.mirror.get("default"), "the list")
    assert "may not" in await refusal(cluster.node_identity("another")), "a running mirror is no leave to read it"
    await revoke()
    assert (await eventually(lambda: pool.failure, "the subscription to end")).code == 403


async def many_pools(site, namespace, count, updates):
    cluster, gateway = site.cluster, await start_gateway(site)
    rollout = Rollout(cluster.admin, namespace, small=40)
    await rollout.create()
    identities = [cluster.node_identity(f"leader-{number}") for number in range(count)]
    kinds = list(PROTOBUF_TYPES.values())
    pools = [SimulatedPool(gateway, each, SLICE_TYPE) for each in identities]
    others = [SimulatedPool(gateway, each, kind) for each in identities[:3] for kind in kinds if kind != SLICE_TYPE]
    await asyncio.gather(*(each.subscribe() for each in pools + others))
    await eventually(lambda: all(each.reflector.live for each in pools + others), "every pool to be live")
    await rollout.update(updates)
    await eventually(lambda: all(each.mirror.events == updates for each in pools), "every event", 240)

    async with await cluster.admin.open("GET", rollout.path, headers={"Accept": PROTOBUF}) as reply:
        truth = await reply.read()
    entries = pools[0].mirror.snapshot()
    assert [entry.raw in truth for entry in entries.entries(entries.span(namespace))] == [True] * 50
    assert len({each.mirror.digest.digest() for each in pools}) == 1
    assert (await gateway.status())["connections"] == count + len(others)
    for name in (kind.resource.name for kind in kinds):
        assert [len(gateway.cloud_requests(verb, name)) for verb in ("list", "watch")] == [1, 1]
    assert not [each for each in cluster.audited() if each.user.startswith("system:node:leader-")]


async def test_many_pools_cost_the_apiserver_one_watch_for_each_resource(site, namespace):
    await many_pools(site, namespace, 20, 20)


@pytest.mark.long
async def test_one_gateway_feeds_200_pools(site, namespace):
    await many_pools(site, namespace, 200, 100)


@pytest.mark.long
async def test_a_gateway_that_has_lost_the_apiserver_is_not_believed(cluster, site, namespace):
    uplink = await site.link()
    gateway = await start_gateway(site, server=uplink.url)
    hub, _ = await gateway.add_hub("a")
    async with audience_of(cluster, namespace, [hub]) as audience:
        await hub.reads_from(SLICES, "gateway")
        await uplink.cut()

        async def not_live_from_there():
            return not await hub.management.metric("yurthub_mirror_live", resource=SLICES, source="gateway")

        await eventually(not_live_from_there, "the hub to be told")
        await audience.sees_updates()
        await hub.reads_from(SLICES, "cloud")
        assert (await gateway.api.get("/v1/readyz")).status == 503
        await uplink.restore()
        await hub.reads_from(SLICES, "gateway")
        await audience.sees_updates()
    assert lists_on_the_link(site) == 0


@pytest.mark.long
async def test_a_silent_gateway_is_noticed_and_an_idle_one_costs_only_its_heartbeat(cluster, site, namespace):
    gateway = await start_gateway(site)
    hub, link = await gateway.add_hub("a", *EAGER)
    async with audience_of(cluster, namespace, [hub]) as audience:
        for resource in PROTOBUF_TYPES:
            await hub.api.read(resource.path)
            await hub.reads_from(str(resource), "gateway")
        steps = []
        for _ in range(7):
            before = link.bytes
            await eventually(lambda: link.bytes > before, "a heartbeat")  # noqa: B023
            steps.append(link.bytes - before)
        assert (sorted(steps)[3], link.connections) == (28, 1)

        gateway.process.send_signal(signal.SIGSTOP)
        await audience.sees_updates()
        await has_problem(hub, "the gateway is not used")
        gateway.process.send_signal(signal.SIGCONT)
        await hub.reads_from(SLICES, "gateway")
        await audience.sees_updates()


@pytest.mark.long
async def test_a_new_leader_resumes_at_the_gateway(cluster, site, namespace):
    route = await (await start_gateway(site)).add_route()
    leader, *followers = await site.start_pool("abc", *route.flags, *QUICK)
    async with audience_of(cluster, namespace, followers) as audience:
        await leader.process.kill()
        await audience.sees_updates()
        successor = await site.leader()
        await successor.reads_from(SLICES, "gateway")
        await audience.sees_updates()
    assert [hub.cloud_requests("watch", "endpointslices") for hub in site.hubs] == [[], [], []]
    assert lists_on_the_link(site) == 0


@pytest.mark.long
async def test_the_gateways_history_outlasts_the_apiservers_and_past_it_hubs_compare(cluster, site, namespace):
    gateway = await start_gateway(site, "--history-size=1Mi")
    hub, link = await gateway.add_hub("a")

    async def outage(updates):
        for each in (hub.link, link):
            await each.cut()
        await audience.update(updates)
        await cluster.admin.write("DELETE", f"{audience.rollout.path}/svc-000{2 + (updates > 50)}")
        audience.expected += 1
        for each in (link, hub.link):
            await each.restore()

    async with audience_of(cluster, namespace, [hub]) as audience:
        await outage(30)
        await audience.sees_updates()
        await hub.reads_from(SLICES, "gateway")
        await outage(120)
        await audience.watchers[0].wait_until_ended()
        await same_objects(hub, cluster)
        await hub.reads_from(SLICES, "gateway")
    assert lists_on_the_link(site) == 0


@pytest.mark.long
@pytest.mark.parametrize("hidden", [False, True], ids=["lower-version", "version-passed-again"])
async def test_a_restored_cluster_ends_watches_through_the_gateway(own_cluster, own_site, hidden):
    admin, path = own_cluster.admin, slices_in("default")
    gateway = await start_gateway(own_site)
    hub, link = await gateway.add_hub("a")
    await admin.write("POST", path, small_slice("kept"))
    snapshot = await own_cluster.etcd.snapshot()
    await Rollout(admin, "default", large=0, small=100).create()
    async with Watcher(hub.api, watch_from(path, await list_version(hub.api, SLICES_PATH))) as watcher:
        await hub.reads_from(SLICES, "gateway")
        for each in (hub.link, link) if hidden else ():
            await each.cut()
        await own_cluster.restore(snapshot)
        if hidden:

            async def gateway_has_listed_again():
                return [(each["objects"], each["live"]) for each in (await gateway.status())["mirrors"]] == [(1, True)]

            await eventually(gateway_has_listed_again, "the gateway to notice")
            for number in range(150):
                await admin.write("POST", path, small_slice(f"later-{number}"))
            for each in (link, hub.link):
                await each.restore()
        await watcher.wait_until_ended()
    assert [event["object"].get("code") for event in watcher.events] == [410]
    assert "restored" in watcher.events[0]["object"]["message"]
    await eventually(hub.reaches_cloud, "the link to count as up, which is a heartbeat after the 410")
    await same_objects(hub, own_cluster)
    await hub.reads_from(SLICES, "gateway")


@pytest.mark.long
async def test_other_resources_cross_as_json_deltas_whichever_way_they_were_listed(cluster, site, namespace):
    group = f"{namespace}.example.com"
    geese = await define(cluster, group, "geese", "Goose")
    goose = {"apiVersion": f"{group}/v1", "kind": "Goose", "honk": [1, 2.5, None, "<é>"]}
    ranges = f"/api/v1/namespaces/{namespace}/limitranges"
    gateway = await start_gateway(site)
    for api_group, plural in ((group, "geese"), ("", "limitranges")):
        rule = {"apiGroups": [api_group], "resources": [plural], "verbs": ["list", "watch"]}
        await grant(cluster, f"system:node:{site.node_name('a')}", rule)
    hub, link = await gateway.add_hub("a", "--pool-scope-resources", f"{group}/v1/geese,/v1/limitranges")
    for resource, path, body in (
        (f"{group}/v1/geese", geese, goose),
        ("/v1/limitranges", ranges, {"spec": {"limits": []}}),
    ):
        await link.cut()
        await cluster.admin.write("POST", path, body | {"metadata": {"name": "one"}})
        target = watch_from(path, await list_version(hub.api, path))
        async with Watcher(hub.api, target, JSON) as ours, Watcher(cluster.admin, target, JSON) as theirs:
            await hub.reads_from(resource, "cloud")
            await link.restore()
            await hub.reads_from(resource, "gateway")
            await cluster.admin.write("PATCH", f"{path}/one", {"metadata": {"labels": {"a": "b"}}})
            await cluster.admin.write("POST", path, body | {"metadata": {"name": "two"}})
            await cluster.admin.write("DELETE", f"{path}/one")
            await asyncio.gather(ours.wait_for(3), theirs.wait_for(3))
        assert ours.events == theirs.events
        assert len(hub.cloud_requests("watch", resource.rpartition("/")[2])) == 1
    assert await hub.management.metric("yurthub_delta_mismatches_total") == 0
