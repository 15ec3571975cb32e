"""What the cloud sees of real hubs, and the settings that it sends them. A `BareNode` renews each Lease."""

import asyncio
import json

import pytest

from kubewire.version import VERSION
from lab import autonomy
from lab.autonomy import BareNode
from lab.charts import helm
from lab.cluster import start_cluster
from lab.joining import start_signers
from lab.manager import CHART, NAMESPACE, install_chart, register, start_manager
from lab.processes import eventually, free_port
from lab.watchers import Watcher, list_version, watch_from
from poolapi.fleet import HUBS, POOLS, HubStatus
from poolapi.pool_settings import ALLOWED
from tests.cluster.conftest import checked_site
from tests.support.managed import CoordinatorPod, when_there


@pytest.fixture(scope="module")
async def cloud(tmp_path_factory):
    async with start_cluster(tmp_path_factory.mktemp("fleet")) as cluster:
        cluster.values = {"coordinator": {"port": free_port()}}
        controllers = start_signers(cluster, *autonomy.CONTROLLERS, flags=autonomy.controller_flags(10))
        await asyncio.gather(controllers, install_chart(cluster, cluster.values))
        cluster.manager = await start_manager(cluster)
        await BareNode(cluster, "elsewhere").turn_on()
        yield cluster
        assert "Traceback" not in cluster.manager.process.log()


@pytest.fixture
async def site(cloud):
    async with checked_site(cloud) as running:
        yield running


async def add_hub(site, short, *flags, pool=None):
    name = site.node_name(short)
    await register(site.cluster, name, site.pool if pool is None else pool)
    kubelet = await BareNode(site.cluster, name).turn_on()
    site.on_close(kubelet.turn_off)
    hub = await site.add_hub(short, *flags)
    hub.kubelet = kubelet
    return hub


async def reported(hub, condition=lambda status: status.reported_at):
    return HubStatus.of(await when_there(hub.cluster, f"{HUBS}/{hub.name}", lambda it: condition(HubStatus.of(it))))


async def row(hub):
    return (await hub.cluster.kubectl("get", "hubs.yurthub.io", hub.name, "-o", "wide", "--no-headers")).checked()


async def test_a_hub_reports_itself_its_outage_and_its_stop_and_its_counts_outlive_that(cloud, site):
    hub = await add_hub(site, "a", "--heartbeat-interval-seconds", 1, "--heartbeat-timeout-seconds", 1)
    first = await reported(hub, lambda it: it.health == "healthy")
    assert (first.pool, first.release, first.role, first.problems) == (site.pool, VERSION, "standalone", ())
    assert (set(first.certificates), first.last_outage) == ({"node", "ca"}, None)
    # The lab's link counts TCP's payload, and the hub the packets around it too.
    assert 0 < first.link_bytes.today == first.link_bytes.this_month < 3 * hub.link.bytes
    assert (await row(hub)).split()[:4] == [hub.name, site.pool, "standalone", "healthy"]

    await hub.link.cut()

    async def is_offline():
        return (await hub.status())["usage"]["offlineSeconds"]

    await eventually(is_offline, "the outage to be noticed")
    assert " so far\n" in (await hub.command("status")).checked()
    await hub.link.restore()
    outage = (await reported(hub, lambda it: it.last_outage and it.health == "healthy")).last_outage
    assert outage.seconds > 0

    crossed = hub.link.bytes
    await hub.process.stop()
    last = await reported(hub)
    assert (last.health, last.condition("Running").status) == ("offline", "False")
    assert (await row(hub)).endswith("the hub was stopped\n")
    await hub.start()
    again = await reported(hub, lambda it: it.health == "healthy")
    assert (again.link_bytes.this_month > crossed, again.last_outage) == (True, outage)
    shown = (await hub.command("status")).checked()
    assert f"Outage: {outage.seconds}s, until " in shown
    assert " MB in that month; sharing saved 0.0 MB\n" in shown


@pytest.mark.long
async def test_a_wrong_pool_and_a_pod_that_would_not_survive_a_reboot_are_reported_unasked(cloud, site):
    hub = await add_hub(site, "a", "--nodepool-name", "wrong")
    found = await reported(hub, lambda it: it.health == "degraded")
    assert f"--nodepool-name is wrong, but the Node's label says {site.pool}" in found.summary.problem

    def faults(status):
        return [it.message for it in status.failed_checks if it.check == "images" and it.message.startswith("pod ")]

    pods = f"/api/v1/namespaces/{await cloud.create_namespace(site.pool)}/pods"
    await when_there(cloud, f"/api/v1/namespaces/{site.pool}/serviceaccounts/default")
    own = f"/api/v1/pods?fieldSelector=spec.nodeName%3D{hub.name}"
    version = (await hub.api.read(own))["metadata"]["resourceVersion"]
    async with Watcher(hub.api, f"{own}&watch=1&resourceVersion={version}"):
        checked = await reported(hub, lambda it: it.offline_ready is not None)
        assert (faults(checked), "identity" in [each.check for each in checked.failed_checks]) == ([], True)
        spec = {"nodeName": hub.name, "containers": [{"name": "till", "image": "till", "imagePullPolicy": "Always"}]}
        await cloud.admin.write("POST", pods, {"metadata": {"name": "till"}, "spec": spec})
        found = await reported(hub, faults)
        assert (found.offline_ready, faults(found)) == (
            False,
            [f"pod {site.pool}/till: container till always pulls its image till"],
        )


async def test_what_the_mirrors_give_a_second_reader_counts_as_saved(cloud, site):
    hub = await add_hub(site, "a")
    sizes = [len((await hub.api.get("/api/v1/services?resourceVersion=0")).body) for _ in range(10)]
    status = await hub.status()
    assert status["usage"]["linkBytes"]["savedToday"] == sum(sizes) - status["traffic"]["/v1/services"]["linkBytes"] > 0


async def set_settings(site, settings):
    await when_there(site.cluster, f"{POOLS}/{site.pool}")
    change = [{"op": "add", "path": "/spec", "value": {"settings": settings}}]
    (
        await site.cluster.kubectl("patch", "pools.yurthub.io", site.pool, "--type=json", "-p", json.dumps(change))
    ).checked()


async def states(site):
    listed = {it["metadata"]["name"]: HubStatus.of(it) for it in (await site.cluster.admin.read(HUBS))["items"]}
    return [listed[hub.name].settings for hub in site.hubs]


async def until_one_is(site, state):
    async def found():
        return [(hub, it) for hub, it in zip(site.hubs, await states(site), strict=True) if it and it.state == state]

    return await eventually(found, f"a hub to report {state}", 180)


async def until_in_force(site, settings, hubs=None):
    async def everywhere():
        found = [(await hub.status())["poolSettings"] for hub in hubs or site.hubs]
        return all(each and (each["state"], each["inForce"]) == ("Applied", settings) for each in found)

    await eventually(everywhere, f"{settings} to be in force", 180)


async def start_pool(site, letters):
    hubs = await asyncio.gather(*(add_hub(site, each) for each in letters))
    await CoordinatorPod(site, "127.0.0.1").start()
    for hub in hubs:
        await reported(hub, lambda it: it.role in ("leader", "follower"))
    return hubs


@pytest.mark.long
async def test_settings_reach_a_site_node_by_node_and_a_bad_one_stops_at_the_first(cloud, site):
    hubs = await start_pool(site, "ab")
    good = {"cache-max-size": "1Gi", "log-format": "json"}
    async with Watcher(cloud.admin, watch_from(HUBS, await list_version(cloud.admin, HUBS))) as history:
        await set_settings(site, good)
        await until_in_force(site, good)
        assert [(await hub.status())["cache"]["limit"] for hub in hubs] == [2**30] * 2
        assert '"event": "the pool\'s settings are applied"' in hubs[0].process.log()

        await set_settings(site, good | {"max-open-watches": "many"})
        ((_, refusal),) = await until_one_is(site, "Refused")
        assert refusal.message.startswith("max-open-watches: 'many' is not")

        await set_settings(site, good | {"server-addr": f"https://127.0.0.1:{free_port()}"})
        ((hub, undoing),) = await until_one_is(site, "Undone")
        assert undoing.message.startswith("the hub did not reach the cloud within 25s")
        assert (await hub.reaches_cloud(), "settings were undone: the hub did not" in await row(hub)) == (True, True)

        await set_settings(site, good)
        await until_in_force(site, good)

    changing, tried = set(), set()
    for event in (each for each in history.events if each["type"] != "BOOKMARK"):
        name, status = event["object"]["metadata"]["name"], HubStatus.of(event["object"])
        changing.discard(name)
        if status.pool == site.pool and status.settings and status.settings.state != "Applied":
            changing |= {name} if status.settings.state == "Applying" else set()
            tried.add((name, status.settings.revision))
        assert len(changing) <= 1
    revisions = [revision for _, revision in tried]
    assert (len(revisions), revisions.count(refusal.revision), revisions.count(undoing.revision)) == (4, 1, 1)

    await hubs[0].link.cut()
    await hubs[0].process.kill()
    await hubs[0].start()
    assert (await hubs[0].status())["cache"]["limit"] == 2**30


@pytest.mark.long
async def test_an_offline_site_catches_up_with_the_charts_default_and_its_pools_own(cloud, site):
    hubs = await start_pool(site, "abc")
    await asyncio.gather(*(hub.link.cut() for hub in hubs), *(hub.kubelet.turn_off() for hub in hubs))
    for hub in hubs:
        await reported(hub, lambda it: it.health == "offline")
    await install_chart(cloud, cloud.values | {"pools": {"settings": {"lb-mode": "rr", "cache-max-size": "80Mi"}}})
    try:
        await set_settings(site, {"cache-max-size": "90Mi"})
        await asyncio.gather(*(hub.link.restore() for hub in hubs), *(hub.kubelet.turn_on() for hub in hubs))
        await until_in_force(site, {"cache-max-size": "90Mi", "lb-mode": "rr"})
    finally:
        await install_chart(cloud, cloud.values)
    await set_settings(site, {})
    await until_in_force(site, {})


@pytest.mark.long
async def test_a_pool_of_one_and_a_pool_with_its_own_coordinator_get_settings_too(cloud, site):
    async with checked_site(cloud) as other:
        alone, (pooled,) = await add_hub(site, "a"), await other.start_pool("a")
        await register(cloud, pooled.name, other.pool)
        other.on_close((await BareNode(cloud, pooled.name).turn_on()).turn_off)
        for each, hub in ((site, alone), (other, pooled)):
            await reported(hub)
            await set_settings(each, {"lb-mode": "priority"})
            await until_in_force(each, {"lb-mode": "priority"})


@pytest.mark.long
async def test_a_hub_goes_with_its_node_and_comes_back_with_the_next(cloud, site):
    hub = await add_hub(site, "a", pool="")
    await reported(hub)
    await cloud.admin.write("DELETE", f"/api/v1/nodes/{hub.name}")

    async def has_gone():
        return (await cloud.admin.get(f"{HUBS}/{hub.name}")).status == 404

    await eventually(has_gone, "the Hub to go")
    await register(cloud, hub.name)
    assert (await reported(hub)).pool == ""


@pytest.mark.long
@pytest.mark.timeout(600)
async def test_a_hub_whose_pools_address_is_retired_comes_back_by_its_own_and_is_corrected(cloud, site):
    hub, retired = await add_hub(site, "a"), await site.link()
    await reported(hub)
    await set_settings(site, {"server-addr": retired.url})
    await until_in_force(site, {"server-addr": retired.url})
    await reported(hub, lambda it: it.settings.state == "Applied")
    await retired.cut()

    async def is_back():
        return "uses the node's own" in await row(hub)

    await eventually(is_back, "the hub to fall back", 400, longest_pause=2)
    await set_settings(site, {})
    await until_in_force(site, {})
    await reported(hub, lambda it: it.health == "healthy")


async def test_the_chart_refuses_a_key_that_the_cloud_may_not_set_since_every_node_could_read_its_value():
    async def render(*keys):
        values = json.dumps({"dns": {"image": "dns"}, "pools": {"settings": dict.fromkeys(keys, "secret")}})
        return await helm("template", CHART, "--namespace", NAMESPACE, "--values", "-", stdin=values)

    (await render(*ALLOWED)).checked()
    refused = await render("join-token")
    assert (refused.code, "join-token" in refused.err, "secret" in refused.err) == (1, True, False)
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]["pools"]["properties"]["settings"]
    assert set(schema["propertyNames"]["enum"]) == ALLOWED
