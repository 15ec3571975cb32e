"""Watches that no mirror answers: a client cannot tell them from the apiserver's, and they cost the link little."""

import asyncio
import itertools
import os
import random
from contextlib import AsyncExitStack
from functools import partial

import pytest

from kubewire.api.negotiation import Encoding
from kubewire.codec import protobuf
from kubewire.codec.decoding import open_envelope, split_event
from lab.api import JSON, PROTOBUF
from lab.cluster import start_cluster
from lab.mounts import MountedConfigMap, as_kubelet
from lab.processes import eventually
from lab.watchers import Watcher, list_version
from tests.cluster.conftest import checked_site
from tests.support.accounts import EVERYTHING, grant, make_account
from tests.support.definitions import define
from tests.support.needs import etcd_binary, long_cases

STREAMED = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true"
METADATA = ";as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"
READ_MAPS = {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["watch", "list"]}
SEEDS = range(int(os.environ.get("YURTHUB_TEST_SEEDS", "1")))
_numbers = itertools.count()


@pytest.fixture(scope="module")
async def cloud(tmp_path_factory):
    async with start_cluster(tmp_path_factory.mktemp("watches"), etcd=etcd_binary("etcd-3.5")) as running:
        yield running


@pytest.fixture(scope="module")
async def hub(cloud):
    async with checked_site(cloud) as site:
        made = await site.add_hub("a")
        await made.becomes_healthy()
        yield made


@pytest.fixture
async def own_hub(cloud):
    """No earlier test has broken its link."""
    async with checked_site(cloud) as site:
        yield await site.add_hub("a")


@pytest.fixture(scope="module")
async def admin(cloud):
    return (await make_account(cloud, "default", "admin", EVERYTHING)).headers


@pytest.fixture
async def inside(cloud):
    return await cloud.create_namespace(f"watches-{next(_numbers)}")


def maps(namespace):
    return f"/api/v1/namespaces/{namespace}/configmaps"


def long_watches(cloud, path):
    """The watches at the apiserver that hubs hold for hours."""
    watches = [each.uri for each in cloud.audited() if each.verb == "watch" and each.uri.startswith(f"{path}?")]
    seconds = [int(each.partition("timeoutSeconds=")[2].partition("&")[0] or 0) for each in watches]
    return sum(each >= 12 * 3600 for each in seconds)


def comparable(watcher):
    """The events, but for a bookmark's version, which no client can predict, and for bookmarks that mark nothing."""
    for event in watcher.events:
        if isinstance(event, bytes):
            kind, body = split_event(event, Encoding.PROTOBUF)
            envelope = open_envelope(body)
            if kind == "BOOKMARK":
                (parsed := protobuf.parse("AnyObject", envelope.raw)).metadata.resourceVersion = b""
                event = parsed.metadata.annotations and (envelope[:2], parsed.SerializeToString())
        elif event["type"] == "BOOKMARK":
            metadata = event["object"]["metadata"] | {"resourceVersion": ""}
            event = metadata.get("annotations") and event["object"] | {"metadata": metadata}
        if event:
            yield event


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("resource", ["configmaps", *long_cases("secrets"), "custom"])
async def test_every_way_to_watch_gets_the_apiservers_own_events(cloud, hub, admin, inside, resource, seed):
    rng, direct, path, kind = random.Random(seed), cloud.client(None), f"/api/v1/namespaces/{inside}/{resource}", {}
    accepts = [JSON, f"{PROTOBUF},{JSON}", JSON + METADATA, PROTOBUF + METADATA]
    if resource == "custom":
        path = await define(cloud, f"{inside}.example.com", "tills", "Till", listKind="Drawer")
        kind = {"apiVersion": f"{inside}.example.com/v1", "kind": "Till"}

    async def write(name, *, deletes):
        labels = {"metadata": {"name": name, "labels": {"side": rng.choice("ab"), "n": str(rng.random())}}}
        if (await cloud.admin.call("POST", path, kind | labels | {"data": {"a": "PD4m"}})).status == 409:
            await cloud.admin.write(*(("DELETE", f"{path}/{name}") if deletes else ("PATCH", f"{path}/{name}", labels)))

    for name in ("a", "a-b", "b", "c", "a"):
        await write(name, deletes=False)
    version = (await cloud.admin.read(path))["metadata"]["resourceVersion"]
    await cloud.admin.read(f"{path}?resourceVersion={version}")  # so that the watch cache has every write
    starts = ["", "resourceVersion=0", "resourceVersion=0&allowWatchBookmarks=true", STREAMED]
    starts += [f"{STREAMED}&resourceVersion={each}" for each in (0, version)] + [f"resourceVersion={version}"] * 2
    selectors = ["", "labelSelector=side%3Da", "fieldSelector=metadata.name%3Da", "fieldSelector=metadata.name%3Dz"]
    async with AsyncExitStack() as stack:

        async def both(accept, selector, start):
            target = f"{path}?watch=true&{selector}&{start}"
            pair = [await stack.enter_async_context(Watcher(api, target, accept, admin)) for api in (hub.api, direct)]
            return target, *pair

        pairs = await asyncio.gather(*itertools.starmap(both, itertools.product(accepts, selectors, starts)))

        def differing():
            return [(target, a.accept) for target, a, b in pairs if list(comparable(a)) != list(comparable(b))]

        async def agree(least):
            try:
                await eventually(lambda: not differing() and least(), "the watches to agree")
            finally:
                for target, ours, theirs in pairs:
                    assert list(comparable(ours)) == list(comparable(theirs)), (target, ours.accept)

        await agree(lambda: all(b.events for target, _, b in pairs if STREAMED in target))
        for _ in range(15):
            await write(rng.choice(["a", "a", "b", "d"]), deletes=rng.random() < 0.3)
        await write("z", deletes=False)
        await agree(
            lambda: all(b"z" in repr([*comparable(b)][-1:]).encode() for target, _, b in pairs if "%3Dz" in target)
        )
    for target, ours, theirs in pairs:
        assert ours.response.headers["Content-Type"] == theirs.response.headers["Content-Type"], target
    assert len(accepts) * len(selectors) <= long_watches(cloud, path) < len(pairs)


@pytest.mark.parametrize(
    ("query", "headers"),
    [
        ("resourceVersion=0", {"Accept": TABLE}),
        ("resourceVersion=0", {"Accept": "application/json;drop=metadata.managedFields"}),
        ("resourceVersion=0", {"Impersonate-User": "other", "Impersonate-Group": "system:masters"}),
        ("resourceVersion=0&unknown=1", {}),
        ("resourceVersion=VERSION&timeoutSeconds=30", {}),
        ("sendInitialEvents=true&resourceVersionMatch=NotOlderThan", {}),
    ],
)
async def test_what_the_hub_cannot_do_exactly_is_passed_on(cloud, hub, admin, inside, query, headers):
    version = await list_version(cloud.admin, path := maps(inside))
    await cloud.admin.write("POST", path, {"metadata": {"name": "a"}})
    target = f"{path}?watch=true&{query.replace('VERSION', version)}"
    async with Watcher(hub.api, target, headers=admin | headers) as watcher:
        await watcher.wait_for(1)
    assert [each.uri for each in cloud.audited() if each.verb == "watch" and each.uri.startswith(path)] == [target]


@pytest.mark.parametrize(
    "query", ["fieldSelector=no.such%3Dfield", f"{STREAMED}&fieldSelector=no.such%3Dfield", "sendInitialEvents=true"]
)
async def test_a_mistake_gets_the_apiservers_own_answer(cloud, hub, admin, query):
    target = f"{maps('default')}?watch=true&{query}"
    ours, theirs = [await api.get(target, admin) for api in (hub.api, cloud.client(None))]
    assert theirs.status in (400, 422)
    assert (ours.status, ours.body) == (theirs.status, theirs.body)


async def test_each_client_of_a_shared_watch_is_authorized_by_itself(cloud, hub, admin, inside):
    path, direct, pod = maps(inside), cloud.client(None), await make_account(cloud, inside, "pod")
    await cloud.admin.write("POST", path, {"metadata": {"name": "a"}})
    version = await list_version(cloud.admin, path)
    starts = [f"resourceVersion={version}", "resourceVersion=0", f"resourceVersion=0&{STREAMED}", STREAMED]

    async def refused(headers, status):
        for start in starts:
            ours, theirs = [await api.get(f"{path}?watch=true&{start}", headers) for api in (hub.api, direct)]
            assert (ours.status, ours.body) == (status, theirs.body), start

    async with Watcher(hub.api, f"{path}?watch=true&{starts[2]}", headers=admin) as first:
        await first.wait_for(2)
        await refused(pod.headers, 403)
        revoke = await grant(cloud, pod.user, READ_MAPS)
        async with Watcher(hub.api, f"{path}?watch=true&{starts[1]}", headers=pod.headers) as second:
            await second.wait_for(1)
        assert long_watches(cloud, path) == 1
        await revoke()
        await refused(pod.headers, 403)
        await refused({"Authorization": "Bearer expired"}, 401)


async def test_a_client_that_may_watch_but_not_list_gets_its_initial_events(cloud, hub, inside):
    pod = await make_account(cloud, inside, "pod", READ_MAPS | {"verbs": ["watch"]})
    await cloud.admin.write("POST", maps(inside), {"metadata": {"name": "a"}})
    async with Watcher(hub.api, f"{maps(inside)}?watch=true&{STREAMED}", headers=pod.headers) as watcher:
        await watcher.wait_for(2)
    assert [each["type"] for each in watcher.events] == ["ADDED", "BOOKMARK"]


async def test_initial_events_cost_a_gzipped_list_and_are_there_offline(cloud, hub, admin, inside):
    path = maps(inside)
    for number in range(40):
        data = {"a": os.urandom(1000).hex() * 10}
        await cloud.admin.write("POST", path, {"metadata": {"name": f"m{number}"}, "data": data})
    async with await cloud.admin.open("GET", path, auto_decompress=False) as reply:
        gzipped = len(await reply.read())
    assert gzipped < 80_000, "the objects take 800 KB"

    for query, times in ((STREAMED, 1), ("resourceVersion=0", 20)):
        before = hub.link.bytes
        for number in range(times):
            await cloud.admin.write("POST", path, {"metadata": {"name": f"new-{times}-{number}"}})
            count = len((await cloud.admin.read(path))["items"])
            async with Watcher(hub.api, f"{path}?watch=true&{query}", headers=admin) as watcher:
                await watcher.wait_for(count)
            assert len({each["object"]["metadata"].get("name") for each in watcher.events} - {None}) == count
        assert hub.link.bytes - before <= 2 * gzipped

    await hub.link.cut()
    try:
        assert (await hub.api.get(path, admin)).checked().json["items"] == (await cloud.admin.read(path))["items"]
    finally:
        await hub.link.restore()
        await hub.becomes_healthy()


@pytest.mark.long
async def test_a_version_that_the_apiserver_has_forgotten_is_confirmed_only_if_nothing_changed(own_cluster, own_site):
    hub = await own_site.add_hub("a")
    same, edited = (MountedConfigMap(own_cluster, "default", name, 20_000) for name in ("same", "edited"))
    watchers = []
    for each in (same, edited):
        await each.create()
        await each.mount_on(hub.name)
        watchers.append(await as_kubelet(hub.api, each.selected, JSON))
    await edited.edit()
    await own_cluster.restart_apiserver()
    await same.wait_for_access(hub.name, allowed=True)
    await hub.becomes_healthy()
    async with watchers[0] as confirmed, watchers[1] as expired:
        await expired.wait_until_ended()
        assert [each["object"]["code"] for each in expired.events] == [410]
        await eventually(lambda: long_watches(own_cluster, same.collection) == 3, "the watch to be opened again")
        version = await same.edit()
        await confirmed.wait_for(1)
        assert [int(each["object"]["metadata"]["resourceVersion"]) for each in confirmed.events] == [version]


async def test_a_nodes_change_crosses_the_link_once_for_kubelet_kube_proxy_and_the_hub(cloud, own_hub, admin):
    hub, pool = own_hub, "node-restriction.kubernetes.io/nodepool"
    padding = {"annotations": {"padding": os.urandom(10_000).hex()}}
    await cloud.admin.write("POST", "/api/v1/nodes", {"metadata": {"name": hub.name} | padding})
    selected = f"/api/v1/nodes?fieldSelector=metadata.name%3D{hub.name}"

    async def is_in(name):
        return (await hub.status())["pool"] == name

    async def cost_of_a_change():
        before, seen = hub.link.bytes, len(kubelet.events)
        await cloud.admin.write("PATCH", f"/api/v1/nodes/{hub.name}", {"metadata": {"labels": {pool: f"p{seen}"}}})

        async def all_know():
            return len(kubelet.events) == len(proxy.events) > seen and await is_in(f"p{seen}")

        await eventually(all_know, "the change to arrive")
        return hub.link.bytes - before

    # An informer that is between two watches when kubelet's begins joins only at its next renewal.
    for name in ("listed", "watched"):
        await cloud.admin.write("PATCH", f"/api/v1/nodes/{hub.name}", {"metadata": {"labels": {pool: name}}})
        await eventually(partial(is_in, name), "the hub's informer to follow its Node")

    async with await as_kubelet(hub.api, selected, f"{PROTOBUF},{JSON}") as kubelet:
        target = f"{selected}&watch=true&resourceVersion={await list_version(cloud.admin, selected)}"
        async with Watcher(hub.api, target, f"{PROTOBUF}, */*", admin) as proxy:

            async def once():
                return await cost_of_a_change() < 30_000

            await eventually(once, "the hub's informer to have joined")
            assert await once()


async def test_custom_objects_are_shared_only_among_one_users_clients(cloud, hub, admin, inside):
    path = await define(cloud, f"{inside}.example.com", "tills", "Till")
    other = await make_account(cloud, inside, "other", EVERYTHING)
    target = f"{path}?watch=true&resourceVersion={await list_version(cloud.admin, path)}"
    async with AsyncExitStack() as stack:
        for headers in (admin, admin, other.headers):
            (await hub.api.get(path, headers)).checked()
            await stack.enter_async_context(Watcher(hub.api, target, headers=headers))
        await eventually(lambda: long_watches(cloud, path) >= 2, "a watch for each user")
    assert long_watches(cloud, path) == 2


async def test_a_watch_whose_events_the_hub_cannot_parse_is_passed_on(cloud, hub, admin, inside):
    path = await define(cloud, f"{inside}.example.com", "statuses", "Status")
    target = f"{path}?watch=true&resourceVersion={await list_version(cloud.admin, path)}"
    body = {"apiVersion": f"{inside}.example.com/v1", "kind": "Status", "metadata": {"name": "a"}}
    (await hub.api.get(path, admin)).checked()
    await cloud.admin.write("POST", path, body)
    async with Watcher(hub.api, target, headers=admin) as first:
        await eventually(lambda: first.ended or first.events, "the first watch")
    async with Watcher(hub.api, target, headers=admin) as resumed:
        await resumed.wait_for(1)
    assert resumed.events[0]["type"] == "ADDED"
