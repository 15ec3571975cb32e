"""A site whose only way out is a real proxy."""

import contextlib
import re
from urllib.parse import quote

import pytest

from lab.processes import Daemon, accepts_connections, eventually, free_port
from lab.rollout import SLICES, slices_in
from lab.watchers import Watcher
from tests.support.audience import audience_of, lists_on_the_link
from tests.support.needs import need_program
from tests.support.objects import small_slice

PASSWORD = "s3cret-word"


@contextlib.asynccontextmanager
async def running(daemon, port):
    try:
        await daemon.start()
        await eventually(lambda: accepts_connections(port), "the proxy to listen")
        yield daemon
    finally:
        await daemon.kill()


@pytest.fixture
async def tinyproxy(site):
    """It wants a password, and drops a tunnel that has been idle for three seconds."""
    port, config = free_port(), site.folder / "tinyproxy.conf"
    config.write_text(
        f"Port {port}\nListen 127.0.0.1\nAllow 127.0.0.1\nTimeout 3\nMaxClients 50\n"
        f"LogLevel Info\nBasicAuth edge {PASSWORD}\n"
    )
    async with running(
        Daemon(site.folder / "tinyproxy.log", need_program("tinyproxy"), "-d", "-c", config), port
    ) as daemon:
        daemon.url = f"http://edge:{PASSWORD}@127.0.0.1:{port}"
        daemon.tunnels = lambda: re.findall(r"CONNECT (\S+):(\d+) HTTP", daemon.log())
        daemon.idle_drops = lambda: daemon.log().count("Idle Timeout")
        yield daemon


async def make_hub(site, short, *flags, proxy_url=None, env=None, **settings):
    """As in client-go, the environment's proxy is not for `localhost` or 127.0.0.1. `127.1` is the same address."""
    hub = await site.make_hub(short, *flags, env=env, **settings)
    about = {"tls-server-name": "localhost"} | ({"proxy-url": proxy_url} if proxy_url else {})
    site.cluster.kubeconfig(hub.kubeconfig, f"https://127.1:{hub.link.port}", hub.identity.embedded(), about)
    await hub.start()
    return hub


@pytest.mark.long
async def test_the_pool_works_through_a_proxy_that_wants_a_password_and_drops_idle_tunnels(
    cluster, site, namespace, tinyproxy
):
    await site.issue_certificates("a", "b", "c", hosts=("127.1",))
    await site.start_coordinator()
    site.coordinator_url = f"https://127.1:{site.coordinator_port}"
    hubs = [
        await make_hub(site, "a", "--log-level=debug", proxy_url=tinyproxy.url, pooled=True),
        await make_hub(site, "b", "--leader-elect=false", env={"HTTPS_PROXY": tinyproxy.url}, pooled=True),
        await make_hub(
            site,
            "c",
            "--leader-elect=false",
            env={"https_proxy": tinyproxy.url, "NO_PROXY": "example.com"},
            pooled=True,
        ),
    ]
    await site.leader()
    async with audience_of(cluster, namespace, hubs) as audience:
        for _ in range(2):
            before = hubs[0].link.connections
            await eventually(
                lambda before=before: hubs[0].link.connections > before,
                "the leader's tunnel to be dropped and made again",
            )
            await audience.sees_updates()
    for hub in hubs:
        await hub.api.write("POST", "/api/v1/nodes", {"metadata": {"name": hub.name}})
        assert PASSWORD not in hub.process.log()
        await hub.becomes_healthy()
    await hubs[1].reads_from(SLICES, "coordinator")
    assert tinyproxy.idle_drops() >= 2
    assert lists_on_the_link(site) == 1
    assert {int(port) for _, port in tinyproxy.tunnels()} == {hub.link.port for hub in hubs}
    assert len(tinyproxy.tunnels()) >= sum(hub.link.connections for hub in hubs)


async def test_heartbeats_keep_a_quiet_tunnel_open(cluster, site, namespace, tinyproxy, admin_account):
    pinging = await make_hub(site, "a", "--heartbeat-interval-seconds=1", proxy_url=tinyproxy.url)
    silent = await make_hub(site, "b", "--heartbeat-interval-seconds=60", proxy_url=tinyproxy.url)
    maps = f"/api/v1/namespaces/{namespace}/configmaps"
    target = f"{maps}?watch=1&resourceVersion=0"
    async with Watcher(pinging.api, target, headers=admin_account.headers) as kept:
        async with Watcher(silent.api, target, headers=admin_account.headers) as dropped:
            await dropped.wait_until_ended()
        await cluster.admin.write("POST", maps, {"metadata": {"name": "one"}})
        await kept.wait_for(1)


async def test_no_proxy_is_honoured_and_a_wrong_password_is_named_but_not_shown(site, tinyproxy):
    wrong = tinyproxy.url.replace(PASSWORD, "wrong-word")
    direct = await make_hub(site, "a", env={"HTTPS_PROXY": wrong, "NO_PROXY": "example.com, 127.1"})
    await direct.api.read("/version")
    assert not tinyproxy.tunnels()
    refused = await make_hub(site, "b", env={"HTTPS_PROXY": wrong})
    reply = await refused.api.get("/version")
    assert reply.status == 503
    assert re.search(r"through the proxy http://127.0.0.1:\d+: it answered 40[17]", reply.json["message"])
    assert "wrong-word" not in reply.json["message"] + refused.process.log()


async def test_a_proxy_behind_tls_is_trusted_by_the_clusters_own_authority(cluster, site, tinyproxy):
    front = await site.link(int(tinyproxy.url.rpartition(":")[2]), cluster.server_tls())
    hub = await make_hub(site, "a", proxy_url=f"https://edge:{PASSWORD}@127.0.0.1:{front.port}")
    assert (await hub.api.read("/api/v1/services"))["items"]
    assert tinyproxy.tunnels()


async def test_a_socks_proxy_can_be_used(cluster, site, namespace):
    port, password = free_port(), "p@ss:w/rd"
    command = (need_program("microsocks"), "-i", "127.0.0.1", "-p", port, "-u", "edge", "-P", password)
    async with running(Daemon(site.folder / "socks.log", *command), port) as socks:
        hub = await make_hub(site, "a", proxy_url=f"socks5://edge:{quote(password, safe='')}@127.0.0.1:{port}")
        await cluster.admin.write("POST", slices_in(namespace), small_slice("one"))
        assert len((await hub.api.read(slices_in(namespace)))["items"]) == 1
        await socks.kill()
        assert "through the proxy socks5://" in (await hub.api.get("/version")).json["message"]


@pytest.mark.long
async def test_a_neighbour_relays_through_its_own_proxy(site, tinyproxy):
    await site.issue_certificates("a", "b")
    await site.start_coordinator()
    flags = ("--enable-relay", "--relay-address=127.0.0.1", "--heartbeat-interval-seconds=1", "--relay-port")
    neighbour = await make_hub(site, "a", *flags, free_port(), proxy_url=tinyproxy.url, pooled=True)
    cut = await site.make_hub("b", *flags, 0, pooled=True)
    await cut.link.cut()
    await cut.start()
    await eventually(cut.reaches_cloud, "the relay")
    assert (await cut.status())["relay"]["via"] == neighbour.name
    assert set(tinyproxy.tunnels()) == {("127.1", str(neighbour.link.port))}
    assert len(tinyproxy.tunnels()) >= 3  # its own, the trial, and the one in use
