"""With the chart's defaults, a site of three nodes keeps its pods when it is cut off, and replaces a dead node's.

A coordinator tolerates its node's absence for Kubernetes' usual 300 s, so each test takes over five minutes.
"""

import asyncio
import time
from types import SimpleNamespace

import pytest

from coordinator.manager.node_conditions import CONDITION
from coordinator.manager.policy import timestamp
from coordinator.manager.tolerations import TAINTS, NodeTerms
from tests.support.kubeadm import (
    POOL_LABEL,
    add_nodes,
    install_chart,
    install_hub,
    pods_ready,
    routed_cluster,
    status,
    until,
    web_pod,
)

OWN, USUAL, ALLOWED = 45, 300, 60
COORDINATORS = "-n yurthub-system -l yurthub.io/pool=shop"


@pytest.fixture(scope="module")
async def lab(tmp_path_factory, release, programs):
    """`outsider` shares the site's link, but is in no pool."""
    async with routed_cluster(tmp_path_factory.mktemp("dead"), programs) as cluster:
        await install_chart(cluster, release)
        shop = await cluster.add_site()
        *tills, outsider = await add_nodes(cluster, shop, "till-1", "till-2", "till-3", "outsider")
        # Kubernetes stops evicting in a small zone that is mostly down, but not in one that is wholly down.
        await cluster.sh("kubectl label node till-1 till-2 till-3 outsider topology.kubernetes.io/zone=shop")
        await cluster.sh(f"kubectl label node till-1 till-2 till-3 {POOL_LABEL}=shop")
        await asyncio.gather(*(install_hub(each, release) for each in tills))
        yield SimpleNamespace(cluster=cluster, shop=shop, tills=tills, outsider=outsider)


async def running(cluster, selection):
    """By node, when the container of each pod that is not being deleted started."""
    return {
        pod["spec"]["nodeName"]: timestamp(each["state"]["running"]["startedAt"])
        for pod in (await cluster.get(f"pods {selection}"))["items"]
        for each in pod["status"].get("containerStatuses", ())
        if "running" in each["state"] and "deletionTimestamp" not in pod["metadata"]
    }


async def settle(lab, app):
    """Returns the node of the coordinator that is in use, once it also runs the one pod of a new Deployment."""

    async def in_use():
        found = [await status(each) for each in lab.tills]
        whole = all(len(each["site"]["nodes"]) == 3 and not each["site"]["silent"] for each in found)
        servers = {each["coordinator"]["server"] for each in found if each["coordinator"]}
        if whole and len(servers) == 1 and len(await running(lab.cluster, COORDINATORS)) == 2:
            return next((each for each in lab.tills if f"{each.addresses[0]}:" in str(servers)), None)
        return None

    await pods_ready(lab.cluster)
    node = await until(in_use, "the hubs to meet at one of two coordinators", 300)
    tolerations = [
        {"key": each, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": OWN} for each in TAINTS
    ]
    there = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name]}]}
    affinity = {
        "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": there}]}
    }
    pod = web_pod(app, node, nodeSelector={POOL_LABEL: "shop"}, tolerations=tolerations, affinity=affinity)
    labels = pod["metadata"]["labels"]
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod["spec"]}}
    await lab.cluster.apply({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": app}, "spec": spec})
    assert list(await until(lambda: running(lab.cluster, f"-l app={app}"), "the application")) == [node.name]
    return node


async def condition(cluster, node):
    listed = (await cluster.get(f"node {node.name}"))["status"]["conditions"]
    return next((each for each in listed if each["type"] == CONDITION), None)


async def tainted(lab):
    """Waits until all of the pool's nodes are, and returns when the last was."""

    async def since():
        found = [NodeTerms.of(each).absent_since for each in (await lab.cluster.get(f"nodes -l {POOL_LABEL}"))["items"]]
        return all(found) and max(found)

    return await until(since, "the site's nodes to be tainted")


async def is_replaced_in_time(lab, dead, app, began, what):
    cluster, neighbours = lab.cluster, [each.name for each in lab.tills if each is not dead]
    for selection, count, toleration in ((f"-l app={app}", 1, OWN), (COORDINATORS, 2, USUAL)):

        async def moved(selection=selection, count=count):
            found = await running(cluster, selection)
            return len(found.keys() & neighbours) == count and max(found.values())

        seconds = await until(moved, f"pods {selection} to run on the neighbours", toleration + 3 * ALLOWED) - began
        print(f"pods {selection}, which tolerate {toleration} s, ran on a neighbour {seconds:.0f} s after {what}")
        assert toleration - ALLOWED / 2 <= seconds <= toleration + ALLOWED
    found = await condition(cluster, dead)
    assert (found["status"], found["reason"]) == ("True", "ReportedSilent")
    assert ", ".join(neighbours) in found["message"]
    described = await cluster.sh(f"kubectl describe node {dead.name}")
    assert "ReportedSilent" in described.partition("\nEvents:")[2]
    assert "out-of-service" not in described
    # Nothing was deleted by force: only kubelet can say that a pod has stopped.
    assert dead.name in await cluster.sh(f"kubectl get pods -l app={app} -o wide")


async def test_a_site_that_is_cut_off_for_longer_than_its_pods_tolerate_loses_none(lab):
    cluster = lab.cluster
    await settle(lab, "kept")

    async def in_the_pool():
        return {
            pod["metadata"]["uid"]: pod["metadata"].get("deletionTimestamp")
            for pod in (await cluster.get("pods -A"))["items"]
            if pod["spec"].get("nodeName", "").startswith("till-")
        }

    before = await in_the_pool()
    containers = [(await each.running("kept"), await each.running("coordinator")) for each in lab.tills]
    assert (await cluster.get("hubs"))["items"] == []
    began = time.time()
    await lab.shop.cut()
    last = await tainted(lab)
    # The control. It is made now, so it tolerates the outage for longer than any pod of the pool would.
    await cluster.apply(web_pod("control", lab.outsider, nodeName=lab.outsider.name))

    async def control_is_evicted():
        return "deletionTimestamp" in (await cluster.get("pod control"))["metadata"]

    await until(control_is_evicted, "Kubernetes to evict the pod outside the pool", USUAL + 2 * ALLOWED)
    assert time.time() > last + USUAL
    assert await in_the_pool() == before
    assert {(await condition(cluster, each))["reason"] for each in lab.tills} == {"PoolUnreachable"}
    await lab.shop.mend()
    print(f"the site was cut off for {time.time() - began:.0f} s")

    async def all_back():
        return not any([await condition(cluster, each) for each in lab.tills])

    await until(all_back, "the Nodes' conditions to go")
    await pods_ready(cluster)
    assert await in_the_pool() == before
    assert [(await each.running("kept"), await each.running("coordinator")) for each in lab.tills] == containers
    assert "ReportedSilent" not in await cluster.sh("kubectl get events")


async def test_the_pods_of_a_node_that_is_switched_off_run_on_a_neighbour(lab):
    dead = await settle(lab, "online")
    began = time.time()
    await dead.power_off()
    try:
        await is_replaced_in_time(lab, dead, "online", began, "the node lost power")
    finally:
        await dead.power_on()

    async def is_back():
        return not await condition(lab.cluster, dead)

    await until(is_back, "the Node's condition to go")


async def test_those_of_a_node_that_dies_during_an_outage_do_once_the_link_is_back(lab):
    dead = await settle(lab, "offline")
    await lab.shop.cut()
    await tainted(lab)
    await dead.power_off()
    neighbour = next(each for each in lab.tills if each is not dead)

    async def is_missed():
        return dead.name in (await status(neighbour))["site"]["silent"]

    await until(is_missed, "the site to miss the node")
    began = time.time()
    await lab.shop.mend()
    await is_replaced_in_time(lab, dead, "offline", began, "the link came back")
