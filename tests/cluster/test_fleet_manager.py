"""The manager's part of the fleet, on the chart's CRDs and RBAC, with simulated hubs and no garbage collector."""

import asyncio
import contextlib
import json
import time

import pytest

from coordinator.manager.fleet.hub_marker import HubMarker
from coordinator.manager.fleet.marks import GRACE_SECONDS, OVERDUE_SECONDS
from coordinator.manager.fleet.pool_keeper import PoolKeeper
from coordinator.manager.fleet.settings_publisher import SettingsPublisher
from coordinator.manager.manifests import pool_metadata
from coordinator.manager.pools import Pools
from coordinator.manager.state import ClusterState
from kubewire.client.apiclient import ApiClient
from kubewire.client.kubeconfig import load_kubeconfig
from kubewire.errors import ApiError
from kubewire.version import VERSION
from lab import autonomy
from lab.autonomy import BareNode
from lab.cluster import start_cluster
from lab.manager import NAMESPACE, install_chart, start_manager
from lab.processes import eventually
from lab.simulated_hubs import SimulatedHub, add_simulated_hub, stopped_status
from poolapi import absences
from poolapi.contract import POOL_LABEL, ClusterSettings
from poolapi.fleet import API_VERSION, POOLS, FailedCheck, HubStatus, SettingsStatus
from poolapi.pool_settings import (
    APPLIED,
    APPLYING,
    KEY,
    MOST_BYTES,
    NO_SETTINGS,
    REFUSED,
    RETRY,
    UNDONE,
    SettingsRollout,
)
from tests.support.managed import OWN, when_there

VALUES = {"autonomy": {"enabled": False}}
ACCOUNT = f"system:serviceaccount:{NAMESPACE}:yurthub-manager"
DEBUG = {"log-level": "debug"}


@pytest.fixture(scope="module")
async def cloud(tmp_path_factory):
    async with start_cluster(tmp_path_factory.mktemp("fleet")) as cluster:
        await install_chart(cluster, VALUES)
        cluster.manager = await start_manager(cluster)
        yield cluster
        assert (await cluster.manager.status())["problems"] == []
        assert not [log for log in cluster.folder.glob("manager-*.log") if "Traceback" in log.read_text()]


async def add_site(cloud, pool, letters="abc"):
    """Its first hub leads."""
    hubs = [await add_simulated_hub(cloud, f"{pool}-{each}", pool) for each in letters]
    for hub in hubs:
        await hub.report(role="leader" if hub is hubs[0] else "follower")
    await pool_when(cloud, pool, nodes=len(hubs), nodesOfflineReady=len(hubs), leader=hubs[0].name)
    return hubs


async def pool_when(cloud, pool, **wanted):
    """Waits for these fields of the status, and these reasons of its conditions. Returns them all, and `problem`."""
    seen = {}

    def so(found):
        status = found.get("status", {})
        seen.update(status | {each["type"]: each["reason"] for each in status.get("conditions", ())})
        seen["problem"] = status.get("summary", {}).get("problem")
        return status.get("observedGeneration") == found["metadata"]["generation"] and wanted.items() <= seen.items()

    try:
        await when_there(cloud, f"{POOLS}/{pool}", so)
    finally:
        print(pool, seen)
    return seen


async def hub_when(cloud, hub, health, reason):
    def so(found):
        status = HubStatus.of(found)
        return (status.health, getattr(status.condition("Online"), "reason", None)) == (health, reason)

    return HubStatus.of(await when_there(cloud, hub.path, so))


async def gone(cloud, path):
    async def so():
        return (await cloud.admin.get(path)).status == 404

    await eventually(so, f"{path} to go")


async def apply_pool(cloud, pool, settings):
    wanted = {"apiVersion": API_VERSION, "kind": "Pool", "metadata": {"name": pool}, "spec": {"settings": settings}}
    (await cloud.kubectl("apply", "-f", "-", stdin=json.dumps(wanted))).checked()


async def set_settings(cloud, pool, settings):
    await cloud.admin.write("PATCH", f"{POOLS}/{pool}", {"spec": {"settings": settings}})


def config_map(pool):
    return f"{OWN}/configmaps/pool-{pool}"


async def published(cloud, pool, settings, turn, retry=""):
    """Waits for the ConfigMap to hold these settings and this hub's turn. Returns their revision."""
    wanted = SettingsRollout.wanting(settings, retry)
    wanted = SettingsRollout(wanted.revision, wanted.settings, turn.name if turn else "")
    await when_there(cloud, config_map(pool), lambda found: SettingsRollout.of(found) == wanted)
    return wanted.revision


async def answer(hub, revision, state, message="", **changes):
    await hub.report(settings=SettingsStatus(revision, state, message), **changes)


async def test_kubectl_shows_a_pool_and_the_first_of_its_problems(cloud):
    a, b, c = await add_site(cloud, "shop")
    await c.report(release="0.0.9", month_bytes=2_000_000_000)
    seen = await pool_when(cloud, "shop", releases=["0.0.9", VERSION], Online="AllOnline", Healthy="AllHealthy")
    assert seen["linkBytes"]["thisMonth"] == 2_100_000_000
    await b.report(offline_ready=False, failed_checks=(FailedCheck("images", "pod till pulls Always"),))
    await pool_when(cloud, "shop", OfflineReady="ChecksFailed")
    head, row = (await cloud.kubectl("get", "pools.yurthub.io", "shop")).checked().splitlines()
    assert " ".join(head.split()) == "NAME NODES ONLINE OFFLINE-READY LEADER RELEASE SETTINGS LINK-MONTH PROBLEM"
    shown = f"shop 3 3 2 shop-a 0.0.9,{VERSION} none 2.10 GB not ready for an outage: shop-b (pod till pulls Always)"
    assert " ".join(row.split()) == shown

    await c.report(problems=("the disk is full",))
    await pool_when(cloud, "shop", Healthy="Degraded", problem="degraded: shop-c (the disk is full)")
    a.pool = "depot"
    await a.report(role="leader")
    await add_simulated_hub(cloud, "shop-d", "shop")
    seen = await pool_when(cloud, "shop", nodes=4, leader="", Healthy="WrongPool")
    assert "shop-a takes itself to be in pool depot" in seen["problem"]
    assert "no report from shop-d" in seen["problem"]
    assert (await cloud.admin.get(f"{POOLS}/depot")).status == 404
    metric = cloud.manager.api.metric
    assert await metric("yurthub_fleet_hub_wrong_pool", hub="shop-a", pool="shop") == 1
    assert await metric("yurthub_fleet_hub_not_reporting", hub="shop-d", pool="shop") == 1
    assert await metric("yurthub_fleet_hub_healthy", pool="shop") == 2


async def test_a_report_with_only_a_few_more_bytes_does_not_write_the_pool(cloud):
    (hub,) = await add_site(cloud, "quiet", "a")
    before = await cloud.admin.read(f"{POOLS}/quiet")
    await hub.report(role="leader", month_bytes=51_000_000)
    # The queue is in order, so by the time that a later pool is there, this one has been looked at.
    await add_site(cloud, "after-quiet", "a")
    assert await cloud.manager.api.metric("yurthub_fleet_pool_link_bytes", pool="quiet", period="month") == 51_000_000
    assert await cloud.admin.read(f"{POOLS}/quiet") == before


async def test_a_hub_is_marked_while_its_node_is_unreachable_and_its_reports_are_kept(cloud):
    a, b = await add_site(cloud, "cut", "ab")
    await a.set_ready("Unknown")
    assert "Lease is not renewed" in (await hub_when(cloud, a, "offline", "NodeUnreachable")).summary.problem
    await pool_when(cloud, "cut", nodesOnline=1, leader="", Online="NodesOffline", problem="offline: cut-a")
    await a.report(problems=("the disk is full",))
    assert (await hub_when(cloud, a, "offline", "NodeUnreachable")).problems == ("the disk is full",)
    await b.apply(stopped_status("cut"))
    await pool_when(cloud, "cut", nodesOnline=0, Online="SiteOffline")
    await b.set_ready("Unknown")
    await hub_when(cloud, b, "offline", "NodeUnreachable")

    await asyncio.gather(a.set_ready("True"), b.set_ready("True"))
    assert (await hub_when(cloud, a, "degraded", "Returned")).summary.problem == "the disk is full"
    assert (await hub_when(cloud, b, "offline", "Returned")).summary.problem == "the hub was stopped"
    await pool_when(cloud, "cut", nodesOnline=1, problem="offline: cut-b (the hub was stopped)")
    await a.report()
    assert (await hub_when(cloud, a, "healthy", "Returned")).summary.problem == ""


async def test_a_hub_of_the_previous_release_is_marked_but_never_called_healthy(cloud):
    hub = await add_simulated_hub(cloud, "old-a", "old")
    await hub.apply({"absentNodes": []}, absences.FIELD_MANAGER)
    await pool_when(cloud, "old", nodesOnline=1, Healthy="NotReporting", OfflineReady="NotChecked")
    await hub.set_ready("Unknown")
    await hub_when(cloud, hub, "offline", "NodeUnreachable")
    await hub.set_ready("True")
    assert (await hub_when(cloud, hub, "", "Returned")).summary.problem == ""


async def test_hubs_and_pools_go_with_their_nodes_but_a_spec_stays(cloud):
    await apply_pool(cloud, "early", DEBUG)
    await pool_when(cloud, "early", nodes=0, Online="NoNodes")
    hubs = [hub for pool in ("early", "late", "plain") for hub in await add_site(cloud, pool, "a")]
    await apply_pool(cloud, "late", DEBUG)
    for hub in hubs:
        await cloud.admin.write("DELETE", f"/api/v1/nodes/{hub.name}")
    for path in (*(hub.path for hub in hubs), f"{POOLS}/plain", config_map("plain")):
        await gone(cloud, path)
    for pool in ("early", "late"):
        await pool_when(cloud, pool, nodes=0)
        assert (await cloud.admin.read(f"{POOLS}/{pool}"))["spec"] == {"settings": DEBUG}

    await add_simulated_hub(cloud, hubs[0].name, "")
    await hubs[0].report()  # owned by the Node that was deleted
    await gone(cloud, hubs[0].path)


async def test_settings_reach_a_site_one_hub_at_a_time_and_are_taken_back(cloud):
    leader, b, c = await add_site(cloud, "roll")
    assert KEY not in (await when_there(cloud, config_map("roll")))["data"]
    settings = DEBUG | {"max-open-watches": 500, "enable-relay": True, "cache-exclude-resources": ["a", "b"]}
    await apply_pool(cloud, "roll", settings)
    revision = await published(cloud, "roll", settings, b)
    await b.set_ready("Unknown")
    await published(cloud, "roll", settings, c)
    await answer(c, revision, APPLYING)
    await c.set_ready("Unknown")
    seen = await pool_when(cloud, "roll", SettingsApplied="ApplyingOffline")
    assert "roll-c went offline while applying" in seen["conditions"][-1]["message"]
    await add_simulated_hub(cloud, "roll-d", "roll")  # changes the rest of the ConfigMap, and reports nothing
    await cloud.admin.write("PATCH", config_map("roll"), {"data": {"replicas": "9"}})
    await when_there(cloud, config_map("roll"), lambda found: found["data"]["replicas"] == "2")
    await published(cloud, "roll", settings, c)

    await c.set_ready("True")
    await answer(c, revision, APPLIED)
    await published(cloud, "roll", settings, leader)
    await answer(leader, revision, APPLIED, role="leader")
    await published(cloud, "roll", settings, None)
    assert (await pool_when(cloud, "roll", SettingsApplied="WaitingForNodes"))["settings"]["nodesApplied"] == 2
    await cloud.admin.write("DELETE", "/api/v1/nodes/roll-d")
    await b.set_ready("True")
    await published(cloud, "roll", settings, b)
    await answer(b, revision, APPLIED)
    await pool_when(cloud, "roll", SettingsApplied="Applied")

    await set_settings(cloud, "roll", None)
    for hub in (b, c, leader):
        await published(cloud, "roll", {}, hub)
        await answer(hub, NO_SETTINGS, APPLIED)
    await when_there(cloud, config_map("roll"), lambda found: KEY not in found["data"])
    await pool_when(cloud, "roll", SettingsApplied="NoSettings")


async def test_a_failure_stops_the_site_until_the_revision_changes_and_large_settings_are_refused(cloud):
    _, b = await add_site(cloud, "stop", "ab")
    await set_settings(cloud, "stop", DEBUG)
    await answer(b, await published(cloud, "stop", DEBUG, b), UNDONE, "the cloud was lost")
    await published(cloud, "stop", DEBUG, None)
    await pool_when(
        cloud, "stop", SettingsApplied="Undone", problem="stop-b has undone the settings: the cloud was lost"
    )
    await cloud.admin.write("PATCH", f"{POOLS}/stop", {"metadata": {"annotations": {RETRY: "1"}}})
    revision = await published(cloud, "stop", DEBUG, b, "1")

    await set_settings(cloud, "stop", {"server-addr": "x" * MOST_BYTES})
    assert "the previous ones stand" in (await pool_when(cloud, "stop", SettingsApplied="TooLarge"))["problem"]
    await answer(b, revision, REFUSED, "no")
    await published(cloud, "stop", DEBUG, None, "1")


async def test_the_manager_cannot_change_a_spec_and_a_node_cannot_touch_a_pool(cloud):
    pools = {"group": "yurthub.io", "resource": "pools"}
    await cloud.wait_for_access(ACCOUNT, [], pools | {"verb": "update", "subresource": "status"})
    for attributes in (
        pools | {"verb": "update"},
        pools | {"verb": "patch"},
        pools | {"verb": "create", "resource": "hubs"},
    ):
        await cloud.wait_for_access(ACCOUNT, [], attributes, allowed=False)
    for verb in ("get", "create", "patch"):
        await cloud.wait_for_access("system:node:a", ["system:nodes"], pools | {"verb": verb}, allowed=False)


async def test_a_standby_exports_no_fleet_and_takes_over_in_the_middle_of_a_rollout(cloud):
    leader, b = await add_site(cloud, "over", "ab")
    await set_settings(cloud, "over", DEBUG)
    revision = await published(cloud, "over", DEBUG, b)
    await answer(b, revision, APPLYING)
    await b.set_ready("Unknown")
    await hub_when(cloud, b, "offline", "NodeUnreachable")
    await pool_when(cloud, "over", SettingsApplied="ApplyingOffline")
    paths = config_map("over"), b.path, f"{POOLS}/over"
    before, standby = [await cloud.admin.read(each) for each in paths], await start_manager(cloud)
    assert [await it.api.metric("yurthub_fleet_hub_info", pool="over") for it in (cloud.manager, standby)] == [2, 0]
    await cloud.manager.process.stop()
    cloud.manager = standby
    await add_site(cloud, "after-over", "a")
    assert await standby.api.metric("yurthub_fleet_hub_info", pool="over") == 2
    assert [await cloud.admin.read(each) for each in paths] == before
    await answer(b, revision, APPLIED)
    await published(cloud, "over", DEBUG, leader)


@contextlib.asynccontextmanager
async def frozen_caches(cloud):
    """Stops the manager, and yields a state whose informers have listed once and do not watch."""
    await cloud.manager.process.stop()
    client = ApiClient.from_files(lambda: load_kubeconfig(cloud.folder / "manager.kubeconfig"), "test")
    try:
        state = ClusterState(client, ClusterSettings(NAMESPACE))
        for informer in state.informers:
            await informer.load()
        yield state
    finally:
        await client.close()
        await cloud.manager.process.start()


async def test_nothing_is_lost_and_no_second_turn_is_given_on_a_stale_cache(cloud):
    _, b = await add_site(cloud, "stale", "ab")
    await set_settings(cloud, "stale", DEBUG)
    revision = await published(cloud, "stale", DEBUG, b)
    async with frozen_caches(cloud) as state:

        async def sync(kind, key):
            await kind(state, lambda: True)._sync(key)

        await b.set_ready("Unknown")
        await state.nodes.load()
        await sync(SettingsPublisher, "stale")
        await published(cloud, "stale", DEBUG, None)
        await answer(b, revision, APPLYING)  # it had seen its turn just before
        await sync(SettingsPublisher, "stale")
        await published(cloud, "stale", DEBUG, None)

        await answer(b, revision, APPLYING, problems=("new",))
        with pytest.raises(ApiError, match="has been modified"):
            await sync(HubMarker, b.name)

        new = await add_simulated_hub(cloud, "unseen-a", "unseen")
        await new.report()
        metadata = pool_metadata("unseen", next(iter(state.account.items.values())))
        await state.config_maps.put({"metadata": metadata, "data": {}})
        await cloud.admin.write(
            "POST", POOLS, {"apiVersion": API_VERSION, "kind": "Pool", "metadata": {"name": "unseen"}}
        )
        await asyncio.gather(state.hubs.load(), state.pools.load())
        await set_settings(cloud, "unseen", DEBUG)
        await sync(HubMarker, new.name)
        await sync(Pools, "unseen")
        with pytest.raises(ApiError, match="ResourceVersion in the precondition"):
            await sync(PoolKeeper, "unseen")
        for path in (new.path, config_map("unseen"), f"{POOLS}/unseen"):
            assert (await cloud.admin.get(path)).status == 200


@pytest.mark.long
async def test_without_the_pool_crd_coordinators_are_still_run_and_the_settings_stand(own_cluster):
    cloud = own_cluster
    await install_chart(cloud)
    manager = await start_manager(cloud)
    (hub,) = await add_site(cloud, "shop", "a")
    await set_settings(cloud, "shop", DEBUG)
    await published(cloud, "shop", DEBUG, hub)
    (await cloud.kubectl("delete", "crd", "pools.yurthub.io")).checked()

    async def named():
        return "cannot read Pools: their CustomResourceDefinition is missing" in (await manager.status())["problems"]

    await eventually(named, "the problem to be named")
    await add_simulated_hub(cloud, "shop-b", "shop")
    await when_there(cloud, config_map("shop"), lambda found: found["data"]["replicas"] == "2")
    await published(cloud, "shop", DEBUG, hub)
    await hub.set_ready("Unknown")
    await hub_when(cloud, hub, "offline", "NodeUnreachable")


@pytest.mark.long
async def test_the_charts_settings_are_every_pools_default(own_cluster):
    await install_chart(own_cluster, {"pools": {"settings": DEBUG | {"max-open-watches": 2_000_000}}})
    await start_manager(own_cluster)
    (hub,) = await add_site(own_cluster, "shop", "a")
    await published(own_cluster, "shop", DEBUG | {"max-open-watches": 2_000_000}, hub)
    await set_settings(own_cluster, "shop", {"log-level": "warning"})
    await published(own_cluster, "shop", {"log-level": "warning", "max-open-watches": 2_000_000}, hub)
    await install_chart(own_cluster)
    await published(own_cluster, "shop", {"log-level": "warning"}, hub)


@pytest.mark.long
async def test_kubernetes_own_controller_leads_from_a_lease_to_the_mark(own_cluster):
    cloud = own_cluster
    controllers = cloud.start_controllers(*autonomy.CONTROLLERS, flags=autonomy.controller_flags(5))
    await asyncio.gather(controllers, install_chart(cloud))
    await start_manager(cloud)
    node = await BareNode(cloud, "till").turn_on()
    labelled = await cloud.admin.write("PATCH", "/api/v1/nodes/till", {"metadata": {"labels": {POOL_LABEL: "shop"}}})
    hub = SimulatedHub(cloud.client(cloud.node_identity("till")), "till", labelled["metadata"]["uid"], "shop")
    await hub.report()
    await node.turn_off()
    await hub_when(cloud, hub, "offline", "NodeUnreachable")
    await node.turn_on()
    await hub_when(cloud, hub, "healthy", "Returned")


@pytest.mark.long
@pytest.mark.timeout(2 * GRACE_SECONDS + 120)
async def test_a_hub_that_stops_reporting_is_marked_and_stays_so_across_a_restart(cloud):
    (hub,), began = await add_site(cloud, "dead", "a"), time.time()
    await hub.report(time.time() - OVERDUE_SECONDS - 1)

    async def marked():
        return HubStatus.of(await cloud.admin.read(hub.path)).condition("Online")

    condition = await eventually(marked, "the mark", 2 * GRACE_SECONDS, longest_pause=2)
    assert condition.reason == "NotReporting"
    assert condition.last_transition_time.timestamp() > began + GRACE_SECONDS / 2
    before = await cloud.admin.read(hub.path)
    await cloud.manager.process.stop()
    await cloud.manager.process.start()
    await add_site(cloud, "after-dead", "a")
    assert await cloud.admin.read(hub.path) == before
    await hub.report()
    await hub_when(cloud, hub, "healthy", "Returned")
