"""Where a real scheduler puts the chart's pods."""

import pytest

from lab.charts import helm
from lab.cluster import start_cluster
from lab.manager import CHART, NAMESPACE, WORKLOAD_CONTROLLERS, helm_target, install_chart
from lab.processes import eventually

pytestmark = pytest.mark.long

CONTROL_PLANE = "node-role.kubernetes.io/control-plane"
PARTS = ("manager", "gateway")


def values(**each):
    return {"manager": {"replicas": 1, **each}, "gateway": {"replicas": 1, "enabled": True, "tlsSecret": "tls", **each}}


@pytest.fixture
async def cloud(tmp_path):
    async with start_cluster(tmp_path) as cluster:
        await cluster.start_controllers(*WORKLOAD_CONTROLLERS)
        await cluster.start_scheduler()
        await add_node(cluster, "edge", {})
        yield cluster


async def add_node(cluster, name, labels):
    room = {"cpu": "8", "memory": "8Gi", "pods": "100"}
    node = {"metadata": {"name": name, "labels": labels}, "status": {"capacity": room, "allocatable": room}}
    await cluster.admin.write("POST", "/api/v1/nodes", node)
    await cluster.admin.write("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": None}})


async def placed(cluster, selector=None):
    """The nodes of the pods with that selector, once the scheduler has judged both. None for one that fits nowhere."""

    async def judged():
        pods = (await cluster.admin.read(f"/api/v1/namespaces/{NAMESPACE}/pods"))["items"]
        found = [pod for pod in pods if pod["status"].get("conditions") and pod["spec"].get("nodeSelector") == selector]
        return len(found) == len(PARTS) and [pod["spec"].get("nodeName") for pod in found]

    return await eventually(judged, "the scheduler to judge the pods")


async def test_they_wait_for_a_control_plane_node_or_a_selector_and_never_take_an_edge_machine(cloud):
    await install_chart(cloud, values())
    assert await placed(cloud) == [None, None]

    await add_node(cloud, "master", {CONTROL_PLANE: ""})

    async def on_the_control_plane():
        return await placed(cloud) == ["master", "master"]

    await eventually(on_the_control_plane, "the pods to go to the control plane")
    await add_node(cloud, "worker", {"in": "cloud"})
    await install_chart(cloud, values(nodeSelector={"in": "cloud"}))
    assert await placed(cloud, {"in": "cloud"}) == ["worker", "worker"]


async def test_an_upgrade_does_not_strand_a_release_that_ran_without_a_control_plane(cloud):
    await install_chart(cloud, values(nodeSelector={"in": "cloud"}))
    path = f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/yurthub-manager"
    # As the chart had it before: no selector, and only a preference for the control plane.
    earlier = await cloud.admin.write("PATCH", path, {"spec": {"template": {"spec": {"nodeSelector": None}}}})
    notes = (await helm("upgrade", "yurthub", CHART, "--reset-values", *helm_target(cloud))).checked()
    assert "WARNING: the manager can run on an edge machine" in notes
    now = await cloud.admin.read(path)
    assert now["spec"]["template"]["spec"]["affinity"] == earlier["spec"]["template"]["spec"]["affinity"]
