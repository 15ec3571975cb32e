"""Two real nodes ride out outages. The tests are one story, in order."""

import asyncio
import time

import pytest

from lab import autonomy, clocks
from lab.node.add_ons import NAMESPACE, TOKEN_SECONDS
from lab.processes import eventually
from lab.shop import DEFAULT, TOKEN
from lab.two_nodes import PATIENCE, TOLERATION_SECONDS, open_two_nodes
from tests.support.needs import need, need_program, need_real_node

pytestmark = [pytest.mark.long, pytest.mark.timeout(1500)]

PROBE = """
while [ ! -e /tmp/stop ]; do timeout 20 wget -qO- http://stock 2>&1 || echo failed at $(date); usleep 50000; done
rm /tmp/stop
"""


@pytest.fixture(scope="module")
async def shop(tmp_path_factory):
    need_real_node()
    need_program("go")
    async with open_two_nodes(tmp_path_factory.mktemp("two-nodes")) as opened:
        yield opened
        assert not [node.name for node in opened.nodes if "Traceback" in node.hub.process.log()]


async def cloud_pods(shop):
    return (await shop.cluster.admin.read(f"{DEFAULT}/pods"))["items"]


async def outage_past_the_toleration(shop):
    await shop.cut()

    async def given_up():
        nodes = [await shop.cluster.admin.read(f"/api/v1/nodes/{node.name}") for node in shop.nodes]
        return all(any(each["effect"] == "NoExecute" for each in node["spec"].get("taints", ())) for node in nodes)

    await eventually(given_up, "the cloud to give the nodes up", PATIENCE)
    await asyncio.sleep(TOLERATION_SECONDS + 5)  # the length of the outage is what is tested


async def cloud_has_caught_up(shop):
    async def caught_up():
        statuses = [await node.hub.status() for node in shop.nodes]
        return all(each["cloud"]["healthy"] and not each["site"]["overlaid"] for each in statuses)

    await eventually(caught_up, "the site to follow the cloud again", PATIENCE)
    assert await shop.cloud_endpoints() == {(await shop.pod("stock")).address: True}


async def tokens(shop):
    """By the pod's name."""
    found = {}
    for node in shop.nodes:
        for each in await node.containers():
            if each.running:
                found[each.pod] = (await node.exec(each.namespace, each.pod, "cat", TOKEN)).checked()
    return found


async def accepted(shop, token):
    review = {"spec": {"token": token}}
    answer = await shop.cluster.admin.write("POST", "/apis/authentication.k8s.io/v1/tokenreviews", review)
    return answer["status"].get("authenticated", False)


async def test_the_add_ons_reach_the_cloud_through_the_hub_as_their_own_accounts(shop):
    asked = {(each.user, each.verb, each.resource) for each in shop.cluster.audited()}
    proxy, dns, cni = (f"system:serviceaccount:{NAMESPACE}:{each}" for each in ("kube-proxy", "coredns", "cni"))
    assert {(cni, "get", "pods"), (cni, "patch", "nodes"), (dns, "list", "namespaces")} <= asked
    for account, shared in ((proxy, "endpointslices"), (dns, "endpointslices"), (cni, "nodes")):
        assert (account, "create", "selfsubjectaccessreviews") in asked
        assert (account, "list", shared) not in asked


async def test_an_outage_past_the_toleration_restarts_nothing_and_no_request_fails_as_the_link_returns(shop):
    for node in shop.nodes:
        await autonomy.annotate(shop.cluster, node.name, "72h")

    async def protected():
        return all(
            "yurthub.io/own-tolerations" in pod["metadata"].get("annotations", {}) for pod in await cloud_pods(shop)
        )

    await eventually(protected, "the manager to protect the pods")
    till, stock, before = await shop.pod("till"), await shop.pod("stock"), await shop.running()
    await outage_past_the_toleration(shop)
    assert await shop.cloud_endpoints() == {stock.address: False}

    async with asyncio.TaskGroup() as tasks:
        probe = tasks.create_task(shop.front.exec("default", till.pod, "sh", "-c", PROBE, timeout=2 * PATIENCE))
        await shop.stock_answers()
        await shop.restore()
        await cloud_has_caught_up(shop)
        (await shop.front.exec("default", till.pod, "touch", "/tmp/stop")).checked()
    answers = probe.result().checked().splitlines()
    print(f"{len(answers)} requests")
    assert set(answers) == {"stock"}
    assert await shop.running() == before
    assert {pod["metadata"]["uid"] for pod in await cloud_pods(shop)} == {till.pod_uid, stock.pod_uid}


async def test_offline_an_unready_pod_and_a_killed_nodes_pods_leave_the_other_nodes_rules_and_come_back(shop):
    await shop.cut()
    stock = await shop.pod("stock")
    for command, wanted in (("rm", False), ("touch", True)):
        (await shop.back.exec("default", stock.pod, command, "/www/ready")).checked()
        await shop.rules_send_to(stock.address, wanted)

    await shop.back.hub.cache_saved()
    await shop.back.power_off()
    await shop.rules_send_to(stock.address, False)
    await shop.back.power_on()
    await shop.stock_answers()
    assert (await shop.pod("stock")).address != stock.address


async def test_the_tokens_expire(shop):
    """The apiserver issues none for less than ten minutes, and Go's clock cannot be faked."""
    held = await tokens(shop)
    assert len(held) == 8

    async def all_refused():
        await asyncio.sleep(2)
        return not any([await accepted(shop, token) for token in held.values()])

    await eventually(all_refused, "the tokens to expire", TOKEN_SECONDS + PATIENCE)


@pytest.mark.parametrize("clock", [clocks.in_1970, clocks.a_month_ahead])
async def test_both_nodes_reboot_offline_with_a_wrong_clock_and_find_each_others_pods(shop, clock):
    need(clocks.library(), "libfaketime")
    stock, carried = await shop.pod("stock"), shop.site.link_bytes
    for process in (shop.site.coordinator, *(node.hub.process for node in shop.nodes)):
        process.env = clock()
    await shop.reboot()
    await shop.stock_answers()
    after = await shop.pod("stock")
    assert (after.pod_uid, after.address == stock.address) == (stock.pod_uid, False)
    assert after.address not in await shop.cloud_endpoints()
    assert shop.site.link_bytes == carried


async def test_when_the_link_returns_pods_get_fresh_tokens(shop):
    before, began = await tokens(shop), time.monotonic()
    assert not any([await accepted(shop, token) for token in before.values()])
    await shop.restore()

    async def all_fresh():
        return all([await accepted(shop, token) for token in (await tokens(shop)).values()])

    await eventually(all_fresh, "fresh tokens", PATIENCE)
    print(f"fresh tokens after {time.monotonic() - began:.1f} s")
    await cloud_has_caught_up(shop)
    await shop.stock_answers()


async def test_without_the_annotation_the_same_outage_evicts(shop):
    for node in shop.nodes:
        await autonomy.annotate(shop.cluster, node.name, None)
    before = {(await shop.pod(app)).pod_uid for app in ("till", "stock")}
    await outage_past_the_toleration(shop)
    assert before <= {
        pod["metadata"]["uid"] for pod in await cloud_pods(shop) if "deletionTimestamp" in pod["metadata"]
    }
    await shop.restore()

    async def replaced():
        return not before & {each.pod_uid for each in (await shop.running()).values()}

    await eventually(replaced, "the pods to be replaced", PATIENCE)
