"""What any local caller can send for a Lease that lives in the site."""

import posixpath
from functools import partial
from urllib.parse import unquote

import yaml

from kubewire.api.negotiation import Encoding
from kubewire.api.request_info import parse_request
from kubewire.codec.encoding import encode_typed
from kubewire.errors import ApiError
from kubewire.server.listener import status_reply
from lab.api import JSON, PROTOBUF
from poolapi.site_leases import LEASE_BYTES
from tests.fuzz.target import Target, text_of
from tests.support.lease_requests import (
    APPLY,
    FRESH,
    JSON_PATCH,
    MERGE,
    OWNERS,
    PATH,
    STRATEGIC,
    YAML,
    Ask,
    Store,
    applied,
)
from yurthub.site.leases import routing
from yurthub.site.leases.lease import TYPE, from_stored, parse_body, to_protobuf, to_stored, typed
from yurthub.site.leases.presentation import Presenter

_SPEC = {"holderIdentity": "one", "leaseDurationSeconds": 15, "renewTime": "2030-01-02T03:04:05.000006Z"}
_GIVEN = applied("a", _SPEC, labels={"k": "v"}, annotations={"k": "v"}, finalizers=["x.io/a"], ownerReferences=OWNERS)
_WORDS = """$patch replace delete $retainKeys finalizers ownerReferences managedFields f:spec . uid null ~ *a &a <<
    !!int !!binary !!float ? : - 0x_ .inf /metadata /spec /metadata/finalizers/0 /metadata/name/0 /-
    copy move test remove 0001-01-01T00:00:00.000000+01:00 9999-12-31T23:59:59-01:00 Apply Update"""


def _store():
    (store := Store()).ask(Ask("POST", "", _GIVEN))
    return store


def _protobuf(value, kind="Lease"):
    return b"".join(encode_typed(TYPE["apiVersion"], kind, to_protobuf(value, kind), Encoding.PROTOBUF))


def write(method, target, content_type, data):
    """A refusal blames the client and can be sent. What is stored can be read again, and sent in each form."""
    store = _store()
    try:
        outcome = store.ask(Ask(method, target, data, content_type))
    except ApiError as error:
        refusal = error
    else:
        assert all(len(each) < 1000 for each in outcome.warnings)
        if outcome.body:
            assert len(outcome.body.encode()) <= LEASE_BYTES
            lease = from_stored(outcome.body, 1)
            assert to_stored(lease) == outcome.body
            assert typed(parse_body(PROTOBUF, _protobuf(lease)).value, []) == lease
            assert Presenter(parse_request("GET", f"{PATH}/a"), f"{JSON};as=Table;g=meta.k8s.io;v=v1").one(lease, 0)
            store.ask(Ask("PATCH", f"/{lease['metadata']['name']}?fieldManager=x&dryRun=All", {}, MERGE))
        return
    assert 400 <= refusal.code < 500
    assert all(status_reply(refusal, each).body for each in (JSON, PROTOBUF))


def route(data):
    """A path that a server could clean into that of the site's Lease is the site's."""
    target = data.decode(errors="surrogateescape")
    found = routing.target_of(parse_request("PUT", target))
    if posixpath.normpath("/" + unquote(target.partition("?")[0]).lstrip("/")) == f"{PATH}/a":
        assert found == ("shop", "a")


def options(data):
    for method, content_type in (("PATCH", MERGE), ("DELETE", JSON)):
        write(method, f"/a?{text_of(data)}", content_type, b"{}" if method == "PATCH" else b"")


def _whole():
    return [TYPE | _store().leases["shop/a"], _GIVEN | {"metadata": {"generateName": "b-"}}, applied("b", _SPEC)]


def _target(method, target, content_type, make_seeds):
    return Target(partial(write, method, target, content_type), make_seeds, _WORDS, quick_runs=300)


_OPERATIONS = [
    {"op": "test", "path": "/spec/holderIdentity", "value": "one"},
    {"op": "replace", "path": "/spec/holderIdentity", "value": "two"},
    {"op": "copy", "from": "/metadata/labels", "path": "/metadata/annotations"},
    {"op": "move", "from": "/metadata/ownerReferences/0", "path": "/metadata/ownerReferences/-"},
    {"op": "remove", "path": "/metadata/finalizers/0"},
]
_DIRECTIVES = {
    "$setElementOrder/ownerReferences": [{"uid": "uid-q"}, {"uid": "uid-p"}],
    "ownerReferences": [{"uid": "uid-r", "$patch": "delete"}, {"uid": "uid-p", "controller": True}],
    "$deleteFromPrimitiveList/finalizers": ["x.io/a"],
    "labels": {"$retainKeys": ["l"], "l": "v"},
}
_DELETE = {"preconditions": {"uid": FRESH.uid}, "propagationPolicy": "Orphan", "dryRun": ["All"]}

TARGETS = {
    "lease-create": _target("POST", "", JSON, _whole),
    "lease-update": _target("PUT", "/a", JSON, lambda: _whole()[:1]),
    "lease-yaml": _target("PUT", "/a", YAML, lambda: [yaml.safe_dump(_whole()[0])]),
    "lease-protobuf": _target("PUT", "/a", PROTOBUF, lambda: [_protobuf(_whole()[0])]),
    "lease-json-patch": _target("PATCH", "/a", JSON_PATCH, lambda: [_OPERATIONS, *([each] for each in _OPERATIONS)]),
    "lease-merge-patch": _target("PATCH", "/a", MERGE, lambda: [_whole()[0], {"spec": {"renewTime": None}}]),
    "lease-strategic-patch": _target("PATCH", "/a", STRATEGIC, lambda: [_GIVEN, {"metadata": _DIRECTIVES}]),
    "lease-apply": _target("PATCH", "/a?fieldManager=m", APPLY, lambda: [_GIVEN, yaml.safe_dump(_GIVEN)]),
    "lease-delete": _target("DELETE", "/a", JSON, lambda: [_DELETE]),
    "lease-options": Target(
        options,
        lambda: ["dryRun=All&fieldManager=m&fieldValidation=Warn&gracePeriodSeconds=0&uid=u"],
        "& = % force",
        300,
    ),
    "lease-route": Target(route, lambda: [f"{PATH}/a", f"{PATH}/b/../a?x"], "/ /. /.. // %2F %2e ? /watch ;"),
}
