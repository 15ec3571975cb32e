"""The way to the gateway: certificates, proxies, other releases, and mistakes in the flags."""

import asyncio
import sys

import pytest

from kubewire.errors import LinkError
from kubewire.pki.authority import Authority
from lab.api import JSON, PROTOBUF
from lab.gateway import SimulatedPool, start_gateway
from lab.processes import eventually, run
from lab.rollout import SLICES, SLICES_PATH, slices_in
from lab.watchers import Watcher, list_version, watch_from
from tests.cluster.test_failures import OLDER_RELEASE
from tests.cluster.test_gateway import SLICE_TYPE, has_problem
from tests.cluster.test_http_proxy import tinyproxy  # noqa: F401
from tests.support.accounts import EVERYTHING, grant
from tests.support.audience import audience_of, lists_on_the_link
from tests.support.objects import small_slice

pytestmark = pytest.mark.long


async def test_the_nodes_proxy_and_its_renewed_certificate_are_used(cluster, site, namespace, tinyproxy):  # noqa: F811
    gateway = await start_gateway(site, "--review-interval=1s")
    route = await gateway.add_route()
    hub = await site.make_hub("a", *route.flags, "--heartbeat-interval-seconds=1")

    def store(identity):
        made = cluster.kubeconfig(hub.folder / "next", hub.link.url, identity.embedded(), {"proxy-url": tinyproxy.url})
        made.replace(hub.kubeconfig)

    store(cluster.identity(site.pool))
    revoke = await grant(cluster, site.pool, EVERYTHING)
    await hub.start()
    async with audience_of(cluster, namespace, [hub]) as audience:
        await hub.reads_from(SLICES, "gateway")
        assert ("127.0.0.1", str(route.link.port)) in tinyproxy.tunnels()
        before = route.link.connections
        store(hub.identity)
        await eventually(lambda: route.link.connections > before, "a connection with the new certificate")
        await hub.reads_from(SLICES, "gateway")
        await audience.sees_updates()
        await revoke()

        def reviews():
            return len(gateway.cloud_requests("create", "subjectaccessreviews"))

        before = reviews()
        await eventually(lambda: reviews() >= before + 6, "the hub's access to be checked again")
        assert await gateway.api.metric("yurthub_gateway_endings_total", code="403") == 0
        await hub.reads_from(SLICES, "gateway")
    assert lists_on_the_link(site) == 0


async def test_a_hub_that_cannot_use_the_gateway_says_why_and_still_works(cluster, site, admin_account):
    gateway = await start_gateway(site)
    route, foreign = await gateway.add_route(), site.folder / "foreign.crt"
    foreign.write_bytes(Authority.create("another").pem)
    hubs = {
        "its certificate is not trusted": await site.make_hub("a", *route.flags, "--gateway-ca-file", foreign),
        "something other than the delta stream": await site.make_hub("b", "--gateway-addr", cluster.url),
        "this node has a token": (with_token := await site.make_hub("c", *route.flags)),
    }
    cluster.kubeconfig(with_token.kubeconfig, with_token.link.url, {"token": admin_account.token})
    for cause, hub in hubs.items():
        await hub.start()
        await hub.api.read(SLICES_PATH)
        await hub.reads_from(SLICES, "cloud")
        await has_problem(hub, cause)


async def test_the_gateway_follows_its_certificate_and_its_client_ca(cluster, site):
    gateway, node = await start_gateway(site), cluster.node_identity("any")
    pool = SimulatedPool(gateway, node, SLICE_TYPE)
    await pool.subscribe()
    gateway.serving.key.write_text("half a file")
    await eventually(lambda: "keeping the earlier certificate" in gateway.process.log(), "the broken file to show")
    await SimulatedPool(gateway, node, SLICE_TYPE).subscribe()

    def serve_as(host):
        renewed = cluster.identity("gateway", hosts=(host,))
        renewed.certificate.replace(gateway.serving.certificate.with_suffix(".next"))
        gateway.serving.certificate.with_suffix(".next").replace(gateway.serving.certificate)
        gateway.serving.key.write_bytes(renewed.key.read_bytes())
        renewed.certificate.touch()  # the lab numbers identities by their files

    serve_as("elsewhere.example.com")
    await eventually(lambda: "took up a changed" in gateway.process.log(), "the new certificate")
    with pytest.raises(LinkError, match="not trusted"):
        await SimulatedPool(gateway, node, SLICE_TYPE).subscribe()
    assert not pool.failure

    serve_as("127.0.0.1")
    gateway.client_ca.write_bytes(Authority.create("another").pem)
    await eventually(lambda: pool.failure, "a node of the earlier CA to be shut out")
    with pytest.raises(LinkError, match="client-ca-file"):
        await SimulatedPool(gateway, node, SLICE_TYPE).subscribe()


@pytest.mark.parametrize("older", ["hub", "gateway"])
async def test_a_field_that_one_end_does_not_know_is_never_dropped(cluster, site, namespace, older):
    gateway, program = await start_gateway(site), [sys.executable, "-c", OLDER_RELEASE.format(package="yurthub")]
    if older == "gateway":
        await gateway.process.stop()
        gateway.process.command[:1] = [sys.executable, "-c", OLDER_RELEASE.format(package="coordinator")]
        await gateway.process.start()
    hub, _ = await gateway.add_hub("a", *site.hub_flags, program=program if older == "hub" else ())
    slices = slices_in(namespace)
    await cluster.admin.write("POST", slices, small_slice("plain"))  # with no witness, a resume lists the keys
    async with Watcher(hub.api, watch_from(slices, await list_version(hub.api, slices))) as watcher:
        await hub.reads_from(SLICES, "gateway")
        zoned = small_slice("zoned") | {"endpoints": [{"addresses": ["10.0.0.1"], "zone": "north"}]}
        await cluster.admin.write("POST", slices, zoned)
        await watcher.wait_until_ended()
    await hub.reads_from(SLICES, "gateway")
    reply = await hub.api.get(f"{slices}?resourceVersion=0", {"Accept": f"{PROTOBUF},{JSON}"})
    assert reply.json["items"] == (await cluster.admin.read(slices))["items"]
    assert "north" in str(reply.json)
    assert lists_on_the_link(site) == 0


async def test_a_mistake_in_the_flags_is_named(cluster, site):
    serving, other = (cluster.identity("gateway", hosts=("127.0.0.1",)) for _ in range(2))
    gateway = (site.bin / "pool-coordinator", "gateway", "--bind-address=127.0.0.1", "--port", cluster.port)
    gateway += ("--kubeconfig", cluster.admin_kubeconfig, "--tls-cert-file", serving.certificate)
    good = ("--tls-private-key-file", serving.key, "--client-ca-file", cluster.ca_file)
    hub = (await site.make_hub("a")).process.command
    mistakes = {
        "--client-ca-file": (*gateway, *good[:2]),
        "is not the key of": (*gateway, *good, "--tls-private-key-file", other.key),
        "holds no valid PEM certificate": (*gateway, *good, "--client-ca-file", other.key),
        "must be given together": (*gateway, *good[2:]),
        "--tls-cert-file or --tunnel-pki-dir is required": (*gateway[:-2], *good[2:]),
        "missing/tls.crt": (*gateway[:-2], *good[2:], "--tunnel-pki-dir", site.folder / "missing"),
        "--port: cannot listen": (*gateway, *good),
        "put replicas behind one address": (*hub, "--gateway-addr=127.0.0.1:1,127.0.0.1:2"),
        "--gateway-addr is required": (*hub, "--gateway-ca-file", cluster.ca_file),
        "missing.crt": (*hub, "--gateway-addr", cluster.url, "--gateway-ca-file", site.folder / "missing.crt"),
    }
    for cause, outcome in zip(mistakes, await asyncio.gather(*(run(*each) for each in mistakes.values())), strict=True):
        assert (outcome.code, outcome.err.count("\n"), cause in outcome.err) == (2, 1, True), outcome.err
