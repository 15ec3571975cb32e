"""The manager against the real node-lifecycle, taint-eviction and ReplicaSet controllers."""

import asyncio
import math
import time

import pytest

from coordinator.manager.tolerations import RECORD, NodeTerms, PodTerms
from lab import autonomy
from lab.autonomy import BareNode, annotate
from lab.cluster import start_cluster
from lab.manager import NAMESPACE, install_chart, start_manager
from lab.processes import eventually

PODS = "/api/v1/namespaces/default/pods"
OWN = 5
CONTAINERS = [{"name": "till", "image": "till"}]


@pytest.fixture(scope="module")
async def cloud(tmp_path_factory):
    async with start_cluster(tmp_path_factory.mktemp("autonomy"), *autonomy.apiserver_flags(OWN)) as cluster:
        controllers = cluster.start_controllers(*autonomy.CONTROLLERS, flags=autonomy.controller_flags(5))
        await asyncio.gather(controllers, install_chart(cluster))
        cluster.manager = await start_manager(cluster)
        # With most nodes down, Kubernetes slows its evictions or stops them.
        for number in range(3):
            await BareNode(cluster, f"elsewhere-{number}").turn_on()
        yield cluster
        assert "Traceback" not in cluster.manager.process.log()


async def add_pod(cloud, name, node, tolerations=()):
    spec = {"nodeName": node, "containers": CONTAINERS, "tolerations": list(tolerations)}
    return await cloud.admin.write("POST", PODS, {"metadata": {"name": name}, "spec": spec})


async def add_node(cloud, name, duration=None, tolerations=()):
    """With a pod of the same name."""
    node = await BareNode(cloud, name).turn_on()
    await annotate(cloud, name, duration)
    await eventually(lambda: is_present(cloud, name), f"{name} to be ready")
    await add_pod(cloud, name, name, tolerations)
    return node


async def absent_since(cloud, node):
    return NodeTerms.of(await cloud.admin.read(f"/api/v1/nodes/{node}")).absent_since


async def is_present(cloud, node):
    return not (await cloud.admin.read(f"/api/v1/nodes/{node}"))["spec"].get("taints")


async def cut_off(cloud, node):
    await node.turn_off()
    return await eventually(lambda: absent_since(cloud, node.name), f"{node.name} to be tainted")


async def tolerates(cloud, pod, seconds):
    async def so():
        found = await cloud.admin.read(f"{PODS}/{pod}")
        return PodTerms.of(found).seconds == (seconds, seconds) and found

    return await eventually(so, f"{pod} to tolerate {seconds} s")


async def is_evicted(cloud, pod):
    return "deletionTimestamp" in (await cloud.admin.read(f"{PODS}/{pod}"))["metadata"]


async def evicted(cloud, pod):
    await eventually(lambda: is_evicted(cloud, pod), f"{pod} to be evicted")
    return time.time()


async def outlast_toleration(cloud, node):
    """By a pod that is made now, on a node that has no annotation and is absent too."""
    await add_pod(cloud, name := f"witness-{time.monotonic_ns()}", node)
    await evicted(cloud, name)


@pytest.mark.long
async def test_only_an_annotated_node_keeps_its_pods_and_only_while_it_is_annotated(cloud):
    plain, kept = await asyncio.gather(add_node(cloud, "plain"), add_node(cloud, "kept", "72h"))
    for node in ("plain", "kept"):
        labels = {"app": node}
        template = {"metadata": {"labels": labels}, "spec": {"nodeName": node, "containers": CONTAINERS}}
        spec = {"replicas": 2, "selector": {"matchLabels": labels}, "template": template}
        await cloud.admin.write(
            "POST", "/apis/apps/v1/namespaces/default/replicasets", {"metadata": {"name": node}, "spec": spec}
        )

    async def replicas(node):
        pods = (await cloud.admin.read(f"{PODS}?labelSelector=app%3D{node}"))["items"]
        return {each["metadata"]["name"] for each in pods if "deletionTimestamp" not in each["metadata"]}

    async def both_made():
        found = {node: await replicas(node) for node in ("plain", "kept")}
        return all(len(each) == 2 for each in found.values()) and found

    before = await eventually(both_made, "the ReplicaSets' pods")
    await tolerates(cloud, "kept", 72 * 3600)
    await asyncio.gather(cut_off(cloud, plain), cut_off(cloud, kept))
    await add_pod(cloud, "later", "kept")
    await add_pod(cloud, "deleted", "kept")
    await cloud.admin.write("DELETE", f"{PODS}/deleted")
    await evicted(cloud, "plain")
    await outlast_toleration(cloud, "plain")
    assert not before["plain"] & await replicas("plain")
    assert await replicas("kept") == before["kept"]
    assert [await is_evicted(cloud, each) for each in ("kept", "later", "deleted")] == [False, False, True]
    assert await cloud.manager.api.metric("yurthub_manager_autonomous_nodes", state="absent") == 1

    await kept.turn_on()
    await tolerates(cloud, "later", 72 * 3600)
    await annotate(cloud, "kept", None)
    assert RECORD not in (await tolerates(cloud, "kept", OWN))["metadata"].get("annotations", {})
    await cloud.admin.write("DELETE", "/apis/apps/v1/namespaces/default/replicasets/plain")


async def test_the_managers_account_can_change_nothing_else_of_a_pod(cloud):
    await add_pod(cloud, "guarded", "elsewhere-0")
    as_manager = {"Impersonate-User": f"system:serviceaccount:{NAMESPACE}:yurthub-manager"}

    async def policy_in_force():
        """The apiserver takes up a new policy only once a second."""
        label = {"metadata": {"labels": {"app": "other"}}}
        return (await cloud.admin.call("PATCH", f"{PODS}/guarded?dryRun=All", label, as_manager)).status != 200

    await eventually(policy_in_force, "the chart's policy")
    for change in (
        {
            "spec": {
                "containers": [(await cloud.admin.read(f"{PODS}/guarded"))["spec"]["containers"][0] | {"image": "x"}]
            }
        },
        {"metadata": {"labels": {"app": "other"}}},
        {"metadata": {"annotations": {"other": "x"}}},
    ):
        reply = await cloud.admin.call("PATCH", f"{PODS}/guarded", change, as_manager)
        assert "may change only a pod's tolerations" in reply.json["message"]


async def test_a_duration_that_cannot_be_read_keeps_the_pods_and_is_reported(cloud):
    await add_node(cloud, "typo", "3d")
    await tolerates(cloud, "typo", math.inf)
    (problem,) = (await cloud.manager.status())["problems"]
    assert "node typo" in problem
    assert "'3d' is not a duration such as 72h" in problem
    await annotate(cloud, "typo", None)
    await tolerates(cloud, "typo", OWN)


@pytest.mark.long
async def test_the_duration_is_kept_however_it_changes_during_the_outage(cloud):
    patient = [{"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 12}]

    async def runs_out():
        since = await cut_off(cloud, await add_node(cloud, "runs-out", "15s"))
        assert await evicted(cloud, "runs-out") >= since + 15

    async def given_late():
        await cut_off(cloud, await add_node(cloud, "late", tolerations=patient))
        await annotate(cloud, "late", "1h")
        await add_pod(cloud, "timer", "runs-out", [patient[0] | {"tolerationSeconds": 20}])
        await evicted(cloud, "timer")
        assert not await is_evicted(cloud, "late")
        await annotate(cloud, "late", "13s")
        await evicted(cloud, "late")

    async def taken_away():
        await cut_off(cloud, await add_node(cloud, "taken", "1h"))
        await tolerates(cloud, "taken", math.inf)
        await annotate(cloud, "taken", None)
        await evicted(cloud, "taken")

    async def tainted_by_hand():
        await add_node(cloud, "drained", "1h", patient)
        await tolerates(cloud, "drained", 3600)
        taint = {"key": "example.com/retired", "effect": "NoExecute"}
        await cloud.admin.write("PATCH", "/api/v1/nodes/drained", {"spec": {"taints": [taint]}})
        await evicted(cloud, "drained")

    for number in range(3, 6):
        await BareNode(cloud, f"elsewhere-{number}").turn_on()
    await asyncio.gather(runs_out(), given_late(), taken_away(), tainted_by_hand())


@pytest.mark.long
async def test_pods_are_kept_while_the_manager_is_down_and_it_catches_up(cloud):
    alone, witness = await add_node(cloud, "alone", "1h"), await add_node(cloud, "witness")
    await tolerates(cloud, "alone", 3600)
    await cloud.manager.process.stop()
    await asyncio.gather(cut_off(cloud, alone), cut_off(cloud, witness))
    await outlast_toleration(cloud, "witness")
    assert not await is_evicted(cloud, "alone")
    await annotate(cloud, "alone", None)
    await cloud.manager.process.start()
    await evicted(cloud, "alone")


@pytest.mark.long
async def test_turned_off_the_manager_has_no_right_to_pods_and_no_problem(cloud):
    await install_chart(cloud, {"autonomy": {"enabled": False}, "rollouts": {"enabled": False}})
    account = f"system:serviceaccount:{NAMESPACE}:yurthub-manager"
    await cloud.wait_for_access(account, [], {"verb": "list", "resource": "pods"}, allowed=False)
    off = await add_node(cloud, "off", "1h")
    await cut_off(cloud, off)
    await evicted(cloud, "off")
    assert (await cloud.manager.status())["problems"] == []
    await install_chart(cloud)
    await add_node(cloud, "on", "1h")
    await tolerates(cloud, "on", 3600)
