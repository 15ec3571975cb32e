"""Offline, a caller gets what it has written, however soon after the write the hub was killed."""

import asyncio
import json
import signal
import socket

import pytest

from lab.api import JSON, PROTOBUF
from lab.rollout import SLICES, slices_in
from lab.watchers import Watcher, watch_from
from tests.support.filters import TOPOLOGY
from tests.support.objects import small_slice
from tests.support.offline import KUBELET, TABLE, config_map, crash_offline, metadata_only, names, reboot_offline
from tests.support.raw_http import head, read_head

# So slow that a paused leader still counts as feeding the pool.
SLOW = ("--leader-elect-lease-duration=1h", "--leader-elect-renew-deadline=30m", "--leader-elect-retry-period=1m")
STREAMED = "?watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true"


def labelled(value):
    return {"metadata": {"labels": {"state": value}}}


def states(objects):
    return {each["metadata"]["name"]: each["metadata"].get("labels", {}).get("state") for each in objects}


async def test_kubelet_gets_its_new_csi_node_and_its_patched_node(cluster, site):
    hub, csi_nodes = await site.add_hub("a"), "/apis/storage.k8s.io/v1/csinodes"
    node, own_node = f"/api/v1/nodes/{hub.name}", f"/api/v1/nodes?fieldSelector=metadata.name%3D{hub.name}"
    await cluster.admin.write("POST", "/api/v1/nodes", {"metadata": {"name": hub.name}})
    asked = (node, own_node, f"{csi_nodes}/{hub.name}")
    assert [(await hub.api.get(each, KUBELET)).status for each in asked] == [200, 200, 404]
    await hub.cache_saved()
    made = await hub.api.call("POST", csi_nodes, {"metadata": {"name": hub.name}, "spec": {"drivers": []}}, KUBELET)
    patched = await hub.api.call("PATCH", f"{node}/status", {"status": {"nodeInfo": {"bootID": "second"}}}, KUBELET)
    await crash_offline(hub)
    assert (await hub.api.get(f"{csi_nodes}/{hub.name}", KUBELET)).checked().body == made.checked().body
    assert (await hub.api.get(f"{node}?resourceVersion=0", KUBELET)).checked().body == patched.checked().body
    assert b"second" in (await hub.api.get(own_node, KUBELET)).checked().body
    await cluster.admin.write("DELETE", node)


async def test_each_kind_of_write_shows_in_gets_and_lists_or_they_are_refused(cluster, site, admin_account, namespace):
    hub, maps = await site.add_hub("a"), f"/api/v1/namespaces/{namespace}/configmaps"

    async def call(method, target="", body=None, accept=JSON):
        return await hub.api.call(method, maps + target, body, admin_account.headers | {"Accept": accept})

    for name in ("patched", "updated", "deleted", "swept", "rehearsed", "untouched"):
        await config_map(cluster, namespace, name, {"state": "old", "name": name})
    unaffected = "?labelSelector=name%3Duntouched"
    for target, accept in (("", JSON), ("", PROTOBUF), ("", TABLE), (unaffected, TABLE), ("/patched", PROTOBUF)):
        (await call("GET", target, accept=accept)).checked()
    await hub.cache_saved()
    for write in (
        ("POST", "", {"metadata": {"name": "made", "labels": {"state": "new"}}}),
        ("PATCH", "/patched", labelled("new")),
        ("PUT", "/updated", {"metadata": {"name": "updated", "labels": {"state": "new"}}}),
        ("PATCH", "/rehearsed?dryRun=All", labelled("new")),
        ("DELETE", "/rehearsed", {"dryRun": ["All"]}),
        ("DELETE", "?labelSelector=name%3Dswept"),
        ("DELETE", "/deleted"),
    ):
        (await call(*write)).checked()
    await crash_offline(hub)

    truth = (await cluster.admin.read(maps))["items"]
    assert (await call("GET")).json["items"] == truth
    assert states((await call("GET", accept=metadata_only(JSON))).json["items"]) == states(truth)
    assert names(await call("GET", "?labelSelector=state%3Dold")) == ["rehearsed", "untouched"]
    for name in ("made", "patched", "updated", "deleted", "swept", "rehearsed"):
        ours, theirs = await call("GET", f"/{name}"), await cluster.admin.get(f"{maps}/{name}")
        assert (ours.status, ours.json) == (theirs.status, theirs.json)
    # The replies were JSON, from which neither protobuf nor a Table can be made.
    asked = {("", PROTOBUF): 503, ("", TABLE): 503, ("/patched", PROTOBUF): 503, ("/deleted", PROTOBUF): 404}
    asked |= {("/untouched", PROTOBUF): 200, (unaffected, TABLE): 200}
    assert {each: (await call("GET", each[0], accept=each[1])).status for each in asked} == asked
    assert (await call("GET", accept=f"{PROTOBUF},{JSON}")).json["items"] == truth


async def test_a_get_that_returns_after_a_newer_write_does_not_undo_it(cluster, site, admin_account, namespace):
    hub, target = await site.add_hub("a"), f"/api/v1/namespaces/{namespace}/configmaps/large"
    # The apiserver writes six bytes for each of these, which is more than the sockets hold.
    await config_map(cluster, namespace, "large", {"state": "old"}, a="<" * 1_000_000)
    slow = socket.socket()
    slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    slow.connect(("127.0.0.1", hub.proxy_port))
    reader, writer = await asyncio.open_connection(sock=slow)
    writer.write(head("GET", target, admin_account.headers | {"Connection": "close"}))
    await read_head(reader)
    (await hub.api.call("PATCH", target, labelled("new") | {"data": None}, admin_account.headers)).checked()
    assert b'"state":"old"' in await reader.read()
    writer.close()
    await reboot_offline(hub)
    assert states([(await hub.api.get(target, admin_account.headers)).json]) == {"large": "new"}


@pytest.fixture
async def lagging(cluster, site, namespace):
    """A follower with three slices in its mirror, and a function that stops its leader."""
    leader, follower = await site.start_pool("ab", *SLOW)
    for name in ("changed", "deleted", "untouched"):
        await cluster.admin.write("POST", slices_in(namespace), small_slice(name, {"state": "old"}))
    await follower.api.read(slices_in(namespace))
    await follower.reads_from(SLICES, "coordinator")
    return follower, lambda: leader.process.send_signal(signal.SIGSTOP)


async def test_a_callers_own_writes_win_over_a_mirror_that_lacks_them(cluster, lagging, admin_account, namespace):
    (hub, stop_leader), slices = lagging, slices_in(namespace)
    services, admin = f"/api/v1/namespaces/{namespace}/services", admin_account.headers
    service = {"metadata": {"name": "web", "annotations": {TOPOLOGY: "kubernetes.io/hostname"}}}
    await cluster.admin.write("POST", services, service | {"spec": {"ports": [{"port": 80}]}})
    kube_proxy = admin | {"User-Agent": "kube-proxy"}
    for target in (services, slices):
        (await hub.api.get(target, kube_proxy)).checked()
    async with Watcher(hub.api, slices + STREAMED, headers=admin):
        pass
    await hub.cache_saved()
    stop_leader()
    far = {"endpoints": [{"addresses": ["10.0.0.1"], "nodeName": "far"}]}
    for method, name, body in (
        ("POST", "", small_slice("made", {"state": "new", "kubernetes.io/service-name": "web"}) | far),
        ("PATCH", "/changed", labelled("new")),
        ("DELETE", "/deleted", None),
    ):
        (await hub.api.call(method, slices + name, body, admin)).checked()
    await crash_offline(hub)

    truth = (await cluster.admin.read(slices))["items"]
    listed = (await hub.api.get(f"{slices}?limit=1", admin)).checked().json
    assert listed["items"] == truth
    assert names(await hub.api.get(f"{slices}?resourceVersion=0&labelSelector=state%3Dold", admin)) == ["untouched"]
    assert states([(await hub.api.get(f"{slices}/changed", admin)).json]) == {"changed": "new"}
    assert [(await hub.api.get(f"{slices}/{name}", admin)).status for name in ("made", "deleted")] == [200, 404]
    assert (await hub.api.get(slices, admin | {"Accept": PROTOBUF})).status == 503
    assert not (await hub.api.get(f"{slices}/made", kube_proxy)).checked().json["endpoints"]
    assert states((await hub.api.read(slices))["items"]) == dict.fromkeys(["changed", "deleted", "untouched"], "old")
    async with Watcher(hub.api, slices + STREAMED, headers=admin) as watcher:
        await watcher.wait_for(4)
        assert states(each["object"] for each in watcher.events[:3]) == states(truth)
        await hub.link.restore()
        await watcher.wait_until_ended()
    # No event is skipped by resuming from there.
    async with Watcher(cluster.admin, watch_from(slices, listed["metadata"]["resourceVersion"])) as watcher:
        await watcher.wait_for(3)
    await cluster.admin.write("DELETE", services)


async def test_reads_that_went_past_a_lagging_mirror_are_what_their_caller_gets_offline(
    cluster, lagging, admin_account, namespace
):
    (hub, stop_leader), slices = lagging, slices_in(namespace)
    (await hub.api.get(slices, admin_account.headers)).checked()
    stop_leader()
    await cluster.admin.write("POST", slices, small_slice("made", {"state": "new"}))
    await cluster.admin.write("PATCH", f"{slices}/changed", labelled("new"))
    await cluster.admin.write("DELETE", f"{slices}/deleted")

    async def answers():
        """The node lists, and the account gets."""
        gets = (hub.api.get(f"{slices}/{name}", admin_account.headers) for name in ("changed", "deleted"))
        return [json.loads(each.body) for each in await asyncio.gather(hub.api.get(slices), *gets)]

    online = await answers()
    assert states(online[0]["items"]) == {"changed": "new", "made": "new", "untouched": "old"}
    await reboot_offline(hub)
    assert await answers() == online
    listed = await hub.api.get(slices, admin_account.headers)
    assert states(listed.json["items"]) == {"changed": "new", "untouched": "old"}
