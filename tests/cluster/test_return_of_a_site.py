"""Twenty hubs come back at once, through one thin link, to a cloud that has dropped its history."""

import asyncio
import contextlib
import itertools
import time
from datetime import UTC, datetime

import aiohttp
import pytest

from kubewire.runtime.tasks import TaskOwner
from lab.api import PROTOBUF
from lab.processes import eventually
from lab.rollout import SLICES, Rollout, slices_in
from lab.watchers import Watcher, list_version, watch_from

pytestmark = [pytest.mark.long, pytest.mark.timeout(1500)]

HUBS, BITS = 20, 256_000
RESOURCES = {"/v1/services": "/api/v1/services", "/v1/endpoints": "/api/v1/endpoints", SLICES: f"/apis/{SLICES}"}
LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
PERIOD = 10  # kubelet's between renewals, and its timeout for one


async def read_as_an_informer(hub, path):
    while True:
        with contextlib.suppress(RuntimeError, aiohttp.ClientError):
            target = watch_from(path, await list_version(hub.api, path, PROTOBUF))
            async with Watcher(hub.api, target, PROTOBUF, keep=False) as watcher:
                await eventually(lambda: watcher.ended, "the watch to end", 1500)
        await asyncio.sleep(1)


async def renew_as_kubelet(hub, attempts):
    """Notes when each attempt began and ended, and whether the cloud took it."""
    while True:
        began, stamp, status = time.monotonic(), datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"), 0
        change = {"spec": {"holderIdentity": hub.name, "leaseDurationSeconds": 40, "renewTime": stamp}}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PERIOD):
                status = (await hub.api.call("PATCH", f"{LEASES}/{hub.name}", change)).status
        attempts.append((began, time.monotonic(), status == 200))
        await asyncio.sleep(began + (PERIOD if status == 200 else 7) - time.monotonic())


@pytest.mark.parametrize("changed", ["little", "everything"])
async def test_twenty_hubs_list_each_resource_once_and_renew_no_lease_late(own_cluster, own_site, changed):
    cluster, site, names = own_cluster, own_site, [f"n{number}" for number in range(HUBS)]
    rollout = Rollout(cluster.admin, await cluster.create_namespace("rollout"))
    await rollout.create()
    uplink, tasks = await site.link(), TaskOwner()
    await site.issue_certificates(*names)
    await site.start_coordinator()
    hubs, attempts = [], {}
    for name in names:
        hubs.append(hub := await site.make_hub(name, pooled=True))
        hub.link.target_port = uplink.port
        site.on_close(tasks.close)  # before the hub's client is closed
        await hub.start()
        await cluster.admin.write("POST", LEASES, {"metadata": {"name": hub.name}})
        tasks.spawn(renew_as_kubelet(hub, attempts.setdefault(hub.name, [])))
        for path in RESOURCES.values():
            tasks.spawn(read_as_an_informer(hub, path))

    async def all_hubs(condition):
        await asyncio.sleep(1)
        return all([condition(await hub.status()) for hub in hubs])

    def is_current(status, versions):
        mirrors = [(status["resources"].get(name, {}), version) for name, version in versions.items()]
        return all(each.get("live") and int(each["resourceVersion"]) >= version for each, version in mirrors)

    await eventually(lambda: all_hubs(lambda now: is_current(now, dict.fromkeys(RESOURCES, 1))), "full mirrors", 300)
    await uplink.cut()
    await eventually(lambda: all_hubs(lambda now: not now["cloud"]["healthy"] and not now["leader"]), "an outage", 120)

    if changed == "everything":
        await cluster.admin.write("DELETE", slices_in("rollout"))
        await (rollout := Rollout(cluster.admin, seed=2)).create()
    await rollout.update(20)
    for name, body in (("services", {"spec": {"ports": [{"port": 80}]}}), ("endpoints", {})):
        await cluster.admin.write("POST", f"/api/v1/namespaces/default/{name}", {"metadata": {"name": "new"}} | body)
    await cluster.restart_apiserver()
    versions = {}
    for name, path in RESOURCES.items():
        versions[name] = max(
            int(each["metadata"]["resourceVersion"]) for each in (await cluster.admin.read(path))["items"]
        )

    since, returned, carried = time.time(), time.monotonic(), uplink.bytes
    await uplink.restore()
    uplink.throttle(BITS)
    await eventually(lambda: all_hubs(lambda now: is_current(now, versions)), "every hub to catch up", 600)
    caught_up = time.monotonic()
    await eventually(lambda: all(each[-1][0] > caught_up for each in attempts.values()), "one more renewal each")

    lists = [each for each in cluster.audited() if each.at > since and each.verb == "list" and not each.name]
    counts = {name: sum(each.resource == name.rpartition("/")[2] for each in lists) for name in RESOURCES}
    first, slowest, gaps = [], [], []
    for made in attempts.values():
        made = list(itertools.dropwhile(lambda each: each[0] < returned or not each[2], made))
        assert all(taken for _, _, taken in made)
        first.append(made[0][1] - returned)
        slowest.append(max(ended - began for began, ended, _ in made))
        gaps += [later[1] - earlier[1] for earlier, later in itertools.pairwise(made)]
    print(
        f"{changed}: lists {counts}; current after {caught_up - returned:.0f} s and {uplink.bytes - carried} B; "
        f"first renewal within {max(first):.1f} s, slowest {max(slowest):.1f} s, longest gap {max(gaps):.1f} s"
    )
    # A large resource is first listed as metadata alone. Only if most of it has changed does a whole list follow.
    assert counts == dict.fromkeys(RESOURCES, 1) | {SLICES: 2 if changed == "everything" else 1}
    assert len({each.user for each in lists if each.resource in ("services", "endpoints", "endpointslices")}) == 1
    assert max(first) < 40
