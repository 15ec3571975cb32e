"""A real node reboots with no cloud. The tests are one story, in order."""

import pytest

from lab.outages import OUTAGES
from lab.processes import eventually
from lab.shop import DEFAULT, TOKEN, Shop


@pytest.fixture(scope="module")
async def shop(node_site, node):
    opened = Shop(node_site.cluster, node)
    await opened.open()
    return opened


@pytest.mark.long
@pytest.mark.parametrize("outage", OUTAGES)
async def test_the_node_reboots_and_its_pods_run_while_the_cloud_answers_and_is_broken(shop, outage):
    hub = shop.node.hub
    before = await shop.running()
    async with OUTAGES[outage](shop.cluster, [hub.link]):
        await shop.reboot(new_addresses=False)
        after = await shop.running()
        assert {name: (each.pod_uid, each.id == before[name].id) for name, each in after.items()} == {
            name: (each.pod_uid, False) for name, each in before.items()
        }
        assert await shop.in_till("cat", "/secret/code") == "open sesame"
        assert await shop.stock_answers() == "stock-1"
        assert (await hub.command("health")).code == 1
    await eventually(hub.reaches_cloud, "the link to be healthy", timeout=120)
    await shop.node_is_ready(await last_renewal(shop))


@pytest.mark.parametrize(("fault", "new_addresses"), [("stall", False), ("cut", True)])
async def test_pods_volumes_dns_and_services_come_back_after_a_reboot_with_no_cloud(shop, fault, new_addresses):
    link = shop.node.hub.link
    before, token = await shop.running(), await shop.in_till("cat", TOKEN)
    link.stall()
    if fault == "cut":
        await link.cut()
    carried = link.bytes
    await shop.reboot(new_addresses=new_addresses)
    after = await shop.running()
    for name, container in after.items():
        assert (container.pod_uid, container.id == before[name].id) == (before[name].pod_uid, False)
        assert (container.address != before[name].address) == new_addresses
    assert await shop.in_till("cat", "/config/tea", "/secret/code", TOKEN) == f"3open sesame{token}"
    assert token.count(".") == 2

    address = (await shop.cluster.admin.read(f"{DEFAULT}/services/stock"))["spec"]["clusterIP"]
    assert address in await shop.in_till("nslookup", "stock.default.svc.cluster.local")
    assert await shop.in_till("wget", "-qO-", f"http://{address}") == "stock-1\n"
    assert link.bytes == carried
    # kubelet ends half a minute after its start unless it has found its CSINode.
    assert "Failed to publish CSINode" not in shop.node.programs["kubelet"].log().rpartition("Kubelet version")[2]
    assert "may be out of date" not in shop.node.programs["kubelet"].log()


async def test_offline_a_local_pod_that_fails_its_probe_gets_no_traffic(shop):
    async def reaches(target, wanted):
        return (await shop.in_till("timeout", 1, "wget", "-qO-", f"http://{target}") == "stock-1\n") == wanted

    (await shop.node.exec("default", "stock-1", "rm", "/www/ready")).checked()
    try:
        await eventually(lambda: reaches("stock", False), "the Service to leave the pod out")
        assert await reaches(f"{(await shop.running())['stock-1'].address}:8080", True)
        assert await reaches("stock", False)
    finally:
        (await shop.node.exec("default", "stock-1", "touch", "/www/ready")).checked()
    await shop.stock_answers()


async def test_when_the_link_returns_changes_arrive_nothing_restarts_and_nothing_is_listed_again(shop):
    hub, cloud = shop.node.hub, shop.cluster

    def pool_scope_lists():
        return [len(hub.cloud_requests("list", resource)) for resource in ("services", "endpointslices")]

    before, lists, renewed = await shop.running(), pool_scope_lists(), await last_renewal(shop)
    await shop.change_in_the_cloud()
    await hub.link.restore()
    after = await shop.changes_arrive()
    await shop.node_is_ready(renewed)
    assert [after[name].id for name in ("till", "stock-1")] == [before[name].id for name in ("till", "stock-1")]

    async def overlay_has_ended():
        return not (await hub.status())["cache"]["overlaidPods"]

    await eventually(overlay_has_ended, "the cloud's endpoints to show the pods")
    slices = await cloud.admin.read(
        "/apis/discovery.k8s.io/v1/endpointslices?labelSelector=kubernetes.io/service-name=stock"
    )
    assert [each["addresses"] for each in slices["items"][0]["endpoints"]] == [[after["stock-1"].address]]
    assert await shop.stock_answers() == "stock-1"
    await hub.becomes_healthy()
    assert pool_scope_lists() == lists


async def last_renewal(shop):
    lease = await shop.cluster.admin.get(
        f"/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{shop.node.name}"
    )
    return lease.json.get("spec", {}).get("renewTime", "")
