"""What the hub does not answer itself goes to the cloud and back unchanged, over either HTTP version."""

import asyncio
import gzip
import json
import os
import random
from contextlib import AsyncExitStack

import aiohttp
import pytest

from kubewire import limits
from kubewire.runtime.tasks import first_of
from lab.api import JSON, PROTOBUF
from lab.processes import eventually, free_port
from lab.rollout import Rollout, slices_in
from lab.watchers import Watcher
from tests.support import raw_http
from tests.support.kubelet import pod_with_streams
from tests.support.objects import small_slice


@pytest.fixture(scope="module", params=["HTTP/2", "HTTP/1.1"])
async def hub(request, cluster, shared_site):
    made = await shared_site.make_hub(f"http{request.param[5]}")
    async with AsyncExitStack() as stack:
        if request.param == "HTTP/1.1":
            made.link.target_port = free_port()
            stack.push_async_callback(
                (await cluster.start_apiserver(made.link.target_port, "--disable-http2-serving")).kill
            )
        made.cloud = cluster.client(None, f"https://127.0.0.1:{made.link.target_port}")
        await made.start()
        await made.api.read("/version")
        assert (await made.status())["cloud"]["protocol"] == request.param
        yield made


async def test_every_verb_reaches_the_cloud(cluster, hub, namespace, admin_account):
    maps = f"/api/v1/namespaces/{namespace}/configmaps"

    async def call(method, target, body=None, **headers):
        return await hub.api.call(method, target, body, admin_account.headers | headers)

    assert (await call("POST", maps, {"metadata": {"name": "one"}, "data": {"a": "\u00e9"}})).status == 201
    assert (await call("PUT", f"{maps}/one", {"metadata": {"name": "one"}, "data": {"a": "2"}})).status == 200
    assert (await call("PATCH", f"{maps}/one", {"data": {"b": "3"}})).json["data"] == {"a": "2", "b": "3"}
    binary = await call("GET", f"{maps}/one", Accept=PROTOBUF)
    assert (await call("PUT", f"{maps}/one", binary.body, **{"Content-Type": PROTOBUF})).status == 200
    assert (await call("GET", f"{maps}/one")).json == await cluster.admin.read(f"{maps}/one")
    assert (await call("DELETE", f"{maps}/one", {"preconditions": {"uid": "another"}})).status == 409
    assert (await call("DELETE", maps)).status == 200
    assert (await cluster.admin.get(f"{maps}/one")).status == 404


@pytest.mark.parametrize(
    ("method", "target", "accept"),
    [
        ("GET", "/version", JSON),
        ("HEAD", "/healthz", "*/*"),
        ("OPTIONS", "/api/v1/services", JSON),
        ("GET", "/apis", f"{JSON};g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"),
        ("GET", "/openapi/v3/apis/discovery.k8s.io/v1", JSON),
        ("GET", "/no/such/path?a=%zz;b", JSON),
        ("GET", "//api//v1/../v1/services", JSON),
        ("GET", "/api/v1/namespaces/default/services/kubernetes/", JSON),
        ("GET", "/api/v1/namespaces/default/services/kubernetes/status", JSON),
        ("GET", "/api/v1/namespaces/default/services/kubernetes?pretty=true", JSON),
        ("GET", "/api/v1/namespaces/default/services/kubernetes", "application/yaml"),
        (
            "GET",
            "/api/v1/namespaces/default/services/kubernetes",
            f"{JSON};as=PartialObjectMetadata;g=meta.k8s.io;v=v1",
        ),
        ("GET", "/api/v1/namespaces/default/services/kubernetes", "text/html"),
        ("GET", "/api/v1/namespaces/default/services/a%2Fb%0D%0A%25", JSON),
        ("GET", "/api/v1/namespaces/default/services/%E4%B8%96", JSON),
    ],
)
async def test_odd_paths_and_representations_get_the_apiservers_own_bytes(hub, admin_account, method, target, accept):
    await hub.api.read("/api/v1/services")  # with the mirror running, so that it could wrongly answer
    headers = admin_account.headers | {"Accept": accept}
    ours, theirs = [await api.call(method, target, headers=headers) for api in (hub.api, hub.cloud)]
    assert (ours.status, ours.body) == (theirs.status, theirs.body)
    for name in ("Etag", "Location", "Cache-Control"):
        assert ours.headers.get(name) == theirs.headers.get(name)


@pytest.mark.parametrize("framing", ["length", "chunks", "expect"])
async def test_a_large_body_is_streamed_up(cluster, hub, namespace, admin_account, framing):
    data = {"big": random.Random(0).randbytes(450_000).hex()}
    body = json.dumps({"metadata": {"name": "big"}, "data": data}).encode()

    async def pieces():
        for start in range(0, len(body), 10_000):
            yield body[start : start + 10_000]

    maps, headers = f"/api/v1/namespaces/{namespace}/configmaps", admin_account.headers | {"Content-Type": JSON}
    reply = await hub.api.call(
        "POST", maps, pieces() if framing == "chunks" else body, headers, expect100=framing == "expect"
    )
    assert reply.status == 201
    assert (await cluster.admin.read(f"{maps}/big"))["data"] == data
    # The apiserver refuses this one without reading it.
    assert (await hub.api.call("POST", maps, body, {"Content-Type": JSON})).status == 403


async def test_a_body_past_the_limit_is_refused_and_changes_nothing(cluster, hub, namespace, admin_account):
    maps, headers = f"/api/v1/namespaces/{namespace}/configmaps", admin_account.headers | {"Content-Type": JSON}
    body = json.dumps({"metadata": {"name": "big"}}).encode() + b" " * limits.REQUEST_BODY

    async def pieces():
        yield body

    expected = await hub.cloud.call("POST", maps, body, headers)
    before = hub.link.bytes_up
    announced = await hub.api.call("POST", maps, body, headers)
    assert hub.link.bytes_up - before < 10_000
    for reply in (announced, await hub.api.call("POST", maps, pieces(), headers)):
        assert (reply.status, reply.json) == (413, expected.json)
    assert (await cluster.admin.get(f"{maps}/big")).status == 404


async def test_a_large_list_crosses_the_link_gzipped_whatever_the_client_accepts(
    cluster, hub, namespace, admin_account
):
    maps = f"/api/v1/namespaces/{namespace}/configmaps"
    await cluster.admin.write("POST", maps, {"metadata": {"name": "big"}, "data": {"big": "abc" * 300_000}})
    expected = (await cluster.admin.read(maps))["items"]
    for coding, decode in (("gzip", gzip.decompress), ("identity", bytes)):
        before = hub.link.bytes
        reply = await hub.api.call(
            "GET", maps, headers=admin_account.headers | {"Accept-Encoding": coding}, auto_decompress=False
        )
        assert reply.headers.get("Content-Encoding", "identity") == coding
        assert json.loads(decode(reply.body))["items"] == expected
        assert hub.link.bytes - before < 50_000


async def test_a_mirror_gzips_large_lists_for_those_who_accept_it(cluster, hub, namespace):
    await Rollout(cluster.admin, namespace, small=0).create()
    expected = await cluster.admin.read(slices_in(namespace))
    latest = max(int(each["metadata"]["resourceVersion"]) for each in expected["items"])
    target = f"{slices_in(namespace)}?resourceVersion={latest}"
    for coding, decode in (("gzip", gzip.decompress), ("identity", bytes)):
        reply = await hub.api.call("GET", target, headers={"Accept-Encoding": coding}, auto_decompress=False)
        assert json.loads(decode(reply.body))["items"] == expected["items"]
    assert len(hub.cloud_requests("list", "endpointslices")) == 1


async def test_a_watch_over_websocket_is_passed_through(cluster, hub, namespace):
    url = f"{hub.api.url}{slices_in(namespace)}?watch=1&resourceVersion=0"
    async with aiohttp.ClientSession() as session, session.ws_connect(url, origin="http://localhost") as socket:
        await cluster.admin.write("POST", slices_in(namespace), small_slice("one"))
        assert (await socket.receive_json())["object"]["metadata"]["name"] == "one"


async def test_an_spdy_upgrade_carries_bytes_both_ways_and_closes_with_its_client(
    cluster, hub, namespace, admin_account
):
    upgrade = {
        "Connection": "Upgrade",
        "Upgrade": "SPDY/3.1",
        "X-Stream-Protocol-Version": "v4.channel.k8s.io",
        "Content-Length": 0,
    }
    payload = os.urandom(8 * limits.MIB)
    async with pod_with_streams(cluster, namespace) as (pod, kubelet):
        target = f"{pod}/exec?command=cat&stdin=true&stdout=true"
        async with raw_http.connection(hub.proxy_port) as (reader, writer):
            writer.write(raw_http.head("POST", target, upgrade | admin_account.headers))
            status, headers = await raw_http.read_head(reader)
            assert (status, headers["upgrade"], headers["x-stream-protocol-version"]) == (
                101,
                "SPDY/3.1",
                "v4.channel.k8s.io",
            )
            writer.write(payload)
            assert await reader.readexactly(len(payload)) == payload
        await eventually(lambda: kubelet.open_streams == 0, "the far end to be closed")
        status, body = await raw_http.exchange(hub.proxy_port, raw_http.head("POST", target, upgrade))
        assert (status, json.loads(body)["reason"]) == (403, "Forbidden")


async def test_a_client_that_stops_reading_holds_back_its_own_stream_and_no_other(
    cluster, hub, namespace, admin_account
):
    async with pod_with_streams(cluster, namespace) as (pod, kubelet):
        before = hub.link.bytes
        async with raw_http.connection(hub.proxy_port) as (reader, writer):
            writer.write(raw_http.head("GET", f"{pod}/log?follow=true", admin_account.headers))
            assert (await raw_http.read_head(reader))[0] == 200
            await first_of(
                kubelet.log_blocked.wait(),
                eventually(lambda: hub.link.bytes - before > 64 * limits.MIB, "the log to block"),
            )
            held = hub.link.bytes - before
            assert held < 64 * limits.MIB
            assert (await hub.api.get("/api/v1/namespaces/default", admin_account.headers)).status == 200
            await reader.readexactly(held + 4 * limits.MIB)
        await eventually(lambda: kubelet.open_streams == 0, "the far end to be closed")


async def test_300_watches_all_deliver_and_are_closed_at_the_apiserver_when_their_clients_leave(
    cluster, hub, namespace, admin_account
):
    maps = f"/api/v1/namespaces/{namespace}/configmaps"
    apiserver = cluster.client(cluster.identity("metrics", "system:masters"), hub.cloud.url)

    async def open_at_apiserver(resource):
        return await apiserver.metric(
            "apiserver_longrunning_requests", verb="WATCH", resource=resource, scope="namespace"
        )

    async def has_open(count):
        return await open_at_apiserver("configmaps") == before + count

    before = await open_at_apiserver("configmaps")
    async with AsyncExitStack() as stack:
        # Watches that the hub passes on, for a parameter that it does not know, and as many that its mirror serves.
        watchers = [
            Watcher(hub.api, f"{path}watch=1&resourceVersion=0", accept, admin_account.headers)
            for path in (f"{maps}?unknown=1&", f"{slices_in(namespace)}?")
            for accept in (JSON, PROTOBUF)
            for _ in range(150)
        ]
        await asyncio.gather(*map(stack.enter_async_context, watchers))
        await eventually(lambda: has_open(300), "the apiserver to count them")
        assert await open_at_apiserver("endpointslices") == 0
        await cluster.admin.write("POST", maps, {"metadata": {"name": "one"}})
        await cluster.admin.write("POST", slices_in(namespace), small_slice("one"))
        for watcher in watchers:
            await watcher.wait_for(1)
    await eventually(lambda: has_open(0), "the apiserver's count to fall back")

    async def none_open():
        return await hub.management.metric("yurthub_open_watches") == 0

    await eventually(none_open, "the hub's count to fall back")


async def test_many_watches_share_a_few_connections(site):
    hub = await site.add_hub("a")
    async with AsyncExitStack() as stack:
        watchers = [
            Watcher(hub.api, "/apis/node.k8s.io/v1/runtimeclasses?watch=1&resourceVersion=0") for _ in range(300)
        ]
        await asyncio.gather(*map(stack.enter_async_context, watchers))
    assert hub.link.connections <= 4


async def test_the_next_apiserver_is_used_when_one_fails(cluster, site, namespace):
    dead, first, second = await site.link(), await site.link(), await site.link()
    await dead.cut()
    hub = await site.add_hub("a", "--server-addr", f"{dead.url},{first.url},{second.url}")
    async with Watcher(hub.api, f"{slices_in(namespace)}?watch=1&resourceVersion=0") as watcher:
        assert ((await hub.status())["cloud"]["server"], second.bytes) == (first.url, 0)
        await first.cut()
        await hub.api.read("/version")
        await cluster.admin.write("POST", slices_in(namespace), small_slice("one"))
        await watcher.wait_for(1)
    assert (await hub.status())["cloud"]["server"] == second.url
    assert len(hub.cloud_requests("list", "endpointslices")) == 1
