"""A read with no resourceVersion shows this hub's own writes, however far the pool lags."""

import signal

import pytest

from lab.rollout import SLICES, slices_in
from tests.support.objects import small_slice


async def names(hub, target):
    return [each["metadata"]["name"] for each in (await hub.api.read(target))["items"]]


@pytest.mark.parametrize("write", ["create", "delete", "last finalizer", "conflict", "dry run", "refused"])
async def test_a_hub_reads_its_own_writes_while_the_pool_is_held_back(cluster, site, namespace, admin_account, write):
    # So slow that the paused leader still counts as feeding the pool.
    slow = ("--leader-elect-lease-duration=1h", "--leader-elect-renew-deadline=30m", "--leader-elect-retry-period=1m")
    leader, follower = await site.start_pool("ab", *slow)
    slices = slices_in(namespace)
    finalizers = ["example.com/hold"] if write == "last finalizer" else []
    await cluster.admin.write("POST", slices, small_slice("old", finalizers=finalizers))
    if finalizers:
        await cluster.admin.write("DELETE", f"{slices}/old")
    assert await names(follower, slices) == ["old"]
    await follower.reads_from(SLICES, "coordinator")
    leader.process.send_signal(signal.SIGSTOP)
    await cluster.admin.write("POST", slices, small_slice("other"))
    assert await names(follower, slices) == ["old"], "the mirror was meant to be behind"

    method, target, body, status, expected = {
        "create": ("POST", slices, small_slice("new"), 201, ["new", "old", "other"]),
        "delete": ("DELETE", f"{slices}/old", None, 200, ["other"]),
        "last finalizer": ("PATCH", f"{slices}/old", {"metadata": {"finalizers": None}}, 200, ["other"]),
        "conflict": ("POST", slices, small_slice("other"), 409, ["old", "other"]),
        "dry run": ("POST", f"{slices}?dryRun=All", small_slice("new"), 201, ["old"]),
        "refused": ("POST", slices, small_slice("Not_A_Name"), 422, ["old"]),
    }[write]
    assert (await follower.api.call(method, target, body, admin_account.headers)).status == status
    assert await names(follower, slices) == expected
    assert await names(follower, f"{slices}?resourceVersion=0") == ["old"]


async def test_consistent_reads_can_all_be_sent_to_the_cloud(site, namespace):
    hub = await site.add_hub("a", "--consistent-reads", "cloud")
    for query in ("?resourceVersion=0", "?resourceVersion=0", "", ""):
        await hub.api.read(slices_in(namespace) + query)
    assert [each.uri for each in hub.cloud_requests("list", "endpointslices")][1:] == [slices_in(namespace)] * 2
