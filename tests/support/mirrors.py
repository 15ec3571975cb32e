"""Small hand-made mirrors."""

import json

from kubewire.api.negotiation import Encoding
from kubewire.api.options import parse_options
from kubewire.api.request_info import parse_request
from kubewire.api.resources import ENDPOINTS, NODES, PROTOBUF_TYPES, ResourceType
from kubewire.codec.objects import Shape, parse_object
from kubewire.mirror import Mirror
from kubewire.watchcache.query import Query

SHAPE = Shape(PROTOBUF_TYPES[ENDPOINTS], Encoding.JSON, "EndpointsList")

NODE_SHAPE = Shape(ResourceType(NODES, "Node", False), Encoding.JSON, "NodeList")


def node(name, version, address="10.0.0.1"):
    """Two with the same name and address differ as a status report makes them."""
    metadata = {"name": name, "resourceVersion": str(version), "managedFields": [{"time": version}]}
    status = {
        "addresses": [address],
        "conditions": [{"type": "Ready", "lastHeartbeatTime": version}],
        "images": [version],
    }
    return parse_object(NODE_SHAPE, json.dumps({"metadata": metadata, "status": status}).encode())


def entry(key, version, labels=None, padding=0):
    namespace, _, name = key.rpartition("/")
    metadata = {"namespace": namespace or "ns", "name": name, "resourceVersion": str(version), "labels": labels or {}}
    return parse_object(SHAPE, json.dumps({"metadata": metadata, "padding": "x" * padding}).encode())


def filled(version=10, entries=(), epoch="one", **settings):
    mirror = Mirror(**settings)
    mirror.replace(SHAPE, epoch, version, entries)
    return mirror


def query(text="", accept="", path="/api/v1/endpoints"):
    request = parse_request("GET", f"{path}?{text}")
    return Query(request, parse_options(request), accept)
