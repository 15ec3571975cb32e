"""After a restore from a real etcd snapshot, or a rebuild, nothing of the old history is served, online or offline."""

import asyncio

import pytest

from lab.gateway import start_gateway
from lab.processes import eventually
from lab.rollout import SLICES, slices_in
from lab.watchers import Watcher, list_version, watch_from
from tests.support.accounts import EVERYTHING, make_account
from tests.support.needs import long_cases
from tests.support.objects import small_slice
from tests.support.offline import config_map, go_online, names, reboot_offline

SLICES_HERE = slices_in("default")
MAPS = "/api/v1/namespaces/default/configmaps"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"


async def version_of(cluster):
    return int((await cluster.admin.read("/api/v1/namespaces"))["metadata"]["resourceVersion"])


async def move_past(cluster, version):
    """By writes that no hub reads."""
    while (reached := await version_of(cluster)) <= version + 10:
        await asyncio.gather(*(cluster.create_namespace(f"n-{reached}-{each}") for each in range(5)))


async def restore_and_move_on(cluster, backup):
    reached = await version_of(cluster)
    await cluster.restore(backup)
    await move_past(cluster, reached)


async def slices_at(hub):
    reply = await hub.api.get(f"{SLICES_HERE}?resourceVersion=0")
    return reply.status == 200 and {
        each["metadata"]["name"]: each["metadata"].get("labels") for each in reply.json["items"]
    }


async def agree_with_the_cloud(hubs):
    async def agree():
        truth = (await hubs[0].cluster.admin.read(SLICES_HERE))["items"]
        return all(
            [
                await slices_at(hub) == {e["metadata"]["name"]: e["metadata"].get("labels") for e in truth}
                for hub in hubs
            ]
        )

    await eventually(agree, "every hub to show the cluster as it is")


async def lose(cluster, change):
    """Makes the change that a restore will undo, at a version well past the backup's."""
    await move_past(cluster, await version_of(cluster))
    if change == "created":
        await cluster.admin.write("POST", SLICES_HERE, small_slice("lost"))
    elif change == "deleted":
        await cluster.admin.write("DELETE", f"{SLICES_HERE}/first")
    elif change == "modified":
        await cluster.admin.write("PATCH", f"{SLICES_HERE}/first", {"metadata": {"labels": {"history": "old"}}})


async def backed_up(cluster):
    for name in ("first", "second"):
        await cluster.admin.write("POST", SLICES_HERE, small_slice(name))
    return await cluster.etcd.snapshot()


@pytest.mark.parametrize("change", ["created", *long_cases("deleted", "modified", "none")])
async def test_a_site_that_was_offline_until_the_cluster_had_passed_its_version(own_cluster, own_site, change):
    reader = await make_account(own_cluster, "default", "reader", EVERYTHING)
    backup = await backed_up(own_cluster)
    await config_map(own_cluster, "default", "lost")
    await lose(own_cluster, change)
    hubs = leader, follower, sleeper = await own_site.start_pool("abc")
    await agree_with_the_cloud(hubs)
    assert "lost" in names(await follower.api.get(MAPS, reader.headers))
    (await follower.api.get(f"{MAPS}/lost", reader.headers)).checked()
    old = {
        path: (await follower.api.get(path, reader.headers)).json["metadata"]["resourceVersion"]
        for path in (MAPS, SLICES_HERE)
    }
    await sleeper.cache_saved()
    await sleeper.process.kill()
    for hub in hubs:
        await hub.link.cut()

    reached = await version_of(own_cluster)
    await own_cluster.restore(backup)
    if change == "none":  # then only the new history differs, at a version that the mirrors have already passed
        await own_cluster.admin.write("PATCH", f"{SLICES_HERE}/first", {"metadata": {"labels": {"history": "new"}}})
    await move_past(own_cluster, reached)
    for hub in (leader, follower):
        await go_online(hub)
    await agree_with_the_cloud([leader, follower])
    await sleeper.start()  # with no link of its own, it has only the pool to learn from
    await agree_with_the_cloud(hubs)

    for path, version in old.items():
        async with Watcher(follower.api, watch_from(path, version), headers=reader.headers) as resumed:
            await resumed.wait_until_ended()
        assert [each["object"]["code"] for each in resumed.events] == [410]
    # The pool may have corrected its mirror before its own check, which then voided its access decisions.
    await agree_with_the_cloud([follower])
    await reboot_offline(follower)
    await agree_with_the_cloud([follower])
    assert [(await follower.api.get(path, reader.headers)).status for path in (MAPS, f"{MAPS}/lost")] == [503, 503]


@pytest.mark.long
async def test_a_gateway_that_was_cut_off_during_the_restore(own_cluster, own_site):
    uplink = await own_site.link()
    gateway = await start_gateway(own_site, server=uplink.url)
    backup = await backed_up(own_cluster)
    await lose(own_cluster, "created")
    hub, _ = await gateway.add_hub("a")
    await agree_with_the_cloud([hub])
    await hub.reads_from(SLICES, "gateway")
    uplink.stall()
    await restore_and_move_on(own_cluster, backup)

    # The gateway still believes in its silent watch, and offers a new hub the old objects.
    late, _ = await gateway.add_hub("b")
    assert names(await late.api.get(f"{SLICES_HERE}?resourceVersion=0")) == ["first", "second"]
    await uplink.cut()
    await uplink.restore()
    await agree_with_the_cloud([hub, late])

    async def gateway_has_forgotten():
        return [(each["live"], each["objects"]) for each in (await gateway.status())["mirrors"]] == [(True, 2)]

    await eventually(gateway_has_forgotten, "the gateway to list again")
    await reboot_offline(hub)
    await agree_with_the_cloud([hub])


@pytest.mark.long
async def test_an_account_of_the_old_cluster_reads_nothing_after_a_rebuild_with_the_same_ca(own_cluster, own_site):
    account, secrets = (
        await make_account(own_cluster, "default", "old", EVERYTHING),
        "/api/v1/namespaces/default/secrets",
    )
    await own_cluster.admin.write("POST", secrets, {"metadata": {"name": "code"}, "stringData": {"a": "b"}})
    targets = (secrets, f"{secrets}/code", "/api/v1/services?resourceVersion=0")
    running, stopped = hubs = await asyncio.gather(own_site.add_hub("a"), own_site.add_hub("b"))
    for hub in hubs:
        for target in targets:
            (await hub.api.get(target, account.headers)).checked()
        await hub.cache_saved()
        await hub.link.cut()
    await stopped.process.kill()
    reached = await version_of(own_cluster)
    await own_cluster.rebuild()
    await move_past(own_cluster, reached)
    await stopped.start()
    for hub in (running, stopped):
        await hub.link.restore()
        await eventually(lambda: "was rebuilt" in hub.process.log(), "the hub to notice")  # noqa: B023
        await eventually(hub.reaches_cloud, "the link to be healthy")
        await hub.api.read(targets[-1])  # the mirror now has the new cluster's Services, which are not the account's
        await reboot_offline(hub)
        assert [(await hub.api.get(target, account.headers)).status for target in targets] == [503] * 3


@pytest.mark.long
async def test_kubelets_lease_shows_a_restore_that_compaction_has_hidden(own_cluster, own_site):
    hub, reader = await own_site.add_hub("a"), await make_account(own_cluster, "default", "reader", EVERYTHING)
    for path in ("/api/v1/nodes", LEASES):
        await hub.api.write("POST", path, {"metadata": {"name": hub.name}})
    backup, lease, node = await own_cluster.etcd.snapshot(), f"{LEASES}/{hub.name}", f"/api/v1/nodes/{hub.name}"
    await config_map(own_cluster, "default", "lost")
    for target, headers in (
        (f"{MAPS}/lost", reader.headers),
        (lease, None),
        (node, None),
        ("/version", reader.headers),
    ):
        (await hub.api.get(target, headers)).checked()
    await hub.api.write("PATCH", lease, {"spec": {"holderIdentity": "renewed"}})
    await hub.link.cut()
    await restore_and_move_on(own_cluster, backup)
    await own_cluster.admin.write("PATCH", node, {"metadata": {"labels": {"history": "new"}}})
    (await own_cluster.etcd.control("compact", await version_of(own_cluster))).checked()
    await own_cluster.restart_apiserver()
    await hub.link.restore()
    await eventually(lambda: "was restored" in hub.process.log(), "the hub to notice")

    async def both_are_refilled():
        await hub.api.get(f"{MAPS}/another", reader.headers)
        return hub.process.log().count("the offline cache has been filled again") == 2

    await eventually(both_are_refilled, "the node's and the account's reads to be repeated")
    await reboot_offline(hub)
    assert (await hub.api.get(f"{MAPS}/lost", reader.headers)).status == 503
    # What is read only at a start has been fetched again, or the node could not reboot offline.
    assert (await hub.api.read(node))["metadata"]["labels"] == {"history": "new"}
    assert (await hub.api.get("/version", reader.headers)).status == 200


@pytest.mark.long
@pytest.mark.parametrize("restored", [True, False])
async def test_what_was_read_after_the_last_renewal_of_the_lease(own_cluster, own_site, restored):
    hub, reader = await own_site.add_hub("a"), await make_account(own_cluster, "default", "reader", EVERYTHING)
    await config_map(own_cluster, "default", "early")
    await hub.api.write("POST", LEASES, {"metadata": {"name": hub.name}})
    backup = await own_cluster.etcd.snapshot()
    await move_past(own_cluster, await version_of(own_cluster))
    await config_map(own_cluster, "default", "late")
    reads = [(f"{LEASES}/{hub.name}", None), (f"{MAPS}/early", reader.headers), (f"{MAPS}/late", reader.headers)]
    for target, headers in reads:
        (await hub.api.get(target, headers)).checked()
    await reboot_offline(hub)
    await (restore_and_move_on(own_cluster, backup) if restored else own_cluster.restart_apiserver())
    await hub.link.restore()
    await eventually(lambda: hub.process.log().count("the link is healthy") == 2, "the hub to check the cluster")
    await reboot_offline(hub)
    assert [(await hub.api.get(*each)).status for each in reads] == [200, 200, 503 if restored else 200]


@pytest.mark.long
async def test_a_new_leader_that_never_knew_the_old_history_does_not_append_to_it(own_cluster, own_site):
    backup = await backed_up(own_cluster)
    await lose(own_cluster, "created")
    await own_site.issue_certificates("a", "b")
    (old,) = await own_site.start_pool("a")
    await agree_with_the_cloud([old])
    await old.link.cut()
    await own_site.coordinator.stop()
    reached = await version_of(own_cluster)
    await own_cluster.restore(backup)
    new = await own_site.add_hub("b", pooled=True)
    await agree_with_the_cloud([new])
    await move_past(own_cluster, reached)
    await own_cluster.admin.write("POST", SLICES_HERE, small_slice("new"))
    await own_site.start_coordinator()
    await agree_with_the_cloud([new, old])


@pytest.mark.long
async def test_an_apiservers_restart_is_not_taken_for_a_restore(own_cluster, own_site):
    hub, reader = await own_site.add_hub("a"), await make_account(own_cluster, "default", "reader", EVERYTHING)
    await own_cluster.admin.write("POST", SLICES_HERE, small_slice("first"))
    await config_map(own_cluster, "default", "kept")
    await agree_with_the_cloud([hub])
    (await hub.api.get(f"{MAPS}/kept", reader.headers)).checked()
    await hub.link.cut()
    await own_cluster.admin.write("DELETE", f"{SLICES_HERE}/first")
    await own_cluster.admin.write("POST", SLICES_HERE, small_slice("second"))
    await own_cluster.restart_apiserver()
    await go_online(hub)
    await agree_with_the_cloud([hub])
    await hub.reads_from(SLICES, "cloud")

    # The slices have had no event since that restart. A flap must still cost neither a list nor a client's watch.
    lists = len(hub.cloud_requests("list", "endpointslices"))
    async with Watcher(hub.api, watch_from(SLICES_HERE, await list_version(hub.api, SLICES_HERE))) as watcher:
        await hub.link.cut()
        await own_cluster.admin.write("POST", SLICES_HERE, small_slice("third"))
        await go_online(hub)
        await watcher.wait_for(1)
    assert (watcher.events[0]["type"], len(hub.cloud_requests("list", "endpointslices"))) == ("ADDED", lists)
    await reboot_offline(hub)
    assert (await hub.api.get(f"{MAPS}/kept", reader.headers)).status == 200
    assert "restored" not in hub.process.log()


@pytest.mark.long
async def test_a_new_kubernetes_service_is_not_taken_for_a_rebuild(own_cluster, own_site):
    cluster, namespace = own_cluster, "default"
    hub, reader = await own_site.add_hub("a"), await make_account(cluster, namespace, "reader", EVERYTHING)
    await hub.api.write("POST", LEASES, {"metadata": {"name": hub.name}})
    await config_map(cluster, namespace, "kept")
    kept = f"/api/v1/namespaces/{namespace}/configmaps/kept"
    for target, headers in ((f"{LEASES}/{hub.name}", None), (kept, reader.headers), ("/api/v1/services", None)):
        (await hub.api.get(target, headers)).checked()
    await hub.link.cut()
    await cluster.admin.write("DELETE", service := "/api/v1/namespaces/default/services/kubernetes")

    async def made_again():
        return (reply := await cluster.admin.get(service)).status == 200 and reply.json["metadata"]["uid"]

    uid = await eventually(made_again, "the apiserver to make its Service again")
    await go_online(hub)

    async def mirror_has_it():
        return (await hub.api.get(f"{service}?resourceVersion=0")).json["metadata"].get("uid") == uid

    await eventually(mirror_has_it, "the mirror to have the new Service")
    await hub.link.cut()
    assert (await hub.api.get(kept, reader.headers)).status == 200
    assert "old history is dropped" not in hub.process.log()
