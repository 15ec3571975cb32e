"""The gateway as the chart installs it."""

import pytest

from lab.charts import helm
from lab.cluster import start_cluster
from lab.gateway import start_gateway
from lab.manager import CHART, NAMESPACE, WORKLOAD_CONTROLLERS, install_chart, label_as_in_cloud
from lab.mounts import MountedConfigMap, as_kubelet
from lab.node import add_hub_beside, start_node
from lab.node.image import IMAGE
from lab.node.product import chart_values
from lab.processes import eventually
from lab.rollout import SLICES, SLICES_PATH
from tests.cluster.conftest import checked_site
from tests.cluster.test_gateway import has_problem
from tests.support.accounts import Account, grant
from tests.support.audience import audience_of, lists_on_the_link
from tests.support.managed import serve_kubernetes_service
from tests.support.needs import etcd_binary, need_real_node
from tests.support.renewals import LEASES, Renewer, renews_through_gateway, until_through_gateway

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

OWN = f"/api/v1/namespaces/{NAMESPACE}"
ENABLED = {"enabled": True, "tlsSecret": "gateway-tls"}


async def test_it_is_off_by_default_and_needs_a_certificate():
    template = ("template", CHART, "--namespace", NAMESPACE)
    assert "yurthub-gateway" not in (await helm(*template)).checked()
    assert "gateway.tlsSecret must name" in (await helm(*template, "--set", "gateway.enabled=true")).err


async def test_its_account_reads_what_is_pool_scope_and_no_more(own_cluster, own_site):
    extra = {"apiGroups": [""], "resources": ["namespaces"]}
    await install_chart(own_cluster, {"gateway": ENABLED, "pools": {"extraResources": [extra]}})
    issued = await own_cluster.admin.write("POST", f"{OWN}/serviceaccounts/yurthub-gateway/token", {"spec": {}})
    account = (f"system:serviceaccount:{NAMESPACE}:yurthub-gateway", issued["status"]["token"])
    gateway = await start_gateway(own_site, account=account)
    shared = (SLICES, "/v1/services", "/v1/endpoints", "/v1/nodes", "/v1/namespaces")
    hub, _ = await gateway.add_hub("a", "--pool-scope-resources", ",".join([*shared, "/v1/limitranges"]))
    for resource in shared:
        await hub.api.read(SLICES_PATH if resource == SLICES else f"/api{resource}")
        await hub.reads_from(resource, "gateway")

    rule = {"apiGroups": [""], "resources": ["limitranges"], "verbs": ["list", "watch"]}
    await grant(own_cluster, f"system:node:{hub.name}", rule)
    await hub.api.read("/api/v1/limitranges")
    await hub.reads_from("/v1/limitranges", "cloud")
    await has_problem(hub, 'yurthub-gateway" cannot list resource "limitranges"')


async def test_its_account_can_send_a_config_map_as_a_delta_and_read_no_secret(own_cluster, own_site):
    await install_chart(own_cluster, {"gateway": ENABLED})
    issued = await own_cluster.admin.write("POST", f"{OWN}/serviceaccounts/yurthub-gateway/token", {"spec": {}})
    account = Account(f"system:serviceaccount:{NAMESPACE}:yurthub-gateway", issued["status"]["token"])
    hub, _ = await (await start_gateway(own_site, account=(account.user, account.token))).add_hub("a")
    await (prices := MountedConfigMap(own_cluster, "default")).create()
    await prices.mount_on(hub.name)
    async with await as_kubelet(hub.api, prices.selected) as watcher:
        await prices.edit()
        await watcher.wait_for(1)
    assert await hub.management.metric("yurthub_delta_rebuilt_bytes_total") > 500_000
    for target in (f"{OWN}/secrets", f"{OWN}/secrets/a", "/api/v1/pods", "/api/v1/configmaps?watch=1"):
        assert (await own_cluster.client(None).get(target, account.headers)).status == 403


async def test_its_account_renews_nodes_leases_and_without_that_right_hubs_fall_back(own_cluster, own_site):
    await install_chart(own_cluster, {"gateway": ENABLED})
    issued = await own_cluster.admin.write("POST", f"{OWN}/serviceaccounts/yurthub-gateway/token", {"spec": {}})
    account = Account(f"system:serviceaccount:{NAMESPACE}:yurthub-gateway", issued["status"]["token"])
    hub, link = await (await start_gateway(own_site, account=(account.user, account.token))).add_hub("a")
    kubelet = await Renewer(hub.api, hub.name).create()
    await until_through_gateway(hub, kubelet)
    elsewhere, lease = LEASES.replace("kube-node-lease", "kube-system"), {"metadata": {"name": "b"}}
    for asked in (("POST", LEASES, lease), ("PUT", f"{LEASES}/b", lease), ("PUT", f"{elsewhere}/b", lease)):
        assert (await own_cluster.client(None).call(*asked, account.headers)).status == 403

    await install_chart(own_cluster, {"gateway": ENABLED | {"renewsLeases": False}})
    about = {"verb": "update", "group": "coordination.k8s.io", "resource": "leases", "namespace": "kube-node-lease"}
    await own_cluster.wait_for_access(account.user, [], about, allowed=False)
    before = link.bytes
    assert not any([await renews_through_gateway(hub, kubelet) for _ in range(20)])
    assert link.bytes - before < 2000, "it does not ask again at each renewal"
    await hub.becomes_healthy()


async def test_its_pods_feed_a_hub_through_the_service(tmp_path):
    need_real_node()
    # With an older etcd, the hub lists metadata to prove its mirror current when it returns to the gateway.
    async with start_cluster(tmp_path, etcd=etcd_binary("etcd-3.5")) as cloud, checked_site(cloud) as site:
        await cloud.start_controllers(*WORKLOAD_CONTROLLERS)
        await cloud.start_scheduler()
        node = await start_node(site, "cloud")
        await serve_kubernetes_service(site, node)
        await label_as_in_cloud(cloud, node.name)

        values = chart_values(IMAGE)
        gateway = values["manager"] | ENABLED | {"service": {"type": "ClusterIP"}}
        await install_chart(cloud, values | {"manager": {"replicas": 0}, "gateway": gateway})
        address = (await cloud.admin.read(f"{OWN}/services/yurthub-gateway"))["spec"]["clusterIP"]
        serving = cloud.identity("gateway", hosts=(address,))
        files = {"tls.crt": serving.certificate.read_text(), "tls.key": serving.key.read_text()}
        await cloud.admin.write("POST", f"{OWN}/secrets", {"metadata": {"name": "gateway-tls"}, "stringData": files})

        async def ready():
            found = await cloud.admin.read(f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/yurthub-gateway")
            return found["status"].get("readyReplicas") == 2

        await eventually(ready, "both replicas to be ready", 300)
        hub = await add_hub_beside(site, node, "b", "--gateway-addr", f"https://{address}:10272")
        async with audience_of(cloud, await cloud.create_namespace("rollout"), [hub]) as audience:
            await hub.reads_from(SLICES, "gateway")
            before = lists_on_the_link(site)
            await cloud.admin.write("DELETE", f"{OWN}/pods?labelSelector=app.kubernetes.io/name%3Dyurthub-gateway")
            await audience.sees_updates()
            await eventually(lambda: "not the gateway" in hub.process.log(), "the hub to lose both replicas", 120)
            await eventually(ready, "their successors", 300)
            await hub.reads_from(SLICES, "gateway")
            await audience.sees_updates()
        assert lists_on_the_link(site) == before
