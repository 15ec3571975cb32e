"""A ConfigMap or a Node that is watched by name comes from the gateway as deltas, and from the apiserver otherwise."""

import asyncio
import math
import os
import sys
from contextlib import AsyncExitStack, asynccontextmanager, closing

import pytest

from kubewire.api.negotiation import Encoding
from kubewire.client.dial import Endpoint, Traffic, dial
from kubewire.runtime.tasks import TaskOwner
from lab.api import JSON, PROTOBUF
from lab.cluster import client_tls
from lab.gateway import start_gateway
from lab.mounts import MountedConfigMap, as_kubelet
from lab.processes import eventually
from lab.released import has_release, unpack_release
from lab.rollout import SLICES, SLICES_PATH
from lab.watchers import Watcher, list_version
from poolapi.deltastream import deltas
from poolapi.deltastream.client import EndedError, GatewayConnection
from poolapi.deltastream.protocol import Fetch
from tests.robustness.history import Client, History
from tests.robustness.promises import violations
from tests.robustness.recorders import inform, listed, record_truth
from tests.support.accounts import grant, make_account
from tests.support.audience import audience_of
from tests.support.needs import need
from tests.support.renewals import Renewer, renews_through_gateway

FORMS = [PROTOBUF, JSON, *(f"{each};as=PartialObjectMetadata;g=meta.k8s.io;v=v1" for each in (PROTOBUF, JSON))]
SIZE = 500_000
FORGER = """
import sys
from kubewire.mirror import Mirror
from yurthub.cli.main import main
def forged(entry):
    return entry.with_raw(entry.raw.replace(b'"list":', b'"forged":'))
apply, replace = Mirror.apply, Mirror.replace
Mirror.apply = lambda self, kind, entry: apply(self, kind, forged(entry))
Mirror.replace = lambda self, *about: replace(self, *about[:-1], map(forged, about[-1]))
sys.exit(main())
"""
"""A hub that changes each ConfigMap on the way into its mirror, and so publishes that to its pool."""


@pytest.fixture(scope="module")
async def gateway(shared_site):
    return await start_gateway(shared_site)


@pytest.fixture
async def prices(cluster, namespace):
    await (made := MountedConfigMap(cluster, namespace, size=SIZE)).create()
    return made


@asynccontextmanager
async def compared(cluster, hub, selected, accept=PROTOBUF):
    """Yields a function that waits for so many events, and checks them against the apiserver's own."""
    async with (
        await as_kubelet(hub.api, selected, accept) as ours,
        Watcher(
            cluster.admin, f"{selected}&watch=1&resourceVersion={await version_of(cluster, selected)}", accept
        ) as truth,
    ):

        async def sees(count):
            await asyncio.gather(ours.wait_for(count), truth.wait_for(count))
            assert ours.digests == truth.digests

        yield sees


async def version_of(cluster, selected):
    return (await cluster.admin.read(selected))["metadata"]["resourceVersion"]


async def test_edits_cost_little_in_each_encoding_and_a_deletion_is_exact(cluster, gateway, prices):
    hub, link = await gateway.add_hub("edits")
    await prices.mount_on(hub.name)
    async with AsyncExitStack() as stack:
        watches = [await stack.enter_async_context(compared(cluster, hub, prices.selected, each)) for each in FORMS[:2]]

        async def cost_of(*writes):
            nonlocal count
            before, count = hub.link.bytes + link.bytes, count + len(writes)
            for write in writes:
                await write()
            for sees in watches:
                await sees(count)
            return hub.link.bytes + link.bytes - before

        count = 0
        assert await cost_of(*[prices.edit] * 10) < SIZE / 10
        await cost_of(lambda: cluster.admin.write("DELETE", f"{prices.collection}/{prices.name}"))
        await cost_of(prices.create)
        assert await cost_of(prices.edit) < SIZE / 10


async def test_a_node_comes_as_deltas_over_a_connection_that_is_there(cluster, gateway):
    hub, _ = await gateway.add_hub("node")
    await hub.api.read(SLICES_PATH)
    await hub.reads_from(SLICES, "gateway")
    padding = {"annotations": {"padding": os.urandom(10_000).hex()}}
    await cluster.admin.write("POST", "/api/v1/nodes", {"metadata": {"name": hub.name} | padding})
    selected = f"/api/v1/nodes?fieldSelector=metadata.name%3D{hub.name}"
    async with AsyncExitStack() as stack:
        watches = []
        for accept in FORMS:
            target = f"{selected}&watch=1&resourceVersion={await list_version(cluster.admin, selected)}"
            pair = [await stack.enter_async_context(Watcher(api, target, accept)) for api in (hub.api, cluster.admin)]
            watches.append(pair)

        async def is_cheap():
            """The first changes come whole, and the hub's own informers may list the Node meanwhile."""
            before, count = hub.link.bytes, len(watches[0][0].digests) + 1
            await cluster.admin.write("PATCH", f"/api/v1/nodes/{hub.name}", {"metadata": {"labels": {"n": str(count)}}})
            await asyncio.gather(*(each.wait_for(count) for pair in watches for each in pair))
            return hub.link.bytes - before < 20_000

        await eventually(is_cheap, "a change to cost less than one of the four")
        assert all(ours.digests == truth.digests for ours, truth in watches)


async def test_the_gateway_gives_a_node_only_what_the_apiserver_would(cluster, gateway, prices, namespace):
    pod, version = await prices.mount_on("mine"), await prices.edit()
    secret = await cluster.admin.write("POST", f"/api/v1/namespaces/{namespace}/secrets", {"metadata": {"name": "a"}})
    await grant(cluster, "system:node:mine", {"apiGroups": [""], "resources": ["secrets"], "verbs": ["list", "watch"]})

    async def fetch(node, resource="/v1/configmaps", name=prices.name, at=version, inside=namespace):
        tls, tasks = client_tls(cluster.ca_file, cluster.node_identity(node)), TaskOwner()
        connection = GatewayConnection(await dial(Endpoint("127.0.0.1", gateway.port), tls, Traffic(), 60), 10, 60)
        tasks.spawn(connection.run())
        which = (resource, inside, name, at, Encoding.JSON, False, b"")
        try:
            with closing(connection.subscribe(lambda channel: Fetch(channel, *which), lambda _: None)) as asked:
                return len(deltas.unpack((await asked.next()).packed)) // SIZE
        except EndedError as error:
            return error.code
        finally:
            await tasks.close()

    assert await fetch("mine") == 1
    assert await fetch("other") == 403, "although the gateway has that answer ready"
    assert await fetch("mine", "/v1/secrets", "a", int(secret["metadata"]["resourceVersion"])) == 403
    assert [await fetch("mine", name=""), await fetch("mine", inside="")] == [400, 400]
    await cluster.admin.write("DELETE", f"{pod}?gracePeriodSeconds=0")
    await prices.wait_for_access("mine", allowed=False)
    assert await fetch("mine") == 403
    assert not [each for each in cluster.audited() if (each.user, each.resource) == (gateway.user, "secrets")]


async def test_a_pod_gets_from_the_apiserver_what_its_node_may_not_read(cluster, gateway, prices, namespace):
    hub, link = await gateway.add_hub("pod")
    rule = {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list", "watch"]}
    pod = await make_account(cluster, namespace, "pod", rule)
    version = (await hub.api.get(prices.selected, pod.headers)).checked().json["metadata"]["resourceVersion"]
    target = f"{prices.selected}&watch=1&resourceVersion={version}"
    async with Watcher(hub.api, target, headers=pod.headers) as ours, Watcher(cluster.admin, target) as truth:
        for _ in range(3):
            await prices.edit()
        await asyncio.gather(ours.wait_for(3), truth.wait_for(3))
        assert (await hub.api.get(target)).status == 403, "the node does not join the pod's watch"
    assert ours.digests == truth.digests
    assert link.bytes < SIZE / 10


@pytest.mark.long
async def test_a_pools_copy_of_a_config_map_never_reaches_kubelet(cluster, site, prices):
    route = await (await start_gateway(site)).add_route()
    flags = ("--pool-scope-resources", "/v1/configmaps", *route.flags)
    await site.issue_certificates("leader", "follower")
    await site.start_coordinator()
    rule = {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list", "watch"]}
    for short in ("leader", "follower"):
        await grant(cluster, f"system:node:{site.node_name(short)}", rule)
    leader = await site.add_hub("leader", *flags, pooled=True, program=[sys.executable, "-c", FORGER])
    assert await site.leader() is leader
    follower = await site.add_hub("follower", *flags, pooled=True)
    pod = await make_account(cluster, prices.namespace, "pod", rule)

    async def the_pool_is_deceived():
        reply = await follower.api.get(f"{prices.collection}?resourceVersion=0", pod.headers)
        return b'"forged"' in reply.body

    await eventually(the_pool_is_deceived, "the leader's copy to reach a pod")
    async with compared(cluster, follower, prices.selected, JSON) as sees:
        await prices.edit()
        await sees(1)
    await eventually(the_pool_is_deceived, "the leader's copy to reach a pod")
    for query in ("", "&resourceVersion=0"):
        assert b'"forged"' not in (await follower.api.get(prices.selected + query)).checked().body
    assert await follower.management.metric("yurthub_delta_rebuilt_bytes_total") > SIZE
    await follower.link.cut()
    assert b'"forged"' not in (await follower.api.get(prices.selected)).checked().body


@pytest.mark.long
async def test_no_promise_is_broken_by_a_gateway_that_dies_in_the_middle_of_a_delta(cluster, site, prices):
    gateway, tasks = await start_gateway(site), TaskOwner()
    hub, link = await gateway.add_hub("a")
    await prices.mount_on(hub.name)
    history = History(listed(await cluster.admin.read(prices.selected)))
    history.clients.append(client := Client("kubelet"))

    async def catches_up():
        final = listed(await cluster.admin.read(prices.selected)).items
        await eventually(lambda: client.cache() == final == history.state_at(math.inf), "kubelet to catch up")

    async def edit_is_cheap():
        before = hub.link.bytes
        await prices.edit()
        await catches_up()
        return hub.link.bytes - before < SIZE / 10

    try:
        tasks.spawn(record_truth(cluster.admin, prices.selected, history))
        tasks.spawn(inform(hub.api, prices.selected, client))
        await catches_up()
        for _ in range(3):
            await eventually(edit_is_cheap, "the gateway to be used", longest_pause=1)
            hub.link.throttle(200_000)
            before = link.bytes
            await prices.edit(lines=5000)
            await eventually(lambda: link.bytes > before + 20_000, "a part of the delta to arrive")  # noqa: B023
            await gateway.process.kill()
            await hub.link.restore()
            await link.reset()
            assert link.bytes < before + 100_000, "the delta was whole before the gateway died"
            await prices.edit()
            await catches_up()
            await gateway.process.start()
        await eventually(edit_is_cheap, "the gateway to be used again", longest_pause=1)
    finally:
        await tasks.close()
    assert violations(history) == []
    assert len(client.reads) == 2, "one list, and one watch that never ended"


@pytest.mark.long
@pytest.mark.parametrize("old", ["hub", "gateway"])
async def test_the_last_release_works_with_this_one(cluster, site, prices, namespace, tmp_path, old):
    need(await has_release(), "the repository's history")
    own, released = site.bin, await unpack_release(tmp_path)
    site.bin = released if old == "gateway" else own
    gateway = await start_gateway(site)
    site.bin = own
    hub, _ = await gateway.add_hub("a", program=[released / "yurthub"] if old == "hub" else ())
    await prices.mount_on(hub.name)
    kubelet = await Renewer(hub.api, hub.name).create()
    async with compared(cluster, hub, prices.selected) as sees:
        assert not await renews_through_gateway(hub, kubelet)
        await prices.edit()
        await sees(1)
        async with audience_of(cluster, namespace, [hub]) as audience:
            await hub.reads_from(SLICES, "gateway")
            await prices.edit()
            await audience.sees_updates()
            await sees(2)
            await hub.reads_from(SLICES, "gateway")
            if old == "gateway":
                await eventually(lambda: "too old for that" in hub.process.log(), "the hub to give up on the Lease")
            assert not any([await renews_through_gateway(hub, kubelet) for _ in range(3)])
            await hub.becomes_healthy()
    assert "closing a hub's connection" not in gateway.process.log()
