"""Which Leases are the site's, who may use them, and what happens to them when the link or the store fails."""

import asyncio
import json
import signal

import aiohttp
import pytest

from lab.cluster import start_cluster
from lab.processes import eventually
from lab.watchers import Watcher, watch_from
from tests.cluster.conftest import checked_site
from tests.support.accounts import grant, make_account
from tests.support.needs import etcd_binary
from tests.support.offline import go_online, reboot_offline
from tests.support.site_leases import (
    GROUP,
    has_learnt,
    lease,
    leases_in,
    once_old_enough,
    publish,
    rule,
    serves,
    start_hubs,
    state,
)

PATTERNS = ["shop/*", "mixed/till"]
SHOP, MIXED = leases_in("shop"), leases_in("mixed")


@pytest.fixture(scope="module")
async def cloud(tmp_path_factory):
    async with start_cluster(tmp_path_factory.mktemp("leases"), etcd=etcd_binary("etcd-3.5")) as cluster:
        for namespace in ("shop", "mixed", "moving"):
            await cluster.create_namespace(namespace)
        await publish(cluster, PATTERNS)
        await cluster.admin.write("POST", MIXED, lease("till", "the cloud's"))
        yield cluster


@pytest.fixture(scope="module")
async def elector(cloud):
    return (await make_account(cloud, "default", "elector", rule())).headers


@pytest.fixture(scope="module")
async def shop(cloud):
    """Two hubs and their store, which tests must leave running and online."""
    async with checked_site(cloud) as site:
        hubs, etcd = await start_hubs(site, "ab")
        yield site, hubs, etcd


@pytest.fixture
def hubs(shop):
    return shop[1]


async def take(hub, path, name, holder, headers):
    """As client-go does it. Returns the reply to the write."""
    found = await hub.api.get(f"{path}/{name}", headers)
    if found.status == 404:
        return await once_old_enough(hub.api, "POST", path, lease(name, holder), headers)
    body = found.checked().json | {"spec": lease(name, holder)["spec"]}
    return await once_old_enough(hub.api, "PUT", f"{path}/{name}", body, headers)


async def holder(api, target, headers=None):
    return (await api.get(target, headers)).checked().json["spec"]["holderIdentity"]


def asked_of_cloud(cloud, namespace):
    return [
        (each.verb, each.name)
        for each in cloud.audited()
        if each.resource == "leases" and f"/{namespace}/" in each.uri and each.user
    ]


async def test_only_the_leases_that_are_named_are_the_sites(cloud, hubs, elector):
    one, other = hubs
    assert (await take(one, MIXED, "till", "the site's", elector)).status == 201
    assert (await take(one, MIXED, "other", "anyone", elector)).status == 201
    assert await holder(cloud.admin, f"{MIXED}/till") == "the cloud's"
    assert await holder(cloud.admin, f"{MIXED}/other") == "anyone"

    async def holders(target):
        found = (await other.api.get(target, elector)).checked().json
        return [each["spec"]["holderIdentity"] for each in found.get("items", [found])]

    for target in (
        f"{MIXED}/till",
        f"{MIXED}/till/",
        f"{MIXED}/%74ill",
        f"{GROUP}/namespaces/mixed/%6Ceases/till",
        f"{MIXED}?fieldSelector=metadata.name%3Dtill",
        f"{GROUP}/leases?fieldSelector=metadata.name%3Dtill,metadata.namespace%3Dmixed",
    ):
        assert await holders(target) == ["the site's"], target
    async with Watcher(other.api, f"{GROUP}/watch/namespaces/mixed/leases/till", headers=elector) as watcher:
        await watcher.wait_for(1)
        assert watcher.events[0]["object"]["spec"]["holderIdentity"] == "the site's"
    for odd in (f"{MIXED}/till/status", f"{MIXED}//till", f"{MIXED}/x/../till", f"/{MIXED}/till", f"{MIXED}/till%2Fx"):
        assert (await other.api.call("PUT", odd, lease("till"), elector)).status in (400, 404), odd
    twice = b'{"metadata":{"name":"till"},"metadata":{"name":null}}'
    assert (await other.api.call("POST", MIXED, twice, elector | {"Content-Type": "application/json"})).status == 409
    assert (await other.api.call("POST", MIXED, b"?", elector | {"Content-Type": "application/cbor"})).status == 415
    generated = await other.api.call("POST", MIXED, {"metadata": {"generateName": "till"}}, elector)
    await cloud.admin.write("DELETE", f"{MIXED}/{generated.json['metadata']['name']}")
    assert await holders(MIXED) == ["anyone", "the cloud's"]
    assert asked_of_cloud(cloud, "mixed") == [("get", "other"), ("create", ""), ("create", ""), ("list", "")]


async def test_of_many_that_race_for_a_lease_one_wins(hubs, elector):
    start = (await take(hubs[0], SHOP, "race", "first", elector)).json
    bodies = [start | {"spec": lease("race", f"racer-{number}")["spec"]} for number in range(12)]
    writes = (hubs[place % 2].api.call("PUT", f"{SHOP}/race", each, elector) for place, each in enumerate(bodies))
    replies = await asyncio.gather(*writes)
    assert sorted(each.status for each in replies) == [200] + [409] * 11
    (winner,) = (each.json["spec"]["holderIdentity"] for each in replies if each.status == 200)
    assert [await holder(hub.api, f"{SHOP}/race", elector) for hub in hubs] == [winner] * 2

    patches = [{"metadata": {"labels": {f"l{number}": ""}}} for number in range(8)]
    writes = (hubs[place % 2].api.call("PATCH", f"{SHOP}/race", each, elector) for place, each in enumerate(patches))
    assert {each.status for each in await asyncio.gather(*writes)} == {200}
    assert len((await hubs[0].api.get(f"{SHOP}/race", elector)).json["metadata"]["labels"]) == 8


async def test_refusals_read_as_the_apiservers(cloud, hubs):
    reader = await make_account(cloud, "shop", "reader", rule("get", "update", names=["new"]), only_in="shop")
    direct, api = cloud.client(None), hubs[0].api
    for headers in (reader.headers, {"Authorization": "Bearer unknown"}):
        for request in (
            ("GET", f"{SHOP}/other", None),
            ("GET", SHOP, None),
            ("GET", f"{SHOP}?watch=1&fieldSelector=metadata.name%3Dnew", None),
            ("POST", SHOP, lease("new")),
            ("PUT", f"{SHOP}/new", lease("new")),
            ("PATCH", f"{SHOP}/new", {}),
            ("DELETE", f"{SHOP}/new", None),
            ("DELETE", SHOP, None),
        ):
            ours, theirs = await api.call(*request, headers), await direct.call(*request, headers)
            assert ours.status in (401, 403)
            assert (ours.status, ours.json) == (theirs.status, theirs.json)
    as_node = await api.get(f"{SHOP}/new")
    assert (as_node.status, f'User "system:node:{hubs[0].name}" cannot get' in as_node.json["message"]) == (403, True)
    acting = await api.get(f"{SHOP}/new", reader.headers | {"Impersonate-User": "admin"})
    assert (acting.status, "impersonation" in acting.json["message"]) == (403, True)


async def test_a_standby_that_only_read_takes_over_offline_after_a_reboot(cloud, hubs, elector):
    active, hub = hubs
    verbs = rule("get", "update", names=["pair"])
    standby = (await make_account(cloud, "shop", "standby", verbs, only_in="shop")).headers
    reader = (await make_account(cloud, "shop", "onlooker", rule("get"), only_in="shop")).headers
    stranger = (await make_account(cloud, "shop", "stranger", rule(), only_in="shop")).headers
    asked_before = asked_of_cloud(cloud, "shop")
    await take(active, SHOP, "pair", "active", elector)
    await take(hub, MIXED, "elsewhere", "anyone", elector)
    for headers in (standby, reader, elector):
        assert await holder(hub.api, f"{SHOP}/pair", headers) == "active"
    await has_learnt(hub)

    await reboot_offline(hub)
    try:
        assert (await take(hub, SHOP, "pair", "standby", standby)).status == 200
        assert await holder(active.api, f"{SHOP}/pair", elector) == "standby"
        assert (await take(hub, SHOP, "pair", "onlooker", reader)).status == 403
        assert (await hub.api.call("DELETE", f"{SHOP}/pair", None, standby)).status == 403
        assert (await take(hub, SHOP, "never-seen", "anyone", elector)).status == 201
        for headers in (stranger, {"Authorization": "Bearer unknown"}):
            assert (await hub.api.get(f"{SHOP}/pair", headers)).status == 503
        assert (await hub.api.call("PUT", f"{MIXED}/elsewhere", lease("elsewhere"), elector)).status == 503
    finally:
        await go_online(hub)
    assert asked_of_cloud(cloud, "shop") == asked_before


async def test_kubectl(cloud, hubs):
    hub = hubs[1]
    await grant(cloud, f"system:node:{hub.name}", rule(), only_in="shop")
    kubeconfig = await hub.client_kubeconfig()

    async def kubectl(*arguments, stdin=""):
        return (await cloud.kubectl("-n", "shop", *arguments, kubeconfig=kubeconfig, stdin=stdin)).checked()

    assert "created" in await kubectl("apply", "-f", "-", stdin=json.dumps(lease("by-hand", "me")))
    assert "configured" in await kubectl("apply", "-f", "-", stdin=json.dumps(lease("by-hand", "you")))
    assert (await kubectl("get", "lease", "by-hand")).split()[:5] == ["NAME", "HOLDER", "AGE", "by-hand", "you"]
    assert "deleted" in await kubectl("delete", "lease", "by-hand")
    assert "by-hand" not in await kubectl("get", "leases")


async def test_a_watch_over_a_websocket_sees_another_hubs_write(hubs, elector):
    url = f"{hubs[1].api.url}{SHOP}?watch=1&fieldSelector=metadata.name%3Dsocket"
    async with aiohttp.ClientSession() as session, session.ws_connect(url, headers=elector, origin="null") as socket:
        made = await hubs[0].api.call("POST", SHOP, lease("socket"), elector)
        assert await socket.receive_json() == {"type": "ADDED", "object": made.json}


async def test_each_site_has_its_own_and_a_hub_in_no_pool_has_the_clouds(cloud, hubs, elector):
    async with checked_site(cloud) as site:
        (elsewhere,), _ = await start_hubs(site, "a")
        alone, lost = await asyncio.gather(site.add_hub("alone"), site.add_hub("lost", "--nodepool-name", site.pool))
        everywhere = [hubs[0], elsewhere, alone]
        for hub in everywhere:
            assert (await take(hub, SHOP, "own", hub.name, elector)).status == 201
        assert [await holder(hub.api, f"{SHOP}/own", elector) for hub in everywhere] == [h.name for h in everywhere]
        assert await holder(cloud.admin, f"{SHOP}/own") == alone.name
        assert "siteLeases" not in await alone.status()

        refused = await lost.api.get(f"{SHOP}/own", elector)
        assert (refused.status, "has no coordinator" in refused.json["message"]) == (503, True)
        assert any("the site's Leases cannot be served" in each for each in (await lost.status())["problems"])


async def test_a_watch_from_another_stores_version_expires(cloud, hubs, elector):
    own = int((await hubs[0].api.get(SHOP, elector)).json["metadata"]["resourceVersion"])
    the_clouds = (await cloud.admin.read(SHOP))["metadata"]["resourceVersion"]
    for path, version in ((SHOP, the_clouds), (SHOP, own + 10**9), (MIXED, own)):
        async with Watcher(hubs[0].api, watch_from(path, version), headers=elector) as watcher:
            await watcher.wait_until_ended()
            assert [(each["type"], each["object"]["code"]) for each in watcher.events] == [("ERROR", 410)]


async def test_a_lease_that_moves_has_no_holder_until_the_last_one_must_have_stopped(cloud, hubs, elector):
    hub, path = hubs[1], leases_in("moving")
    watch = f"{path}?watch=1&fieldSelector=metadata.name%3Da"

    async def move(patterns):
        async with Watcher(hub.api, watch, headers=elector) as watcher:
            await publish(cloud, patterns)
            await watcher.wait_until_ended()
        assert (await state(hub))["patterns"] == patterns

    async def is_held_off(method, target, body):
        reply = await hub.api.call(method, target, body, elector)
        return reply.status == 503 and "has moved" in reply.json["message"]

    assert (await take(hub, path, "a", "old", elector)).status == 201
    await move([*PATTERNS, "moving/a"])
    assert await is_held_off("POST", path, lease("a", "new", 300))
    assert (await hub.api.call("POST", path, lease("a"), elector)).status == 201
    assert (await hub.api.call("POST", path, lease("b", "unmoved", 300), elector)).status == 201
    assert (await take(hub, path, "a", "new", elector)).status == 200

    await move(PATTERNS)
    await hub.process.kill()
    await hub.start()
    stale = (await hub.api.get(f"{path}/a", elector)).json
    assert stale["spec"]["holderIdentity"] == "old"
    assert await is_held_off("PUT", f"{path}/a", stale | {"spec": lease("a", "old", 300)["spec"]})
    assert await is_held_off("PATCH", f"{path}/a", {"spec": {"leaseDurationSeconds": 300}})
    assert (await hub.api.call("PUT", f"{path}/a", stale | {"spec": {}}, elector)).status == 200


async def test_a_hub_that_has_never_heard_the_settings_forwards_no_write(cloud, shop, elector):
    settings = "/api/v1/namespaces/kube-system/configmaps/yurthub-settings"
    await cloud.admin.write("PATCH", settings, {"data": {"settings.json": "{"}})
    try:
        hub = await shop[0].add_hub("new", pooled=True)
        refused = await hub.api.call("POST", SHOP, lease("early", "anyone"), elector)
        assert (refused.status, "does not know yet" in refused.json["message"]) == (503, True)
        own = lease(hub.name, hub.name)
        assert (await hub.api.call("POST", leases_in("kube-node-lease"), own)).status == 201
    finally:
        await publish(cloud, PATTERNS)
    await serves(hub)
    assert (await take(hub, SHOP, "early", "anyone", elector)).status == 201
    assert (await cloud.admin.get(f"{SHOP}/early")).status == 404
    await hub.process.kill()


@pytest.mark.long
async def test_a_store_that_hangs_ends_watches_and_one_that_is_wiped_expires_them(shop, elector):
    _, (hub, _), etcd = shop
    version = (await take(hub, SHOP, "fragile", "one", elector)).json["metadata"]["resourceVersion"]
    async with Watcher(hub.api, f"{SHOP}?watch=1", headers=elector) as watcher:
        etcd.members[0].send_signal(signal.SIGSTOP)
        try:
            await watcher.wait_until_ended()
            assert (await hub.api.get(f"{SHOP}/fragile", elector)).status == 503
            assert not (await state(hub))["serving"]
        finally:
            etcd.members[0].send_signal(signal.SIGCONT)
    await serves(hub)
    assert await holder(hub.api, f"{SHOP}/fragile", elector) == "one"

    await etcd.restore(None)

    async def is_gone():
        return (await hub.api.get(f"{SHOP}/fragile", elector)).status == 404

    await eventually(is_gone, "the new store to answer")
    assert (await hub.api.call("POST", SHOP, lease("fragile", "two", 300), elector)).status == 503
    async with Watcher(hub.api, watch_from(SHOP, version), headers=elector) as watcher:
        await watcher.wait_until_ended()
        assert watcher.events[0]["object"]["code"] == 410


@pytest.mark.long
async def test_a_right_that_is_revoked_is_gone_online_and_then_offline(cloud, hubs):
    hub, account = hubs[0], await make_account(cloud, "shop", "revoked")
    revoke = await grant(cloud, account.user, rule(), only_in="shop")
    assert (await take(hub, SHOP, "revoked", "one", account.headers)).status == 201
    await revoke()

    async def is_refused():
        return (await hub.api.get(f"{SHOP}/revoked", account.headers)).status == 403

    await eventually(is_refused, "the decision to be asked again", timeout=130, longest_pause=1)
    await has_learnt(hub)
    await reboot_offline(hub)
    try:
        assert await is_refused()
        assert (await hub.api.call("DELETE", f"{SHOP}/revoked", None, account.headers)).status == 403
    finally:
        await go_online(hub)
