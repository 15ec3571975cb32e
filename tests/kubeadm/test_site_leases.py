"""The manual's site Leases: a shop of three nodes and a kiosk of one each elect their own leader."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from lab.failover import may_elect
from tests.support.kubeadm import (
    POOL_LABEL,
    add_nodes,
    daemon_set,
    findings,
    install_chart,
    install_hub,
    reboot,
    routed_cluster,
    saved,
    until,
)
from tests.support.manual import commands


@pytest.fixture(scope="module")
async def lab(tmp_path_factory, release, programs):
    async with routed_cluster(tmp_path_factory.mktemp("leases"), programs) as cluster:
        await install_chart(cluster, release)
        routers = [await cluster.add_site() for _ in range(2)]
        tills = await add_nodes(cluster, routers[0], "till-1", "till-2", "till-3")
        (kiosk,) = await add_nodes(cluster, routers[1], "kiosk", first=20)
        await cluster.sh(f"kubectl label node till-1 till-2 till-3 {POOL_LABEL}=shop")
        await cluster.sh(f"kubectl label node kiosk {POOL_LABEL}=kiosk")
        await asyncio.gather(*(install_hub(each, release) for each in (*tills, kiosk)))
        upgrade, show = commands("leases", "Give each site its own Lease")
        await cluster.sh(upgrade)
        await until(lambda: are_formed(cluster), "the coordinators to be replaced", 600)
        image = await cluster.images.push("elector:1", {"/elector": programs / "elector"})
        container = {"name": "orders", "image": image, "command": ["/elector"]}
        # A pod that started before its node's hub would use the cloud's Lease.
        spec = {"serviceAccountName": "orders", "containers": [container], "nodeSelector": {"runs": "orders"}}
        app = daemon_set("orders", "default", spec)
        await cluster.sh("kubectl label node till-1 till-2 till-3 kiosk runs=orders")
        await cluster.apply(*may_elect("orders"), app)
        yield SimpleNamespace(cluster=cluster, routers=routers, tills=tills, kiosk=kiosk, show=show)


async def are_formed(cluster, count=4):
    pods = (await cluster.get("pods -n yurthub-system -l app.kubernetes.io/name=pool-coordinator"))["items"]
    ready = [each for each in pods if [it["ready"] for it in each["status"].get("initContainerStatuses", ())] == [True]]
    return len(ready) == len(pods) == count and {each["metadata"]["uid"] for each in pods}


async def leaders(nodes):
    """The nodes whose pod says that it leads, each with its container's id."""
    asked = await asyncio.gather(*(each.exec("orders", "wget -qO- http://127.0.0.1:8080") for each in nodes))
    return [(node, await node.running("orders")) for node, each in zip(nodes, asked, strict=True) if not each.code]


async def the_leader(nodes):
    (only,) = await until(lambda: leaders(nodes), "a leader", 300)
    return only


async def all_stand_by(nodes):
    for node in nodes:
        await until(lambda node=node: node.running("orders"), f"the application on {node.name}")


async def test_each_site_has_a_leader_and_the_cloud_no_lease(lab):
    await all_stand_by(lab.tills)
    for site in (lab.tills, [lab.kiosk]):
        node, _ = await the_leader(site)
        print(shown := await node.sh(lab.show))
        assert json.loads(shown)["patterns"] == ["default/orders"]
        assert [each for each in (await findings(node))["fault"] if "yurthub-system" in each] == []
    assert (await lab.cluster.get("leases"))["items"] == []


async def test_the_leaders_stay_while_the_kiosk_grows_to_two_and_every_coordinator_is_replaced(lab, release):
    cluster, nodes = lab.cluster, [*lab.tills, lab.kiosk]
    before = await leaders(nodes)
    (lab.second,) = await add_nodes(cluster, lab.routers[1], "kiosk-2", first=21)
    await cluster.sh(f"kubectl label node kiosk-2 {POOL_LABEL}=kiosk")
    await install_hub(lab.second, release)
    await cluster.sh("kubectl label node kiosk-2 runs=orders")
    pods = await until(lambda: are_formed(cluster, 5), "a coordinator on the new node", 600)
    await cluster.sh(
        "helm upgrade yurthub dist/yurthub-[0-9]*[0-9].tgz -n yurthub-system --reset-then-reuse-values "
        "--set coordinator.etcd.resources.requests.cpu=21m"
    )

    async def are_new():
        return (found := await are_formed(cluster, 5)) and not found & pods

    await until(are_new, "the coordinators to be replaced", 600)
    assert (len(before), await leaders([*nodes, lab.second])) == (2, before)


async def test_with_no_cloud_the_sites_reboot_and_the_shop_then_loses_its_leaders_node(lab):
    nodes = [*lab.tills, lab.kiosk, lab.second]
    await asyncio.gather(*map(saved, nodes))
    for router in lab.routers:
        await router.cut()
    await reboot(*nodes)
    await the_leader([lab.kiosk, lab.second])
    await all_stand_by(lab.tills)
    for till in lab.tills:

        async def votes(till=till):
            return "its 3 voters" in (await till.run("curl -s http://127.0.0.1:10277/readyz")).out

        await until(votes, f"the etcd on {till.name}")
    active, _ = await the_leader(lab.tills)
    await active.power_off()
    await the_leader([each for each in lab.tills if each is not active])
