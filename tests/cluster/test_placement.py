"""Where the real scheduler puts the charts' pods that hold rights over the whole cluster."""

import json

import pytest

from lab import charts
from lab.cluster import start_cluster
from lab.manager import CHART, CLOUD_LABEL, NAMESPACE, helm_target, install_chart
from lab.processes import eventually
from poolapi.contract import POOL_LABEL

CONTROL_PLANE = "node-role.kubernetes.io/control-plane"
VALUES = {"gateway": {"enabled": True, "tlsSecret": "gateway-tls"}}
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"


@pytest.fixture(scope="module")
async def installed(tmp_path_factory):
    async with start_cluster(tmp_path_factory.mktemp("placement")) as cluster:
        await cluster.start_scheduler()
        await install_chart(cluster, VALUES)
        await cluster.create_namespace("clusternet-system")
        await charts.install(cluster, NAMESPACE, {"syncRules": {"enabled": True}})
        yield cluster


@pytest.fixture
async def cluster(installed):
    """With one edge node, which has no taint and every label that it could give itself."""
    claims = {"kubernetes.io/os": "linux", "openyurt.io/is-edge-worker": "false", "cloud": "true"}
    await add_node(installed, "till", own_labels=claims)
    yield installed
    await installed.admin.write("DELETE", f"{PODS}?gracePeriodSeconds=0")
    await installed.admin.write("DELETE", "/api/v1/nodes")


async def add_node(cluster, name, own_labels=None, labels=None, taints=None):
    status = {"allocatable": {"cpu": "8", "memory": "16Gi", "pods": "100"}}
    registered = {"metadata": {"name": name, "labels": own_labels}, "status": status}
    await cluster.client(cluster.node_identity(name)).write("POST", "/api/v1/nodes", registered)
    by_the_administrator = {"metadata": {"labels": labels or {}}, "spec": {"taints": taints}}
    await cluster.admin.write("PATCH", f"/api/v1/nodes/{name}", by_the_administrator)


async def create_pods(cluster):
    deployments = (await cluster.admin.read(f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments"))["items"]
    assert len(deployments) == 4
    for each in deployments:
        pod = {"metadata": {"name": each["metadata"]["name"]}, "spec": each["spec"]["template"]["spec"]}
        await cluster.admin.write("POST", PODS, pod)


async def placed(cluster, refusal=""):
    """The pods' nodes, once each pod has one or was given that refusal."""

    async def decided():
        pods = (await cluster.admin.read(PODS))["items"]
        waiting = [each["status"] for each in pods if "nodeName" not in each["spec"]]
        if all(refusal and refusal in str(each) for each in waiting):
            return {each["metadata"]["name"]: each["spec"].get("nodeName") for each in pods}
        return None

    return await eventually(decided, "the scheduler to decide")


async def notes(cluster):
    arguments = ("upgrade", "yurthub", CHART, "--dry-run=server", "--values", "-", *helm_target(cluster))
    return (await charts.helm(*arguments, stdin=json.dumps(VALUES))).checked().partition("NOTES:")[2]


async def test_they_wait_for_a_control_plane_node_and_do_not_take_an_edge_node(cluster):
    await create_pods(cluster)
    assert set((await placed(cluster, "1 node(s) didn't match Pod's node affinity")).values()) == {None}
    for label in (CONTROL_PLANE, CLOUD_LABEL):
        claim = {"metadata": {"labels": {label: "true"}}}
        reply = await cluster.client(cluster.node_identity("till")).call("PATCH", "/api/v1/nodes/till", claim)
        assert reply.status == 403

    await add_node(
        cluster, "master", labels={CONTROL_PLANE: ""}, taints=[{"key": CONTROL_PLANE, "effect": "NoSchedule"}]
    )
    assert set((await placed(cluster)).values()) == {"master"}


async def test_with_a_hosted_control_plane_they_run_on_nodes_that_are_labelled_as_in_the_cloud(cluster):
    await add_node(cluster, "till-in-a-pool", labels={POOL_LABEL: "shop", CLOUD_LABEL: "true"})
    assert f"kubectl label node NAME {CLOUD_LABEL}=true" in await notes(cluster)
    await create_pods(cluster)
    assert set((await placed(cluster, "2 node(s) didn't match Pod's node affinity")).values()) == {None}

    await add_node(cluster, "worker", labels={CLOUD_LABEL: "true"})
    assert set((await placed(cluster)).values()) == {"worker"}
    assert CLOUD_LABEL not in await notes(cluster)


@pytest.mark.parametrize("namespace", ["default", "kube-system", "kube-public"])
async def test_the_chart_refuses_a_namespace_whose_secrets_and_config_maps_are_others(namespace):
    assert "--namespace yurthub-system" in (await charts.helm("template", CHART, "--namespace", namespace)).err
