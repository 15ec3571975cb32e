"""A hub whose link is down reaches the cloud through a neighbour."""

import asyncio
import contextlib
import socket
import ssl
from datetime import timedelta

import pytest

from coordinator.certs import init_pool
from kubewire.client.dial import Endpoint, Hop, reach
from kubewire.pki.tls import client_context
from lab.processes import eventually, free_port
from lab.rollout import SLICES_PATH, slices_in
from lab.watchers import Watcher
from poolapi.identity import PoolCredential
from tests.support.accounts import make_account
from tests.support.audience import audience_of, lists_on_the_link
from tests.support.objects import small_slice

ALERT = ("--heartbeat-interval-seconds=1", "--heartbeat-failed-retry=2")
REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


async def add_hub(site, short, *flags, port=None):
    own = ("--enable-relay", "--relay-address=127.0.0.1", "--relay-port", free_port() if port is None else port)
    return await site.add_hub(short, *own, *ALERT, *flags, pooled=True)


async def start_pool(site, **flags):
    """The leader comes first."""
    await site.issue_certificates(*flags)
    await site.start_coordinator()
    hubs = await asyncio.gather(*(add_hub(site, short, *own) for short, own in flags.items()))
    leader = await site.leader()
    return sorted(hubs, key=lambda hub: hub is not leader)


async def shows(hub, healthy=None, **wanted):
    """The hub's status, once its `relay` has these values."""
    seen = None

    async def matches():
        nonlocal seen
        seen = await hub.status()
        return wanted.items() <= seen["relay"].items() and healthy in (None, seen["cloud"]["healthy"])

    try:
        await eventually(matches, f"{hub.name} to show {wanted}")
    except TimeoutError as error:
        error.add_note(str(seen and seen["relay"]))
        raise
    return seen


async def goes_through(hub, neighbour):
    return await shows(hub, healthy=True, via=neighbour and neighbour.name)


async def leads(site, hub):
    async def agreed():
        return await site.leader() is hub

    await eventually(agreed, f"{hub.name} to lead")


async def who(hub, headers=None):
    reply = await hub.api.call("POST", REVIEWS, {}, headers)
    return reply.checked().json["status"]["userInfo"]["username"]


async def test_a_leader_that_loses_its_link_hands_over_goes_through_a_neighbour_and_comes_back(
    cluster, site, namespace
):
    cut, neighbour = await start_pool(site, a=(), b=())
    async with audience_of(cluster, namespace, [cut, neighbour]) as audience:
        await cut.link.cut()
        status = await goes_through(cut, neighbour)
        assert (status["health"], status["relay"]["offering"]) == ("degraded", False)
        assert f"through {neighbour.name}, because its own link is down" in (await cut.command("status")).checked()
        assert await who(cut) == f"system:node:{cut.name}"
        account = await make_account(cluster, namespace, "till")
        assert await who(cut, account.headers) == f"system:serviceaccount:{namespace}:till"
        await leads(site, neighbour)
        await audience.sees_updates()
        assert (await neighbour.status())["relay"]["tunnels"] == {cut.name: 2}
        assert await neighbour.management.metric("yurthub_relay_bytes_total", direction="received") > 1000
        assert await cut.management.metric("yurthub_relayed") == 1

        own_pods = f"/api/v1/pods?watch=true&fieldSelector=spec.nodeName%3D{cut.name}"
        async with Watcher(cut.api, own_pods) as through_the_tunnel:
            await cut.link.restore()
            await goes_through(cut, None)
            await shows(neighbour, tunnels={})
            await eventually(lambda: through_the_tunnel.ended, "the watch to be ended")
        assert await who(cut) == f"system:node:{cut.name}"
        await shows(neighbour, neighbours=[cut.name])
        await audience.sees_updates()
    assert await site.leader() is neighbour
    assert lists_on_the_link(site) == 1


@pytest.mark.long
async def test_a_relayed_hub_leads_only_while_no_hub_with_a_link_can(site):
    cut, never = await start_pool(site, a=(), b=["--leader-elect=false"])
    await cut.link.cut()
    await goes_through(cut, never)
    await leads(site, cut)

    linked = await add_hub(site, "c", port=0)
    await leads(site, linked)
    assert (await linked.status())["relay"]["address"] is None
    assert (await cut.status())["relay"]["neighbours"] == [never.name]


@pytest.mark.long
async def test_a_hub_moves_to_another_neighbour_and_none_relays_through_a_relay(site):
    cut, *others = await start_pool(site, a=(), b=(), c=())
    cut.link.stall()
    await eventually(lambda: "through a neighbour" in cut.process.log(), "a relay")
    via = (await shows(cut, healthy=True))["relay"]["via"]
    first, second = sorted(others, key=lambda hub: hub.name != via)

    first.link.stall()
    for hub in (cut, first):
        await goes_through(hub, second)
    assert (await first.status())["relay"]["tunnels"] == {}
    assert await who(cut) == f"system:node:{cut.name}"

    await second.process.kill()
    for hub in (cut, first):
        await shows(hub, healthy=False, via=None, neighbours=[])
    await first.link.restore()
    await goes_through(cut, first)


@pytest.mark.long
async def test_a_hub_starts_with_its_link_down_and_stays_relayed_without_the_coordinator(site):
    neighbour, cut = await start_pool(site, a=(), b=())
    await cut.process.kill()
    await cut.link.cut()
    await cut.start()
    await goes_through(cut, neighbour)

    await site.coordinator.kill()
    await neighbour.link.cut()
    await shows(cut, healthy=False, via=None)
    await neighbour.link.restore()
    await goes_through(cut, neighbour)
    assert await who(cut) == f"system:node:{cut.name}"


@pytest.mark.long
async def test_a_site_with_no_link_at_all_serves_offline_and_stops_trying(cluster, site, namespace):
    await cluster.admin.write("POST", slices_in(namespace), small_slice("kept"))
    hubs = await start_pool(site, a=(), b=())
    before = [(await hub.api.read(SLICES_PATH))["items"] for hub in hubs]
    for hub in hubs:
        await hub.link.cut()
    for hub, items in zip(hubs, before, strict=True):
        await shows(hub, healthy=False, via=None, reason="this hub's link is down, and no neighbour offers one")
        assert (await hub.api.read(SLICES_PATH))["items"] == items != []
        assert await hub.management.metric("yurthub_relay_attempts_total") <= 5
        assert "through a neighbour" not in hub.process.log()
    for hub in hubs:
        await hub.link.restore()
    for hub in hubs:
        await goes_through(hub, None)


@pytest.mark.long
async def test_a_port_that_is_taken_is_reported_and_the_hub_serves(site):
    await site.issue_certificates("a")
    await site.start_coordinator()
    with socket.create_server(("127.0.0.1", free_port())) as taken:
        hub = await add_hub(site, "a", port=taken.getsockname()[1])

        async def reported():
            return any("--relay-port: cannot listen" in each for each in (await hub.status())["problems"])

        await eventually(reported, "the problem")
        assert await who(hub) == f"system:node:{hub.name}"
    await shows(hub, offering=True)


class Door:
    """A lender's port, as a member of its pool and others find it."""

    def __init__(self, site, lender, member, note):
        self.site, self.lender, self.member, self.note = site, lender, member, note
        self.members_folder = site.pki / "nodes" / member.name

    def context(self, folder):
        return client_context(
            None, folder and PoolCredential.load(folder, may_have_expired=True).key_pair, verify=False
        )

    @contextlib.asynccontextmanager
    async def tunnel(self, folder, port=6443, fingerprint=None):
        note = self.note
        hop = Hop("it", note["host"], note["port"], fingerprint or note["fingerprint"], lambda: self.context(folder))
        reader, writer = await reach(Endpoint("127.0.0.1", port, hop=hop))
        try:
            yield reader, writer
        finally:
            writer.transport.abort()

    async def refusal(self, folder, **settings):
        with pytest.raises((ValueError, OSError)) as refused:
            async with self.tunnel(folder, **settings):
                pass
        return str(refused.value)


@pytest.fixture(scope="module")
async def door(shared_site):
    lender, member = await start_pool(shared_site, a=(), b=())
    await shows(lender, offering=True, neighbours=[member.name])
    await shows(member, neighbours=[lender.name])
    view = await shared_site.coordinator_client().read("/pool/v1/view")
    return Door(shared_site, lender, member, view["relays"][lender.name])


async def test_a_tunnel_leads_to_the_apiserver_whatever_it_asks_for(cluster, door):
    with socket.create_server(("127.0.0.1", 0)) as bystander:
        async with door.tunnel(door.members_folder, bystander.getsockname()[1]) as (reader, writer):
            await writer.start_tls(ssl.create_default_context(cafile=cluster.ca_file), server_hostname="127.0.0.1")
            writer.write(b"GET /api/v1/services HTTP/1.1\r\nHost: a\r\n\r\n")
            # The neighbour's own credential is not lent with its link.
            assert (await reader.readline()).split()[1] in (b"401", b"403")
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()


async def test_only_members_of_the_pool_get_a_tunnel(door, tmp_path):
    site = door.site
    for out, node in ((site.pki, "absent"), (tmp_path, door.member.name)):
        list(init_pool(out, site.pool, ["127.0.0.1"], [node], timedelta(days=1)))
    list(init_pool(site.pki, site.pool, ["127.0.0.1"], ["expired"], timedelta(hours=-1)))
    connections = door.lender.link.connections

    assert "403 the coordinator does not list" in await door.refusal(site.pki / "nodes" / "absent")
    assert "403 the certificate is not for a node" in await door.refusal(site.pki / "coordinator")
    assert "403 the pool certificate has expired" in await door.refusal(site.pki / "nodes" / "expired")
    for folder in (None, tmp_path / "nodes" / door.member.name):
        assert "answered" not in await door.refusal(folder)
    assert "not the one that it announced" in await door.refusal(door.members_folder, fingerprint="0" * 64)
    assert door.lender.link.connections == connections


@pytest.mark.parametrize(
    ("request_head", "code"),
    [(b"GET / HTTP/1.1\r\n\r\n", b"405"), (b"\xff\x00\r\n\r\n", b"405"), (b"CONNECT " + b"a" * 5000, b"431")],
    ids=["get", "noise", "long"],
)
async def test_what_is_not_a_connect_is_refused(door, request_head, code):
    context = door.context(door.members_folder)
    reader, writer = await asyncio.open_connection(door.note["host"], door.note["port"], ssl=context)
    writer.write(request_head)
    assert (await reader.readline()).split()[1] == code
    writer.transport.abort()


@pytest.mark.long
async def test_one_node_has_a_limited_number_of_tunnels(door):
    await shows(door.lender, tunnels={})
    async with contextlib.AsyncExitStack() as stack:
        with pytest.raises(ValueError, match="429 over 256"):  # noqa: PT012
            for _ in range(1000):  # on a slow machine, the apiserver ends some meanwhile
                await stack.enter_async_context(door.tunnel(door.members_folder))
    await shows(door.lender, tunnels={})


@pytest.mark.long
async def test_a_node_that_the_coordinator_no_longer_admits_loses_its_tunnels(site):
    members = site.folder / "members"
    members.write_text(f"{site.node_name('a')} {site.node_name('b')}")
    site.coordinator.command += ["--members-file", members]
    neighbour, cut = await start_pool(site, a=(), b=())
    await cut.link.cut()
    await goes_through(cut, neighbour)

    members.write_text(neighbour.name)
    await shows(neighbour, tunnels={})

    async def refused():
        return "403 the coordinator does not list" in (await cut.status())["relay"]["reason"]

    await eventually(refused, "the refusal")
    assert not await cut.reaches_cloud()
