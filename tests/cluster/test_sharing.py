"""The main job: each change crosses the site's links once."""

import asyncio
import json

import pytest

from lab.api import JSON, PROTOBUF
from lab.comparison import direct, measure, through
from lab.processes import eventually, run
from lab.rollout import SLICES, SLICES_PATH, Rollout, slices_in
from lab.watchers import Watcher, list_version, watch_from
from tests.support.accounts import grant
from tests.support.definitions import define
from tests.support.objects import small_slice


def cloud_reads(hubs, verb, resource="endpointslices"):
    return [len(hub.cloud_requests(verb, resource)) for hub in hubs]


@pytest.mark.parametrize("own_cluster", ["etcd-3.5"], indirect=True)
async def test_the_rollout_crosses_the_link_once_and_newcomers_list_nothing_on_it(own_cluster, own_site):
    rollout = Rollout(own_cluster.admin, await own_cluster.create_namespace("rollout"))
    await rollout.create()
    hubs = await own_site.start_pool("abc")
    one_watcher, pool = await direct(own_site, "direct", 1, [PROTOBUF]), through(hubs, "pool")
    await measure(own_cluster.admin, rollout, [one_watcher, pool])

    assert one_watcher.update_bytes > 12_000_000, "this is not the standard workload"
    assert pool.update_bytes <= 1.1 * (one_watcher.update_bytes - one_watcher.links[0].bytes_up)
    assert pool.exact == 6
    assert cloud_reads(hubs, "list") == cloud_reads(hubs, "watch") == [1, 0, 0]
    leader, follower = hubs[0].management, hubs[1].management
    assert await leader.metric("yurthub_link_bytes_total", resource=SLICES, source="cloud") > 12_000_000
    assert await follower.metric("yurthub_link_bytes_total", resource=SLICES, source="cloud") == 0
    assert await follower.metric("yurthub_link_bytes_total", resource=SLICES, source="coordinator") > 12_000_000

    truth = (await own_cluster.admin.read(SLICES_PATH))["items"]
    before = own_site.link_bytes
    newcomer = await own_site.add_hub("d", pooled=True)
    for hub in (newcomer, *hubs):
        # The ways in which a client that has restarted fills its cache.
        for query in ("", "?limit=500&resourceVersion=0"):
            assert (await hub.api.read(SLICES_PATH + query))["items"] == truth
        streamed = "?watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true"
        async with Watcher(hub.api, SLICES_PATH + streamed, PROTOBUF) as watcher:
            await watcher.wait_for(len(truth) + 1)
    assert cloud_reads(own_site.hubs, "list") == cloud_reads(own_site.hubs, "watch")
    assert sum(cloud_reads(own_site.hubs, "list")) == 1
    assert own_site.link_bytes - before < pool.list_bytes / 10


async def test_a_hub_without_a_pool_shares_one_watch_among_its_clients(cluster, site, namespace):
    hub = await site.add_hub("a")
    target = watch_from(slices_in(namespace), await list_version(hub.api, SLICES_PATH))
    async with Watcher(hub.api, target, JSON) as first, Watcher(hub.api, target, PROTOBUF) as second:
        await cluster.admin.write("POST", slices_in(namespace), small_slice("one"))
        await asyncio.gather(first.wait_for(1), second.wait_for(1))
    assert cloud_reads([hub], "list") == cloud_reads([hub], "watch") == [1]
    assert (await hub.status())["role"] == "standalone"


async def test_a_mirror_runs_only_while_a_client_of_the_pool_reads_it(site):
    leader, follower = await site.start_pool("ab", "--mirror-idle-timeout", "2s")
    assert (await leader.status())["resources"] == {}
    async with Watcher(follower.api, f"{SLICES_PATH}?watch=1&resourceVersion=0"):
        await follower.api.read("/api/v1/services")
        assert "/v1/services" in (await leader.status())["resources"]

        async def only_the_watched_one_is_left():
            return [list((await hub.status())["resources"]) for hub in (leader, follower)] == [[SLICES], [SLICES]]

        await eventually(only_the_watched_one_is_left, "the unread mirror to stop")
    assert cloud_reads([leader], "watch", "endpoints") == [0]
    # The pool's old copy is resumed, not listed again.
    # The watch keeps the mirror from stopping again before it has caught up.
    async with Watcher(follower.api, "/api/v1/services?watch=1&resourceVersion=0"):
        await follower.reads_from("/v1/services", "coordinator")
    assert cloud_reads([leader, follower], "list", "services") == [1, 0]


async def test_the_coordinator_can_be_embedded_in_a_hub(cluster, site, namespace):
    await site.issue_certificates("a", "b")
    host = await site.add_hub(
        "a",
        *("--embed-coordinator", f"127.0.0.1:{site.coordinator_port}", "--nodepool-name", site.pool),
        *("--coordinator-pki-dir", site.pki / "nodes" / site.node_name("a")),
    )
    other = await site.add_hub("b", "--leader-elect=false", pooled=True)
    assert await site.leader() is host
    await cluster.admin.write("POST", slices_in(namespace), small_slice("one"))
    assert len((await other.api.read(slices_in(namespace)))["items"]) == 1
    assert cloud_reads([host, other], "list") == [1, 0]
    assert await host.process.stop() == 0


async def test_kubectl_and_the_status_command_read_from_the_coordinator(cluster, site, namespace):
    leader, follower = await site.start_pool("ab")
    await cluster.admin.write("POST", slices_in(namespace), small_slice("one", {"app": "web"}))
    pki = site.pki / "nodes" / follower.name
    user = {"client-certificate": str(pki / "tls.crt"), "client-key": str(pki / "tls.key")}
    authority = {"certificate-authority": str(pki / "ca.crt"), "certificate-authority-data": ""}
    kubeconfig = cluster.kubeconfig(site.folder / "coordinator.kubeconfig", site.coordinator_url, user, authority)

    async def kubectl(*arguments):
        return await cluster.kubectl(*arguments, kubeconfig=kubeconfig)

    # No hub's client has asked for either resource, so it is this read that has the leader fetch it.
    assert (await kubectl("get", "endpointslices", "-n", namespace, "-l", "app=web", "-o", "name")).checked() == (
        "endpointslice.discovery.k8s.io/one\n"
    )
    assert "kubernetes" in (await kubectl("get", "svc", "-A", "--chunk-size=1")).checked()
    assert "read-only" in (await kubectl("delete", "svc", "kubernetes")).err

    command = (site.bin / "pool-coordinator", "status", "--server", site.coordinator_url, "--pki-dir", pki)
    status = json.loads((await run(*command, "-o", "json")).checked())
    assert status["leader"] == leader.name
    assert {each["node"]: each["role"] for each in status["members"]} == {
        leader.name: "leader",
        follower.name: "follower",
    }
    assert status["resources"][SLICES]["state"] == "live"
    assert f"Leader: {leader.name}" in (await run(*command)).checked()
    assert await site.coordinator_client().metric("pool_coordinator_members") == 2

    for hub in (follower, leader):
        await hub.process.stop()
    stale = await kubectl("get", "svc", "-A")
    assert "kubernetes" in stale.checked()
    assert "may be out of date" in stale.err


async def test_any_other_resource_crosses_as_json_and_kubelets_own_never_comes_from_the_pool(cluster, site, namespace):
    group = f"{namespace}.example.com"
    geese = await define(cluster, group, "geese", "Goose", listKind="Flock")
    goose = {"apiVersion": f"{group}/v1", "kind": "Goose", "honk": [1, 2.5, None]}
    await cluster.admin.write("POST", geese, goose | {"metadata": {"name": "one", "labels": {"loud": "yes"}}})
    leader, follower = await site.start_pool(
        "ab", "--pool-scope-resources", f"{group}/v1/geese,/v1/configmaps,/v1/namespaces"
    )
    for hub in (leader, follower):
        for api_group, plural in ((group, "geese"), ("", "configmaps"), ("", "namespaces")):
            rule = {"apiGroups": [api_group], "resources": [plural], "verbs": ["list", "watch", "get"]}
            await grant(cluster, f"system:node:{hub.name}", rule)

    for target in (geese, "/api/v1/namespaces"):
        ours = (await follower.api.get(target, {"Accept": f"{PROTOBUF},{JSON}"})).json
        theirs = await cluster.admin.read(target)
        assert (ours["kind"], ours["items"]) == (theirs["kind"], theirs["items"])
    assert await follower.api.read(f"/api/v1/namespaces/{namespace}") == await cluster.admin.read(
        f"/api/v1/namespaces/{namespace}"
    )
    target = watch_from(geese, await list_version(follower.api, geese), "&labelSelector=loud")
    async with Watcher(follower.api, target) as ours, Watcher(cluster.admin, target) as theirs:
        await cluster.admin.write("PATCH", f"{geese}/one", {"metadata": {"labels": None}})
        await asyncio.gather(ours.wait_for(1), theirs.wait_for(1))
    assert ours.events == theirs.events
    assert cloud_reads([leader, follower], "list", "geese") == [1, 0]

    await follower.api.read("/api/v1/configmaps?resourceVersion=0")
    assert cloud_reads([leader, follower], "list", "configmaps") == [0, 1]


async def test_a_hub_whose_node_may_not_list_a_resource_sends_each_request_to_the_cloud(site, admin_account):
    hub = await site.add_hub("a", "--pool-scope-resources", "/v1/namespaces")
    for _ in range(2):
        assert (await hub.api.get("/api/v1/namespaces", admin_account.headers)).checked().json["items"]
    assert cloud_reads([hub], "list", "namespaces") == [0]
    assert await hub.management.metric("yurthub_requests_total", answered_by="cloud") == 2
    health = await hub.command("health")
    assert (health.code, "may not list and watch namespaces" in health.out) == (1, True)


async def test_a_follower_reads_from_the_cloud_what_its_leader_does_not_share(site):
    await site.issue_certificates("a", "b")
    await site.start_coordinator()
    await site.add_hub("a", "--pool-scope-resources", "/v1/services", pooled=True)
    follower = await site.add_hub("b", "--leader-elect=false", pooled=True)
    await site.leader()
    for target in ("/api/v1/services", SLICES_PATH):
        await follower.api.read(target)
    await follower.reads_from("/v1/services", "coordinator")
    await follower.reads_from(SLICES, "cloud")
