"""Offline, a review gets the cloud's last answer to that caller and that question, or 503."""

import asyncio

import pytest

from lab.api import JSON, PROTOBUF
from lab.processes import eventually, run
from tests.cluster.test_offline_callers import bearer, kubelet_gets_token, token_request
from tests.cluster.test_offline_disk import has_problem, small_disk
from tests.cluster.test_restores import LEASES, move_past, restore_and_move_on, version_of
from tests.support.accounts import grant, make_account
from tests.support.offline import bare_pod, crash_offline, entries, go_online, own_pods, reboot_offline
from tests.support.reviews import ACCESS_REVIEWS, CREDENTIAL_ID, TOKEN_REVIEWS, may_scrape, review
from yurthub.diskcache.writes.review_store import MOST_REFUSED

__all__ = ["small_disk"]

READ_MAPS = {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"]}
DELEGATE = {
    "apiGroups": ["authentication.k8s.io", "authorization.k8s.io"],
    "resources": ["tokenreviews", "subjectaccessreviews", "localsubjectaccessreviews"],
    "verbs": ["create"],
}


@pytest.fixture
async def hub(site):
    return await site.add_hub("a", "--log-level=debug")


def reads_maps(user, namespace):
    return {"user": user, "resourceAttributes": {"verb": "get", "resource": "configmaps", "namespace": namespace}}


async def test_each_kind_in_either_encoding_and_only_for_its_own_caller(cluster, hub, namespace):
    scraper = await make_account(cluster, namespace, "scraper", READ_MAPS)
    proxy, other = [await make_account(cluster, namespace, each, DELEGATE) for each in ("proxy", "other")]
    user = (await review(cluster.admin, TOKEN_REVIEWS, {"token": scraper.token}))["user"]
    maps = reads_maps(scraper.user, namespace)
    selected = {
        "verb": "list",
        "resource": "pods",
        "labelSelector": {"requirements": [{"key": "a", "operator": "Exists"}]},
    }
    asked = [
        (TOKEN_REVIEWS, {"token": scraper.token}),
        (TOKEN_REVIEWS, {"token": scraper.token, "audiences": ["elsewhere"]}),
        (ACCESS_REVIEWS, may_scrape(user, "/apis")),
        (ACCESS_REVIEWS, may_scrape(user)),
        (ACCESS_REVIEWS, {"user": scraper.user, "resourceAttributes": selected}),
        (f"/apis/authorization.k8s.io/v1/namespaces/{namespace}/localsubjectaccessreviews", maps),
        (ACCESS_REVIEWS.replace("/subject", "/selfsubject"), {"resourceAttributes": maps["resourceAttributes"]}),
    ]

    async def answers(api, headers, media):
        return [await review(api, *each, headers, media) for each in asked]

    truth = await answers(cluster.client(None), proxy.headers, JSON)
    granted = [bool(each.get("authenticated") or each.get("allowed")) for each in truth]
    assert granted == [True, False, True, False, False, True, False]
    assert await answers(hub.api, proxy.headers, PROTOBUF) == truth
    assert await review(hub.api, *asked[0]) == truth[0]
    whole = [(await hub.api.call("POST", path, {"spec": spec}, proxy.headers)).json for path, spec in asked[:3]]
    await hub.api.get("/version", other.headers)
    await crash_offline(hub)

    assert await answers(hub.api, proxy.headers, JSON) == await answers(hub.api, proxy.headers, PROTOBUF) == truth
    for (path, spec), online in zip(asked, whole, strict=False):
        offline = await hub.api.call("POST", path, {"spec": spec}, proxy.headers)
        assert (offline.json | {"metadata": None}, "Warning" in offline.headers) == (online | {"metadata": None}, True)
    assert await answers(hub.api, {}, PROTOBUF) == [truth[0], *[503] * 6]
    as_other = proxy.headers | {"Impersonate-User": other.user}
    for headers in (other.headers, bearer("made-up"), as_other):
        assert await answers(hub.api, headers, JSON) == [503] * 7
    allowed = asked[2][1]
    rotated = allowed | {"extra": {CREDENTIAL_ID: ["JTI=another"]}, "groups": allowed["groups"][::-1]}
    assert await review(hub.api, ACCESS_REVIEWS, rotated, proxy.headers) == truth[2]
    for change in ({"groups": ["system:masters"]}, {"uid": "another"}, {"extra": {"scope": ["a"]}}, {"newer": 1}):
        assert await review(hub.api, ACCESS_REVIEWS, allowed | change, proxy.headers) == 503
    assert await review(hub.api, TOKEN_REVIEWS, {"token": other.token}, proxy.headers) == 503
    for body in (b"", b"{", b'{"spec":{"token":5}}', b"k8s\0\xff"):
        for media in (JSON, PROTOBUF):
            assert (await hub.api.call("POST", TOKEN_REVIEWS, body, {"Content-Type": media})).status == 503

    stored = b"".join(each.read_bytes() for each in hub.folder.rglob("*") if each.is_file())
    assert [each.user for each in (scraper, proxy, other) if each.token.rpartition(".")[2].encode() in stored] == []


async def test_a_no_or_a_403_replaces_a_yes_before_the_caller_has_it(cluster, hub, namespace):
    scraper, proxy = [await make_account(cluster, namespace, each) for each in ("scraper", "proxy")]
    revoke_maps, revoke_proxy = (
        await grant(cluster, scraper.user, READ_MAPS),
        await grant(cluster, proxy.user, DELEGATE),
    )
    maps, token = (ACCESS_REVIEWS, reads_maps(scraper.user, namespace)), (TOKEN_REVIEWS, {"token": scraper.token})
    for headers in ({}, proxy.headers):
        assert (await review(hub.api, *maps, headers))["allowed"]
        assert (await review(hub.api, *token, headers))["authenticated"]
    await revoke_maps()
    await revoke_proxy()
    await cluster.admin.write("DELETE", f"/api/v1/namespaces/{namespace}/serviceaccounts/scraper")

    async def refused():
        return "authenticated" not in await review(hub.api, *token)

    await eventually(refused, "the token to be refused")
    await hub.cache_saved()
    assert not (await review(hub.api, *maps, media=PROTOBUF))["allowed"]
    assert await review(hub.api, *maps, proxy.headers) == 403
    await crash_offline(hub)
    assert (await review(hub.api, *maps), await refused()) == ({"allowed": False}, True)
    assert [await review(hub.api, *each, proxy.headers) for each in (maps, token)] == [503, 503]


async def test_a_pods_newest_token_is_answered_until_the_pod_is_gone(cluster, site, hub, namespace):
    pod, tokens = await bare_pod(cluster, namespace, "p", hub.name), f"/api/v1/namespaces/{namespace}/serviceaccounts"
    await hub.api.read(own_pods(hub))
    first = await kubelet_gets_token(hub, f"{tokens}/app/token", token_request(pod))
    user = (await review(hub.api, TOKEN_REVIEWS, {"token": first}))["user"]
    proxy = await make_account(cluster, namespace, "proxy", DELEGATE)
    assert (await review(hub.api, TOKEN_REVIEWS, {"token": first}, proxy.headers))["authenticated"]
    assert (await review(hub.api, ACCESS_REVIEWS, may_scrape(user, "/livez")))["allowed"]
    second = await kubelet_gets_token(hub, f"{tokens}/app/token", token_request(pod))

    async def is_kept():
        return len(await entries(site, hub, resource="authentication.k8s.io/v1/tokenreviews")) > 2

    await eventually(is_kept, "the new token to be reviewed")
    await reboot_offline(hub)
    assert await kubelet_gets_token(hub, f"{tokens}/app/token", token_request(pod)) == second != first
    status = await review(hub.api, TOKEN_REVIEWS, {"token": second}, media=PROTOBUF)
    assert status == await review(cluster.admin, TOKEN_REVIEWS, {"token": second})
    assert await review(hub.api, TOKEN_REVIEWS, {"token": second}, proxy.headers) == 503  # it never asked that
    assert status["user"]["extra"][CREDENTIAL_ID] != user["extra"][CREDENTIAL_ID]
    assert (await review(hub.api, ACCESS_REVIEWS, may_scrape(status["user"], "/livez")))["allowed"]

    await cluster.admin.write("DELETE", f"/api/v1/namespaces/{namespace}/pods/p")
    await go_online(hub)
    await hub.api.read(own_pods(hub))
    await reboot_offline(hub)
    asked = [(TOKEN_REVIEWS, {"token": first}), (TOKEN_REVIEWS, {"token": second})]
    asked.append((ACCESS_REVIEWS, may_scrape(user, "/livez")))
    assert [await review(hub.api, *each) for each in asked] == [503] * 3


async def test_repeats_and_made_up_tokens_neither_wear_the_disk_nor_push_out_an_answer(cluster, hub, namespace):
    scraper, made_up = await make_account(cluster, namespace, "scraper"), (f"made-up-{each}" for each in range(10_000))

    async def flood():
        for _ in range(MOST_REFUSED // 8):
            await asyncio.gather(*(review(hub.api, TOKEN_REVIEWS, {"token": next(made_up)}) for _ in range(16)))
            assert (await review(hub.api, TOKEN_REVIEWS, {"token": scraper.token}))["authenticated"]
        await hub.cache_saved()
        written = await hub.management.metric("yurthub_cache_written_bytes_total")
        return written, (await hub.status())["cache"]["entries"]

    assert await flood() == await flood()
    await crash_offline(hub)
    assert (await review(hub.api, TOKEN_REVIEWS, {"token": scraper.token}))["authenticated"]


async def test_a_review_that_was_sent_into_a_silent_link_is_answered(cluster, site, namespace):
    quick = ("--heartbeat-interval-seconds=1", "--heartbeat-timeout-seconds=1", "--heartbeat-failed-retry=1")
    hub, scraper = await site.add_hub("a", *quick), await make_account(cluster, namespace, "scraper")
    online = await review(hub.api, TOKEN_REVIEWS, {"token": scraper.token}, media=PROTOBUF)
    await eventually(hub.reaches_cloud, "the link to be healthy")
    hub.link.stall()
    assert await review(hub.api, TOKEN_REVIEWS, {"token": scraper.token}, media=PROTOBUF) == online != 503


@pytest.mark.long
async def test_a_restore_drops_the_answers(own_cluster, own_site):
    hub = await own_site.add_hub("a")
    await hub.api.write("POST", LEASES, {"metadata": {"name": hub.name}})
    backup = await own_cluster.etcd.snapshot()
    await move_past(own_cluster, await version_of(own_cluster))
    pod = await bare_pod(own_cluster, "default", "p", hub.name)
    token = await kubelet_gets_token(hub, "/api/v1/namespaces/default/serviceaccounts/app/token", token_request(pod))
    await hub.api.write("PATCH", f"{LEASES}/{hub.name}", {"spec": {"holderIdentity": "renewed"}})
    await hub.api.read(f"{LEASES}/{hub.name}")
    assert (await review(hub.api, TOKEN_REVIEWS, {"token": token}))["authenticated"]
    await reboot_offline(hub)
    await restore_and_move_on(own_cluster, backup)
    assert (await review(hub.api, TOKEN_REVIEWS, {"token": token}))["authenticated"]
    await hub.link.restore()
    await eventually(lambda: "the cluster was restored" in hub.process.log(), "the restore to be noticed")
    await eventually(hub.reaches_cloud, "the link to be healthy")
    await reboot_offline(hub)
    assert await review(hub.api, TOKEN_REVIEWS, {"token": token}) == 503


@pytest.mark.long
async def test_a_yes_does_not_return_when_a_full_disk_has_lost_the_no(cluster, site, namespace, small_disk):
    disk, inside = small_disk
    hub = await site.add_hub("a", "--disk-cache-path", disk / "cache", program=[*inside, site.bin / "yurthub"])
    revoke, maps = await grant(cluster, namespace, READ_MAPS), (ACCESS_REVIEWS, reads_maps(namespace, namespace))
    assert (await review(hub.api, *maps))["allowed"]
    await hub.cache_saved()
    assert "No space left" in (await run(*inside, "dd", "if=/dev/zero", f"of={disk}/filler", "bs=4k")).err
    await crash_offline(hub)
    assert (await review(hub.api, *maps))["allowed"]
    await go_online(hub)
    # A small write would still fit in the last block of the file. This one waits, and the next is saved with it.
    (await hub.api.get("/apis/apps/v1")).checked()
    await has_problem(hub, "disk is full")
    await revoke()
    assert not (await review(hub.api, *maps))["allowed"]
    await crash_offline(hub)
    assert await review(hub.api, *maps) == 503
