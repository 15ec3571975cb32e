"""kubelet's Lease goes through the gateway, which may never say more for a node than its kubelet has."""

import asyncio
import math
import random
import signal
import time
from contextlib import asynccontextmanager, closing
from datetime import datetime

import pytest

from kubewire.client.dial import Endpoint, Traffic, dial
from kubewire.runtime.tasks import TaskOwner
from lab import autonomy
from lab.api import PROTOBUF
from lab.cluster import client_tls, start_cluster
from lab.gateway import start_gateway
from lab.node import start_node
from lab.processes import eventually, free_port
from lab.watchers import Watcher, list_version
from poolapi.deltastream.client import EndedError, GatewayConnection
from poolapi.deltastream.protocol import RENEWAL_SECONDS, HoldLease, Lease, Renew
from tests.cluster.conftest import checked_site
from tests.robustness.history import Client, History
from tests.robustness.promises import violations
from tests.robustness.recorders import inform, listed, record_truth
from tests.support.accounts import grant, make_account
from tests.support.needs import need_real_node
from tests.support.renewals import (
    KUBELET,
    LEASES,
    Renewer,
    lets_gateway_read,
    parse_lease,
    renews_through_gateway,
    until_through_gateway,
)


@pytest.fixture(scope="module")
async def gateway(shared_site):
    return await start_gateway(shared_site)


async def start_renewing(gateway, short):
    hub, link = await gateway.add_hub(short)
    await eventually(hub.reaches_cloud, "the link to be up")
    kubelet = await Renewer(hub.api, hub.name).create()
    await until_through_gateway(hub, kubelet)
    return hub, link, kubelet


@pytest.fixture(scope="module")
async def renewing(gateway):
    return await start_renewing(gateway, "a")


async def stored(cluster, kubelet):
    return (await cluster.admin.get(kubelet.path, {"Accept": PROTOBUF})).checked().body


async def test_a_renewal_takes_a_hundred_bytes_and_its_reply_is_what_the_apiserver_holds(cluster, renewing):
    hub, link, kubelet = renewing
    await until_through_gateway(hub, kubelet)
    before = link.bytes
    for _ in range(10):
        assert await renews_through_gateway(hub, kubelet)
        assert kubelet.latest == await stored(cluster, kubelet)
    assert link.bytes - before < 10 * 100
    assert [each.manager for each in parse_lease(kubelet.latest).metadata.managedFields] == [b"kubelet"]


async def test_a_renewal_with_no_gateway_leaves_its_managed_fields_out_and_the_lease_keeps_them(cluster, site):
    hub = await site.add_hub("plain")
    await eventually(hub.reaches_cloud, "the link to be up")
    kubelet = await Renewer(hub.api, hub.name).create()
    await cluster.admin.write("PATCH", f"{kubelet.path}?fieldManager=other", {"metadata": {"labels": {"a": "b"}}})

    def managed_fields():
        return parse_lease(kubelet.latest).metadata.managedFields

    async def least_bytes(query):
        counts = []
        for _ in range(5):
            body, before = await kubelet.body(), hub.link.bytes
            (await kubelet.put(body, query)).checked()
            counts.append(hub.link.bytes - before)
        return min(counts), {each.manager: each.fieldsV1.SerializeToString() for each in managed_fields()}

    as_it_came, expected = await least_bytes("timeout=10s&fieldValidation=Warn")
    shortened, fields = await least_bytes("timeout=10s")
    assert fields == expected
    assert set(fields) == {b"kubelet", b"other"}
    assert as_it_came - shortened >= sum(each.ByteSize() for each in managed_fields())

    def remove_all(lease):
        lease.metadata.ClearField("managedFields")
        lease.metadata.managedFields.add()

    (await kubelet.put(await kubelet.body(change=remove_all))).checked()
    assert not managed_fields()


def comparable(reply, node):
    """All of a reply but what differs between two Leases that were written alike."""
    if reply.status >= 300:
        return reply.status, reply.headers["Content-Type"], reply.body.count(b"Conflict"), len(reply.body)
    lease = parse_lease(reply.body.replace(node.encode(), b"x" * len(node)))
    for name in ("uid", "resourceVersion", "creationTimestamp"):
        lease.metadata.ClearField(name)
    for each in lease.metadata.managedFields:
        each.ClearField("time")
    fields = sorted(each.SerializeToString() for each in lease.metadata.managedFields)
    lease.metadata.ClearField("managedFields")
    return reply.status, reply.headers["Content-Type"], fields, lease


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
async def test_each_answer_is_the_one_that_a_node_with_no_hub_gets(cluster, renewing, seed):
    hub, _, ours = renewing
    twin, rng = f"{seed}{hub.name[1:]}", random.Random(seed)
    await cluster.admin.write("DELETE", ours.path)
    ours.latest = None
    theirs = await Renewer(cluster.client(cluster.node_identity(twin)), twin).create()
    await ours.create()

    async def both(change=lambda lease: None, query="timeout=10s"):
        at, replies = time.time_ns() // 1000, []
        for each in (ours, theirs):
            replies.append(comparable(await each.put(await each.body(at, change), query), each.node))
        assert replies[0] == replies[1]
        return replies[0][0]

    async def after_another_writer():
        for each in (ours, theirs):
            await cluster.admin.write(
                "PATCH", each.path, {"metadata": {"labels": {"n": str(time.time_ns() // 10**12)}}}
            )
            await cluster.admin.write("PATCH", each.path, {"spec": {"leaseTransitions": len(done)}})
        return await both()

    async def gateway_writes_one():
        before = writes_by_gateway(cluster, hub)
        assert await both() == 200
        await lets_gateway_read(hub)
        return writes_by_gateway(cluster, hub) > before

    def duration(seconds):
        return lambda: both(lambda lease: setattr(lease.spec, "leaseDurationSeconds", seconds))

    steps = [
        (after_another_writer, 409),
        (duration(50), 200),
        (duration(-1), 422),
        (lambda: both(query="dryRun=All"), 200),
    ]
    done = []
    for step, status in rng.sample(steps, len(steps)):
        await eventually(gateway_writes_one, "a renewal to go through the gateway", longest_pause=1)
        assert await step() == status
        await lets_gateway_read(hub)
        done.append(step)


def writes_by_gateway(cluster, hub):
    wanted = ("update", "leases", hub.name)
    return sum(it.user.startswith("gateway-") for it in cluster.audited() if (it.verb, it.resource, it.name) == wanted)


@asynccontextmanager
async def lease_channel(cluster, gateway, identity, node):
    tasks, tls = TaskOwner(), client_tls(cluster.ca_file, identity)
    connection = GatewayConnection(await dial(Endpoint("127.0.0.1", gateway.port), tls, Traffic(), 60), 10, 60)
    tasks.spawn(connection.run())
    try:
        with closing(connection.subscribe(lambda channel: HoldLease(channel, node), lambda _: None)) as channel:
            yield channel
    finally:
        await tasks.close()


async def test_a_hub_that_sends_another_nodes_lease_is_refused(cluster, gateway, renewing):
    victim = await Renewer(cluster.admin, "victim").create()
    before = await stored(cluster, victim)
    # RBAC would let each of these write it, and only the admission of a node's own request would not.
    rule = {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["get", "update"]}
    await grant(cluster, "system:node:other", rule)
    await grant(cluster, "system:node:victim", rule)
    for identity in (cluster.node_identity("other"), cluster.identity("system:node:victim", "not-nodes")):
        async with lease_channel(cluster, gateway, identity, "victim") as channel:
            channel.send(Renew(channel.channel, 0, time.time_ns() // 1000))
            with pytest.raises(EndedError, match="is not the node of that Lease"):
                await channel.next()
    assert (await Renewer(renewing[0].api, "victim").put(await victim.body())).status == 403
    assert await stored(cluster, victim) == before
    async with lease_channel(cluster, gateway, cluster.node_identity("victim"), "victim") as channel:
        assert await channel.next() == Lease(channel.channel, before)


@pytest.mark.long
async def test_the_gateway_asks_the_apiserver_whether_the_node_may_write_its_lease(tmp_path):
    async with start_cluster(tmp_path) as cluster, checked_site(cluster) as site:
        await cluster.apiserver.kill()
        command = cluster.apiserver.command
        command[:] = [str(each).replace("Node,RBAC", "RBAC") for each in command]
        await cluster.apiserver.start()
        gateway = await start_gateway(site, "--review-interval=1s")
        await Renewer(cluster.admin, "a").create()
        async with lease_channel(cluster, gateway, cluster.node_identity("a"), "a") as channel:
            with pytest.raises(EndedError, match="may not get"):
                await channel.next()
        rule = {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["get", "update"]}
        revoke = await grant(cluster, "system:node:a", rule)
        async with lease_channel(cluster, gateway, cluster.node_identity("a"), "a") as channel:
            assert isinstance(await channel.next(), Lease)
            await revoke()
            with pytest.raises(EndedError, match="may not"):
                await channel.next()


@pytest.mark.long
async def test_a_renewal_that_the_link_has_held_back_is_never_written(cluster, gateway):
    kubelet = await Renewer(cluster.admin, "late").create()
    before = await stored(cluster, kubelet)
    async with lease_channel(cluster, gateway, cluster.node_identity("late"), "late") as channel:
        await channel.next()
        asked = Renew(channel.channel, 0, time.time_ns() // 1000)
        await asyncio.sleep(RENEWAL_SECONDS + 0.1)
        channel.send(asked)
        with pytest.raises(EndedError, match="ago"):
            await channel.next()
    assert await stored(cluster, kubelet) == before


@pytest.mark.long
async def test_no_renewal_is_lost_or_invented_by_a_gateway_that_fails_in_the_middle_of_one(cluster, site):
    gateway, tasks = await start_gateway(site), TaskOwner()
    hub, link, kubelet = await start_renewing(gateway, "a")
    selected = f"{LEASES}?fieldSelector=metadata.name%3D{hub.name}"
    rule = {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["list", "watch"]}
    reader = await make_account(cluster, "default", f"reader-{hub.name}", rule)
    history = History(listed(await cluster.admin.read(selected)))
    history.clients.append(client := Client("a reader of the Lease"))
    renewed_before = kubelet.renewed

    async def killed_before_it_writes():
        gateway.process.send_signal(signal.SIGSTOP)
        sent = link.bytes_up
        renewal = tasks.spawn(kubelet.renew())
        await eventually(lambda: link.bytes_up > sent, "the renewal to reach the gateway")
        await gateway.process.kill()
        return await renewal

    async def killed_before_its_answer_arrives():
        before, hub.link.round_trip = await stored(cluster, kubelet), 1.0
        renewal = tasks.spawn(kubelet.renew())

        async def is_written():
            return await stored(cluster, kubelet) != before

        await eventually(is_written, "the gateway to write", longest_pause=0.02)
        link.stall()
        hub.link.round_trip = 0
        await gateway.process.kill()
        await link.reset()
        await link.restore()
        return await renewal

    async def frozen():
        gateway.process.send_signal(signal.SIGSTOP)
        reply = await kubelet.renew()
        gateway.process.send_signal(signal.SIGCONT)
        return reply

    async def silent():
        link.stall()
        reply = await kubelet.renew()
        await link.restore()
        return reply

    try:
        tasks.spawn(record_truth(cluster.admin, selected, history))
        tasks.spawn(inform(hub.api, selected, client, headers=reader.headers))
        for fault in (killed_before_it_writes, killed_before_its_answer_arrives, frozen, silent):
            writes = len(history.truth)
            async with asyncio.timeout(10):  # as long as kubelet waits
                reply = await fault()
            assert (reply.status, reply.body) == (200, await stored(cluster, kubelet)), fault.__name__
            await eventually(lambda: len(history.truth) > writes, "the renewal's event")  # noqa: B023
            if not gateway.process.running:
                await gateway.process.start()
            await until_through_gateway(hub, kubelet)
        final = listed(await cluster.admin.read(selected)).items
        await eventually(lambda: client.cache() == final == history.state_at(math.inf), "the reader to catch up")
    finally:
        await tasks.close()
    assert violations(history) == []
    assert len(history.truth) == kubelet.renewed - renewed_before, "one write for each renewal"


@pytest.mark.long
async def test_a_node_that_reaches_only_the_gateway_is_not_vouched_for(cluster, gateway):
    hub, _, kubelet = await start_renewing(gateway, "half")
    await hub.link.cut()

    async def is_refused():  # no other request shows the hub that the apiserver is gone
        return (await kubelet.renew()).status == 503

    async def is_down():
        return not await hub.reaches_cloud()

    await eventually(is_refused, "a renewal to fail", longest_pause=0.2)
    await eventually(is_down, "the link to count as down")
    before = await stored(cluster, kubelet)
    assert (await kubelet.renew()).status == 503
    assert await stored(cluster, kubelet) == before


@pytest.mark.long
async def test_a_hub_whose_own_apiserver_has_lost_etcd_notices_although_the_gateway_renews(cluster, gateway):
    port, to_etcd = free_port(), await gateway.site.link(cluster.etcd.ports[0])
    apiserver = await cluster.start_apiserver(port, etcd_url=f"http://127.0.0.1:{to_etcd.port}")
    hub, _ = await gateway.add_hub("apart", "--server-addr", f"https://127.0.0.1:{port}")
    await eventually(hub.reaches_cloud, "the link to be up")
    kubelet = await Renewer(hub.api, hub.name).create()
    await until_through_gateway(hub, kubelet)
    await to_etcd.cut()

    async def is_refused():
        return (await kubelet.renew()).status == 503

    await eventually(is_refused, "a renewal to fail", longest_pause=1)
    await apiserver.kill()


async def test_the_reply_to_a_status_report_is_the_apiservers_and_the_node_crosses_the_link_once(cluster, site):
    hub, size = await site.add_hub("a"), 50_000
    node, selected = f"/api/v1/nodes/{hub.name}", f"/api/v1/nodes?fieldSelector=metadata.name%3D{hub.name}"
    await cluster.admin.write(
        "POST", "/api/v1/nodes", {"metadata": {"name": hub.name, "annotations": {"a": "x" * size}}}
    )
    direct = cluster.client(hub.identity)

    async def report(api, status):
        reply = await api.call("PATCH", f"{node}/status?timeout=10s", {"status": status}, KUBELET)
        return reply.status, reply.headers["Content-Type"], reply.body

    target = f"{selected}&watch=1&resourceVersion={await list_version(cluster.admin, selected)}"
    async with Watcher(hub.api, target, KUBELET["Accept"], headers=KUBELET) as watcher:
        for count in (1, 2):
            before = hub.link.bytes
            ours = await report(hub.api, {"nodeInfo": {"bootID": str(count)}})
            await watcher.wait_for(count)
            assert ours == (200, PROTOBUF, (await direct.get(node, KUBELET)).body)
        assert hub.link.bytes - before < 1.2 * size
        for status in ({}, {"capacity": {"cpu": "-1"}}):  # one that changes nothing, and one that is invalid
            assert await report(hub.api, status) == await report(direct, status)


@pytest.mark.long
@pytest.mark.timeout(600)
async def test_a_frozen_kubelets_node_turns_not_ready_on_time(tmp_path):
    need_real_node()
    grace = 25
    async with start_cluster(tmp_path) as cluster, checked_site(cluster, defaults=True) as site:
        await cluster.start_controllers("node-lifecycle-controller", flags=autonomy.controller_flags(grace))
        route = await (gateway := await start_gateway(site)).add_route()
        node = await start_node(site, "a", *route.flags)
        await route.link.move(node.machine.socket)

        async def ready():
            conditions = (await cluster.admin.read(f"/api/v1/nodes/{node.name}"))["status"]["conditions"]
            return next(each for each in conditions if each["type"] == "Ready")

        async def renewed_at():
            spec = (await cluster.admin.read(f"{LEASES}/{node.name}"))["spec"]
            return datetime.fromisoformat(spec["renewTime"]).timestamp()

        async def is_lost():
            return (found := await ready())["status"] == "Unknown" and found

        await eventually(lambda: writes_by_gateway(cluster, node.hub) >= 3, "the gateway to renew kubelet's Lease", 180)
        assert (await ready())["status"] == "True"
        frozen_at = time.time()
        (await node.run("sh", "-c", "kill -STOP $(pidof kubelet)")).checked()
        try:
            lost = await eventually(is_lost, "the node to turn NotReady", 120)
            assert await renewed_at() < frozen_at + 1
        finally:
            node.programs["kubelet"].send_signal(signal.SIGCONT)  # nsenter has stopped too, and passes that on
        assert datetime.fromisoformat(lost["lastTransitionTime"]).timestamp() < frozen_at + grace + 5
        assert await gateway.api.metric("yurthub_gateway_leases") == 1, "although the hub was still connected"
