"""OpenYurt's modes, and a node that its hub has joined."""

import signal

import pytest

from lab.processes import eventually, free_port
from tests.cluster.test_access import user_of
from tests.support.certificates import PODS_ADDRESS, has_problem, is_healthy, pods_port_flags, status_when, tls_client
from tests.support.offline import entries, own_pods
from tests.support.openyurt import EXPIRED_TOKEN, leave_certificates

SERVICES = "/api/v1/services"
QUICK = "--heartbeat-interval-seconds=1"


@pytest.mark.parametrize("way", [f"--join-token={EXPIRED_TOKEN}", "--bootstrap-file=removed.conf"])
async def test_a_joined_node_goes_on_with_its_certificates_where_none_is_signed(cluster, site, admin_account, way):
    secure = pods_port_flags()
    hub = await site.make_hub("a", *secure, "--v=2", "--gc-frequency=60", join=[way])
    leave_certificates(cluster, hub.folder, hub.name, PODS_ADDRESS)
    left = {path: path.read_bytes() for path in hub.folder.glob("pki/*")}
    await hub.start()
    await is_healthy(hub)
    hub.process.send_signal(signal.SIGUSR1)
    await eventually(lambda: "most recent call first" in hub.process.log(), "the stacks")
    assert await user_of(hub.api) == f"system:node:{hub.name}"
    pod = tls_client(site, PODS_ADDRESS, secure[-1], cluster.ca_file)
    assert await user_of(pod, admin_account.headers) == admin_account.user
    assert "flag='--gc-frequency' why='the cache follows deletions" in hub.process.log()
    assert {path: path.read_bytes() for path in left} == left


async def test_another_nodes_certificates_are_not_inherited(cluster, site):
    hub = await site.make_hub("a", *pods_port_flags(), join=["--join-token", EXPIRED_TOKEN])
    leave_certificates(cluster, hub.folder, "original", PODS_ADDRESS)
    await hub.process.start(wait=False)
    status = await has_problem(hub, "not joined: the join token: it is wrong or has expired")
    assert (status["podsPort"]["serving"], (await hub.api.get(SERVICES)).status) == (False, 503)


async def test_in_cloud_mode_watches_are_shared_and_nothing_is_kept_for_offline(site):
    hub = await site.add_hub("a")
    targets = (SERVICES, own_pods(hub), "/version")

    async def kinds_kept():
        for target in targets:
            await hub.api.read(target)
        assert await hub.management.metric("yurthub_requests_total", answered_by="mirror") == 1
        return {each["kind"] for each in await entries(site, hub)} - {"state", "tokens"}

    assert await kinds_kept() == {"mirror", "list", "document"}
    await hub.process.stop()
    hub.process.command.append("--working-mode=cloud")
    await hub.start()
    assert await kinds_kept() == set()
    await hub.link.cut()
    assert [(await hub.api.get(target)).status for target in targets[1:]] == [503, 503]


async def ways_taken(hub, links, headers=None, count=6):
    """How many of some large replies came by each link."""
    before = [each.bytes for each in links]
    for _ in range(count):
        reply = await hub.api.get("/openapi/v3/apis/policy/v1", {"Accept-Encoding": "identity"} | (headers or {}))
        assert "Warning" not in reply.checked().headers
    return [round((each.bytes - earlier) / len(reply.body)) for each, earlier in zip(links, before, strict=True)]


async def ways_become(hub, links, wanted, headers=None):
    async def reached():
        return await ways_taken(hub, links, headers) == wanted

    await eventually(reached, f"requests to be spread as {wanted}")


async def test_round_robin_gives_each_server_its_turn_and_loses_no_request_when_one_fails(site, admin_account):
    links = [await site.link() for _ in range(3)]
    hub = await site.add_hub("a", "--server-addr", ",".join(each.url for each in links), "--lb-mode=rr", QUICK)
    for headers in (None, admin_account.headers):
        await ways_become(hub, links, [2, 2, 2], headers)
    for _ in links:
        assert await user_of(hub.api, admin_account.headers) == admin_account.user
    for _ in links:
        assert await user_of(hub.api) == f"system:node:{hub.name}"
    for lost in (1, 0):
        await links[lost].cut()
        assert sum(await ways_taken(hub, links)) == 6
    await links[0].restore()
    await ways_become(hub, links, [3, 0, 3])


async def test_priority_returns_to_the_first_server_and_ends_no_watch_for_it(cluster, site, namespace, admin_account):
    links = [await site.link() for _ in range(2)]
    hub = await site.add_hub("a", "--server-addr", ",".join(each.url for each in links), "--lb-mode=priority", QUICK)
    assert await ways_taken(hub, links) == [6, 0]
    await links[0].cut()
    assert await ways_taken(hub, links) == await ways_taken(hub, links, admin_account.headers) == [0, 6]
    maps = f"/api/v1/namespaces/{namespace}/configmaps"
    async with await hub.api.open("GET", f"{maps}?watch=1&resourceVersion=0", headers=admin_account.headers) as watch:
        await links[0].restore()
        await status_when(hub, lambda status: status["cloud"]["server"] == links[0].url, "the return")
        assert await ways_taken(hub, links) == await ways_taken(hub, links, admin_account.headers) == [6, 0]
        await cluster.admin.write("POST", maps, {"metadata": {"name": "later"}})
        assert b'"later"' in await watch.content.readline()


@pytest.mark.long
async def test_round_robin_leaves_out_a_server_that_is_not_ready(cluster, site):
    to_etcd, port = await site.link(cluster.etcd.ports[0]), free_port()
    lagging = await cluster.start_apiserver(port, etcd_url=f"http://127.0.0.1:{to_etcd.port}")
    site.on_close(lagging.kill)
    links = [await site.link(), await site.link(port)]
    hub = await site.add_hub("a", "--server-addr", ",".join(each.url for each in links), "--lb-mode=rr", QUICK)
    await ways_become(hub, links, [3, 3])
    to_etcd.stall()
    await ways_become(hub, links, [6, 0])
