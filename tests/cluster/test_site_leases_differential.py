"""The same requests go to the apiserver and, in turn, to two hubs that keep the Leases in their site.

Replies and watch events must agree, apart from the values of versions, uids and times. Versions and uids are compared
by their order of appearance, so a write that changes nothing must keep its version on both sides.
"""

import itertools
import json
import os
import random
import re
from contextlib import AsyncExitStack

import pytest
import yaml

from kubewire.codec import protobuf
from kubewire.codec.decoding import open_envelope
from lab.api import JSON, PROTOBUF
from lab.cluster import start_cluster
from lab.processes import eventually
from lab.watchers import Watcher
from tests.cluster.conftest import checked_site
from tests.support.accounts import EVERYTHING, make_account
from tests.support.lease_requests import (
    APPLY,
    JSON_PATCH,
    MERGE,
    OWNERS,
    STRATEGIC,
    YAML,
    Ask,
    applied,
    encoded,
    random_ask,
)
from tests.support.needs import etcd_binary
from tests.support.site_leases import lease, leases_in, once_old_enough, publish, start_hubs

SEEDS = int(os.environ.get("YURTHUB_TEST_SEEDS", "1"))
NAMESPACES = [f"both-{number}" for number in range(SEEDS + 30)]
TABLE = f"{JSON};as=Table;g=meta.k8s.io;v=v1"
METADATA = ";as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
METADATA_LIST = ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
UID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Side:
    """The cloud or the site, as its clients see it."""

    def __init__(self, apis, headers, namespace):
        self._apis, self.headers, self.path = itertools.cycle(apis), headers, leases_in(namespace)
        self._seen = {}

    @property
    def api(self):
        return next(self._apis)

    async def ask(self, ask):
        body, target = ask.body, self.path + ask.target
        if callable(body):
            found = await self.api.get(target.partition("?")[0], self.headers)
            body = body(found.json if found.status == 200 else lease(ask.target[1:].partition("?")[0]))
        headers = self.headers | {"Accept": ask.accept, "User-Agent": ask.agent, "Content-Type": ask.content_type}
        reply = await once_old_enough(self.api, ask.method, target, encoded(body, ask.content_type), headers)
        media_type = reply.headers["Content-Type"]
        found = self.comparable(decoded(reply.body, media_type))
        return reply.status, media_type, sorted(reply.headers.getall("Warning", [])), found

    def comparable(self, value, key=""):
        if isinstance(value, list):
            items = (
                sorted(value, key=lambda each: (each.get("manager", ""), each["operation"]))
                if key == "managedFields"
                else value
            )
            return [*items[:2], "AGE"] if key == "cells" else [self.comparable(each) for each in items]
        if isinstance(value, dict):
            if "items" in value or "rows" in value:  # the cloud's version counts the writes to all resources
                value = value | {"metadata": {name: True for name in value["metadata"] if name != "resourceVersion"}}
            if "FieldManagerConflict" in str(value.get("causes")):  # in the order of a Go map
                value = {"causes": sorted(value["causes"], key=str)}
            return {name: self.comparable(each, name) for name, each in sorted(value.items()) if name != "description"}
        if key in ("creationTimestamp", "deletionTimestamp", "time"):
            return bool(value)
        if key == "resourceVersion" or (key == "uid" and UID.fullmatch(value)):
            return self._seen.setdefault(value, len(self._seen))
        if key == "message":  # in a dry run the apiserver's storage key has no prefix
            return re.sub(r"\(\d+\)", "(VERSION)", UID.sub("UID", value)).replace("Key: /registry/", "Key: /")
        return value


def decoded(body, media_type):
    if not media_type.startswith(PROTOBUF):
        return yaml.load(body, yaml.BaseLoader) if media_type == YAML else json.loads(body)
    api_version, kind, raw = open_envelope(body)

    def fields(message, item):
        message = "AnyObject" if message == "PartialObjectMetadata" else message
        found = protobuf.converter(message)(protobuf.parse_whole(message, item))
        return json.loads(json.dumps(found, default=lambda raw: json.loads(bytes(raw))))

    if not kind.endswith("List"):
        return fields(kind, raw) | {"kind": kind, "apiVersion": api_version}
    listed = protobuf.parse("List", raw)
    items = [fields(kind.removesuffix("List"), each) for each in listed.items]
    return {"kind": kind, "metadata": protobuf.converter("ListMeta")(listed.metadata), "items": items}


def unparsed(answer):
    """For a body that cannot be read, each side has its parser's words. The apiserver calls some of those a 500."""
    code, media_type, _, status = answer
    return (400, media_type, "BadRequest") if code == 500 else (code, media_type, status.get("reason"))


class Both:
    def __init__(self, cloud, site):
        self.cloud, self.site = cloud, site

    async def agree(self, *asks):
        """Returns the status codes."""
        codes = []
        for ask in asks:
            theirs, ours = await self.cloud.ask(ask), await self.site.ask(ask)
            if theirs[0] >= 400:  # a warning beside an error is not compared
                theirs, ours = (each if ask.malformed else (*each[:2], [], each[3]) for each in (theirs, ours))
                theirs, ours = (
                    unparsed(each) if ask.malformed or theirs[0] == 500 else each for each in (theirs, ours)
                )
            assert ours == theirs, f"{ask}\n ours: {ours}\ncloud: {theirs}"
            codes.append(ours[0])
        return codes

    async def watch(self, stack, query, accept):
        """Returns a function that waits for the event of the Lease `last`, and compares all events."""
        watchers = {}
        for side in (self.cloud, self.site):
            watcher = Watcher(side.api, f"{side.path}?watch=1{query}", accept, side.headers)
            watchers[side] = await stack.enter_async_context(watcher)

        def events(side):
            for event in watchers[side].events:
                if isinstance(event, bytes):
                    frame = protobuf.parse("WatchEvent", event)
                    event = {"type": frame.type.decode(), "object": decoded(frame.object.raw, PROTOBUF)}
                yield event

        async def compare():
            await eventually(
                lambda: all("last" in str(each.events[-1:]) for each in watchers.values()), "the last event"
            )
            theirs, ours = ([side.comparable(each) for each in events(side)] for side in watchers)
            for place, (own, other) in enumerate(zip(ours, theirs, strict=False)):
                assert own == other, f"event {place} of {query} as {accept}"
            assert len(ours) == len(theirs) > 1
            assert len({each.response.headers["Content-Type"] for each in watchers.values()}) == 1

        return compare


@pytest.fixture(scope="module")
async def sides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("leases")
    async with start_cluster(folder, etcd=etcd_binary("etcd-3.5")) as cluster, checked_site(cluster) as site:
        await publish(cluster, [f"{each}/*" for each in NAMESPACES])
        account = await make_account(cluster, "default", "elector", EVERYTHING)
        hubs, _ = await start_hubs(site, "ab")
        yield cluster, cluster.client(None), hubs, account, iter(NAMESPACES)
        for hub in hubs:
            assert await hub.management.metric("yurthub_requests_total", answered_by="site")
            assert not await hub.management.metric("yurthub_requests_total", answered_by="cloud")


@pytest.fixture
async def both(sides):
    cluster, cloud, hubs, account, namespaces = sides
    namespace = await cluster.create_namespace(next(namespaces))
    return Both(*(Side(apis, account.headers, namespace) for apis in ([cloud], [hub.api for hub in hubs])))


def changed(spec=(), **metadata):
    return lambda found: found | {"metadata": found["metadata"] | metadata, "spec": found["spec"] | dict(spec)}


def bad(method, target, body=None, content_type=JSON):
    return Ask(method, target, body, content_type, malformed=True)


@pytest.mark.parametrize("media_type", [JSON, PROTOBUF, YAML])
async def test_an_election(both, media_type):
    def ask(method, target, body=None):
        return Ask(method, target, body, media_type, media_type)

    times = {"acquireTime": "2030-01-02T03:04:05.000006Z", "renewTime": "2030-01-02T05:04:05.120000+02:00"}
    assert await both.agree(
        ask("GET", "/a"),
        ask("POST", "", changed(times | {"leaseTransitions": 0})(lease("a", "one"))),
        ask("POST", "", lease("a", "two")),
        ask("PUT", "/a", changed({"renewTime": "1960-01-02T03:04:07.999999Z"})),
        ask("PUT", "/a", changed()),
        ask("PUT", "/a", changed({"holderIdentity": "two"}, resourceVersion="1")),
        ask("PUT", "/a", lease("a", "two")),
        ask("PUT", "/a", changed({"holderIdentity": "two", "leaseTransitions": 1})),
        ask("PUT", "/a", changed({"holderIdentity": ""})),
        ask("PUT", "/a", changed(uid="another")),
        ask("PUT", "/b", lease("b", "one", uid="gone", resourceVersion="7")),
        ask("PUT", "/b", lease("b", "one", resourceVersion="7")),
        ask("GET", ""),
        ask("DELETE", "/a", {"kind": "DeleteOptions", "apiVersion": "v1", "preconditions": {"uid": "another"}}),
        ask("DELETE", "/a"),
        ask("DELETE", "/a"),
    ) == [404, 201, 409, 200, 200, 409, 422, 200, 200, 409, 409, 201, 200, 409, 200, 404]


async def test_invalid_leases(both):
    owner = OWNERS[0]
    faults = [
        *({"labels": {key: "v"}} for key in ("", "a b", "a/b/c", "/a", "A/b", "a/", "x" * 64)),
        *({"labels": {"k": value}} for value in ("-", "x" * 64)),
        {"annotations": {"a b": ""}},
        {"finalizers": ["a b"]},
        {"finalizers": ["orphan", "foregroundDeletion"]},
        *({"ownerReferences": [owner | {name: ""}]} for name in ("apiVersion", "kind", "name", "uid")),
        {"ownerReferences": [owner | {"apiVersion": "v1", "kind": "Event"}]},
        {"ownerReferences": [each | {"controller": True} for each in OWNERS[:2]]},
    ]
    changes = [changed(**each) for each in faults]
    changes += [changed({"leaseDurationSeconds": 0}), changed({"leaseDurationSeconds": -1, "leaseTransitions": -1})]
    await both.agree(Ask("POST", "", lease("a")))
    codes = await both.agree(
        *(Ask("POST", "", change(lease("b"))) for change in changes),
        *(Ask("PUT", "/a", change) for change in changes),
        *(Ask("POST", "", lease(name)) for name in ("", "A", "a_b", "x" * 254, "a/b")),
        Ask("POST", "", lease("b", generateName="A")),
        Ask("POST", "", lease("b", generation=-1)),
        Ask("PUT", "/B", lease("B")),
        Ask("PUT", "/a", changed(deletionTimestamp="2030-01-01T00:00:00Z")),
        Ask("PUT", "/a", changed(deletionGracePeriodSeconds=5)),
        Ask("PATCH", "/a", {"metadata": {"uid": "another"}}, MERGE),
        Ask("PATCH", "/a", {"metadata": {"resourceVersion": None}}, MERGE),
    )
    assert set(codes) == {422}


async def test_bodies_that_cannot_be_used(both):
    await both.agree(Ask("POST", "", lease("a")))
    codes = await both.agree(
        *(bad("POST", "", body) for body in (b"", b"{", b"[]", b"7", b"metadata: {name: b}", b'{"metadata":[]}')),
        *(bad("POST", "", body, PROTOBUF) for body in (b"", b"k8s\0\xff", b"{}")),
        *(bad("POST", "", body, YAML) for body in (b"a: [", b"- a", b"metadata: {name: 7}")),
        *(bad("POST", "", lease("b") | {"spec": {"leaseTransitions": each}}) for each in ("1", 1.5, True, 2**31)),
        *(bad("POST", "", lease("b") | {"spec": {"renewTime": each}}) for each in ("", "2030-01-01T00:00:00Z", 7)),
        bad("POST", "", lease("b") | {"kind": "Pod"}),
        bad("POST", "", lease("b") | {"apiVersion": "v1"}),
        bad("POST", "", lease("b", resourceVersion="7")),
        bad("PUT", "/a", lease("a", resourceVersion="x")),
        Ask("POST", "", lease("b"), "text/plain"),
        Ask("POST", "", lease("b"), "application/cbor"),
        Ask("POST", "", lease("b", namespace="other")),
        Ask("PUT", "/a", lease("b")),
        Ask("PUT", "/a", lease("")),
        Ask("PATCH", "/a", {}, JSON),
        Ask("PATCH", "/a", {"metadata": {"name": "b"}}, MERGE),
        Ask("PATCH", "/a", {"metadata": {"namespace": "b"}}, MERGE),
        Ask("PATCH", "/b", {}, MERGE),
        *(bad("PATCH", "/a", body, kind) for body in (b"{", b"7") for kind in (MERGE, STRATEGIC, JSON_PATCH)),
        *(bad("PATCH", "/a", {"spec": {"leaseTransitions": "x"}}, kind) for kind in (MERGE, STRATEGIC)),
        bad("DELETE", "/a", b"{"),
        bad("DELETE", "/a", lease("a")),
    )
    assert min(codes) == 400


async def test_options(both):
    unknown = lease("a", extra=1) | {"status": {}, "spec": {"HolderIdentity": "x"}}
    twice = b'{"metadata":{"name":"c"},"metadata":{"labels":{"a":"b"}}}'
    await both.agree(
        Ask("POST", "?dryRun=All", lease("a", "one")),
        Ask("GET", "/a"),
        *(
            Ask("POST", f"?{each}", lease("a"))
            for each in ("dryRun=x", "dryRun=", "fieldValidation=x", "fieldManager=%01")
        ),
        Ask("POST", f"?fieldManager={'x' * 129}", lease("a")),
        bad("POST", "?fieldValidation=Strict", unknown),
        Ask("POST", "?fieldValidation=Strict", lease("a", extra=1)),
        Ask("POST", "?fieldValidation=Ignore&dryRun=All", unknown),
        Ask("POST", "", unknown),
        Ask("POST", "", twice),
        Ask("POST", "", lease("d", uid="mine", generation=3, creationTimestamp="2001-01-01T00:00:00Z"), agent=""),
        Ask("POST", "", lease("e", ownerReferences=[OWNERS[0], OWNERS[0]])),
        Ask("POST", "", lease("f") | {"spec": {"strategy": "OldestEmulationVersion", "preferredHolder": "x"}}),
        Ask("PUT", "/d", changed(generation=9, creationTimestamp=None, uid="")),
        Ask("PUT", "/a?dryRun=All", changed({"leaseTransitions": 4})),
        Ask("PUT", "/b?dryRun=All", lease("b")),
        Ask("PATCH", "/a?force=true", {}, MERGE),
        Ask("PATCH", "/a", {"spec": {"extra": 1}}, MERGE),
        bad("PATCH", "/a?fieldValidation=Strict", {"spec": {"extra": 1}}, MERGE),
        Ask("PATCH", "/a", applied("a"), APPLY),
        Ask("DELETE", "/a?dryRun=All"),
        Ask("DELETE", "/a", {"dryRun": ["All"]}),
        Ask("DELETE", "/a", {"dryRun": ["x"]}),
        Ask("DELETE", "/a?propagationPolicy=x"),
        Ask("DELETE", "/a", {"propagationPolicy": "Background", "orphanDependents": False}),
        Ask("DELETE", "/a", {"preconditions": {"resourceVersion": "1"}}),
        Ask("DELETE", "/a?resourceVersion=1"),
        Ask("DELETE", "/a", lambda found: {"preconditions": {"uid": found["metadata"]["uid"]}}),
        Ask("DELETE", "?dryRun=All"),
        Ask("DELETE", "?labelSelector=a%3Db"),
        Ask("DELETE", "?fieldSelector=metadata.name%3Dd"),
        Ask("GET", ""),
    )


async def test_finalizers(both):
    assert await both.agree(
        Ask("POST", "", lease("a", finalizers=["example.com/a", "b"], generation=1)),
        Ask("DELETE", "/a?dryRun=All"),
        Ask("DELETE", "/a"),
        Ask("DELETE", "/a?orphanDependents=false"),
        Ask("PUT", "/a", changed(finalizers=["example.com/a", "example.com/c"])),
        Ask("PUT", "/a", changed({"leaseTransitions": 1}, finalizers=["b"], deletionTimestamp=None)),
        Ask("PATCH", "/a?dryRun=All", {"metadata": {"finalizers": None}}, MERGE),
        Ask("GET", "/a"),
        Ask("PATCH", "/a", {"metadata": {"finalizers": None}}, MERGE),
        Ask("GET", "/a"),
    ) == [201, 200, 200, 202, 422, 200, 200, 200, 200, 404]


async def test_patches(both):
    one, two, three = OWNERS
    operations = [
        [{"op": "add", "path": "/metadata/labels/a~1b", "value": "c"}],
        [{"op": "add", "path": "/metadata/finalizers/-", "value": "x.io/z"}],
        [{"op": "add", "path": "/metadata/finalizers/9", "value": "x.io/z"}],
        [{"op": "replace", "path": "/spec/leaseTransitions", "value": 2}],
        [
            {"op": "test", "path": "/spec/leaseTransitions", "value": 2},
            {"op": "remove", "path": "/spec/leaseTransitions"},
        ],
        [{"op": "test", "path": "/spec/leaseTransitions", "value": 2}],
        [{"op": "test", "path": "/spec/leaseTransitions", "value": None}],
        [{"op": "remove", "path": "/spec/leaseTransitions"}],
        [{"op": "add", "path": "/metadata/annotations/a", "value": "b"}],
        [{"op": "copy", "from": "/metadata/labels", "path": "/metadata/annotations"}],
        [{"op": "move", "from": "/metadata/labels/k", "path": "/metadata/labels/l"}],
        [{"op": "other", "path": "/spec"}],
        [{"op": "add", "path": "/metadata/name/x", "value": 1}],
        [{}],
        [],
    ]
    strategic = [
        {"finalizers": ["x.io/c", "x.io/b"]},
        {"$deleteFromPrimitiveList/finalizers": ["x.io/a"]},
        {"$setElementOrder/finalizers": ["x.io/z", "x.io/d", "x.io/c"], "finalizers": ["x.io/d"]},
        {"ownerReferences": [two, three]},
        {"ownerReferences": [{"uid": one["uid"], "controller": True}]},
        {"ownerReferences": [{"uid": two["uid"], "$patch": "delete"}]},
        {"ownerReferences": [two, {"$patch": "replace"}]},
        {"ownerReferences": [{"name": "x"}]},
        {"labels": {"$patch": "replace", "only": "this"}},
        {"annotations": {"$patch": "delete"}},
        {"labels": {"$patch": "other"}},
        {"labels": {"$retainKeys": ["new"], "new": "x"}},
        {"labels": None, "finalizers": None},
    ]
    await both.agree(
        Ask("POST", "", lease("a", labels={"k": "v"}, finalizers=["x.io/a", "x.io/b"], ownerReferences=[one])),
        *(Ask("PATCH", "/a", each, JSON_PATCH) for each in operations),
        *(Ask("PATCH", "/a", {"metadata": each}, STRATEGIC) for each in strategic),
        Ask("PATCH", "/a", {"metadata": {"resourceVersion": "1"}}, MERGE),
        Ask("PATCH", "/a", {"spec": None, "metadata": {"labels": {"a": None, "b": "c"}}}, MERGE),
    )


async def test_server_side_apply(both):
    def apply(manager, spec=None, force=False, **metadata):
        return Ask("PATCH", f"/a?fieldManager={manager}{'&force=true' * force}", applied("a", spec, **metadata), APPLY)

    held = {"holderIdentity": "one", "leaseDurationSeconds": 1}
    codes = await both.agree(
        apply("one", uid="gone"),
        apply("one", held, labels={"a": "1", "b": "1"}, finalizers=["x.io/a"], ownerReferences=OWNERS[:1]),
        apply("one", held, labels={"a": "1", "b": "1"}, finalizers=["x.io/a"], ownerReferences=OWNERS[:1]),
        apply("two", held, labels={"a": "1"}, finalizers=["x.io/b"]),
        apply("two", held | {"holderIdentity": "two"}),
        apply("three", {"holderIdentity": "x"}, labels={"b": "2"}, ownerReferences=[OWNERS[0] | {"name": "other"}]),
        apply("two", held | {"holderIdentity": "two"}, force=True),
        Ask("PUT", "/a", changed({"leaseTransitions": 3})),
        apply("one", {"leaseTransitions": 4}),
        apply("one", {"leaseTransitions": None}),
        apply("one", {}),
        apply("two", labels={}),
        apply("two", resourceVersion="1"),
        apply("two", managedFields=[{"manager": "x"}]),
        apply("two", {"extra": 1}),
        apply("two", finalizers=["x.io/a", "x.io/a"]),
        bad("PATCH", "/a?fieldManager=x", {"metadata": {"name": "a"}}, APPLY),
        Ask("PATCH", "/a?fieldManager=x", applied("b"), APPLY),
        Ask("PATCH", "/a", {"metadata": {"managedFields": [{}]}}, MERGE),
        Ask("PUT", "/a", changed({"leaseTransitions": 5})),
        apply("one", {"leaseTransitions": 6}),
        apply("one", {"leaseTransitions": 5}),
        Ask("PUT", "/a", changed(managedFields=[])),
    )
    assert codes[:9] == [409, 201, 200, 200, 409, 409, 200, 200, 409]


async def test_forms_of_replies_and_lists(both):
    accepts = [JSON, PROTOBUF, YAML, "*/*", TABLE, f"{PROTOBUF};as=Table;g=meta.k8s.io;v=v1,{JSON}"]
    queries = ["labelSelector=k", "labelSelector=k%3Db", "fieldSelector=metadata.name!%3Da", "limit=1", "limit=3"]
    await both.agree(
        Ask("GET", "", accept=TABLE),
        *(Ask("POST", "", lease(name, "one", labels={"k": name}), accept=TABLE) for name in "ab"),
        Ask("POST", "", lease("c"), accept=JSON + METADATA),
        *(Ask("GET", target, accept=accept) for target in ("", "/a", "/a/", "/none") for accept in accepts),
        *(Ask("GET", "/a", accept=each + METADATA) for each in (JSON, PROTOBUF)),
        *(Ask("GET", "", accept=each + METADATA_LIST) for each in (JSON, PROTOBUF)),
        *(Ask("GET", f"?includeObject={each}", accept=TABLE) for each in ("None", "Object")),
        *(Ask("GET", f"?{each}") for each in queries),
        *(
            bad("GET", f"?{each}")
            for each in ("labelSelector=!!", "fieldSelector=spec.x%3D1", "resourceVersionMatch=Exact")
        ),
        Ask("GET", "/a", accept="text/plain"),
        Ask("GET", "/a", accept=JSON + METADATA_LIST, malformed=True),
        Ask("GET", "/a/status"),
        Ask("POST", "/a", lease("a")),
        Ask("PUT", "", lease("a")),
        Ask("DELETE", "/a", accept=TABLE),
    )


async def test_a_generated_name_and_the_pages_of_a_list(both):
    for side in (both.cloud, both.site):
        for _ in range(3):
            made = await side.api.call("POST", side.path, {"metadata": {"generateName": "x" * 70}}, side.headers)
            assert re.fullmatch("x{58}[a-z0-9]{5}", made.json["metadata"]["name"])
        api = side.api
        first = (await api.get(f"{side.path}?limit=2", side.headers)).json
        await api.call("DELETE", side.path, None, side.headers)
        rest = (await api.get(f"{side.path}?limit=2&continue={first['metadata']['continue']}", side.headers)).json
        assert len({each["metadata"]["name"] for each in first["items"] + rest["items"]}) == 3


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_random_requests(both, seed):
    rng = random.Random(seed)
    watches = [("", JSON), ("", PROTOBUF), ("&labelSelector=a", JSON), ("", JSON + METADATA), ("", TABLE)]
    await both.agree(Ask("POST", "", lease("a", labels={"a": "1"})))
    async with AsyncExitStack() as stack:
        comparisons = [await both.watch(stack, *each) for each in watches]
        codes = await both.agree(*(random_ask(rng) for _ in range(300)))
        await both.agree(Ask("POST", "", lease("last", labels={"a": "1"})))
        for compare in comparisons:
            await compare()
    assert {200, 201, 404, 409, 422} <= set(codes)
