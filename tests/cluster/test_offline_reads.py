"""What a hub answers from its cache, against what the apiserver said."""

import contextlib
import json

import pytest

from lab.api import JSON, PROTOBUF
from lab.processes import eventually
from lab.rollout import SLICES, SLICES_PATH, slices_in
from lab.watchers import Watcher, list_version, watch_from
from tests.support.definitions import define
from tests.support.objects import small_slice
from tests.support.offline import TABLE, config_map, entries, go_online, metadata_only, names, own_pods, reboot_offline


class Client:
    """The admin, through one hub."""

    def __init__(self, hub, account, namespace):
        self.hub, self.headers, self.maps = hub, account.headers, f"/api/v1/namespaces/{namespace}/configmaps"

    async def get(self, target, accept=JSON, **headers):
        return await self.hub.api.get(target, self.headers | {"Accept": accept} | headers)

    def watch(self, target, accept=JSON):
        return Watcher(self.hub.api, target, accept, self.headers)

    async def follow(self, path, accept=JSON, watch_accept=None):
        """Lists, and returns a watcher from there."""
        version = (await self.get(path)).json["metadata"]["resourceVersion"]
        (await self.get(path, accept)).checked()
        joint = "&" if "?" in path else "?"
        return self.watch(f"{path}{joint}watch=true&resourceVersion={version}", watch_accept or accept)


@pytest.fixture
async def client(site, admin_account, namespace):
    return Client(await site.add_hub("a"), admin_account, namespace)


def content(reply):
    """Without what changes between two reads of the same objects."""
    if reply.checked().headers["Content-Type"] != JSON:
        return reply.body
    whole = reply.json
    for row in whole.get("rows", ()):
        row["cells"].pop()  # the age
    return whole


async def test_every_form_of_a_list_and_a_get_is_given_again_as_the_apiserver_gave_it(cluster, client, namespace):
    await config_map(cluster, namespace, "small", a="1")
    await config_map(cluster, namespace, "gzipped", a="x" * 200_000)
    mice = await define(cluster, f"{namespace}.example.com", "mice", "Mouse", listKind="Nest")
    mouse = {"apiVersion": f"{namespace}.example.com/v1", "kind": "Mouse", "metadata": {"name": "one"}, "tail": 1}
    await cluster.admin.write("POST", mice, mouse)
    asked = [
        *((client.maps, each) for each in (JSON, PROTOBUF, TABLE, metadata_only(JSON), metadata_only(PROTOBUF))),
        (f"{client.maps}?includeObject=Object", TABLE),
        (client.maps, "application/yaml"),
        *((f"/api/v1/namespaces/{namespace}", each) for each in (JSON, PROTOBUF, TABLE, "application/yaml")),
        (f"/api/v1/namespaces/{namespace}", metadata_only(PROTOBUF, "PartialObjectMetadata")),
        (f"/api/v1/namespaces/{namespace}/status", JSON),
        *((mice, each) for each in (JSON, f"{PROTOBUF},{JSON}", TABLE)),
    ]
    online = [content(await client.get(*each)) for each in asked]
    from_lists = [(f"{client.maps}/{name}", each) for name in ("small", "gzipped") for each in (JSON, PROTOBUF, TABLE)]
    from_lists.append((f"{mice}/one", JSON))
    direct = [content(await cluster.admin.get(target, {"Accept": accept})) for target, accept in from_lists]
    await reboot_offline(client.hub)
    for each, expected in zip([*asked, *from_lists], [*online, *direct], strict=True):
        reply = await client.get(*each)
        if isinstance(expected, dict) and each[0] == mice and "items" in expected:
            assert expected["metadata"].pop("continue", "") == ""
        assert (each, content(reply)) == (each, expected)
        assert "out of date" in reply.headers["Warning"]


async def test_watch_events_of_every_form_and_size_keep_their_lists_up_to_date(cluster, client, namespace):
    await config_map(cluster, namespace, "deleted")
    await config_map(cluster, namespace, "recreated", a="old")
    forms = [(JSON, None), (PROTOBUF, None), (TABLE, None)]
    forms += [(metadata_only(each), metadata_only(each, "PartialObjectMetadata")) for each in (JSON, PROTOBUF)]
    async with contextlib.AsyncExitStack() as stack:
        watchers = [await stack.enter_async_context(await client.follow(client.maps, *each)) for each in forms]
        await config_map(cluster, namespace, "large", a="x" * 900_000)
        for name in ("deleted", "recreated"):
            await cluster.admin.write("DELETE", f"{client.maps}/{name}")
        last = await config_map(cluster, namespace, "recreated", a="new")
        for watcher in watchers:
            await watcher.wait_for(4)
    exact = f"{client.maps}?resourceVersionMatch=Exact&resourceVersion={last['metadata']['resourceVersion']}"
    truth = [content(await cluster.admin.get(exact, {"Accept": accept})) for accept, _ in forms]
    await reboot_offline(client.hub)
    assert [content(await client.get(client.maps, accept)) for accept, _ in forms] == truth
    assert (await client.get(f"{client.maps}/recreated")).json["metadata"]["uid"] == last["metadata"]["uid"]
    assert (await client.get(f"{client.maps}/deleted")).status == 404
    assert client.hub.process.log().count("no longer followed") == 0


async def test_known_empty_and_never_seen_differ(cluster, client, namespace):
    hub, secrets = client.hub, f"/api/v1/namespaces/{namespace}/secrets"
    assert names(await hub.api.get(own_pods(hub))) == []
    absent = await client.get(f"{secrets}/absent")
    await client.get(f"{client.maps}?labelSelector=a")
    await reboot_offline(hub)
    assert names(await hub.api.get(own_pods(hub))) == []
    assert (await client.get(f"{secrets}/absent")).json == absent.json
    for target in (secrets, f"{secrets}/other", client.maps, f"{client.maps}/one", f"{secrets}?watch=1", "/apis"):
        reply = await client.get(target)
        assert (target, reply.status, reply.json["kind"]) == (target, 503, "Status")
        assert "no copy" in reply.json["message"]

    await hub.process.kill()
    for each in (hub.folder / "cache").glob("cache.db*"):
        each.unlink()
    await hub.start()
    assert (await hub.api.get(own_pods(hub))).status == 503


async def test_selectors_are_part_of_the_key_however_they_are_spelt(cluster, client, namespace):
    for name, labels in {"a": {"app": "web", "tier": "1"}, "b": {"app": "web"}, "c": {"app": "db"}}.items():
        await config_map(cluster, namespace, name, labels)
    for selector in ("labelSelector=app%3Dweb", "labelSelector=app%3Ddb", "fieldSelector=metadata.name%3Dc"):
        await client.get(f"{client.maps}?{selector}", **{"User-Agent": "one"})
    await client.hub.link.cut()
    expected = {
        "labelSelector=app+in+(web)": ["a", "b"],
        "labelSelector=app%3D%3Ddb&resourceVersion=0&limit=500": ["c"],
        "labelSelector=tier,app%3Dweb": ["a"],
        "labelSelector=app%3Dweb&fieldSelector=metadata.name!%3Da": ["b"],
        "fieldSelector=metadata.name%3Dc": ["c"],
    }
    other_agent = {"User-Agent": "two"}
    assert {each: names(await client.get(f"{client.maps}?{each}", **other_agent)) for each in expected} == expected
    for wider in ("", "?labelSelector=app", "?labelSelector=tier", "/d"):
        assert (await client.get(f"{client.maps}{wider}")).status == 503
    assert (await client.get(f"{client.maps}/b")).json["metadata"]["labels"] == {"app": "web"}


async def test_a_paged_list_is_kept_only_when_whole_and_is_paged_again(cluster, client, namespace):
    for name in "abcde":
        await config_map(cluster, namespace, name, {"all": ""})

    async def paged(query):
        found, token = [], ""
        while True:
            reply = await client.get(f"{client.maps}?limit=2{query}&continue={token}")
            found.append(names(reply))
            if not (token := reply.json["metadata"].get("continue")):
                return found

    await client.get(f"{client.maps}?limit=2")
    online = await paged("&labelSelector=all")
    await client.hub.link.cut()
    assert (await client.get(client.maps)).status == 503
    assert await paged("&labelSelector=all") == online == [["a", "b"], ["c", "d"], ["e"]]


async def test_a_get_is_answered_with_the_newest_that_its_caller_has_seen_or_written(cluster, client, namespace):
    for name in ("got", "written", "gone", "deleted", "leaves"):
        await config_map(cluster, namespace, name, {"in": name}, a="listed")
    await client.get(f"{client.maps}?labelSelector=in,in!%3Dleaves,in!%3Ddeleted")
    await cluster.admin.write("PATCH", f"{client.maps}/got", {"data": {"a": "got"}})
    await cluster.admin.write("DELETE", f"{client.maps}/gone")
    for name in ("got", "gone", "deleted", "leaves"):
        await client.get(f"{client.maps}/{name}")
    api = client.hub.api
    assert (await client.get(f"{client.maps}/made")).status == 404
    made = {"metadata": {"name": "made"}, "data": {"a": "made"}}
    (await api.call("POST", client.maps, made, client.headers)).checked()
    (await api.call("PATCH", f"{client.maps}/written", {"data": {"a": "written"}}, client.headers)).checked()
    (await api.call("DELETE", f"{client.maps}/deleted", None, client.headers)).checked()
    async with await client.follow(f"{client.maps}?labelSelector=in%3Dleaves", PROTOBUF) as watcher:
        await cluster.admin.write("DELETE", f"{client.maps}/leaves")
        await watcher.wait_for(1)
    await client.get(f"{client.maps}?labelSelector=in%3Dleaves")
    await reboot_offline(client.hub)
    for name in ("got", "written", "made"):
        assert (await client.get(f"{client.maps}/{name}")).json["data"] == {"a": name}
    assert [(await client.get(f"{client.maps}/{name}")).status for name in ("gone", "deleted", "leaves")] == [
        404,
        404,
        503,
    ]


async def test_version_and_discovery_are_kept_so_that_kubectl_works_offline(cluster, site):
    hub = await site.add_hub("a")
    documents = (
        "/version",
        "/api",
        "/api/v1",
        "/apis",
        "/apis/discovery.k8s.io",
        "/apis/discovery.k8s.io/v1",
        "/openapi/v3",
    )
    online = [(await hub.api.get(f"{each}?timeout=32s")).checked().body for each in documents]
    kubeconfig = await hub.client_kubeconfig()
    listed = (
        await cluster.kubectl("get", "runtimeclasses,services", "-o", "name", "--cache-dir=", kubeconfig=kubeconfig)
    ).checked()
    await hub.api.get("/healthz")
    await reboot_offline(hub)
    assert [(await hub.api.get(each)).checked().body for each in documents] == online
    offline = await cluster.kubectl(
        "get", "runtimeclasses,services", "-o", "name", "--cache-dir=", kubeconfig=kubeconfig
    )
    assert offline.checked() == listed != ""
    assert (await hub.api.get("/healthz")).status == 503


async def test_offline_watches_stay_open_and_quiet_and_resume_without_a_gap(cluster, client, namespace):
    await config_map(cluster, namespace, "before")
    version = (await client.get(client.maps)).json["metadata"]["resourceVersion"]
    streamed = "&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true"
    async with contextlib.AsyncExitStack() as stack:
        opened_online = await stack.enter_async_context(client.watch(watch_from(client.maps, version)))
        await client.hub.link.cut()
        await config_map(cluster, namespace, "during")
        resumed, with_state, timed = [
            await stack.enter_async_context(client.watch(each))
            for each in (
                watch_from(client.maps, version),
                watch_from(client.maps, "", streamed),
                watch_from(client.maps, version, "&timeoutSeconds=4"),
            )
        ]
        await timed.wait_until_ended()
        assert not await client.hub.reaches_cloud()
        assert [each.ended for each in (opened_online, resumed, with_state)] == [False] * 3
        assert opened_online.events == resumed.events == timed.events == []
        added, bookmark = with_state.events
        assert (added["type"], added["object"]["kind"], added["object"]["metadata"]["name"]) == (
            "ADDED",
            "ConfigMap",
            "before",
        )
        assert bookmark["object"]["metadata"] == {
            "resourceVersion": version,
            "annotations": {"k8s.io/initial-events-end": "true"},
        }
        await client.hub.link.restore()
        for watcher in (opened_online, resumed, with_state):
            await watcher.wait_until_ended()
            assert watcher.response.content.exception() is None
    async with client.watch(watch_from(client.maps, version)) as again:
        await again.wait_for(1)
    assert again.events[0]["object"]["metadata"]["name"] == "during"


@pytest.mark.parametrize("start", ["a version that the cache has not reached", "no list", "any version"])
async def test_a_watch_alone_fills_the_cache_and_no_event_lands_after_a_gap(site, cluster, client, namespace, start):
    await config_map(cluster, namespace, "missed-deletion")
    if start != "no list":
        await client.get(client.maps)
    await cluster.admin.write("DELETE", f"{client.maps}/missed-deletion")
    version = (await config_map(cluster, namespace, "missed"))["metadata"]["resourceVersion"]
    async with client.watch(watch_from(client.maps, 0 if start == "any version" else version)):
        await config_map(cluster, namespace, "seen")
        await eventually(lambda: entries(site, client.hub, kind="list", objects=2), "the hub to list")
        last = await config_map(cluster, namespace, "seen-later")
        await eventually(
            lambda: entries(site, client.hub, resourceVersion=last["metadata"]["resourceVersion"]), "the event"
        )
    await client.hub.link.cut()
    assert names(await client.get(client.maps)) == ["missed", "seen", "seen-later"]


async def test_a_client_that_has_seen_more_than_the_cache_is_not_sent_back_in_time(client):
    version = int((await client.get(client.maps)).json["metadata"]["resourceVersion"])
    await client.hub.link.cut()
    asked = (f"{version}", f"{version + 1}", f"{version - 1}", f"{version - 1}&resourceVersionMatch=Exact")
    assert [(await client.get(f"{client.maps}?resourceVersion={each}")).status for each in asked] == [
        200,
        503,
        200,
        503,
    ]


async def test_offline_every_write_is_refused_and_none_is_made_later(cluster, client, namespace):
    kept = await config_map(cluster, namespace, "kept")
    await client.get(client.maps)
    await client.hub.link.cut()
    for method, name, body in (("DELETE", "/kept", None), ("PATCH", "/kept", {"data": {"a": "1"}}), ("POST", "", kept)):
        reply = await client.hub.api.call(method, client.maps + name, body, client.headers)
        assert (reply.status, reply.json["reason"]) == (503, "ServiceUnavailable")
        assert "cloud cannot be reached" in reply.json["message"] or "link failed" in reply.json["message"]
    assert (await client.get(f"{client.maps}/kept")).json == kept
    await go_online(client.hub)
    assert await cluster.admin.read(f"{client.maps}/kept") == kept


async def test_a_resource_can_be_left_out_and_what_was_kept_of_it_goes(site, cluster, client, namespace):
    hub = client.hub
    reads = (client.maps, f"/api/v1/namespaces/{namespace}/events", slices_in(namespace), "/api/v1/namespaces")
    for target in reads:
        (await client.get(target)).checked()
    await hub.cache_saved()
    hub.process.command.append(f"--cache-exclude-resources=/v1/configmaps,{SLICES}")
    await hub.process.kill()
    await hub.start()
    for target in reads:
        (await client.get(target)).checked()
    await reboot_offline(hub)
    assert [(await client.get(target)).status for target in reads] == [503, 503, 503, 200]
    assert {each["resource"] for each in await entries(site, hub)} == {"", "/v1/namespaces"}


async def test_a_mirror_resumes_from_disk_and_lists_nothing(cluster, site, namespace):
    hub, slices = await site.add_hub("a"), slices_in(namespace)
    await cluster.admin.write("POST", slices, small_slice("listed"))
    async with Watcher(hub.api, watch_from(slices, await list_version(hub.api, slices))) as watcher:
        await cluster.admin.write("POST", slices, small_slice("watched"))
        await cluster.admin.write("DELETE", f"{slices}/listed")
        await watcher.wait_for(2)
    await reboot_offline(hub)
    await cluster.admin.write("POST", slices, small_slice("meanwhile"))
    assert [(await hub.api.get(f"{slices}/{name}")).status for name in ("watched", "listed")] == [200, 404]
    assert names(await hub.api.get(slices)) == ["watched"]
    state = (await hub.status())["resources"][SLICES]
    assert (state["source"], state["synced"], state["live"]) == ("disk", True, False)
    async with Watcher(hub.api, watch_from(slices, await list_version(hub.api, slices))) as watcher:
        await hub.link.restore()
        await watcher.wait_for(1)
    assert [(each["type"], each["object"]["metadata"]["name"]) for each in watcher.events] == [("ADDED", "meanwhile")]
    assert len(hub.cloud_requests("list", "endpointslices")) == 1

    # With the link up, what is on disk is not served until the cloud has confirmed it.
    await hub.cache_saved()
    await hub.process.kill()
    await cluster.admin.write("DELETE", f"{slices}/watched")
    await hub.start()
    assert names(await hub.api.get(f"{slices}?resourceVersion=0")) == ["meanwhile"]
    assert len(hub.cloud_requests("list", "endpointslices")) == 1


async def test_a_mirror_on_disk_from_before_a_restore_is_not_resumed(own_cluster, own_site):
    slices, hub = slices_in("default"), await own_site.add_hub("a")
    backup = await own_cluster.etcd.snapshot()
    for number in range(60):
        await own_cluster.admin.write("POST", slices, small_slice(f"lost-{number}"))
        await config_map(own_cluster, "default", f"lost-{number}")
    assert len(names(await hub.api.get(SLICES_PATH))) == 60
    await hub.cache_saved()
    await hub.process.kill()
    await own_cluster.restore(backup)
    await hub.start()
    assert names(await hub.api.get(f"{SLICES_PATH}?resourceVersion=0")) == []
    await reboot_offline(hub)
    assert names(await hub.api.get(f"{SLICES_PATH}?resourceVersion=0")) == []


async def test_a_pool_that_reboots_offline_serves_from_disk_and_lists_nothing_when_the_link_returns(
    cluster, site, namespace
):
    hubs, slices = await site.start_pool("ab"), slices_in(namespace)
    await cluster.admin.write("POST", slices, small_slice("one"))
    for hub in hubs:
        async with Watcher(hub.api, watch_from(slices, await list_version(hub.api, slices))):
            pass
    for hub in hubs:
        await hub.link.cut()
    for hub in hubs:
        await reboot_offline(hub)
        assert names(await hub.api.get(slices)) == ["one"]
    async with contextlib.AsyncExitStack() as stack:
        targets = [watch_from(slices, await list_version(hub.api, slices)) for hub in hubs]
        watchers = [
            await stack.enter_async_context(Watcher(hub.api, to)) for hub, to in zip(hubs, targets, strict=True)
        ]
        await cluster.admin.write("POST", slices, small_slice("two"))
        for hub in hubs:
            await hub.link.restore()
        for watcher in watchers:
            await watcher.wait_for(1)
            assert json.dumps(watcher.events).count('"ADDED"') == 1
    assert sum(len(hub.cloud_requests("list", "endpointslices")) for hub in hubs) == 1
