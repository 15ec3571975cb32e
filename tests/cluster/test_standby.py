"""A small site: two hubs each embed a coordinator, and the second is the standby."""

import shutil

import pytest

from lab.processes import eventually, free_port
from lab.rollout import SLICES, SLICES_PATH, Rollout, slices_in
from tests.support.audience import audience_of, lists_on_the_link
from tests.support.needs import long_cases
from tests.support.objects import small_slice


async def start_hubs(site, *flags):
    """`flags` are for all but the first."""
    await site.issue_certificates("a", "b", "c")
    ports = [site.coordinator_port, free_port()]
    site.coordinator_url = ",".join(f"https://127.0.0.1:{port}" for port in ports)
    first = await site.add_hub("a", "--embed-coordinator", f"127.0.0.1:{ports[0]}", pooled=True)
    second = await site.add_hub("b", "--embed-coordinator", f"127.0.0.1:{ports[1]}", *flags, pooled=True)
    return first, second, await site.add_hub("c", *flags, pooled=True)


async def all_use(site, index):
    there = {"healthy": True, "server": site.coordinator_url.split(",")[index]}

    async def all_there():
        return all([(await hub.status())["coordinator"] == there for hub in site.hubs if hub.process.running])

    await eventually(all_there, f"every hub to use {there}")


async def gathered_at(site, index):
    await all_use(site, index)
    leader = await site.leader()
    for hub in site.hubs[1:]:
        await hub.reads_from(SLICES, "cloud" if hub is leader else "coordinator")


async def show_only(hubs, name):
    async def converged():
        listed = [(await hub.api.get(f"{SLICES_PATH}?resourceVersion=0")).json.get("items", []) for hub in hubs]
        return all([each["metadata"]["name"] for each in items] == [name] for items in listed)

    await eventually(converged, f"every hub to show only {name}")


@pytest.mark.parametrize("data", ["kept", *long_cases("lost")])
async def test_the_pool_moves_to_the_standby_and_back_without_a_list(cluster, site, namespace, data):
    first, *others = await start_hubs(site)
    async with audience_of(cluster, namespace, others) as audience:
        await gathered_at(site, 0)
        await first.process.kill()
        await audience.sees_updates()
        await gathered_at(site, 1)
        await audience.sees_updates()
        if data == "lost":
            shutil.rmtree(first.folder / "coordinator")
        await first.start()
        await gathered_at(site, 0)
        # Its copy, if it has one, may be older than the cloud's history.
        assert await site.leader() is not first
        await audience.sees_updates()
    assert lists_on_the_link(site) == 1


@pytest.mark.long
async def test_a_returning_coordinators_old_copy_does_not_undo_a_restore(own_cluster, own_site):
    await own_cluster.admin.write("POST", slices_in("default"), small_slice("kept"))
    snapshot = await own_cluster.etcd.snapshot()
    await Rollout(own_cluster.admin, "default", large=0, small=60).create()
    # Only the first can lead, so that it is the one to publish when it returns.
    first, *others = await start_hubs(own_site, "--leader-elect=false", "--coordinator-grace-period=1s")
    for hub in others:
        await hub.api.read(SLICES_PATH)
    await first.process.kill()
    await own_cluster.restore(snapshot)
    await show_only(others, "kept")
    # The cloud passes the old copy's version, so that it can no longer give the restore away.
    for number in range(100):
        await own_cluster.create_namespace(f"later-{number}")
    await first.start()
    await own_site.leader()
    await first.reads_from(SLICES, "cloud")
    await own_cluster.admin.write("PATCH", f"{slices_in('default')}/kept", {"metadata": {"labels": {"a": "b"}}})
    await gathered_at(own_site, 0)
    await show_only(own_site.hubs, "kept")


@pytest.mark.long
async def test_a_follower_that_slept_through_a_restore_does_not_wait_ahead_of_the_pool(own_cluster, own_site):
    await own_cluster.admin.write("POST", slices_in("default"), small_slice("kept"))
    snapshot = await own_cluster.etcd.snapshot()
    await Rollout(own_cluster.admin, "default", large=0, small=150).create()
    first, *others = await start_hubs(own_site, "--leader-elect=false")
    for hub in others:
        await hub.api.read(SLICES_PATH)
        await hub.link.cut()
    await first.process.kill()
    shutil.rmtree(first.folder / "coordinator")
    await own_cluster.restore(snapshot)
    await first.start()
    await all_use(own_site, 0)
    await first.reads_from(SLICES, "cloud")
    for hub in others:
        await hub.link.restore()
    await show_only(others, "kept")
