"""Hubs and coordinators whose clocks are wrong. Only those processes' clocks are changed."""

import asyncio
import contextlib
import json
import shutil
import ssl
import time
from datetime import timedelta
from email.utils import parsedate_to_datetime

import pytest
from cryptography import x509

from coordinator.certs import init_pool
from kubewire.pki.authority import host_name
from kubewire.pki.pem import KeyPair, Pem
from kubewire.pki.tls import server_context
from lab import clocks
from lab.manager import invite_to, register, register_neighbour
from lab.processes import eventually
from poolapi.contract import CSRS, KEY_SIGNER, NODE_SIGNER, POOL_SIGNER
from tests.cluster.conftest import checked_site
from tests.support.certificates import has_problem, is_healthy, pool_flags
from tests.support.managed import CoordinatorPod, managed_cluster
from tests.support.needs import need

SERVICES = "/api/v1/services"
DAY = 86400


@pytest.fixture(autouse=True)
def _faketime():
    need(clocks.library(), "libfaketime")


def noted_time(hub):
    return json.loads((hub.folder / "time.json").read_text())["reached"]


@pytest.mark.parametrize(
    ("wrong", "error"),
    [(clocks.in_1970, -50 * 365 * DAY), pytest.param(clocks.a_month_ahead, DAY, marks=pytest.mark.long)],
    ids=["1970", "ahead"],
)
async def test_a_pool_that_boots_offline_with_wrong_clocks_serves_and_returns_to_the_cloud(site, wrong, error):
    hubs = await site.start_pool("ab")
    for hub in hubs:
        held = (await hub.api.read(SERVICES))["items"]
        await hub.reads_from("/v1/services", "cloud" if hub is hubs[0] else "coordinator")
    programs = [site.coordinator, *(hub.process for hub in hubs)]
    await asyncio.gather(*(each.stop() for each in programs), *(hub.link.cut() for hub in hubs))
    for each in programs:
        each.env = wrong()
    await asyncio.gather(*(each.start() for each in programs))

    async def members():
        return len((await site.coordinator_client().read("/pool/v1/status"))["members"]) == 2

    await eventually(members, "both hubs to join the pool")
    for hub in hubs:
        assert (await hub.api.read(SERVICES))["items"] == held
        shown = parsedate_to_datetime((await hub.management.get("/v1/healthz")).headers["Date"]).timestamp()
        assert (shown - time.time()) / error > 1
        await hub.link.restore()
    for hub in hubs:
        await is_healthy(hub)
        await hub.process.stop()
        assert abs(noted_time(hub) - time.time()) < 120


async def test_a_hub_in_1970_refuses_an_apiserver_whose_certificate_it_knows_to_have_expired(cluster, site):
    hub = await site.add_hub("a", env=clocks.in_1970())
    await is_healthy(hub)
    await eventually((hub.folder / "time.json").exists, "the hub to note the time")
    await hub.process.kill()

    name, hosts = x509.Name.from_rfc4514_string("CN=old"), [host_name("127.0.0.1")]
    pair = KeyPair(*(Pem("", each) for each in cluster.authority.issue(name, hosts, -timedelta(hours=1), serves=True)))
    heard = []

    async def listen(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            heard.append(await reader.read(100))

    async with await asyncio.start_server(listen, "127.0.0.1", 0, ssl=server_context([], pair, ssl.CERT_NONE)) as old:
        hub.process.command += ["--server-addr", f"https://127.0.0.1:{old.sockets[0].getsockname()[1]}"]
        await hub.start()
        await has_problem(hub, "its certificate is not trusted: certificate has expired on")
        assert not any(heard)

        # It is the note that tells: without it, nothing on a machine in 1970 says that the day has passed.
        await hub.process.kill()
        (hub.folder / "time.json").write_text("{")
        await hub.start()
        await eventually(lambda: any(heard), "a hub that knows no time to speak to the server")


async def test_a_coordinator_in_1970_learns_from_its_members_which_certificates_have_expired(site):
    await site.issue_certificates("a")
    list(init_pool(site.pki, site.pool, [], [site.node_name("old")], -timedelta(hours=1)))
    shutil.rmtree(site.pki / "coordinator")
    await site.issue_certificates("a")
    site.coordinator.env = clocks.in_1970()
    await site.start_coordinator()
    old, good = (site.coordinator_client(site.pki / "nodes" / site.node_name(each)) for each in ("old", "a"))
    for nonsense in ("", "soon", "-1", "9" * 400):
        assert (await good.get("/healthz", {"pool-time": nonsense})).status == 200
    assert (await good.get("/healthz", {"pool-time": "99999999999"})).status == 401
    assert (await old.get("/healthz")).status == 200

    await is_healthy(await site.add_hub("a", pooled=True))

    async def refused():
        return (reply := await old.get("/healthz")).status == 401 and reply.json["message"]

    assert "certificate has expired on" in await eventually(refused, "the old certificate to be refused")
    assert (await good.get("/healthz")).status == 200


async def test_a_member_that_tells_a_time_far_ahead_locks_no_other_out(site):
    await site.issue_certificates("a")
    list(init_pool(site.pki, site.pool, [], [site.node_name("brief")], timedelta(hours=1)))
    await site.start_coordinator()
    wrong, other = (site.coordinator_client(site.pki / "nodes" / site.node_name(each)) for each in ("a", "brief"))
    now, tomorrow = ({"pool-time": f"{time.time() + ahead:.0f}"} for ahead in (0, DAY))
    assert (await wrong.get("/healthz", tomorrow)).status == 200
    assert [(await other.get("/healthz", told)).status for told in (now, tomorrow, now, {})] == [200, 401, 200, 200]


@pytest.mark.long
@pytest.mark.parametrize("wrong", [clocks.in_1970, clocks.a_month_ahead])
async def test_a_new_node_with_a_wrong_clock_joins_by_token_and_gets_its_pool_certificate(tmp_path, wrong):
    async with managed_cluster(tmp_path) as cluster, checked_site(cluster) as site:
        invitation = await invite_to(cluster, site.pool)
        hub = await site.add_hub("a", *pool_flags(site), join=invitation.flags, env=wrong())
        await register(cluster, hub.name)
        await register_neighbour(cluster, site.pool)
        await CoordinatorPod(site, "127.0.0.1").start()
        await is_healthy(hub)
        assert await site.leader() is hub
        made = (await cluster.admin.read(CSRS))["items"]
        signers = [each["spec"]["signerName"] for each in made]
        assert sorted(each for each in signers if each != KEY_SIGNER) == [NODE_SIGNER, POOL_SIGNER]
