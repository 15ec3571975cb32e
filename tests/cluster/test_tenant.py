"""The swap of kube-system's tokens for a tenant's."""

import base64
import json

import pytest

from lab.manager import install_chart, invite_to
from lab.processes import eventually
from lab.rollout import slices_in
from tests.cluster.conftest import checked_site
from tests.cluster.test_access import user_of
from tests.support.accounts import EVERYTHING, READ_SLICES, grant, make_account
from tests.support.certificates import has_problem, is_healthy
from tests.support.managed import managed_cluster, when_there
from tests.support.offline import config_map, reboot_offline
from yurthub.upstream.tenant import SECRET


async def tenant_hub(site, namespace):
    """It has its certificate already, and may list the tenant's Secrets as OpenYurt's hub must."""
    cluster, group, user = site.cluster, f"openyurt:tenant:{namespace}", f"system:node:{site.node_name('a')}"
    flags = ["--bootstrap-file", site.folder / "bootstrap", "--hub-cert-organizations", group]
    hub = await site.make_hub("a", "--log-level=debug", join=flags)
    cluster.kubeconfig(flags[1], hub.link.url, cluster.identity(user, "system:nodes", group).embedded())
    await grant(cluster, user, {"apiGroups": [""], "resources": ["secrets"], "verbs": ["list"]}, only_in=namespace)
    await hub.start()
    return hub


async def publish(cluster, namespace, account):
    """As the token controller would."""
    name = account.user.rpartition(":")[2]
    secret = {
        "metadata": {"name": f"{name}-token", "annotations": {"kubernetes.io/service-account.name": name}},
        "type": "kubernetes.io/service-account-token",
        "stringData": {"token": account.token},
    }
    await cluster.admin.write("POST", f"/api/v1/namespaces/{namespace}/secrets", secret)


def forgeries(system, other):
    header, claims, signature = system.token.split(".")
    unsigned = base64.urlsafe_b64encode(json.dumps({"alg": "none"}).encode()).decode().rstrip("=")
    others_signature = other.token.rpartition(".")[2]
    tokens = [f"{header}.{claims}.{each}" for each in (signature[::-1], others_signature, "")]
    return [{"Authorization": f"Bearer {each}"} for each in [*tokens, f"{unsigned}.{claims}."]]


async def test_only_a_confirmed_token_of_kube_system_gets_the_tenants(cluster, site, namespace):
    system, other = [await make_account(cluster, each, site.pool) for each in ("kube-system", "default")]
    tenant = await make_account(cluster, namespace, "default", EVERYTHING, only_in=namespace)
    await publish(cluster, namespace, await make_account(cluster, namespace, "another"))
    await config_map(cluster, namespace, "prices", tea="3")
    hub, prices = await tenant_hub(site, namespace), f"/api/v1/namespaces/{namespace}/configmaps/prices"
    assert (await hub.api.get(prices, system.headers)).status == 503
    await has_problem(hub, f"no token of tenant {namespace}")
    await publish(cluster, namespace, tenant)

    async def read():
        return (await hub.api.get(prices, system.headers)).status == 200

    await eventually(read, "the tenant's token to be found")
    assert await user_of(hub.api, system.headers) == tenant.user
    assert [await user_of(hub.api, other.headers), await user_of(hub.api)] == [other.user, f"system:node:{hub.name}"]
    for target in (prices, slices_in(namespace)):
        assert (await hub.api.get(target, system.headers)).status == 200
        assert (await hub.api.get(target, other.headers)).status == 403
        assert {(await hub.api.get(target, each)).status for each in forgeries(system, other)} == {401}
    assert await hub.management.metric("yurthub_requests_total", answered_by="mirror") == 1

    await reboot_offline(hub)
    for target in (prices, slices_in(namespace)):
        assert (await hub.api.get(target, system.headers)).status == 200
        assert {(await hub.api.get(target, each)).status for each in forgeries(system, other)} == {503}
    written = b"".join(path.read_bytes() for path in hub.folder.rglob("*") if path.is_file())
    assert not [each for each in (tenant, system) if each.token.rpartition(".")[2].encode() in written]


@pytest.mark.long
async def test_a_revoked_token_is_no_longer_swapped(cluster, site, namespace):
    system = await make_account(cluster, "kube-system", site.pool)
    await publish(cluster, namespace, await make_account(cluster, namespace, "default", READ_SLICES))
    hub = await tenant_hub(site, namespace)
    assert (await hub.api.get(slices_in(namespace), system.headers)).status == 200
    await cluster.admin.write("DELETE", f"/api/v1/namespaces/kube-system/serviceaccounts/{site.pool}")

    async def refused():
        return (await hub.api.get(slices_in(namespace), system.headers)).status == 401

    await eventually(refused, "the token to be refused")
    await reboot_offline(hub)
    assert (await hub.api.get(slices_in(namespace), system.headers)).status == 503


@pytest.mark.long
async def test_the_chart_gives_a_tenants_token_to_that_tenants_nodes_alone(tmp_path):
    groups = ["openyurt:tenant:shop", "openyurt:tenant:absent", "others"]
    async with managed_cluster(tmp_path) as cluster, checked_site(cluster) as site:
        await cluster.create_namespace("shop")
        await when_there(cluster, "/api/v1/namespaces/shop/serviceaccounts/default")
        await install_chart(cluster, cluster.values | {"join": {"organizations": groups}})
        secret = f"/api/v1/namespaces/shop/secrets/{SECRET}"
        await when_there(cluster, secret, lambda found: found.get("data", {}).get("token"))
        join, system = (await invite_to(cluster)).flags, await make_account(cluster, "kube-system", "add-on")
        hub = await site.add_hub("a", "--hub-cert-organizations", groups[0], join=join)
        plain = await site.add_hub("b", join=join)
        assert await user_of(hub.api, system.headers) == "system:serviceaccount:shop:default"
        assert await user_of(plain.api, system.headers) == system.user
        assert (await plain.api.get(secret)).status == 403
        for forged in forgeries(system, await make_account(cluster, "default", "other")):
            assert (await hub.api.get("/api", forged)).status == 401
        await is_healthy(hub)
