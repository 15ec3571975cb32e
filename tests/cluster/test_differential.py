"""The same generated writes and queries go to the apiserver and to a follower, and the answers must agree."""

import asyncio
import itertools
import os
import random
from contextlib import AsyncExitStack

import pytest

from kubewire.api.negotiation import Encoding
from kubewire.api.resources import ENDPOINT_SLICES, ENDPOINTS
from kubewire.codec import protobuf, schema
from kubewire.codec.decoding import decode_list, open_envelope, split_event
from kubewire.runtime.tasks import TaskOwner
from lab.api import JSON, PROTOBUF
from lab.cluster import start_cluster
from lab.gateway import start_gateway
from lab.many_sites import SpreadService, add_node
from lab.processes import eventually
from lab.watchers import Watcher
from tests.cluster.conftest import checked_site
from tests.support.accounts import EVERYTHING, grant, make_account
from tests.support.needs import etcd_binary, long_cases
from tests.support.objects import RESOURCES, SERVICES, Objects, path
from tests.support.queries import Queries, with_query
from tests.support.renewals import Renewer, until_through_gateway

SEEDS = range(int(os.environ.get("YURTHUB_TEST_SEEDS", "1")))
NAMES = ["a", "a-b", "ab", "b", "c", "d"]


class Pair:
    """An apiserver, and a follower that should be indistinguishable from it."""

    def __init__(self, cluster, site, follower, account, *, minor, new_etcd):
        self.cluster, self.follower, self.headers = cluster, follower, account.headers
        self.cloud, self.coordinator = cluster.client(None), site.coordinator_client()
        self.minor = minor
        self.streams_lists = new_etcd and (minor == 32 or minor >= 34)  # where WatchList is on by default

    async def from_mirror(self):
        return await self.follower.management.metric("yurthub_requests_total", answered_by="mirror")

    async def ask(self, api, target, accept):
        return await api.get(target, self.headers | {"Accept": accept})

    async def pages(self, api, list_path, parameters, accept):
        """Everything that a client learns from a list, except the version of "now", which it cannot predict."""
        seen = []
        while True:
            reply = await self.ask(api, with_query(list_path, parameters), accept)
            if reply.status != 200 or "watch" in parameters:
                return [*seen, (reply.status, reply.body)]
            if accept == JSON:
                body = reply.json
                metadata = body.pop("metadata")
            else:
                listing = decode_list(reply.body, Encoding.PROTOBUF)
                body = (listing.kind, listing.items)
                parsed = protobuf.parse("List", protobuf.parse("Envelope", reply.body[4:]).raw)
                metadata = protobuf.converter("ListMeta")(parsed.metadata)
            token, remaining = metadata.get("continue"), metadata.get("remainingItemCount")
            seen.append(
                (reply.headers["Content-Type"], reply.headers.getall("Warning", []), body, bool(token), remaining)
            )
            if not token:
                return seen
            parameters = {name: value for name, value in parameters.items() if not name.startswith("resourceVersion")}
            parameters["continue"] = token

    async def compare_list(self, list_path, parameters, accept):
        # The follower first: it must already show the write that it has just passed on.
        ours = await self.pages(self.follower.api, list_path, parameters, accept)
        assert ours == await self.pages(self.cloud, list_path, parameters, accept), with_query(list_path, parameters)

    async def compare_get(self, target, accept):
        ours, theirs = await self.ask(self.follower.api, target, accept), await self.ask(self.cloud, target, accept)
        read = (lambda reply: reply.json) if accept == JSON else (lambda reply: reply.body)
        assert (ours.status, read(ours)) == (theirs.status, read(theirs)), target

    async def write(self, method, target, body):
        """Made through the follower, after the apiserver has said in a dry run what it would answer."""
        expected = await self.cloud.call(method, f"{target}?dryRun=All", body, self.headers)
        reply = await self.follower.api.call(method, target, body, self.headers)
        assert (reply.status, reply.json.get("reason")) == (expected.status, expected.json.get("reason")), (
            method,
            target,
        )
        return reply


async def start_narrowed_pool(site):
    admin, names = site.cluster.admin, [site.node_name(each) for each in "ab"]
    for name in names:
        await add_node(admin, name, site.pool)
        await grant(
            site.cluster, f"system:node:{name}", {"apiGroups": [""], "resources": ["nodes"], "verbs": ["list", "watch"]}
        )
    await SpreadService(admin, await site.cluster.create_namespace("spread"), "web", [*names, "far"]).create()
    hubs = await site.start_pool("ab", *(await (await start_gateway(site)).add_route()).flags)
    for resource in (ENDPOINT_SLICES, ENDPOINTS):
        (await hubs[1].api.get(resource.path, {"User-Agent": "kube-proxy/v1"})).checked()
        await hubs[1].reads_from(str(resource), "coordinator", narrowed=True)
    site.on_close((kubelets := TaskOwner()).close)
    for hub in hubs:
        await until_through_gateway(hub, kubelet := await Renewer(hub.api, hub.name).create())
        kubelets.spawn(keep_renewing(kubelet))
    return hubs


async def keep_renewing(kubelet):
    while True:
        await kubelet.renew()
        await asyncio.sleep(2)


@pytest.fixture(scope="module", params=[*long_cases("etcd-3.4", "gateway"), "etcd-3.5"])
async def pair(request, tmp_path_factory):
    """With the gateway, hubs have their defaults, and go from narrowed mirrors to whole ones at the first list."""
    with_gateway = request.param == "gateway"
    etcd = etcd_binary("etcd-3.5" if with_gateway else request.param)
    async with (
        start_cluster(tmp_path_factory.mktemp("differential"), etcd=etcd) as cluster,
        checked_site(cluster, defaults=with_gateway) as site,
    ):
        _, follower = await (start_narrowed_pool(site) if with_gateway else site.start_pool("ab"))
        account = await make_account(cluster, "default", "admin", EVERYTHING)
        minor = int((await cluster.admin.read("/version"))["minor"].rstrip("+"))
        made = Pair(cluster, site, follower, account, minor=minor, new_etcd=etcd is not None)
        for prefix, plural in RESOURCES:
            (await made.ask(follower.api, path((prefix, plural)), JSON)).checked()
            await follower.reads_from(f"{prefix.removeprefix('/apis/').removeprefix('/api')}/{plural}", "coordinator")
        yield made


class Scenario:
    def __init__(self, pair, resource, seed):
        self.pair, self.resource, self.rng = pair, resource, random.Random(f"{resource}{seed}")
        # "x-y/a" sorts before "x/a", which paging has to get right.
        stem = f"{resource[1]}{seed}"
        self.namespaces = [stem, f"{stem}-y"]
        self.objects = Objects(self.rng)
        self.queries = Queries(self.rng, NAMES, self.namespaces, by_service_spec=pair.minor > 30)
        self.versions = []
        self.latest = None
        """The resource's last event, unless that was a deletion, whose version the writer is not told."""

    async def begin(self):
        for namespace in self.namespaces:
            await self.pair.cluster.create_namespace(namespace)
        await self.create(self.namespaces[0], "first")

    async def create(self, namespace, name):
        return await self.write("POST", path(self.resource, namespace), self.objects.make(self.resource, name))

    async def write(self, method, target, body=None):
        reply = await self.pair.write(method, target, body)
        if reply.status < 300:
            metadata = reply.json["metadata"]
            if method == "DELETE" or "deletionTimestamp" in metadata:
                self.latest = None
            elif (version := int(metadata["resourceVersion"])) > max(self.versions, default=0):
                self.versions.append(version)
                self.latest = version
        return reply

    async def random_write(self):
        namespace, name = self.rng.choice(self.namespaces), self.rng.choice(NAMES)
        target, roll = path(self.resource, namespace, name), self.rng.random()
        if roll < 0.35:
            await self.create(namespace, name)
        elif roll < 0.6:
            labels = dict.fromkeys(self.objects.labels()) | self.objects.labels()
            await self.write("PATCH", target, {"metadata": {"labels": labels, "finalizers": None}})
        elif roll < 0.7 and self.resource == SERVICES:
            await self.write("PATCH", f"{target}/status", self.objects.service_status())
        elif roll < 0.8:
            body = self.objects.make(self.resource, name)
            if self.resource == SERVICES:
                # Some changes of a Service's type make the apiserver panic.
                body["spec"] = (await self.pair.ask(self.pair.cloud, target, JSON)).json.get("spec", body["spec"])
            await self.write("PUT", target, body)
        elif roll < 0.93:
            await self.write("DELETE", target)
        else:
            invalid = {"metadata": {"name": name, "labels": {"not a key": ""}}}
            await self.write("POST", path(self.resource, namespace), self.objects.make(self.resource, name) | invalid)

    def scope(self):
        return path(self.resource, self.rng.choice([None, None, *self.namespaces, "nowhere"]))

    def accept(self):
        return self.rng.choice([JSON, PROTOBUF])

    async def random_reads(self):
        await self.pair.compare_list(
            self.scope(), self.queries.valid_list(self.resource, self.versions, self.latest), self.accept()
        )
        target = path(self.resource, self.rng.choice([*self.namespaces * 4, None]), self.rng.choice(NAMES))
        await self.pair.compare_get(target, self.accept())

    async def doubtful_read(self):
        scope, parameters = self.scope(), self.queries.doubtful(self.resource)
        await self.pair.compare_list(scope, parameters, self.accept())
        # The hub hands these to the cloud. The coordinator has only our own checks, so it shows whether they agree.
        if self.pair.minor < 34:
            return  # they are those of 1.34; an older apiserver answers some mistakes with a 500
        target = with_query(scope, parameters)
        ours, theirs = await self.pair.coordinator.get(target), await self.pair.ask(self.pair.cloud, target, JSON)
        assert (ours.status, ours.json.get("reason")) == (theirs.status, theirs.json.get("reason")), target

    async def watch_both(self, stack, parameters, scope=None, accept=None):
        target, accept = with_query(scope or self.scope(), {"watch": "1"} | parameters), accept or self.accept()
        apis = (self.pair.follower.api, self.pair.cloud)
        return [await stack.enter_async_context(Watcher(api, target, accept, self.pair.headers)) for api in apis]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("resource", RESOURCES, ids=lambda resource: resource[1])
async def test_a_follower_gives_the_apiservers_statuses_items_and_events(pair, resource, seed):
    scenario = Scenario(pair, resource, seed)
    await scenario.begin()
    before = await pair.from_mirror()
    async with AsyncExitStack() as stack:
        start = {"resourceVersion": scenario.versions[0]}
        live = [await scenario.watch_both(stack, start, path(resource), accept) for accept in (JSON, PROTOBUF)]
        for _ in range(80):
            await scenario.random_write()
            await scenario.random_reads()
            await scenario.doubtful_read()
        await scenario.create(scenario.namespaces[0], "last")
        await eventually(lambda: b"last" in repr(live[0][1].events[-1:]).encode(), "the last event")
        for ours, theirs in live:
            await ours.wait_for(len(live[0][1].events))
            await theirs.wait_for(len(live[0][1].events))
            assert ours.events == theirs.events
        assert len(live[0][0].events) > 15

        # These end by themselves, so an event too many shows as well as one too few.
        replays = []
        for _ in range(25):
            start = {"resourceVersion": scenario.rng.choice(scenario.versions), "timeoutSeconds": 2}
            replays.append(await scenario.watch_both(stack, start | scenario.queries.selectors(resource)))
        snapshots = []
        for start in snapshot_starts(scenario.versions[-1], pair.streams_lists):
            snapshots.append(await scenario.watch_both(stack, start | scenario.queries.selectors(resource)))
        await asyncio.gather(*(watcher.wait_until_ended() for both in replays + snapshots for watcher in both))
        for ours, theirs in replays:
            assert ours.events == theirs.events, ours.response.url
            assert ours.response.headers["Content-Type"] == theirs.response.headers["Content-Type"]
        for ours, theirs in snapshots:
            assert sorted(ours.digests) == sorted(theirs.digests), ours.response.url
    assert await pair.from_mirror() - before > 120, "too few answers came from the mirror for this to test it"


def snapshot_starts(version, streams_lists):
    starts = [{"resourceVersion": "0"}] * 3
    if streams_lists:
        match = {"resourceVersionMatch": "NotOlderThan"}
        starts += [{}, match | {"sendInitialEvents": "false"}]
        starts += [
            match | {"sendInitialEvents": "true"} | at
            for at in ({}, {"resourceVersion": 0}, {"resourceVersion": version})
        ]
    return [start | {"timeoutSeconds": 2} for start in starts]


@pytest.mark.parametrize("accept", [JSON, PROTOBUF])
@pytest.mark.parametrize("resource", RESOURCES, ids=lambda resource: resource[1])
async def test_the_end_of_initial_events_is_marked_as_the_apiserver_marks_it(pair, resource, accept):
    parameters = {"sendInitialEvents": "true", "resourceVersionMatch": "NotOlderThan", "allowWatchBookmarks": "true"}
    if not pair.streams_lists:
        # There the apiserver fails such a watch; the mirror still serves it.
        target = with_query(path(resource, "nowhere"), parameters | {"watch": 1, "resourceVersion": 0})
        async with Watcher(pair.follower.api, target, accept) as ours:
            await ours.wait_for(1)
        assert "k8s.io/initial-events-end" in repr(ours.events[0])
        return
    scenario = Scenario(pair, resource, f"-end-{len(accept)}")
    await scenario.begin()
    namespace, rounds = scenario.namespaces[0], itertools.count()

    async def both_just_after_a_write():
        """Any other write in the cluster can move the apiserver's bookmark on, so that round cannot be compared."""
        change = {"metadata": {"annotations": {"round": str(next(rounds))}}}
        (await scenario.write("PATCH", path(resource, namespace, "first"), change)).checked()
        async with AsyncExitStack() as stack:
            both = await scenario.watch_both(stack, parameters, path(resource, namespace), accept)
            await asyncio.gather(*(each.wait_for(2) for each in both))
        versions = [bookmark_version(each.events[1]) for each in both]
        assert min(versions) >= scenario.latest
        return both if versions[0] == versions[1] else None

    ours, theirs = await eventually(both_just_after_a_write, "two bookmarks of the same version")
    assert ours.events[:2] == theirs.events[:2]


def bookmark_version(event):
    if isinstance(event, dict):
        return int(event["object"]["metadata"]["resourceVersion"])
    body = split_event(event, Encoding.PROTOBUF)[1]
    return int(protobuf.parse("AnyObject", open_envelope(body).raw).metadata.resourceVersion)


async def test_a_list_begun_at_one_goes_on_at_the_other(pair):
    scenario = Scenario(pair, RESOURCES[2], "-paged")
    await scenario.begin()
    for name in NAMES:
        await scenario.create(scenario.namespaces[0], name)
    for scope in (path(scenario.resource), path(scenario.resource, scenario.namespaces[0])):
        exact = f"{scope}?limit=2&resourceVersion={scenario.versions[-1]}"
        first = [(await pair.ask(api, exact, JSON)).json for api in (pair.follower.api, pair.cloud)]
        await scenario.write("DELETE", path(scenario.resource, scenario.namespaces[0], NAMES[3]))
        before = await pair.from_mirror()
        rest = [
            (await pair.ask(api, f"{scope}?continue={page['metadata']['continue']}", JSON)).checked().json
            for api in (pair.follower.api, pair.cloud)
            for page in first
        ]
        assert rest[0]["items"]
        assert all(each == rest[0] for each in rest)
        assert await pair.from_mirror() == before + 2


async def test_pages_of_a_namespace_chosen_by_selector_repeat_nothing(pair):
    scenario = Scenario(pair, RESOURCES[2], "-selected")
    await scenario.begin()
    for name in NAMES:
        await scenario.create(scenario.namespaces[0], name)
    parameters = {"fieldSelector": f"metadata.namespace={scenario.namespaces[0]}", "limit": 2}
    ours, theirs = [
        [
            item["metadata"]["name"]
            for page in await pair.pages(api, path(scenario.resource), parameters, JSON)
            for item in page[2]["items"]
        ]
        for api in (pair.follower.api, pair.cloud)
    ]
    assert ours == [*NAMES, "first"]
    assert theirs == ours[:2] + ours, "the apiserver no longer repeats its first page: see Queries.valid_list"


async def test_a_mirror_selects_services_by_type_even_where_the_apiserver_cannot(pair):
    target = with_query(path(SERVICES, "default"), {"fieldSelector": "spec.type=ClusterIP"})
    ours, theirs = [await pair.ask(api, target, JSON) for api in (pair.follower.api, pair.cloud)]
    assert [each["metadata"]["name"] for each in ours.json["items"]] == ["kubernetes"]
    assert theirs.status == (200 if pair.minor > 30 else 400)


async def test_selectors_are_accepted_and_refused_as_the_apiserver_does(pair):
    queries = Queries(random.Random(0), NAMES, [])
    verdicts = set()
    for _ in range(1500):
        kind = queries.rng.choice(["labelSelector"] * 3 + ["fieldSelector"])
        selector = (
            queries.rng.choice(["app", "n ", ""] if kind == "labelSelector" else ["metadata.name"]) + queries.scraps()
        )
        target = with_query(path(SERVICES, "nowhere"), {kind: selector, "resourceVersion": 0})
        ours, theirs = await pair.coordinator.get(target), await pair.ask(pair.cloud, target, JSON)
        assert ours.status == theirs.status, (kind, selector)
        verdicts.add((kind, ours.status))
    assert len(verdicts) == 4


async def test_the_schema_has_every_field_that_the_apiserver_publishes(pair):
    published = {}
    for group in ("api/v1", "apis/discovery.k8s.io/v1"):
        published |= (await pair.cluster.admin.read(f"/openapi/v3/{group}"))["components"]["schemas"]

    def compare(message, name):
        ours = {
            line.split()[1].rstrip("?!"): line.split()[2].lstrip("[]") for line in schema.MESSAGES[message].split(",")
        }
        theirs = dict(published[name]["properties"])
        if "x-kubernetes-group-version-kind" in published[name]:
            del theirs["kind"], theirs["apiVersion"]
        assert ours.keys() == theirs.keys() or (pair.minor < 34 and ours.keys() > theirs.keys()), message
        for field, described in theirs.items():
            inner = described.get("items", described)
            reference = inner.get("allOf", [inner])[0].get("$ref", "").rpartition("/")[2]
            if "properties" in published.get(reference, {}):
                compare(ours[field], reference)

    compare("Service", "io.k8s.api.core.v1.Service")
    compare("Endpoints", "io.k8s.api.core.v1.Endpoints")
    compare("EndpointSlice", "io.k8s.api.discovery.v1.EndpointSlice")
