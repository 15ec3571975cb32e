"""Filters under a real kubelet and kube-proxy."""

import json

import pytest

from lab.cluster import start_cluster
from lab.joining import start_signers
from lab.node import start_node, web_pod
from lab.processes import eventually
from lab.rollout import slices_in
from lab.topology import Topology
from poolapi.contract import SETTINGS_NAME, SETTINGS_NAMESPACE, config_maps
from tests.cluster.conftest import checked_site
from tests.support.accounts import grant
from tests.support.certificates import approve_by_hand, status_when
from tests.support.needs import need_real_node
from tests.support.offline import config_map

PODS_PORT = "169.254.2.1 10268"


@pytest.fixture(scope="module")
async def node(tmp_path_factory):
    need_real_node()
    async with start_cluster(tmp_path_factory.mktemp("filters")) as cluster, checked_site(cluster) as site:
        await start_signers(cluster)
        chosen = json.dumps({"namespace": "kube-system", "kubernetesServiceNames": True})
        settings = {"metadata": {"name": SETTINGS_NAME}, "data": {"settings.json": chosen}}
        await cluster.admin.write("POST", config_maps(SETTINGS_NAMESPACE), settings)
        rule = {
            "apiGroups": [""],
            "resources": ["configmaps"],
            "resourceNames": [SETTINGS_NAME],
            "verbs": ["list", "watch"],
        }
        await grant(cluster, f"system:node:{site.node_name('a')}", rule)
        yield await start_node(site, "a", "--enable-dummy-if", "--proxy-secure-port=10268")


async def test_kube_proxys_rules_follow_the_annotation_and_the_nodes_pool(node):
    topology = Topology(node.hub.cluster, node)
    await topology.set_up()
    async for _, wanted in topology.steps():
        await topology.rules_become(wanted)
    assert node.programs["kube-proxy"].running
    assert len(node.hub.cloud_requests("list", "endpointslices")) == 1


async def test_an_unmodified_in_cluster_client_talks_to_the_hub_and_keeps_reading_offline(node):
    hub, cloud = node.hub, node.hub.cluster

    async def in_pod(*command):
        return (await node.exec("default", "client", *command)).out

    async def kubectl(*prefix):
        """With no kubeconfig, it uses what the pod mounts and is given in its environment."""
        return await in_pod(
            "env", *prefix, "/tools/kubectl", "get", "configmap", "prices", "-o", "jsonpath={.data.tea}"
        )

    await grant(
        cloud,
        "system:serviceaccount:default:default",
        {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"]},
    )
    await config_map(cloud, "default", "prices", tea="3")
    configuration = {"config.conf": "clientConnection:\n  kubeconfig: /somewhere\n"}
    await config_map(cloud, "kube-system", "kube-proxy", **configuration)
    # The lab's apiserver is on loopback, and so publishes no endpoints itself.
    listed = {
        "metadata": {"name": "kubernetes", "labels": {"kubernetes.io/service-name": "kubernetes"}},
        "addressType": "IPv4",
        "ports": [{"name": "https", "port": 6443}],
        "endpoints": [{"addresses": ["10.250.0.9"]}],
    }
    await cloud.admin.write("POST", slices_in("default"), listed)
    await approve_by_hand(hub, "serving")
    await status_when(hub, lambda status: status["podsPort"]["kubernetesServiceNames"], "the pods' port")

    client = web_pod("client", node.name)
    mounts = {"tools": "/opt/kubernetes/bin", "lib": "/lib", "lib64": "/lib64"}  # kubectl, and its loader
    client["spec"]["volumes"] = [{"name": name, "hostPath": {"path": path}} for name, path in mounts.items()]
    client["spec"]["containers"][0]["volumeMounts"] = [{"name": name, "mountPath": f"/{name}"} for name in mounts]
    pinned = web_pod("pinned", node.name, config_map="kube-proxy")
    pinned["spec"]["containers"][0]["env"] = [{"name": "KUBERNETES_SERVICE_HOST", "value": "cloud.example.com"}]
    await cloud.admin.write("POST", "/api/v1/namespaces/default/pods", client)
    await cloud.admin.write("POST", "/api/v1/namespaces/kube-system/pods", pinned)

    address = ("sh", "-c", "echo -n $KUBERNETES_SERVICE_HOST $KUBERNETES_SERVICE_PORT")
    assert await eventually(lambda: in_pod(*address), "the pod to run") == PODS_PORT
    assert await kubectl() == "3"
    by_name = ("KUBERNETES_SERVICE_HOST=kubernetes.default.svc.cluster.local", "KUBERNETES_SERVICE_PORT=443")
    assert await eventually(lambda: kubectl(*by_name), "an answer by the Service's name") == "3"

    async def in_pinned(*command):
        return (await node.exec("kube-system", "pinned", *command)).out

    assert await eventually(lambda: in_pinned(*address), "the other pod to run") == PODS_PORT
    assert "  #kubeconfig: /somewhere" in await in_pinned("cat", "/config/config.conf")
    assert "cloud.example.com" in json.dumps(await cloud.admin.read("/api/v1/namespaces/kube-system/pods/pinned"))

    await hub.link.cut()
    assert await kubectl() == "3"
    await hub.cache_saved()
    await node.power_off()
    await node.power_on()
    assert await eventually(kubectl, "the pod to read again after a reboot") == "3"
