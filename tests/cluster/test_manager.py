"""The manager on the chart's RBAC alone, with real signers and hubs."""

import asyncio
import base64
import json
import signal
from datetime import timedelta

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from coordinator.manager.manifests import decoded, encoded
from kubewire.pki.authority import Authority
from kubewire.pki.pem import Pem, issued_by, key_pem
from lab.charts import helm
from lab.cluster import NODE_RBAC
from lab.manager import CHART, NAMESPACE, install_chart, invite_to, register, register_neighbour, start_manager
from lab.processes import eventually, run
from lab.rollout import slices_in
from lab.watchers import Watcher, list_version, watch_from
from poolapi import contract
from poolapi.contract import CSRS, POOL_LABEL, CertificateSpec
from poolapi.identity import MANAGED_CA, PoolIdentity
from tests.cluster.conftest import checked_site
from tests.coordinator.manager.test_odd_requests import AMBIGUOUS
from tests.support.certificates import (
    has_problem,
    is_healthy,
    pods_port_flags,
    pool_flags,
    requests_of,
    status_when,
    tls_client,
)
from tests.support.managed import DEPLOYMENTS, OWN, CoordinatorPod, join_pool, managed_cluster, when_there
from tests.support.objects import small_slice
from yurthub.certificates.csr import signing_request

TENANT = "openyurt:tenant:shop"


@pytest.fixture(scope="module")
async def cluster(tmp_path_factory):
    async with managed_cluster(tmp_path_factory.mktemp("manager")) as running:
        yield running


@pytest.fixture
async def site(cluster):
    async with checked_site(cluster) as running:
        yield running


@pytest.fixture
async def upgrade(cluster):
    yield lambda values: install_chart(cluster, cluster.values | values)
    await install_chart(cluster, cluster.values)


async def ask(cluster, requester, wish, labels=None, content=b""):
    spec = signing_request(wish, ec.generate_private_key(ec.SECP256R1()))
    spec["request"] = base64.b64encode(content).decode() or spec["request"]
    request = {"metadata": {"generateName": "test-", "labels": labels}, "spec": spec}
    made = await cluster.client(cluster.node_identity(requester)).write("POST", CSRS, request)
    return f"{CSRS}/{made['metadata']['name']}"


async def answer(cluster, path):
    def answered(request):
        kinds = {each["type"] for each in request["status"].get("conditions", [])}
        return request["status"].get("certificate") or kinds & {"Denied", "Failed"}

    return (await when_there(cluster, path, answered))["status"]


def for_pool(pool, node, role="node", **more):
    return CertificateSpec(
        contract.POOL_SIGNER, node, member=PoolIdentity(pool, role, node if role == "node" else ""), **more
    )


async def test_a_node_gets_a_pool_certificate_only_for_its_own_name_and_pool(cluster):
    await register(cluster, "till", "shop")
    await register(cluster, "other", "shop")
    granted = await answer(cluster, await ask(cluster, "till", for_pool("shop", "till")))
    (certificate,) = Pem("", base64.b64decode(granted["certificate"])).certificates()
    assert PoolIdentity.of(certificate) == PoolIdentity("shop", "node", "till")
    masters = frozenset(["system:nodes", "system:masters"])
    for wish, reason in (
        (for_pool("shop", "other"), "system:node:till may not ask in the name of node other"),
        (for_pool("depot", "till"), "Node till is in pool shop, not in pool depot"),
        (for_pool("shop", "till", groups=masters), "these groups are not allowed: system:masters"),
        (for_pool("shop", "till", "coordinator"), "node till may not ask in the name of the coordinator of pool shop"),
    ):
        status = await answer(cluster, await ask(cluster, "till", wish))
        assert [(each["type"], each["message"]) for each in status["conditions"]] == [("Denied", reason)]
        assert "certificate" not in status

    async def all_counted():
        return await cluster.manager.api.metric("yurthub_manager_requests_total", answer="denied") == 4

    # The manager counts once its write is confirmed, which can be after we have read the answer.
    await eventually(all_counted, "four denials to be counted")


async def test_kubelets_serving_request_is_left_alone_and_a_hubs_with_other_names_is_denied(cluster):
    def serving(*hosts):
        return CertificateSpec(contract.SERVING_SIGNER, "till", contract.SERVER_USAGES, hosts=frozenset(hosts))

    kubelets = await ask(cluster, "till", serving("till", "192.168.1.10"))
    posing = await ask(cluster, "till", serving("169.254.2.1", "kubernetes.default"), {contract.CSR_LABEL: "serving"})
    assert "do not allow these names: kubernetes.default" in (await answer(cluster, posing))["conditions"][0]["message"]
    assert "certificate" in await answer(cluster, await ask(cluster, "till", serving("169.254.2.1")))
    assert (await cluster.admin.read(kubelets))["status"] == {}
    content = AMBIGUOUS["a block that does not begin its line"]
    ambiguous = await ask(cluster, "a", serving(), {contract.CSR_LABEL: "serving"}, content)
    assert [each["type"] for each in (await answer(cluster, ambiguous))["conditions"]] == ["Denied"]


async def recovers(cluster, node, held):
    """True, or why the manager refuses a recovery with the certificate and key in `held`."""
    secret = await when_there(cluster, f"{OWN}/secrets/yurthub-recovery", lambda found: found.get("data"))
    token = {"Authorization": f"Bearer {decoded(secret)['token'].decode()}"}
    shown = {contract.EXPIRED_CERTIFICATE: Pem.of("", held.certificates()).content.decode()}
    spec = signing_request(CertificateSpec(contract.NODE_SIGNER, node), held.private_key())
    request = {"metadata": {"generateName": "test-", "annotations": shown}, "spec": spec}
    made = (await cluster.client(None).call("POST", CSRS, request, token)).checked().json
    status = await answer(cluster, f"{CSRS}/{made['metadata']['name']}")
    return "certificate" in status or status["conditions"][0]["message"]


async def test_only_the_key_that_a_node_holds_now_recovers_its_certificate(cluster, site):
    hub = await site.add_hub("a", join=(await invite_to(cluster)).flags)
    await register(cluster, hub.name)
    own, node = hub.folder / "pki" / "node.pem", f"/api/v1/nodes/{hub.name}"
    first = Pem.read(own)

    async def is_confirmed():
        return any(each["status"].get("certificate") for each in await requests_of(hub, "key"))

    await eventually(is_confirmed, "the first key to be confirmed")
    lost = await answer(cluster, await ask(cluster, hub.name, CertificateSpec(contract.NODE_SIGNER, hub.name)))
    assert "certificate" in lost  # a renewal that never reaches the node
    assert await recovers(cluster, hub.name, first) is True

    await hub.process.stop()
    own.write_bytes(first.content.replace(b"purpose ", b"purpose other"))  # so that it is renewed at once
    await hub.start()

    async def first_is_refused():
        return "has had a newer key since" in str(await recovers(cluster, hub.name, first))

    await eventually(first_is_refused, "the first key to be refused", 30)
    assert await recovers(cluster, hub.name, Pem.read(own)) is True

    await hub.process.stop()
    await cluster.admin.write("DELETE", node)
    await register(cluster, hub.name)

    async def second_is_accepted():
        return await recovers(cluster, hub.name, Pem.read(own)) is True

    await eventually(second_is_accepted, "the manager to see the new Node")
    assert await first_is_refused()


@pytest.mark.long
async def test_a_key_that_is_not_on_the_disk_is_not_confirmed(cluster, site):
    """A restart would bring back the one before, which then has to be able to recover."""
    hub = await site.make_hub("a", join=(await invite_to(cluster)).flags)
    (in_the_way := hub.folder / "pki" / "node.pem").mkdir(parents=True)
    await hub.start()
    await status_when(hub, lambda status: status["certificates"]["node"]["canRecover"], "the recovery token")
    await has_problem(hub, "node.pem cannot be saved")
    assert await requests_of(hub, "key") == []
    in_the_way.rmdir()
    await eventually(lambda: requests_of(hub, "key"), "the saved key to be confirmed")


async def test_the_chart_lints_and_refuses_wrong_values_and_gives_no_more_than_is_needed(cluster):
    (await helm("lint", "--strict", CHART, "--namespace", NAMESPACE)).checked()
    for wrong in ("join.organizations={system:masters}", "pools.certificateLifetime=30d", "manager.replica=1"):
        assert "schema" in (await helm("template", CHART, "--set", wrong)).err
    manager, node = f"system:serviceaccount:{NAMESPACE}:yurthub-manager", "system:node:till"
    approving = {"verb": "approve", "group": "certificates.k8s.io", "resource": "signers"}
    for user, attributes in (
        (manager, {"verb": "list", "resource": "secrets", "namespace": "kube-system"}),
        (manager, {"verb": "create", "group": "apps", "resource": "deployments", "namespace": "default"}),
        (manager, approving | {"name": contract.CLIENT_SIGNER}),
        (node, {"verb": "get", "resource": "secrets", "namespace": NAMESPACE, "name": "yurthub-pool-ca"}),
        (node, {"verb": "update", "resource": "configmaps", "namespace": NAMESPACE}),
    ):
        await cluster.wait_for_access(user, ["system:nodes"] * (user == node), attributes, allowed=False)
    configuration = {"resource": "configmaps", "namespace": "kube-system", "name": "yurt-hub-cfg"}
    for needed_by_filters in ({"resource": "nodes"}, configuration):
        await cluster.wait_for_access(node, ["system:nodes"], needed_by_filters | {"verb": "watch"})
    (await cluster.kubectl("create", "--dry-run=server", "--validate=strict", "-f", NODE_RBAC)).checked()


@pytest.mark.long
async def test_a_hub_finds_its_coordinator_follows_it_remembers_it_and_is_put_out_with_its_node(cluster, site):
    await register_neighbour(cluster, site.pool)
    first, second = await asyncio.gather(join_pool(site, "a"), join_pool(site, "b"))
    await has_problem(first, "its pod has not started on any node")
    path = slices_in("default")
    async with Watcher(first.api, watch_from(path, await list_version(first.api, path))) as watcher:
        for number, address in enumerate(("127.0.0.3", "127.0.0.4"), 1):
            pod = await CoordinatorPod(site, address).start()
            if number == 2:
                await cluster.admin.write("DELETE", f"{OWN}/pods/pool-{site.pool}-127.0.0.3")
            for hub in site.hubs:
                await status_when(hub, lambda now: now["coordinator"]["server"] == pod.url, "the move")  # noqa: B023
            await site.leader()
            await cluster.admin.write("POST", path, small_slice(f"{site.pool}-{number}"))
            await watcher.wait_for(number)
        assert not watcher.ended

    await second.link.cut()
    await second.process.stop()
    await second.start()
    await status_when(second, lambda status: status["role"] == "follower", "the coordinator to be remembered")
    asking = ("status", "--server", pod.url, "--pki-dir", second.folder / "pki" / "pool", "-o", "json")
    told = json.loads((await run(site.bin / "pool-coordinator", *asking)).checked())
    assert (told["protocol"], [each["release"] for each in told["members"]]) == (
        2,
        [(await first.status())["release"]] * 2,
    )

    await cluster.admin.write("DELETE", f"/api/v1/nodes/{second.name}")
    await register(cluster, second.name)  # as its kubelet would
    await has_problem(second, f"node {second.name} is not a member of pool {site.pool}")
    assert "labels" not in (await cluster.admin.read(f"/api/v1/nodes/{second.name}"))["metadata"]
    await is_healthy(first)


@pytest.mark.long
async def test_a_lost_pool_ca_is_made_again_and_the_pool_forms_under_it(cluster, site):
    await register_neighbour(cluster, site.pool)
    hub = await join_pool(site, "a")
    await CoordinatorPod(site, "127.0.0.5").start()
    await site.leader()
    files = [hub.folder / "pki" / "pool" / name for name in ("ca.crt", "tls.crt")]
    before = [each.read_bytes() for each in files]
    await cluster.admin.write("DELETE", f"{OWN}/secrets/yurthub-pool-ca")
    await eventually(lambda: not {each.read_bytes() for each in files} & {*before}, "a new CA and certificate")
    await hub.process.stop()
    await hub.start()
    await site.leader()


@pytest.mark.long
async def test_a_pool_ca_past_half_its_life_is_renewed_with_its_key_and_a_damaged_one_is_not_replaced(cluster):
    path, old = f"{OWN}/secrets/yurthub-pool-ca", Authority.create(MANAGED_CA, timedelta(hours=1))
    await when_there(cluster, path)
    await cluster.admin.write("PATCH", path, {"stringData": {"tls.key": "damaged"}})

    async def named():
        return "tls.key: holds no valid PEM private key" in str((await cluster.manager.status())["problems"])

    await eventually(named, "the damage to be named")
    await cluster.admin.write("PATCH", path, {"data": encoded({"tls.crt": old.pem, "tls.key": key_pem(old.key)})})
    secret = await when_there(cluster, path, lambda found: decoded(found)["tls.crt"] != old.pem)
    (renewed,) = Pem("", decoded(secret)["tls.crt"]).certificates()
    assert renewed.not_valid_after_utc - old.certificate.not_valid_after_utc > timedelta(days=3000)
    assert issued_by(old.certificate, renewed)


@pytest.mark.long
async def test_a_tokens_pool_waits_for_a_late_node_and_yields_to_the_administrator(cluster, site):
    join = (await invite_to(cluster, site.pool)).flags
    late, placed = await asyncio.gather(*(site.add_hub(short, *pool_flags(site), join=join) for short in "ab"))
    await has_problem(late, f"no Node has the label {POOL_LABEL}={site.pool}")
    await when_there(cluster, f"{OWN}/configmaps/yurthub-invitations", lambda found: late.name in str(found))
    await register(cluster, placed.name, "elsewhere")
    await cluster.admin.write("DELETE", CSRS)  # as Kubernetes does after an hour
    await register(cluster, late.name)
    await register_neighbour(cluster, site.pool)  # while the pool has one node, the hub wants no certificate of it
    await status_when(late, lambda now: now["certificates"].get("pool", {}).get("state") == "valid", "its certificate")
    await has_problem(placed, f"Node {placed.name} is in pool elsewhere, not in pool {site.pool}")


@pytest.mark.long
async def test_the_charts_options_reach_running_hubs_and_the_manager(cluster, site, upgrade):
    secure, join = pods_port_flags(), (await invite_to(cluster)).flags
    hub = await site.add_hub("a", *secure, join=join)
    denied = "do not allow these names: 127.0.0.2"
    await status_when(hub, lambda status: denied in status["podsPort"]["reason"], "the denial")
    await is_healthy(hub)
    claimed = {"name": hub.name, "labels": {contract.OPENYURT_POOL_LABEL: site.pool}}
    await cluster.admin.write("POST", "/api/v1/nodes", {"metadata": claimed})
    await register(cluster, "marker", "marker")
    await when_there(cluster, f"{DEPLOYMENTS}/pool-marker")
    assert (await cluster.admin.get(f"{DEPLOYMENTS}/pool-{site.pool}")).status == 404

    pods_port = {"addresses": ["127.0.0.2"], "kubernetesServiceNames": True}
    await upgrade({"podsPort": pods_port, "join": {"organizations": [TENANT]}, "pools": {"trustOpenYurtLabel": True}})
    await when_there(cluster, f"{DEPLOYMENTS}/pool-{site.pool}")
    await status_when(hub, lambda status: status["podsPort"]["kubernetesServiceNames"], "the Service's names")
    pod = tls_client(site, "127.0.0.2", secure[-1], cluster.ca_file)
    for name in ("kubernetes.default.svc.cluster.local", "10.96.0.1"):
        assert (await pod.call("GET", "/version", server_hostname=name)).status == 200

    tenant = await site.add_hub("b", "--hub-cert-organizations", TENANT, join=join)
    await is_healthy(tenant)
    review = await tenant.api.write("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
    assert TENANT in review["status"]["userInfo"]["groups"]
    greedy = await site.make_hub("c", "--hub-cert-organizations", "admins", join=join)
    await greedy.process.start(wait=False)
    await has_problem(greedy, "was denied: these groups are not allowed: admins")

    await upgrade({"podsPort": pods_port | {"kubernetesServiceNames": False}})
    port = await status_when(hub, lambda status: not status["podsPort"]["kubernetesServiceNames"], "the names to go")
    assert port["podsPort"]["serving"]


@pytest.mark.long
async def test_a_standby_takes_over_and_issues_nothing_twice(cluster):
    await register(cluster, "kiosk", "kiosk")
    held = [await when_there(cluster, f"{kind}/pool-kiosk") for kind in (f"{OWN}/secrets", DEPLOYMENTS)]
    standby = await start_manager(cluster)
    assert [(await each.status())["leading"] for each in (cluster.manager, standby)] == [True, False]
    await cluster.manager.process.stop(signal.SIGKILL)
    cluster.manager = standby
    assert "certificate" in await answer(cluster, await ask(cluster, "kiosk", for_pool("kiosk", "kiosk")))
    awkward = "z.a-pool-with-a-dot-and-a-name-that-is-longer-than-most"
    await register(cluster, "last", awkward)
    await when_there(cluster, f"{DEPLOYMENTS}/{contract.pool_object_name(awkward)}")
    assert [await when_there(cluster, f"{kind}/pool-kiosk") for kind in (f"{OWN}/secrets", DEPLOYMENTS)] == held
    assert (await standby.status())["problems"] == []
