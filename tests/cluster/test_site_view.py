"""The site's own view of its endpoints. The tests make kubelet's requests, so that no real node is needed."""

import asyncio
import contextlib

import pytest

from lab.processes import eventually
from lab.rollout import slices_in
from lab.watchers import Watcher, list_version, watch_from
from tests.support.objects import small_slice
from tests.support.offline import KUBELET, bare_pod, go_online, own_pods

PATCH = {"Content-Type": "application/strategic-merge-patch+json"} | KUBELET
A, B, NEW, FAR = "10.1.0.2", "10.2.0.2", "10.2.0.9", "10.3.0.2"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"


def status(address, ready=True, was=None):
    addresses = [{"ip": address}, *([{"ip": was, "$patch": "delete"}] if was else [])]
    about = {"status": str(ready), "reason": None if ready else "ContainersNotReady"}
    conditions = [{"type": each} | about for each in ("Ready", "ContainersReady")]
    return {"podIP": address, "podIPs": addresses, "conditions": conditions}


def lease(hub, seconds):
    return {"metadata": {"name": hub.name}, "spec": {"holderIdentity": hub.name, "leaseDurationSeconds": seconds}}


def shown(whole):
    return {each["addresses"][0]: each["conditions"]["ready"] for each in whole["endpoints"]}


class Scene:
    """A Service with a pod on each of two nodes, and one on a node that is in no pool."""

    def __init__(self, site, namespace):
        self.site, self.admin, self.namespace, self.slices = site, site.cluster.admin, namespace, slices_in(namespace)
        self.uids = {}

    async def set_up(self, stack, a, b):
        self.a, self.b = a, b
        for hub, address in ((a, A), (b, B)):
            pod = await bare_pod(self.site.cluster, self.namespace, hub.name, hub.name)
            # A kubelet with such a Lease is not silent in the time of any test.
            await hub.api.write("POST", LEASES, lease(hub, 3600))
            await hub.api.read(f"{LEASES}/{hub.name}")
            self.uids[hub.name] = pod["metadata"]["uid"]
            assert await self.kubelet_reports(hub, status(address)) == 200
        await self.admin.write("POST", self.slices, small_slice("web") | self.endpoints())
        for hub in (a, b):
            (await hub.api.get(own_pods(hub), KUBELET)).checked()
            version = await list_version(hub.api, self.slices)
            self.watcher = await stack.enter_async_context(Watcher(hub.api, watch_from(self.slices, version)))
        await self.site_is(a, nodes=[a.name, b.name])
        await self.site_is(b, nodes=[a.name, b.name])

    def endpoints(self, b=B, ready=True):
        return {
            "endpoints": [
                {
                    "addresses": [address],
                    "nodeName": node,
                    "targetRef": {"kind": "Pod", "name": node, "uid": self.uids.get(node, "far")},
                    "conditions": dict.fromkeys(("ready", "serving"), ready or node == "far"),
                }
                for node, address in ((self.a.name, A), (self.b.name, b), ("far", FAR))
            ]
        }

    async def kubelet_reports(self, hub, new_status):
        patch = {"metadata": {"uid": self.uids[hub.name]}, "status": new_status}
        path = f"/api/v1/namespaces/{self.namespace}/pods/{hub.name}/status"
        return (await hub.api.call("PATCH", path, patch, PATCH)).status

    async def served(self, hub):
        return shown((await hub.api.read(f"{self.slices}?resourceVersion=0"))["items"][0])

    async def serves(self, hub, wanted):
        async def matches():
            return await self.served(hub) == wanted

        await eventually(matches, f"{hub.name} to serve {wanted}")

    async def site_is(self, hub, timeout=60, **wanted):
        async def matches():
            return wanted.items() <= (await hub.status())["site"].items()

        await eventually(matches, f"the site of {hub.name} to be {wanted}", timeout)

    async def cut(self, *hubs):
        for hub in hubs:
            await hub.link.cut()
        for hub in hubs:

            async def offline(hub=hub):
                await hub.api.get("/version")
                return not await hub.reaches_cloud()

            await eventually(offline, "the link to count as down")


@pytest.fixture
async def scene(site, namespace):
    flags = ("--heartbeat-failed-retry=1", "--heartbeat-healthy-threshold=1", "--leader-elect-retry-period=1s")
    hubs = sorted(await site.start_pool("ab", *flags), key=lambda hub: hub.name)
    async with contextlib.AsyncExitStack() as stack:
        made = Scene(site, namespace)
        await made.set_up(stack, *hubs)
        yield made


async def test_offline_each_node_sees_the_others_pods_and_that_holds_until_the_cloud_has_caught_up(scene):
    a, b = scene.a, scene.b
    await scene.cut(a, b)
    assert await scene.kubelet_reports(b, status(B, ready=False)) == 503
    await scene.serves(a, {A: True, B: False, FAR: True})
    assert await scene.kubelet_reports(b, status(NEW, was=B)) == 503
    for hub in (a, b):
        await scene.serves(hub, {A: True, NEW: True, FAR: True})

    # As the cloud's controllers do to the pods of nodes that they have lost.
    for hub in (a, b):
        marked = {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}
        path = f"/api/v1/namespaces/{scene.namespace}/pods/{hub.name}/status"
        (await scene.admin.call("PATCH", path, marked, PATCH)).checked()
    await scene.admin.write("PATCH", f"{scene.slices}/web", scene.endpoints(ready=False))
    await scene.admin.write("PATCH", f"{scene.slices}/web", {"metadata": {"labels": {"late": "yes"}}})
    await eventually(lambda: NEW in shown(scene.watcher.events[-1]["object"]), "the watch to show the new address")
    before = len(scene.watcher.events)
    await asyncio.gather(go_online(a), go_online(b))
    await eventually(lambda: "late" in scene.watcher.events[-1]["object"]["metadata"]["labels"], "the cloud's events")
    await a.reads_from(
        "discovery.k8s.io/v1/endpointslices", "cloud" if a is await scene.site.leader() else "coordinator"
    )
    assert await scene.served(a) == {A: True, NEW: True, FAR: True}

    assert await scene.kubelet_reports(b, status(NEW, was=B)) == 200
    await scene.admin.write("PATCH", f"{scene.slices}/web", scene.endpoints(NEW))
    for hub in (a, b):
        await scene.site_is(hub, overlaid=[], timeout=130)
    assert {tuple(shown(each["object"]).items()) for each in scene.watcher.events[before:]} == {
        ((A, True), (NEW, True), (FAR, True))
    }
    await scene.admin.write("PATCH", f"{scene.slices}/web", scene.endpoints(NEW, ready=False))
    await scene.serves(a, {A: False, NEW: False, FAR: True})


async def test_a_node_that_alone_has_lost_the_cloud_keeps_its_traffic_until_it_dies(scene):
    a, b = scene.a, scene.b
    await scene.cut(b)
    await scene.site_is(a, overlaid=[b.name])
    lost = scene.endpoints()
    lost["endpoints"][1:] = [each | {"conditions": {"ready": False}} for each in lost["endpoints"][1:]]
    await scene.admin.write("PATCH", f"{scene.slices}/web", lost)
    await scene.serves(a, {A: True, B: True, FAR: False})
    await b.process.kill()
    await scene.serves(a, {A: True, B: False, FAR: False})
    assert await a.management.metric("yurthub_silent_nodes") == 1


@pytest.mark.long
async def test_at_rest_the_view_costs_no_write_and_no_byte_on_the_link(scene):
    hubs = scene.a, scene.b

    async def costs():
        files = [*(scene.site.folder / "coordinator").iterdir()]
        files += [path for hub in hubs for path in hub.folder.rglob("cache.db*")]
        requests = [each for each in scene.site.cluster.audited() if scene.site.pool in each.user]
        return {path: path.stat().st_mtime_ns for path in files}, requests

    async def quiet_for_several_polls():
        before = await costs()
        await asyncio.sleep(7)
        return await costs() == before

    await eventually(quiet_for_several_polls, "the site to be at rest", 30)


@pytest.mark.long
async def test_a_lost_coordinator_withdraws_nobody_and_a_new_one_does_not_hide_a_node_that_stayed_off(scene):
    a, b, coordinator = scene.a, scene.b, scene.site.coordinator
    await scene.cut(a, b)
    await scene.kubelet_reports(b, status(NEW, was=B))
    await scene.serves(a, everyone := {A: True, NEW: True, FAR: True})
    await coordinator.kill()
    with pytest.raises(TimeoutError):  # longer than a silent node is given
        await scene.site_is(a, silent=[b.name], timeout=16)
    assert await scene.served(a) == everyone
    assert (await a.status())["site"]["reason"]

    await scene.kubelet_reports(a, status(A))
    await a.cache_saved()
    await b.cache_saved()
    await asyncio.gather(a.process.kill(), b.process.kill())
    await asyncio.gather(coordinator.start(), a.start())
    await scene.serves(a, {A: True, B: False, FAR: True})
    await b.start()
    await scene.serves(a, everyone)


@pytest.mark.long
async def test_a_hub_does_not_vouch_for_a_silent_kubelet_even_after_a_restart(scene):
    a, b = scene.a, scene.b
    await b.api.write("PATCH", f"{LEASES}/{b.name}", lease(b, 1))
    await scene.cut(a, b)
    for hub in (a, b):
        await scene.serves(hub, without := {A: True, B: False, FAR: True})
    await b.cache_saved()
    await b.process.kill()
    await b.start()
    await scene.site_is(b, silent=[b.name], timeout=5)
    assert await scene.served(a) == without

    assert (await b.api.call("PUT", f"{LEASES}/{b.name}", lease(b, 1))).status == 503
    await scene.serves(a, {A: True, B: True, FAR: True})
