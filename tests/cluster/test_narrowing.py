"""The gateway keeps other pools' endpoints back, and no client can tell."""

import asyncio
import contextlib
import math
import random
from functools import partial

import pytest

from kubewire.runtime.tasks import TaskOwner
from lab.api import PROTOBUF
from lab.gateway import start_gateway
from lab.many_sites import NODES, POOL_TOPOLOGY, SpreadService
from lab.processes import eventually
from lab.released import has_release, unpack_release
from lab.rollout import SLICES, SLICES_PATH, slices_in
from poolapi.contract import POOL_LABEL
from tests.cluster.conftest import checked_site
from tests.robustness.history import Client, Conditions, History
from tests.robustness.narrowed import faults, shown
from tests.robustness.promises import violations
from tests.robustness.recorders import inform, list_once, listed, poll, record_truth
from tests.support.accounts import grant
from tests.support.audience import QUICK, lists_on_the_link
from tests.support.needs import need
from tests.support.offline import go_online

KUBE_PROXY = {"User-Agent": "kube-proxy/v1.34.3"}
LIST_NODES = {"apiGroups": [""], "resources": ["nodes"], "verbs": ["list", "watch"]}
ALWAYS = ((-math.inf, math.inf),)


class Shop:
    """A pool of three nodes, and a Service whose pods are also on 150 nodes elsewhere."""

    def __init__(self, site, namespace):
        self.site, self.admin, self.namespace = site, site.cluster.admin, namespace
        self.nodes = [site.node_name(each) for each in "abc"]
        self.elsewhere = [f"{site.pool}-far-{each}" for each in range(150)]
        self.service = SpreadService(self.admin, namespace, "web", [*self.nodes, *self.elsewhere])
        self.tasks = TaskOwner()

    async def create(self):
        for name in self.nodes:
            await self.join(name)
            await grant(self.site.cluster, f"system:node:{name}", LIST_NODES)
        await self.service.create()

    async def join(self, node):
        await self.admin.write("POST", NODES, {"metadata": {"name": node, "labels": {POOL_LABEL: self.site.pool}}})

    def kube_proxy(self, hub, **settings):
        client = Client(f"{hub.name} kube-proxy")
        self.tasks.spawn(inform(hub.api, SLICES_PATH, client, headers=KUBE_PROXY, form=shown, **settings))
        return client

    async def truth(self, nodes):
        items = (await self.admin.read(SLICES_PATH))["items"]
        return {
            each["metadata"]["name"]: shown(each, nodes if each["metadata"]["namespace"] == self.namespace else None)
            for each in items
        }

    async def all_see(self, clients, nodes):
        truth = await self.truth(nodes)
        await eventually(lambda: all(each.cache() == truth for each in clients), f"the endpoints of {nodes}")

    async def changes_elsewhere(self, count):
        for node in self.elsewhere[:count]:
            await self.service.replace_pod(node)

    async def change_here(self, clients):
        await self.service.replace_pod(self.nodes[0])
        await self.all_see(clients, self.nodes)


@contextlib.asynccontextmanager
async def open_shop(site, namespace):
    shop = Shop(site, namespace)
    await shop.create()
    try:
        yield shop
    finally:
        await shop.tasks.close()
        await shop.admin.write("DELETE", f"/api/v1/namespaces/{namespace}/services")
        await shop.admin.write("DELETE", f"{NODES}?labelSelector={POOL_LABEL}={site.pool}")


@pytest.fixture
async def shop(default_site, namespace):
    async with open_shop(default_site, namespace) as made:
        yield made


async def narrowed_pool(shop, *flags, names="ab"):
    gateway = await start_gateway(shop.site)
    route = await gateway.add_route()
    leader, *followers = hubs = await shop.site.start_pool(names, *route.flags, *flags)
    clients = [shop.kube_proxy(hub) for hub in hubs]
    await all_read(leader, followers, narrowed=True)
    await shop.all_see(clients, shop.nodes)
    return gateway, route.link, hubs, clients


async def all_read(leader, followers, source="gateway", *, narrowed):
    await leader.reads_from(SLICES, source, narrowed=narrowed)
    for hub in followers:
        await hub.reads_from(SLICES, "coordinator", narrowed=narrowed)


async def whole(api):
    reply = await api.get(f"{SLICES_PATH}?resourceVersion=0")
    return reply.json["items"] if reply.status == 200 else reply.status


async def test_a_change_elsewhere_costs_nothing_and_every_reader_gets_its_truth(shop):
    _, _, (leader, follower), clients = await narrowed_pool(shop)

    async def on_link():
        return (await leader.status())["traffic"][SLICES]["linkBytes"]

    before = await on_link()
    await shop.changes_elsewhere(40)
    await shop.change_here(clients)
    assert await on_link() - before < 500, "one change of its own, and perhaps a bookmark"

    # A consistent read has to know of the changes that were kept back, on a follower too.
    version = await shop.service.replace_pod(shop.elsewhere[0])
    reply = await follower.api.get(SLICES_PATH, KUBE_PROXY)
    assert listed(reply.json, shown).items == await shop.truth(shop.nodes)
    assert int(reply.json["metadata"]["resourceVersion"]) >= version
    assert lists_on_the_link(shop.site) == 0

    for namespace, asked in (("default", 1), (shop.namespace, 2)):
        target = f"{slices_in(namespace)}?resourceVersion=0"
        assert (await follower.api.read(target))["items"] == (await shop.admin.read(target))["items"]
        assert lists_on_the_link(shop.site) == asked
    assert await whole(follower.api) == await whole(shop.admin)
    await all_read(leader, [follower], narrowed=False)
    await shop.change_here(clients)
    assert [(await each.status())["problems"] for each in (leader, follower)] == [[], []]


@pytest.mark.long
async def test_the_pool_narrows_again_when_its_unfiltered_reader_has_gone(shop):
    _, _, (leader, follower), clients = await narrowed_pool(shop, "--mirror-idle-timeout=12s")
    await shop.changes_elsewhere(3)
    assert await whole(shop.site.coordinator_client()) == await whole(shop.admin), "a direct client of the coordinator"
    await all_read(leader, [follower], narrowed=False)
    await shop.site.coordinator.kill()  # which would remember that client for an hour
    (shop.site.folder / "coordinator" / "store.db").unlink()
    await shop.site.coordinator.start()
    leader = await shop.site.leader()
    await all_read(leader, [each for each in shop.site.hubs if each is not leader], narrowed=True)
    await shop.change_here(clients)
    assert lists_on_the_link(shop.site) == 0


@pytest.mark.long
async def test_a_change_of_topology_or_of_the_pool_reaches_open_watches(shop):
    _, _, (leader, follower), clients = await narrowed_pool(shop)
    other = SpreadService(shop.admin, "default", f"{shop.namespace}-other", [])
    newcomer = shop.elsewhere[0]
    for with_another in (False, True):
        if with_another:  # the mirror then stays narrowed, under another rule
            await other.create()
        await shop.changes_elsewhere(3)
        await shop.service.set_topology(None)
        await shop.all_see(clients, None)
        await all_read(leader, [follower], narrowed=with_another)
        await shop.changes_elsewhere(1)
        await shop.all_see(clients, None)
        await shop.service.set_topology("kubernetes.io/zone")
        await shop.all_see(clients, shop.nodes)
        await all_read(leader, [follower], narrowed=True)

    await shop.changes_elsewhere(1)
    await shop.join(newcomer)
    await shop.all_see(clients, [*shop.nodes, newcomer])
    await shop.changes_elsewhere(1)
    await shop.all_see(clients, [*shop.nodes, newcomer])
    await shop.admin.write("DELETE", f"{NODES}/{newcomer}")
    await shop.all_see(clients, shop.nodes)

    await shop.service.set_topology("kubernetes.io/hostname")
    for hub, client in zip((leader, follower), clients, strict=True):
        await shop.service.replace_pod(hub.name)
        await shop.all_see([client], [hub.name])
    await shop.service.set_topology(POOL_TOPOLOGY)
    await shop.all_see(clients, shop.nodes)
    await all_read(leader, [follower], narrowed=True)
    await shop.admin.write("DELETE", f"/api/v1/namespaces/default/services/{other.name}")
    assert lists_on_the_link(shop.site) == 0
    assert len((await shop.site.coordinator_client().read("/pool/v1/status"))["resources"]) == 3, "and no old narrowing"


@pytest.mark.long
async def test_watches_stay_open_without_the_gateway_and_under_a_new_leader(shop):
    gateway, _, (leader, *followers), clients = await narrowed_pool(shop, *QUICK, names="abc")
    lists = [len(each.runs()) for each in clients]
    await shop.changes_elsewhere(5)
    await gateway.process.kill()
    await shop.change_here(clients)
    await all_read(leader, followers, "cloud", narrowed=True)
    await shop.changes_elsewhere(5)
    await gateway.process.start()
    await all_read(leader, followers, narrowed=True)
    await shop.changes_elsewhere(5)
    await shop.change_here(clients)
    await leader.process.kill()
    await shop.change_here(clients[1:])
    await (await shop.site.leader()).reads_from(SLICES, "gateway", narrowed=True)
    assert ([len(each.runs()) for each in clients], lists_on_the_link(shop.site)) == (lists, 0)
    assert not [hub for hub in shop.site.hubs if "restored" in hub.process.log()]


@pytest.mark.long
async def test_offline_a_narrowed_mirror_answers_only_those_with_the_filter(shop):
    hub, link = await (await start_gateway(shop.site)).add_hub("a")
    client = shop.kube_proxy(hub)
    await hub.reads_from(SLICES, "gateway", narrowed=True)
    await shop.change_here([client])
    await hub.cache_saved()
    await hub.process.kill()
    for each in (link, hub.link):
        await each.cut()
    await hub.start()
    assert await list_once(hub.api, SLICES_PATH, rebooted := Client(""), KUBE_PROXY, consistent=True, form=shown)
    assert (rebooted.cache(), rebooted.reads[0].warned) == (await shop.truth(shop.nodes), True)
    assert await whole(hub.api) == 503
    assert (await hub.api.get(slices_in(shop.namespace))).status == 503
    assert (await hub.api.get(f"{slices_in(shop.namespace)}/web-0")).status == 503

    await shop.service.set_topology(None)
    await link.restore()
    await go_online(hub)
    await shop.all_see([client], None)


@pytest.mark.long
async def test_a_component_that_loses_its_filter_is_shown_everything(shop):
    rule = LIST_NODES | {"resources": ["configmaps"], "resourceNames": ["yurt-hub-cfg"]}
    await grant(shop.site.cluster, f"system:node:{shop.nodes[0]}", rule)
    maps = f"/api/v1/namespaces/{shop.namespace}/configmaps"
    await shop.admin.write("POST", maps, {"metadata": {"name": "yurt-hub-cfg"}, "data": {"servicetopology": "traefik"}})
    hub, _ = await (await start_gateway(shop.site)).add_hub("a", "--namespace", shop.namespace)
    client, headers = Client("traefik"), {"User-Agent": "traefik/3"}
    shop.tasks.spawn(inform(hub.api, SLICES_PATH, client, headers=headers, form=shown))
    await hub.reads_from(SLICES, "gateway", narrowed=True)
    await shop.all_see([client], shop.nodes)
    await shop.admin.write("PATCH", f"{maps}/yurt-hub-cfg", {"data": None})
    await shop.all_see([client], None)


@pytest.mark.long
async def test_a_restore_reaches_the_readers_of_a_narrowed_mirror(own_cluster):
    namespace = await own_cluster.create_namespace("shop")
    async with checked_site(own_cluster, defaults=True) as site, open_shop(site, namespace) as shop:
        *_, clients = await narrowed_pool(shop)
        snapshot = await own_cluster.etcd.snapshot()
        await shop.change_here(clients)
        await shop.changes_elsewhere(5)
        await own_cluster.restore(snapshot)
        await shop.all_see(clients, shop.nodes)
        await shop.change_here(clients)


@pytest.mark.long
@pytest.mark.timeout(600)
async def test_no_promise_is_broken_by_random_faults(shop):
    chance, site, tasks = random.Random(1), shop.site, shop.tasks
    gateway, link, hubs, _ = await narrowed_pool(shop, *QUICK, "--mirror-idle-timeout=12s", names="abc")
    first = await shop.admin.read(SLICES_PATH)

    def as_filtered(item):
        return shown(item, shop.nodes if item["metadata"]["namespace"] == shop.namespace else None)

    exact, filtered = History(listed(first)), History(listed(first, as_filtered))
    tasks.spawn(record_truth(shop.admin, SLICES_PATH, exact))
    tasks.spawn(record_truth(shop.admin, SLICES_PATH, filtered, as_filtered))
    for hub in hubs:
        poller = Client(f"{hub.name} poller", keeps_up=False)
        tasks.spawn(poll(hub.api, SLICES_PATH, poller, lambda: 1, headers=KUBE_PROXY, form=shown))
        filtered.clients += [shop.kube_proxy(hub), shop.kube_proxy(hub, timeout=1), poller]

    async def updates(count):
        for _ in range(count):
            await asyncio.gather(
                shop.service.replace_pod(chance.choice(shop.nodes + shop.elsewhere[:9])), asyncio.sleep(0.1)
            )

    async def read_unfiltered():
        exact.clients.append(Client("unfiltered", keeps_up=False, conditions=Conditions(ALWAYS, ALWAYS, ALWAYS)))
        await list_once(hubs[2].api, SLICES_PATH, exact.clients[-1], {}, consistent=True)

    processes = [gateway.process, gateway.process, site.coordinator, *(hub.process for hub in hubs)]
    strikes = [(each.kill, each.start) for each in processes]
    strikes += [(link.cut, link.restore), (read_unfiltered, partial(updates, 150))]
    await (another := SpreadService(shop.admin, shop.namespace, "another", [])).create(None)
    strikes += [(partial(another.set_topology, POOL_TOPOLOGY), partial(another.set_topology, None))] * 2
    for strike, undo in chance.sample(strikes, len(strikes)):
        await asyncio.gather(strike(), updates(chance.choice([10, 50])))
        await asyncio.gather(undo(), updates(30))
    leader = await site.leader()
    await all_read(leader, [each for each in hubs if each is not leader], narrowed=True)
    await shop.change_here([each for each in filtered.clients if each.keeps_up])
    await tasks.close()
    assert [fault for client in filtered.clients for fault in faults(filtered, client)] == []
    assert violations(exact) == []
    assert exact.clients[0].reads
    assert len(filtered.truth) > 300


@pytest.mark.long
async def test_endpoints_objects_are_narrowed_like_slices(shop):
    hub, _ = await (await start_gateway(shop.site)).add_hub("a")
    endpoints = f"/api/v1/namespaces/{shop.namespace}/endpoints"

    def web(*addresses):
        placed = [{"ip": f"10.0.0.{number}", "nodeName": node} for number, node in addresses]
        return {"metadata": {"name": "web"}, "subsets": [{"addresses": placed, "ports": [{"port": 80}]}]}

    async def addresses():
        target = "/api/v1/endpoints?fieldSelector=metadata.namespace!%3Ddefault"
        items = (await hub.api.get(target, KUBE_PROXY)).checked().json["items"]
        mine = [each for each in items if each["metadata"]["namespace"] == shop.namespace]
        return [each["ip"] for item in mine for subset in item.get("subsets", ()) for each in subset["addresses"]]

    await shop.admin.write("POST", endpoints, web((1, hub.name), (2, shop.elsewhere[0])))
    assert await addresses() == ["10.0.0.1"]
    await hub.reads_from("/v1/endpoints", "gateway", narrowed=True)
    for here, there in ((1, 3), (4, 3)):
        await shop.admin.write("PUT", f"{endpoints}/web", web((here, hub.name), (there, shop.elsewhere[0])))
        assert await addresses() == [f"10.0.0.{here}"]
    assert (await hub.api.get("/api/v1/endpoints", KUBE_PROXY | {"Accept": PROTOBUF})).status == 200
    assert hub.cloud_requests("list", "endpoints") == []


@pytest.mark.long
@pytest.mark.parametrize("older", ["leader", "follower", "coordinator", "gateway"])
async def test_with_a_part_of_the_last_release_the_pool_shares_the_whole(shop, tmp_path, older):
    need(await has_release(), "the repository's history")
    site, own, released = shop.site, shop.site.bin, await unpack_release(tmp_path / "released")
    await site.issue_certificates("a", "b")
    site.bin = released if older == "coordinator" else own
    site.coordinator = site.make_coordinator(site.coordinator_port, "--data-dir", site.folder / "coordinator")
    site.bin = released if older == "gateway" else own
    route = await (await start_gateway(site)).add_route()
    site.bin = own
    await site.start_coordinator()
    hubs = []
    for name, role in zip("ab", ("leader", "follower"), strict=True):
        program = [released / "yurthub"] if role == older else ()
        hubs.append(await site.add_hub(name, *route.flags, pooled=True, program=program))
        assert await site.leader() is hubs[0]
    clients = [shop.kube_proxy(hub) for hub in hubs]
    await all_read(hubs[0], hubs[1:], narrowed=False)
    await shop.changes_elsewhere(3)
    await shop.change_here(clients)

    async def has_the_truth(hub):
        nodes = (await hub.api.read(f"{NODES}?resourceVersion=0"))["items"]
        return await whole(hub.api) == await whole(shop.admin) and nodes == (await shop.admin.read(NODES))["items"]

    for hub in hubs:
        await eventually(partial(has_the_truth, hub), "the whole truth")
        await shop.admin.write("PATCH", f"{NODES}/{hub.name}", {"metadata": {"labels": {"changed": "yes"}}})
        await eventually(partial(has_the_truth, hub), "a change of a Node")
        await hub.becomes_healthy()


@pytest.mark.long
async def test_a_consistent_list_is_whole_as_soon_as_the_last_topology_has_gone(shop):
    hub, _ = await (await start_gateway(shop.site)).add_hub("a")
    client = shop.kube_proxy(hub)
    await hub.reads_from(SLICES, "gateway", narrowed=True)
    await shop.change_here([client])
    hub.link.round_trip = 0.6
    await shop.service.set_topology(None)

    async def has_learnt():
        return not (await hub.status())["resources"][SLICES]["narrowed"]

    await eventually(has_learnt, "the whole mirror to start")
    items = (await hub.api.get(slices_in(shop.namespace), KUBE_PROXY)).json["items"]
    assert sum(len(each["endpoints"] or ()) for each in items) == len(shop.nodes + shop.elsewhere)


@pytest.mark.long
async def test_without_the_gateway_changes_of_topology_cost_one_list_in_all(shop):
    gateway, _, (leader, follower), clients = await narrowed_pool(shop)
    await gateway.process.kill()
    await all_read(leader, [follower], "cloud", narrowed=True)
    for number in range(3):
        await SpreadService(shop.admin, shop.namespace, f"new-{number}", []).create()
        await all_read(leader, [follower], "cloud", narrowed=False)
        await shop.change_here(clients)
    assert lists_on_the_link(shop.site) == 1
    await gateway.process.start()
    await all_read(leader, [follower], narrowed=True)
    await shop.change_here(clients)


@pytest.mark.long
async def test_a_hub_that_loses_the_coordinator_goes_on_with_the_pools_whole_mirror(shop):
    gateway, _, (leader, follower), clients = await narrowed_pool(shop, *QUICK)
    shop.tasks.spawn(inform(leader.api, SLICES_PATH, Client("unfiltered")))
    await all_read(leader, [follower], narrowed=False)
    await gateway.process.kill()
    await leader.reads_from(SLICES, "cloud")
    await shop.site.coordinator.kill()
    await follower.reads_from(SLICES, "cloud", narrowed=False)
    await shop.change_here(clients)
    assert lists_on_the_link(shop.site) == 0
