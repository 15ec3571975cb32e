"""Filters against the apiserver, for what a mirror serves and for what is passed on."""

import asyncio
import contextlib
import json

import aiohttp
import pytest

from kubewire.api.negotiation import Encoding
from kubewire.codec.decoding import decode_item, open_envelope, split_event
from kubewire.codec.protobuf import parse
from kubewire.runtime.tasks import TaskOwner
from lab.api import JSON, PROTOBUF
from lab.processes import eventually
from lab.rollout import slices_in
from lab.watchers import Watcher, frames
from tests.support.accounts import READ_SLICES, grant, make_account
from tests.support.definitions import define
from tests.support.filters import DISCARD, LISTEN, TOPOLOGY
from tests.support.objects import small_slice
from tests.support.offline import TABLE, go_online, metadata_only, names, reboot_offline

NODES, POOL_LABEL = "/api/v1/nodes", "apps.openyurt.io/nodepool"
KUBE_PROXY = {"User-Agent": "kube-proxy/v1.34.3 (linux/amd64)"}
NOT_MIRRORED = "--pool-scope-resources=/v1/endpoints"


class Informer:
    """Lists, watches, resumes, and lists again after a 410."""

    def __init__(self, api, path, kind, accept=JSON, headers=KUBE_PROXY):
        self.api, self.path, self.kind, self.encoding = api, path, kind, Encoding(accept)
        self.headers, self.tasks = headers | {"Accept": accept}, TaskOwner()
        self.held, self.lists, self.watches, self.version = {}, 0, 0, None

    async def __aenter__(self):
        self.running = self.tasks.spawn(self.run())
        await eventually(lambda: self.watches or (self.running.done() and self.running.result()), "the watch")
        return self

    async def __aexit__(self, *_):
        await self.tasks.close()

    async def run(self):
        while True:
            with contextlib.suppress(OSError, aiohttp.ClientError):
                await (self.watch() if self.version else self.list())
                continue
            await asyncio.sleep(0.05)

    def decode(self, item):
        return decode_item(item, self.encoding, self.kind, dict)

    async def list(self):
        body = (await self.api.get(f"{self.path}?resourceVersion=0", self.headers)).checked().body
        if self.encoding is Encoding.JSON:
            items, self.version = json.loads(body)["items"], json.loads(body)["metadata"]["resourceVersion"]
        else:
            listed = parse("List", open_envelope(body).raw)
            items, self.version = map(self.decode, listed.items), listed.metadata.resourceVersion.decode()
        self.held, self.lists = {each["metadata"]["name"]: each for each in items}, self.lists + 1

    async def watch(self):
        target = f"{self.path}?watch=1&resourceVersion={self.version}"
        async with await self.api.open("GET", target, headers=self.headers) as response:
            self.watches += 1
            async for frame in frames(response):
                if b"Expired" in frame:
                    self.version = None
                    return
                event_type, body = split_event(frame, self.encoding)
                found = self.decode(body if self.encoding is Encoding.JSON else open_envelope(body).raw)
                self.version = found["metadata"]["resourceVersion"]
                self.held.pop(found["metadata"]["name"], None)
                self.held |= {} if event_type == "DELETED" else {found["metadata"]["name"]: found}

    async def shows(self, wanted, of=sorted):
        try:
            await eventually(lambda: of(self.held) == wanted, f"the view {wanted}")
        except TimeoutError as error:
            error.add_note(str(self.held))
            raise


def endpoints(held):
    return "web" in held and "".join(each["addresses"][0][-1] for each in held["web"]["endpoints"] or ())


class Scene:
    """A Service with endpoint 1 on this node, 2 in its pool, 3 in another pool, and 4 on no node."""

    def __init__(self, cluster, site, namespace):
        self.cluster, self.site, self.admin = cluster, site, cluster.admin
        self.services, self.slices = f"/api/v1/namespaces/{namespace}/services", slices_in(namespace)
        self.nodes = [site.node_name(each) for each in "abc"]

    async def make(self):
        for name, pool in zip(self.nodes, ("near", "near", "far"), strict=True):
            await self.admin.write("POST", NODES, {"metadata": {"name": name}})
            await self.move(name, pool)
        self.service = await self.add_service("web")
        listed = [{"addresses": [f"10.0.0.{n}"], "nodeName": name} for n, name in enumerate([*self.nodes, None], 1)]
        metadata = {"name": "web", "labels": {"kubernetes.io/service-name": "web"}}
        await self.admin.write("POST", self.slices, {"metadata": metadata, "addressType": "IPv4", "endpoints": listed})

    async def allow(self, resource, group="", **more):
        rule = {"apiGroups": [group], "resources": [resource], "verbs": ["list", "watch"], **more}
        await grant(self.cluster, f"system:node:{self.nodes[0]}", rule)

    async def add_service(self, name, kind="ClusterIP", annotations=None):
        body = {"metadata": {"name": name, "annotations": annotations}, "spec": {"type": kind, "ports": [{"port": 80}]}}
        return await self.admin.write("POST", self.services, body)

    async def annotate(self, value, annotation=TOPOLOGY, name="web"):
        await self.admin.write("PATCH", f"{self.services}/{name}", {"metadata": {"annotations": {annotation: value}}})

    async def move(self, node, pool):
        labels = {POOL_LABEL: f"{self.site.pool}-{pool}"}
        await self.admin.write("PATCH", f"{NODES}/{node}", {"metadata": {"labels": labels}})


@pytest.fixture
async def scene(cluster, site, namespace):
    made = Scene(cluster, site, namespace)
    await made.make()
    yield made
    await cluster.admin.write("DELETE", made.services)
    for name in made.nodes:
        await cluster.admin.write("DELETE", f"{NODES}/{name}")


@pytest.fixture(params=["mirrored", "passed on"])
async def hub(request, scene, site, namespace):
    await scene.allow("nodes")
    await scene.allow("configmaps", resourceNames=["yurt-hub-cfg"])
    started = await site.add_hub(
        "a", "--namespace", namespace, *([NOT_MIRRORED] if request.param == "passed on" else [])
    )
    started.mirrored = request.param == "mirrored"
    return started


async def test_topology_follows_each_input_and_no_other_clients_bytes_change(cluster, scene, hub):
    async def all_show(wanted):
        for each in informers:
            await each.shows(wanted, endpoints)

    version = (await cluster.admin.read(scene.slices))["metadata"]["resourceVersion"]
    target = f"{scene.slices}?watch=1&resourceVersion={version}"
    async with (
        Informer(hub.api, scene.slices, "EndpointSlice", PROTOBUF) as kube_proxy,
        Informer(hub.api, scene.slices, "EndpointSlice", JSON, {"User-Agent": "CoreDNS/1.12"}) as dns,
        Watcher(hub.api, target, PROTOBUF) as other,
        Watcher(cluster.admin, target, PROTOBUF) as direct,
    ):
        informers = (kube_proxy, dns)
        await all_show("1234")
        await scene.annotate("openyurt.io/nodepool")
        await all_show("12")
        await scene.move(scene.nodes[2], "near")
        await all_show("123")
        await scene.move(scene.nodes[0], "alone")
        await all_show("1")
        # An emptied slice is still sent.
        change = {"endpoints": [{"addresses": ["10.0.0.2"], "nodeName": scene.nodes[1]}]}
        await cluster.admin.write("PATCH", f"{scene.slices}/web", change)
        await all_show("")
        assert not (await hub.api.get(f"{scene.slices}/web", KUBE_PROXY)).json["endpoints"]
        await scene.annotate(None)
        await all_show("2")
        await direct.wait_for(1)
        await other.wait_for(1)
        assert (other.digests, other.ended) == (direct.digests, False)
        if hub.mirrored:
            assert [(each.lists, each.watches) for each in informers] == [(1, 1), (1, 1)]
        else:
            assert max(each.lists for each in informers) <= 5  # at first, and for each change of an input


async def test_a_service_that_becomes_hidden_is_deleted_and_comes_back(scene, hub):
    near = f"{scene.site.pool}-near"
    await scene.add_service("cloud", "LoadBalancer", {DISCARD: "true"})
    await scene.add_service("port", "NodePort", {LISTEN: near})
    async with Informer(hub.api, scene.services, "Service", PROTOBUF) as kube_proxy:
        await kube_proxy.shows(["port", "web"])
        await scene.annotate(f"-{near},*", LISTEN, "port")
        await kube_proxy.shows(["web"])
        assert (await hub.api.get(f"{scene.services}/port", KUBE_PROXY)).status == 404
        await scene.move(scene.nodes[0], "far")
        await scene.annotate("false", DISCARD, "cloud")
        await kube_proxy.shows(["cloud", "port", "web"])
        await scene.move(scene.nodes[0], "near")
        await kube_proxy.shows(["cloud", "web"])
    assert names(await hub.api.get(scene.services)) == ["cloud", "port", "web"]


async def test_the_config_map_adds_components_and_turns_filters_off_under_open_watches(cluster, scene, hub, namespace):
    maps = f"/api/v1/namespaces/{namespace}/configmaps"
    await scene.annotate("kubernetes.io/hostname")
    async with Informer(hub.api, scene.slices, "EndpointSlice", JSON, {"User-Agent": "traefik/3"}) as ingress:
        await ingress.shows("1234", endpoints)
        data = {"filter_servicetopology": "other, Traefik/v1", "cache_agents": "*"}
        await cluster.admin.write("POST", maps, {"metadata": {"name": "yurt-hub-cfg"}, "data": data})
        await ingress.shows("1", endpoints)
        await cluster.admin.write(
            "PATCH", f"{maps}/yurt-hub-cfg", {"data": {"disabled_resource_filters": "servicetopology,typo"}}
        )
        await ingress.shows("1234", endpoints)
    assert "there is no filter 'typo'" in " ".join((await hub.status())["problems"])


async def test_the_view_outlasts_an_offline_reboot_and_a_change_made_while_the_hub_was_down_arrives(scene, hub):
    await scene.annotate("kubernetes.io/zone")
    async with Informer(hub.api, scene.slices, "EndpointSlice", PROTOBUF) as running:
        await running.shows("12", endpoints)
        await reboot_offline(hub)
        async with Informer(hub.api, scene.slices, "EndpointSlice", PROTOBUF) as started_offline:
            assert endpoints(started_offline.held) == "12"
        await hub.process.stop()
        await scene.annotate(None)
        await hub.link.restore()
        await hub.start()
        await running.shows("1234", endpoints)


async def test_a_passed_on_watch_gets_410_only_if_what_its_client_holds_is_out_of_date(cluster, scene, site, namespace):
    async def first_event(headers, version):
        async with Watcher(hub.api, f"{scene.slices}?watch=1&resourceVersion={version}", headers=headers) as watcher:
            await cluster.admin.write("PATCH", f"{scene.slices}/web", {"metadata": {"labels": {"at": version}}})
            await watcher.wait_for(1)
        return watcher.events[0]["type"]

    await scene.annotate("kubernetes.io/hostname")
    hub = await site.add_hub("a", NOT_MIRRORED)
    table = f"{TABLE},{JSON}"
    for listing, watching in ((table, table), (metadata_only(JSON), metadata_only(JSON, "PartialObjectMetadata"))):
        version = (await hub.api.get(scene.slices, KUBE_PROXY | {"Accept": listing})).json["metadata"][
            "resourceVersion"
        ]
        assert await first_event(KUBE_PROXY | {"Accept": watching}, version) == "MODIFIED"

    account = await make_account(cluster, namespace, "dns", READ_SLICES)
    again = await cluster.admin.write("POST", f"/api/v1/namespaces/{namespace}/serviceaccounts/dns/token", {"spec": {}})
    first, second = (
        KUBE_PROXY | {"Authorization": f"Bearer {each}"} for each in (account.token, again["status"]["token"])
    )
    async with Informer(hub.api, scene.slices, "EndpointSlice", headers=first) as replica:
        await scene.add_service("new")
        owner = {"apiVersion": "v1", "kind": "Service", "name": "new", "uid": "some"}
        made = small_slice("new", {"kubernetes.io/service-name": "new"}, ownerReferences=[owner])
        await cluster.admin.write("POST", scene.slices, made)
        await replica.shows(["new", "web"])
        assert replica.lists == 1
        async with Watcher(
            hub.api, f"{scene.slices}?watch=1&resourceVersion={replica.version}", headers=second
        ) as slow:
            await scene.annotate(None)
            await replica.shows("1234", endpoints)
            await slow.wait_until_ended()
        assert await first_event(second, replica.version) == "ERROR"


async def test_a_service_made_while_the_hub_was_down_is_filtered_while_its_own_link_is_silent(scene, site):
    _, hub = await site.start_pool("ab", "--heartbeat-interval-seconds=120")
    async with Informer(hub.api, scene.slices, "EndpointSlice"):
        pass
    await hub.process.stop()
    await scene.annotate("kubernetes.io/hostname")
    hub.link.stall()
    await hub.start()
    async with Informer(hub.api, scene.slices, "EndpointSlice") as kube_proxy:
        await kube_proxy.shows(str(scene.nodes.index(hub.name) + 1), endpoints)
        assert "has not answered yet" in " ".join((await hub.status())["problems"])


async def test_bookmarks_and_the_end_of_initial_events_pass(scene, site):
    await scene.annotate("kubernetes.io/hostname")
    hub = await site.add_hub("a")
    initial = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true"
    async with Watcher(hub.api, f"{scene.slices}?watch=1&{initial}", headers=KUBE_PROXY) as watcher:
        await watcher.wait_for(2)
    assert [each["type"] for each in watcher.events[:2]] == ["ADDED", "BOOKMARK"]
    assert endpoints({"web": watcher.events[0]["object"]}) == "1"


async def test_unknown_inputs_never_widen_a_view(cluster, scene, site):
    await scene.annotate("openyurt.io/nodepool")
    hub = await site.add_hub("a")  # it may not list the pool's nodes
    await hub.api.read(f"{scene.slices}?resourceVersion=0")
    await reboot_offline(hub)
    refused = await hub.api.get(f"{scene.slices}?resourceVersion=0", KUBE_PROXY)
    assert (refused.status, "filtered by the Services" in refused.json["message"]) == (503, True)
    await go_online(hub)
    async with Informer(hub.api, scene.slices, "EndpointSlice") as kube_proxy:
        assert endpoints(kube_proxy.held) == "1"
        assert "cannot learn the nodes of pool" in " ".join((await hub.status())["problems"])

        # A slice that comes before its Service.
        owner = {"apiVersion": "v1", "kind": "Service", "name": "web", "uid": scene.service["metadata"]["uid"]}
        await cluster.admin.write("PATCH", f"{scene.slices}/web", {"metadata": {"ownerReferences": [owner]}})
        await scene.annotate(None)
        await kube_proxy.shows("1234", endpoints)
        await cluster.admin.write("DELETE", f"{scene.services}/web")
        await kube_proxy.shows("1", endpoints)
        await scene.add_service("web")
        await kube_proxy.shows("1234", endpoints)


async def test_a_node_cannot_label_itself_into_a_pool_that_has_the_restricted_label(cluster, scene, site):
    await scene.allow("nodes")
    await scene.annotate("openyurt.io/nodepool")
    restricted = {"metadata": {"labels": {"node-restriction.kubernetes.io/nodepool": f"{site.pool}-near"}}}
    for name in scene.nodes[::2]:  # the one in between has only OpenYurt's label
        await cluster.admin.write("PATCH", f"{NODES}/{name}", restricted)
    hub = await site.add_hub("a")
    async with Informer(hub.api, scene.slices, "EndpointSlice") as kube_proxy:
        assert endpoints(kube_proxy.held) == "13"


async def test_under_openyurts_rbac_the_pool_is_what_its_node_pool_says(own_cluster, own_site):
    await (scene := Scene(own_cluster, own_site, "default")).make()
    pools = await define(own_cluster, "apps.openyurt.io", "nodepools", "NodePool", "v1alpha1")  # as OpenYurt 1.2 has it
    pool = {"apiVersion": "apps.openyurt.io/v1alpha1", "kind": "NodePool", "status": {"nodes": scene.nodes[::2]}}
    await own_cluster.admin.write("POST", pools, pool | {"metadata": {"name": f"{own_site.pool}-near"}})
    await scene.annotate("openyurt.io/nodepool")
    hub = await own_site.add_hub("a")
    async with Informer(hub.api, scene.slices, "EndpointSlice") as kube_proxy:
        assert endpoints(kube_proxy.held) == "13"


@pytest.mark.parametrize(
    ("flag", "services", "shown"),
    [
        ("--working-mode=cloud", ["cloud", "web"], "1"),
        ("--disabled-resource-filters=servicetopology", ["web"], "1234"),
        ("--enable-resource-filter=false", ["cloud", "web"], "1234"),
    ],
)
async def test_flags_turn_filters_off(scene, site, flag, services, shown):
    await scene.annotate("kubernetes.io/hostname")
    await scene.add_service("cloud", "LoadBalancer", {DISCARD: "true"})
    hub = await site.add_hub("a", flag)
    assert names(await hub.api.get(scene.services, KUBE_PROXY)) == services
    assert endpoints({"web": (await hub.api.get(f"{scene.slices}/web", KUBE_PROXY)).json}) == shown
