"""The node's live pod addresses in the endpoints served. The test writes statuses as kubelet does."""

import contextlib
import sys

import pytest

from kubewire.api.negotiation import Encoding
from kubewire.api.resources import ENDPOINT_SLICES, PROTOBUF_TYPES
from kubewire.codec import protobuf
from kubewire.codec.decoding import decode_event
from lab.api import PROTOBUF
from lab.processes import eventually
from lab.rollout import slices_in
from lab.site import start_site
from lab.watchers import Watcher, list_version, watch_from
from tests.support.objects import small_slice
from tests.support.offline import KUBELET, bare_pod, go_online, own_pods, reboot_offline

PATCH = {"Content-Type": "application/strategic-merge-patch+json"} | KUBELET
OLD, NEW, REMOTE = "10.1.0.2", "10.1.0.9", "10.2.0.2"


def status(address, ready="True", was=None):
    addresses = [{"ip": address}, *([{"ip": was, "$patch": "delete"}] if was else [])]
    return {"podIP": address, "podIPs": addresses, "conditions": [{"type": "Ready", "status": ready}]}


def endpoints_of(whole):
    return [(each["addresses"][0], each["conditions"]["ready"]) for each in whole["endpoints"]]


class Scene:
    def __init__(self, cluster, hub, namespace, pod):
        self.cluster, self.hub, self.pod = cluster, hub, pod
        self.base, self.slices = f"/api/v1/namespaces/{namespace}", slices_in(namespace)
        self.reference = {"kind": "Pod", "namespace": namespace, "name": "web", "uid": pod["metadata"]["uid"]}

    def endpoints(self, address):
        mine = {"addresses": [address], "nodeName": self.hub.name, "targetRef": self.reference}
        namesake = {"addresses": [REMOTE], "nodeName": "other", "targetRef": self.reference | {"uid": "another"}}
        return [each | {"conditions": {"ready": True, "serving": True}} for each in (mine, namesake)]

    async def kubelet_reports(self, new_status):
        patch = {"metadata": {"uid": self.reference["uid"]}, "status": new_status}
        return (await self.hub.api.call("PATCH", f"{self.base}/pods/web/status", patch, PATCH)).status

    async def served(self):
        return endpoints_of((await self.hub.api.read(f"{self.slices}?resourceVersion=0"))["items"][0])

    async def hold_has_ended(self):
        return not (await self.hub.status())["site"]["overlaid"]

    async def overlay_ends(self):
        async def ended():
            return not (await self.hub.status())["cache"]["overlaidPods"]

        await eventually(ended, "the overlay to end")


@pytest.fixture
async def scene(cluster, site, namespace):
    return await make_scene(cluster, await site.add_hub("a"), namespace)


async def make_scene(cluster, hub, namespace):
    made = Scene(cluster, hub, namespace, await bare_pod(cluster, namespace, "web", hub.name))
    assert await made.kubelet_reports(status(OLD)) == 200
    await cluster.admin.write("POST", made.slices, small_slice("web") | {"endpoints": made.endpoints(OLD)})
    await cluster.admin.write("POST", made.slices, small_slice("written-later"))
    subset = {"addresses": [{"ip": OLD, "targetRef": made.reference}, {"ip": REMOTE}], "ports": [{"port": 80}]}
    await cluster.admin.write("POST", f"{made.base}/endpoints", {"metadata": {"name": "web"}, "subsets": [subset]})
    (await hub.api.get(own_pods(hub), KUBELET)).checked()
    await hub.api.read(f"{made.base}/endpoints")
    async with Watcher(hub.api, watch_from(made.slices, await list_version(hub.api, made.slices))):
        return made


FAULTY = """
import sys
from yurthub.cli.main import main
from yurthub.overlay import endpoints, overlay

def bug(*_):
    raise ZeroDivisionError

def review_twice_in_vain(self, failures=[bug, bug], review=overlay.Overlay._review):
    (failures.pop() if failures else review)(self)

endpoints.OverlayCache.show, overlay.Overlay._review = bug, review_twice_in_vain
sys.exit(main())
"""


async def test_a_bug_in_the_overlay_leaves_the_hub_serving_the_clouds_endpoints(cluster, namespace):
    async with start_site(cluster, f"faulty-{namespace}") as site:
        hub = await site.add_hub("a", "--selective-reads=mirror", program=[sys.executable, "-c", FAULTY])
        scene = Scene(cluster, hub, namespace, await bare_pod(cluster, namespace, "web", hub.name))
        await cluster.admin.write("POST", scene.slices, small_slice("web") | {"endpoints": scene.endpoints(OLD)})
        (await hub.api.get(own_pods(hub), KUBELET)).checked()
        await scene.served()
        await hub.link.cut()
        assert await scene.kubelet_reports(status(NEW)) == 503
        assert await scene.served() == [(OLD, True), (REMOTE, True)]
        problems = " ".join((await hub.status())["problems"])
        assert "the overlay failed with ZeroDivisionError and was restarted" in problems
        assert f"the overlay cannot correct the endpoints of {namespace}/web" in problems


async def test_a_new_address_is_served_until_the_clouds_endpoints_show_it(cluster, scene):
    hub, version = scene.hub, await list_version(scene.hub.api, scene.slices)
    async with contextlib.AsyncExitStack() as stack:
        watcher, binary = [
            await stack.enter_async_context(Watcher(hub.api, watch_from(scene.slices, version), accept))
            for accept in ("application/json", PROTOBUF)
        ]
        await hub.link.cut()
        assert await scene.kubelet_reports(status(NEW, was=OLD)) == 503
        for each in (watcher, binary):
            await each.wait_for(1)
        (event,) = watcher.events
        assert (event["type"], event["object"]["metadata"]["resourceVersion"]) == ("MODIFIED", version)
        assert endpoints_of(event["object"]) == await scene.served() == [(NEW, True), (REMOTE, True)]
        item = decode_event(binary.events[0], Encoding.PROTOBUF, PROTOBUF_TYPES[ENDPOINT_SLICES])[1]
        assert protobuf.parse("EndpointSlice", item).endpoints[0].addresses == [NEW.encode()]
        (subset,) = (await hub.api.read(f"{scene.base}/endpoints/web"))["subsets"]
        assert [each["ip"] for each in subset["addresses"]] == [NEW, REMOTE]

        # This client was between two watches.
        async with Watcher(hub.api, watch_from(scene.slices, version)) as late:
            await late.wait_for(1)
        assert late.events == [event]

        await go_online(hub)
        assert await scene.kubelet_reports(status(NEW, was=OLD)) == 200
        await cluster.admin.write("PATCH", f"{scene.slices}/web", {"metadata": {"labels": {"still": "old"}}})
        await watcher.wait_for(2)
        assert endpoints_of(watcher.events[1]["object"])[0] == (NEW, True)
        await cluster.admin.write("PATCH", f"{scene.slices}/web", {"endpoints": scene.endpoints(NEW)})
        await cluster.admin.write("DELETE", f"{scene.base}/endpoints/web")
        await scene.overlay_ends()
        await eventually(scene.hold_has_ended, "the cloud's word to count again", 130)
        truth = await cluster.admin.write("PATCH", f"{scene.slices}/web", {"endpoints": scene.endpoints("10.1.0.77")})
        await watcher.wait_for(4)
        assert watcher.events[3]["object"] == truth


async def test_a_pod_with_no_live_address_is_not_ready_and_the_overlay_outlasts_the_hub_but_not_the_pod(cluster, scene):
    hub = scene.hub
    await hub.link.cut()
    dead = [{"type": "Ready", "status": "False"}, {"type": "PodReadyToStartContainers", "status": "False"}]
    assert await scene.kubelet_reports({"conditions": dead}) == 503
    await reboot_offline(hub)
    assert await scene.served() == [(OLD, False), (REMOTE, True)]
    (subset,) = (await hub.api.read(f"{scene.base}/endpoints/web"))["subsets"]
    assert [[each["ip"] for each in subset[name]] for name in ("addresses", "notReadyAddresses")] == [[REMOTE], [OLD]]

    async with Watcher(
        hub.api, watch_from(scene.slices, version := await list_version(hub.api, scene.slices))
    ) as watcher:
        await watcher.wait_for(1)
        await go_online(hub)
        await cluster.admin.write("DELETE", f"{scene.base}/pods/web")
        await hub.api.get(own_pods(hub), KUBELET)
        await scene.overlay_ends()
        await eventually(
            lambda: endpoints_of(watcher.events[-1]["object"])[0] == (OLD, True), "the cloud's own endpoint"
        )

    # A client that missed that, and then the hub's restart, is told again.
    await reboot_offline(hub)
    async with Watcher(hub.api, watch_from(scene.slices, version)) as late:
        await late.wait_for(1)
    assert endpoints_of(late.events[0]["object"]) == [(OLD, True), (REMOTE, True)]


async def test_a_reader_of_one_namespace_needs_no_mirror_to_be_overlaid(cluster, default_site, namespace):
    scene = await make_scene(cluster, hub := await default_site.add_hub("a"), namespace)
    version = await list_version(hub.api, scene.slices)
    await reboot_offline(hub)
    async with Watcher(hub.api, watch_from(scene.slices, version)) as watcher:
        assert await scene.kubelet_reports(status(NEW, was=OLD)) == 503
        await watcher.wait_for(1)
        assert endpoints_of(watcher.events[0]["object"]) == await scene.served() == [(NEW, True), (REMOTE, True)]
        (subset,) = (await hub.api.read(f"{scene.base}/endpoints/web"))["subsets"]
        assert [each["ip"] for each in subset["addresses"]] == [NEW, REMOTE]
        await go_online(hub)
        await watcher.wait_until_ended()

    # The cloud would never take that address back, so the client must list again.
    async with Watcher(hub.api, watch_from(scene.slices, version)) as resumed:
        await resumed.wait_until_ended()
    assert [each["object"].get("code") for each in resumed.events] == [410]
    async with Watcher(hub.api, watch_from(scene.slices, await list_version(hub.api, scene.slices))) as again:
        await cluster.admin.write("DELETE", f"{scene.slices}/web")
        await again.wait_for(1)
    assert (again.events[0]["type"], (await hub.status())["resources"]) == ("DELETED", {})


async def test_only_the_node_speaks_for_its_pods_and_only_by_their_uid(scene, admin_account):
    await scene.hub.link.cut()
    for uid, headers in ((scene.reference["uid"], admin_account.headers), ("another", {})):
        patch = {"metadata": {"uid": uid}, "status": status(NEW, was=OLD)}
        assert (
            await scene.hub.api.call("PATCH", f"{scene.base}/pods/web/status", patch, PATCH | headers)
        ).status == 503
    assert (await scene.hub.api.call("PATCH", f"{scene.base}/pods/web/status", b"[not JSON", PATCH)).status == 503
    assert await scene.served() == [(OLD, True), (REMOTE, True)]
