"""Offline, an add-on's check of the apiserver's health gets what it got online."""

import pytest

from lab.outages import etcd_dead
from lab.processes import eventually
from tests.support.accounts import RBAC, make_account
from tests.support.offline import reboot_offline

CHECKS = ("/healthz", "/livez", "/readyz", "/readyz?verbose", "/readyz?verbose=1&exclude=etcd&exclude=log")


async def answers(hub, targets, headers):
    replies = [await hub.api.get(each, headers) for each in targets]
    return [(each.status, each.headers["Content-Type"], each.body) for each in replies]


async def may_check(cluster, account, *paths):
    named, rules = {"metadata": {"name": account.user}}, [{"nonResourceURLs": paths, "verbs": ["get"]}]
    await cluster.admin.write("POST", f"{RBAC}/clusterroles", named | {"rules": rules})
    role, user = {"kind": "ClusterRole", "name": account.user}, {"kind": "User", "name": account.user}
    await cluster.admin.write("POST", f"{RBAC}/clusterrolebindings", named | {"roleRef": role, "subjects": [user]})

    async def allowed():
        return (await cluster.client(None).get("/livez/ping", account.headers)).status == 200

    await eventually(allowed, "the role to take effect")


async def test_an_owner_gets_what_it_got_online_and_nobody_else_gets_anything(cluster, site, namespace, admin_account):
    hub, (add_on, other) = await site.add_hub("a"), [await make_account(cluster, namespace, each) for each in "ab"]
    prober = await make_account(cluster, namespace, "prober")
    await may_check(cluster, prober, "/livez/*", "/readyz/*")
    online = await answers(hub, CHECKS, add_on.headers)
    assert len({body for _, _, body in online}) == 3
    issued = await hub.api.call(
        "POST", f"/api/v1/namespaces/{namespace}/serviceaccounts/a/token", {"spec": {}}, admin_account.headers
    )
    rotated = {"Authorization": f"Bearer {issued.json['status']['token']}", "Accept": "text/plain"}
    made_up = {"Authorization": "Bearer made-up"}
    asked = [("/livez/ping", prober.headers), ("/livez/ping", other.headers), ("/healthz", made_up)]
    asked += [("/healthz", {}), ("/readyz/nothing", prober.headers)]
    assert [(await hub.api.get(*each)).status for each in asked] == [200, 403, 401, 200, 404]
    await reboot_offline(hub)

    assert await answers(hub, CHECKS, add_on.headers) == await answers(hub, CHECKS, rotated) == online
    respelt = await hub.api.get("/readyz?exclude=log&timeout=5s&exclude=etcd&verbose", add_on.headers)
    assert (respelt.body, "Warning" in respelt.headers) == (online[-1][2], True)
    assert [(await hub.api.get(*each)).status for each in asked] == [200, 503, 503, 503, 404]
    assert (await hub.api.get("/readyz?verbose&exclude=etcd", add_on.headers)).status == 503
    assert (await hub.api.get("/healthz", other.headers)).status == 503
    health = await hub.command("health")
    assert (health.code, "the cloud" in health.out) == (1, True)


@pytest.mark.long
async def test_a_403_or_a_401_ends_the_200(cluster, site, namespace):
    hub, (banned, deleted) = await site.add_hub("a"), [await make_account(cluster, namespace, each) for each in "ab"]
    await may_check(cluster, banned, "/livez/*")

    async def becomes(status, target, account):
        async def has():
            return (await hub.api.get(target, account.headers)).status == status

        await eventually(has, f"{target} to be answered with {status}")

    asked = (("/livez/ping", banned), ("/livez/ping?verbose", banned), ("/livez", banned), ("/livez", deleted))
    for each in asked:
        await becomes(200, *each)
    await cluster.admin.write("DELETE", f"{RBAC}/clusterrolebindings/{banned.user}")
    await becomes(403, "/livez/ping", banned)
    await cluster.admin.write("DELETE", f"/api/v1/namespaces/{namespace}/serviceaccounts/b")
    await becomes(401, "/version", deleted)
    await reboot_offline(hub)
    assert [(await hub.api.get(target, who.headers)).status for target, who in asked] == [503, 503, 200, 503]


@pytest.mark.long
async def test_the_failing_checks_of_a_cloud_without_etcd_replace_nothing(own_cluster, own_site):
    hub, add_on = await own_site.add_hub("a"), await make_account(own_cluster, "default", "a")
    online = await answers(hub, CHECKS, add_on.headers)

    async def as_online():
        return not await hub.reaches_cloud() and await answers(hub, CHECKS, add_on.headers) == online

    async with etcd_dead(own_cluster, []):
        while await hub.reaches_cloud():
            await answers(hub, CHECKS, add_on.headers)
        assert (await own_cluster.admin.get("/readyz")).status == 500
        await eventually(as_online, "the hub to answer in the cloud's place")
        await reboot_offline(hub)
        assert await as_online()
