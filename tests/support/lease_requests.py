"""Requests for a few Leases in every verb and encoding, some wrong on purpose, and a store in memory to take them."""

import json
from typing import Any, NamedTuple

import yaml

from kubewire.api.negotiation import Encoding
from kubewire.api.request_info import parse_request
from kubewire.codec.encoding import encode_typed
from lab.api import JSON, PROTOBUF
from yurthub.site.leases import writes
from yurthub.site.leases.lease import TYPE, from_stored, to_protobuf

PATH = "/apis/coordination.k8s.io/v1/namespaces/shop/leases"
FRESH = writes.Fresh("2030-01-01T00:00:00Z", "7d3c1f0a-5b1e-4c55-9a77-0123456789ab")
YAML = "application/yaml"
JSON_PATCH, MERGE = "application/json-patch+json", "application/merge-patch+json"
STRATEGIC, APPLY = "application/strategic-merge-patch+json", "application/apply-patch+yaml"
OWNERS = [{"apiVersion": "apps/v1", "kind": "Deployment", "name": name, "uid": f"uid-{name}"} for name in "pqr"]
FINALIZERS = ["x.io/a", "x.io/b", "x.io/c"]


class Ask(NamedTuple):
    method: str
    target: str
    """What follows the path of the namespace's Leases."""
    body: Any = None
    """A value, bytes, or a function that makes the value from the present Lease."""
    content_type: str = JSON
    accept: str = JSON
    agent: str = "elector/1"
    malformed: bool = False
    """Whether an error's message may be in a parser's own words."""


def encoded(body, content_type):
    if body is None or isinstance(body, bytes):
        return body
    if content_type != PROTOBUF:
        return (yaml.safe_dump if content_type in (YAML, APPLY) else json.dumps)(body).encode()
    kind = body.get("kind", "Lease")
    version = "v1" if kind == "DeleteOptions" else body.get("apiVersion", "")
    return b"".join(encode_typed(version, kind, to_protobuf(body, kind), Encoding.PROTOBUF))


class Store:
    """Takes writes for the namespace `shop` as a hub does, with no I/O."""

    def __init__(self):
        self.leases, self.version = {}, 0

    def ask(self, ask, fresh=FRESH):
        info, body = parse_request(ask.method, PATH + ask.target), ask.body
        if callable(body):
            body = body(TYPE | self.leases.get(f"shop/{info.name}", applied(info.name, {})))
        write = writes.parse_write(info, ask.content_type, encoded(body, ask.content_type) or b"", ask.agent, fresh)
        outcome = writes.decide(write, self.leases.get(write.key), fresh)
        self.version += outcome.body is not None
        if outcome.body:
            self.leases[write.key] = from_stored(outcome.body, self.version)
        elif outcome.body is not None:
            del self.leases[write.key]
        return outcome


def applied(name, spec=None, **metadata):
    body = {"kind": "Lease", "apiVersion": "coordination.k8s.io/v1", "metadata": {"name": name, **metadata}}
    return body if spec is None else body | {"spec": spec}


def _some(rng, choices):
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.4}


def _spec(rng):
    times = [f"2030-01-01T00:00:0{each}.00000{each}Z" for each in range(3)]
    choices = {"holderIdentity": ["", "one", "two"], "renewTime": times, "leaseTransitions": [0, 1, 2] * 5 + [-1]}
    spec = _some(rng, choices)
    return spec | ({"leaseDurationSeconds": rng.choice([1, 2])} if spec.get("holderIdentity") else {})


def _metadata(rng):
    choices = {
        "labels": [_some(rng, {"a": "12", "b": "12"}) or {"a": rng.choice("1111-")}],
        "annotations": [{rng.choice("cd"): rng.choice(["", "\u00e9 <\n"])}],
        "finalizers": [rng.sample(FINALIZERS, rng.randint(1, 2))],
        "ownerReferences": [rng.sample(OWNERS, rng.randint(1, 2))],
    }
    return _some(rng, choices)


def _operation(rng):
    values = {"/spec/leaseTransitions": 1, "/metadata/labels/a": "1", "/metadata/finalizers": FINALIZERS[:1]}
    path = rng.choice(list(values))
    return {"op": rng.choice(["add", "remove", "replace", "test"]), "path": path, "value": values[path]}


def random_ask(rng):
    name, spec, metadata = rng.choice("abc"), _spec(rng), _metadata(rng)
    media_type, accept = rng.choice([JSON, PROTOBUF, YAML]), rng.choice([JSON, JSON, PROTOBUF, YAML])
    query = f"?fieldManager={rng.choice(['k', 'l', 'm'])}{rng.choice(['&dryRun=All', *[''] * 9])}"
    stale = rng.choice([{"resourceVersion": "1"}, {"uid": "another"}, *[{}] * 12])
    dropped = rng.choice(["finalizers", "finalizers", "labels", "managedFields", ""])
    nulls = _some(rng, {"finalizers": [None], "labels": [None, {"a": None}]})

    def edited(found):
        kept = {key: value for key, value in found["metadata"].items() if key != dropped}
        return found | {"metadata": kept | metadata | stale, "spec": found["spec"] | spec}

    method, target, body, content_type = rng.choice(
        [
            ("GET", f"/{name}", None, JSON),
            ("GET", rng.choice(["", "?labelSelector=a%3D1", f"?fieldSelector=metadata.name%3D{name}"]), None, JSON),
            ("POST", query, applied(name, spec, **metadata), media_type),
            *[("PUT", f"/{name}{query}", edited, media_type)] * 3,
            ("PATCH", f"/{name}{query}", {"metadata": metadata | nulls | stale, "spec": spec}, MERGE),
            ("PATCH", f"/{name}{query}", {"metadata": metadata | nulls, "spec": spec}, STRATEGIC),
            ("PATCH", f"/{name}{query}", [_operation(rng) for _ in range(rng.randint(1, 2))], JSON_PATCH),
            *[("PATCH", f"/{name}{query}&force={rng.random() < 0.4}", applied(name, spec or None, **metadata), APPLY)]
            * 3,
            ("DELETE", f"/{name}", {"kind": "DeleteOptions", "apiVersion": "v1", "preconditions": stale}, media_type),
            ("DELETE", rng.choice([f"/{name}{query}", "?labelSelector=b%3D1"]), None, JSON),
        ]
    )
    return Ask(method, target, body, content_type, accept)
