"""Small hand-made mirrors."""

import json

from kubewire.entries import Shape, make_entry
from kubewire.mirror import Mirror
from kubewire.negotiation import Encoding
from kubewire.options import parse_options
from kubewire.queries import Query
from kubewire.requests import parse_request
from kubewire.resources import ENDPOINTS, PROTOBUF_TYPES

SHAPE = Shape(PROTOBUF_TYPES[ENDPOINTS], Encoding.JSON, "EndpointsList")


def entry(key, version, labels=None, padding=0):
    namespace, _, name = key.rpartition("/")
    metadata = {"namespace": namespace or "ns", "name": name, "resourceVersion": str(version), "labels": labels or {}}
    return make_entry(SHAPE, json.dumps({"metadata": metadata, "padding": "x" * padding}).encode())


def filled(version=10, entries=(), epoch="one", **settings):
    mirror = Mirror(**settings)
    mirror.replace(SHAPE, epoch, version, entries)
    return mirror


def query(text="", accept="", path="/api/v1/endpoints"):
    request = parse_request("GET", f"{path}?{text}")
    return Query(request, parse_options(request), accept)
