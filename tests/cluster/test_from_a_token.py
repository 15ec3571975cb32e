"""From `helm install` and a join token to running pools, with a real controller-manager, scheduler and kubelet."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest

from lab.charts import helm
from lab.cluster import start_cluster
from lab.joining import start_signers
from lab.manager import (
    NAMESPACE,
    WORKLOAD_CONTROLLERS,
    helm_target,
    install_chart,
    invite_to,
    label_as_in_cloud,
    register,
    register_neighbour,
    start_manager,
)
from lab.node import add_hub_beside, start_node, web_pod
from lab.node.image import IMAGE
from lab.node.product import chart_values, host_folders
from lab.processes import eventually
from lab.rollout import slices_in
from lab.watchers import Watcher, list_version, watch_from
from poolapi.contract import POOL_LABEL
from tests.cluster.conftest import checked_site
from tests.support.accounts import EVERYTHING, make_account
from tests.support.certificates import is_healthy, pool_flags, status_when
from tests.support.managed import DEPLOYMENTS, serve_kubernetes_service
from tests.support.needs import need_real_node
from tests.support.objects import small_slice

pytestmark = pytest.mark.timeout(900)

SLICES = "discovery.k8s.io/v1/endpointslices"
VALUES = chart_values(IMAGE)
VALUES["manager"]["replicas"] = 0  # a process stands in for the pod, but for the last test


@pytest.fixture(scope="module")
async def cloud(tmp_path_factory):
    need_real_node()
    async with start_cluster(tmp_path_factory.mktemp("token")) as cluster:
        await asyncio.gather(
            start_signers(cluster, *WORKLOAD_CONTROLLERS), cluster.start_scheduler(), install_chart(cluster, VALUES)
        )
        cluster.manager = await start_manager(cluster)
        yield cluster
        assert "Traceback" not in cluster.manager.process.log()


@pytest.fixture(scope="module")
async def shop(cloud):
    """A real node, whose kubelet uses the TLS port, and two more hubs on its network."""
    async with checked_site(cloud) as site:
        join = (await invite_to(cloud, site.pool)).flags
        site.node = await start_node(site, "a", *pool_flags(site), join=join, tls_port=10268)
        await asyncio.gather(*(add_hub_beside(site, site.node, short, *pool_flags(site), join=join) for short in "bc"))
        for short in "bc":
            await register(cloud, site.node_name(short))
        await formed(site)
        yield site


async def formed(site):
    for hub in site.hubs:
        await status_when(hub, lambda status: status["leader"], f"{hub.name} to find its pool", 240)
    return await site.leader()


async def coordinators_on(node):
    return [each.pod for each in await node.containers() if each.running and each.name == "coordinator"]


async def test_three_hubs_with_a_token_and_a_hash_form_a_pool_around_the_managers_pod(cloud, shop):
    (pod,) = await coordinators_on(shop.node)
    assert pod.startswith(f"pool-{shop.pool}-")
    nodes = (await cloud.admin.read("/api/v1/nodes"))["items"]
    assert [each["metadata"]["labels"][POOL_LABEL] for each in nodes] == [shop.pool] * 3

    leader, path = await shop.leader(), slices_in("default")
    async with AsyncExitStack() as stack:
        watchers = [
            await stack.enter_async_context(Watcher(hub.api, watch_from(path, await list_version(hub.api, path))))
            for hub in shop.hubs
        ]
        # A hub that listed before the leader did stays with the cloud until a change takes it into the pool's history.
        await cloud.admin.write("POST", path, small_slice("first"))
        for hub in shop.hubs:
            await hub.reads_from(SLICES, "cloud" if hub is leader else "coordinator")
        await cloud.admin.write("POST", path, small_slice("shared"))
        for watcher in watchers:
            await watcher.wait_for(2)
    for hub in shop.hubs:
        status = await is_healthy(hub)
        assert status["coordinator"]["server"] == f"https://{shop.node.network.address}:10270"
    assert (await cloud.manager.status())["problems"] == []


async def test_in_cluster_client_go_reaches_the_pods_port_with_what_a_pod_mounts(cloud, shop, informers):
    node = shop.node
    port = (await status_when(node.hub, lambda status: status["podsPort"]["serving"], "the pods' port"))["podsPort"]
    assert "169.254.2.1/32" in (await node.run("ip", "address", "show", "hub-dummy0")).checked()
    resources = ["services", "endpoints", "endpointslices"]
    rule = {"apiGroups": ["", "discovery.k8s.io"], "resources": resources, "verbs": ["list", "watch"]}
    account = await make_account(cloud, "default", "reader", rule)
    node.machine.write_config("clientgo", informers.read_bytes(), 0o755)
    volumes, mounts = host_folders("/opt/config/clientgo")
    where = {"KUBERNETES_SERVICE_HOST": port["address"], "KUBERNETES_SERVICE_PORT": str(port["port"])}
    container = {"name": "reader", "image": IMAGE, "imagePullPolicy": "Never", "volumeMounts": mounts}
    container["env"] = [{"name": name, "value": value} for name, value in where.items()]
    spec = {"nodeName": node.name, "serviceAccountName": "reader", "containers": [container], "volumes": volumes}
    await cloud.admin.write("POST", "/api/v1/namespaces/default/pods", {"metadata": {"name": "reader"}, "spec": spec})

    async def runs():
        return any(each.running and each.pod == "reader" for each in await node.containers())

    await eventually(runs, "the pod to run", 120)
    said = (await node.exec("default", "reader", "sh", "-c", "echo | /opt/config/clientgo --in-cluster")).checked()
    report = json.loads(said.removeprefix("synced\n"))
    assert {each["metadata"]["name"] for each in report["services"]} == {"kubernetes", "yurthub-manager"}
    assert {each["status"] for each in report["requests"]} == {200}
    assert "selfsubjectaccessreviews" in {each.resource for each in cloud.audited() if each.user == account.user}


@pytest.mark.long
async def test_the_tls_port_carries_exec_and_gets_its_interface_back(cloud, shop):
    node, account = shop.node, await make_account(cloud, "default", "operator", EVERYTHING)
    await cloud.admin.write("POST", "/api/v1/namespaces/default/pods", web_pod("web", node.name))
    (await node.run("ip", "link", "delete", "hub-dummy0")).checked()
    about = {"certificate-authority-data": "", "certificate-authority": "/opt/config/ca.crt"}
    made = cloud.kubeconfig(shop.folder / "operator", "https://169.254.2.1:10268", {"token": account.token}, about)
    node.machine.write_config("operator", made.read_bytes())
    kubectl = ("/opt/kubernetes/bin/kubectl", "--kubeconfig=/opt/config/operator", "--cache-dir=/tmp")

    async def echoes():
        return (await node.run(*kubectl, "exec", "-i", "web", "--", "cat", stdin="there and back")).out

    assert await eventually(echoes, "exec through the pods' port", 120) == "there and back"


@pytest.mark.long
async def test_a_pool_made_later_gets_its_own_coordinator_which_survives_an_offline_reboot(cloud, shop):
    async with checked_site(cloud) as site:
        join = (await invite_to(cloud, site.pool)).flags
        neighbour = await register_neighbour(cloud, site.pool)
        node = await start_node(site, "a", *pool_flags(site), join=join, tls_port=10268)
        await formed(site)
        (pod,) = await coordinators_on(node)
        assert pod.startswith(f"pool-{site.pool}-")
        assert len(await coordinators_on(shop.node)) == 1

        await status_when(node.hub, lambda status: status["podsPort"]["serving"], "the pods' port")
        await node.hub.cache_saved()
        await node.hub.link.cut()
        await node.power_off()
        await node.power_on()
        status = await status_when(node.hub, lambda status: status["coordinator"]["healthy"], "the coordinator", 240)
        assert (status["cloud"]["healthy"], status["podsPort"]["serving"]) == (False, True)

    for each in (node.name, neighbour):
        await cloud.admin.write("DELETE", f"/api/v1/nodes/{each}")

    async def removed():
        return (await cloud.admin.get(f"{DEPLOYMENTS}/pool-{site.pool}")).status == 404

    await eventually(removed, "the coordinator to go with its pool")


@pytest.mark.long
async def test_the_charts_own_pod_manages_and_uninstalling_removes_the_coordinators(cloud, shop):
    await cloud.manager.process.stop()
    async with checked_site(cloud) as site:
        node = await start_node(site, "cloud")
        await serve_kubernetes_service(site, node)
        await label_as_in_cloud(cloud, node.name)
        await install_chart(cloud, VALUES | {"manager": VALUES["manager"] | {"replicas": 1}})
        await register(cloud, "late", "late")

        async def managed():
            ready = (await cloud.admin.read(f"{DEPLOYMENTS}/yurthub-manager"))["status"].get("readyReplicas")
            return ready and (await cloud.admin.get(f"{DEPLOYMENTS}/pool-late")).status == 200

        await eventually(managed, "the manager's pod to make a coordinator", 240)
        (await helm("uninstall", "yurthub", *helm_target(cloud))).checked()

        async def gone():
            return not (await cloud.admin.read(DEPLOYMENTS))["items"] and not await coordinators_on(shop.node)

        await eventually(gone, "the coordinators to go with the chart", 120)
    assert (await cloud.admin.get(f"/api/v1/namespaces/{NAMESPACE}/secrets/yurthub-pool-ca")).status == 200
