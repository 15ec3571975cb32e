"""A read with no resourceVersion shows every write that had finished, whoever made it."""

import asyncio
import signal

import pytest

from lab.cluster import start_cluster
from lab.processes import eventually
from lab.rollout import SLICES, SLICES_PATH, Rollout, slices_in
from lab.watchers import Watcher
from tests.cluster.conftest import checked_site
from tests.support.accounts import make_account
from tests.support.needs import etcd_binary
from tests.support.objects import small_slice

# So slow that a paused leader still counts as feeding the pool.
SLOW = ("--leader-elect-lease-duration=1h", "--leader-elect-renew-deadline=30m", "--leader-elect-retry-period=1m")
STREAMED = "?watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true"


@pytest.fixture(scope="module", params=["bookmarks", "no bookmarks"])
async def pool(request, cluster, tmp_path_factory):
    """A leader and a follower. With etcd 3.4.16, the apiserver has no bookmark that would prove a mirror current."""
    if request.param == "no bookmarks":
        async with checked_site(cluster) as site:
            yield await with_mirrors(site)
    else:
        async with (
            start_cluster(tmp_path_factory.mktemp("c"), etcd=etcd_binary("etcd-3.5")) as own,
            checked_site(own) as site,
        ):
            yield await with_mirrors(site)


async def with_mirrors(site):
    rollout = Rollout(site.cluster.admin, await site.cluster.create_namespace(site.pool), large=1, small=4)
    await rollout.create()
    leader, follower = await site.start_pool("ab", *SLOW)
    await follower.api.read(SLICES_PATH)
    await follower.reads_from(SLICES, "coordinator")
    return leader, follower, rollout.path


async def labels(hub, target):
    reply = await hub.api.get(target)
    found = reply.json.get("items", [] if reply.status == 404 else [reply.checked().json])
    return {each["metadata"]["name"]: each["metadata"].get("labels", {}).get("n") for each in found}


async def from_mirror(hub):
    return await hub.management.metric("yurthub_requests_total", answered_by="mirror")


async def test_reads_at_a_follower_show_a_write_that_its_leader_has_not_heard_of_yet(pool):
    (leader, follower, path), count = pool, 0
    admin, before = leader.cluster.admin, await from_mirror(follower)
    leader.link.round_trip = 0.2
    try:
        for target in (path, SLICES_PATH, f"{path}/new", f"{path}?fieldSelector=metadata.name%3Dnew"):
            await admin.write("POST", path, small_slice("new", labels={"n": "made"}))
            assert (await labels(follower, target))["new"] == "made"
            await admin.write("PATCH", f"{path}/new", {"metadata": {"labels": {"n": "changed"}}})
            assert (await labels(follower, target))["new"] == "changed"
            await admin.write("DELETE", f"{path}/new")
            assert "new" not in await labels(follower, target)
            count += 3
        await admin.write("POST", path, small_slice("streamed"))
        async with Watcher(follower.api, path + STREAMED) as watcher:
            await eventually(lambda: "BOOKMARK" in [each["type"] for each in watcher.events], "the initial events")
        kinds = [each["object"]["metadata"].get("name", "end") for each in watcher.events]
        assert kinds.index("streamed") < kinds.index("end")
    finally:
        leader.link.round_trip = 0
    # A get waits for its event for only half a second, which a loaded machine can take.
    assert await from_mirror(follower) - before >= count - 3


async def test_reads_go_to_the_cloud_while_the_leader_is_silent_and_the_mirror_lacks_a_write(pool):
    leader, follower, path = pool
    leader.process.send_signal(signal.SIGSTOP)
    try:
        await leader.cluster.admin.write("POST", path, small_slice("unheard"))
        found = await asyncio.gather(labels(follower, path), labels(follower, f"{path}/unheard"))
        assert all("unheard" in each for each in found)
        assert "unheard" not in await labels(follower, f"{path}?resourceVersion=0"), "the mirror was meant to be behind"
    finally:
        leader.process.send_signal(signal.SIGCONT)


async def test_readers_that_wait_together_share_a_proof_and_no_object_crosses_the_link(pool):
    leader, follower, path = pool
    await follower.api.read(path)
    await leader.cluster.create_namespace(f"{follower.name}-moves-the-version-on")

    def asked():
        return len(
            [each for each in leader.cluster.audited() if each.user.endswith(follower.name) and "slices" in each.uri]
        )

    before, mirrored, follower.link.round_trip = asked(), await from_mirror(follower), 0.1
    try:
        names = [f"{path}/svc-000{number % 5}" for number in range(10)]
        await asyncio.gather(*(follower.api.read(each) for each in names))  # each needs an access review first
        before, mirrored = asked(), await from_mirror(follower)
        await asyncio.gather(*(follower.api.read(each) for each in (*names, *[path] * 10)))
    finally:
        follower.link.round_trip = 0
    assert await from_mirror(follower) - mirrored == 20
    assert 1 <= asked() - before <= 6


async def test_with_its_own_link_down_a_follower_warns_that_the_read_is_not_proved(site, namespace):
    _, follower = await site.start_pool("ab")
    assert "Warning" not in (await follower.api.get(slices_in(namespace))).checked().headers
    await follower.link.cut()
    assert "out of date" in (await follower.api.get(slices_in(namespace))).checked().headers["Warning"]


@pytest.mark.parametrize(("value", "passed_on"), [("cloud", 2), ("mirror", 0)])
async def test_the_flag_says_what_answers_a_consistent_read(site, namespace, value, passed_on):
    hub = await site.add_hub("a", "--consistent-reads", value)
    for query in ("?resourceVersion=0", "?resourceVersion=0", "", ""):
        await hub.api.read(slices_in(namespace) + query)
    assert [each.uri for each in hub.cloud_requests("list", "endpointslices")].count(slices_in(namespace)) == passed_on


async def test_an_impersonated_read_is_the_clouds_own_answer_or_that_callers_cached_one(
    cluster, site, namespace, admin_account
):
    hub, target = await site.add_hub("a"), f"{slices_in(namespace)}?resourceVersion=0"
    rule = {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list"]}
    await make_account(cluster, namespace, "reader", rule)
    as_reader = admin_account.headers | {"Impersonate-User": f"system:serviceaccount:{namespace}:reader"}
    await cluster.admin.write("POST", slices_in(namespace), small_slice("one"))
    await hub.api.read(target)
    before = await from_mirror(hub)

    async def has_one():
        return len((await hub.api.get(target, as_reader)).checked().json["items"]) == 1

    await eventually(has_one, "the apiserver to show the slice")
    await hub.link.cut()
    assert await has_one()
    assert (await hub.api.get(target, admin_account.headers | {"Impersonate-User": "another"})).status == 503
    assert await from_mirror(hub) == before
