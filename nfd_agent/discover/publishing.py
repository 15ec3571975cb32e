"""Keeps a node's features in a NodeFeature object, so that `nfd-agent preview` can try a rule on them."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from typing import Any

from kubewire.api.resources import NODES
from kubewire.client.rest import Object
from kubewire.errors import ApiError, suppress_codes
from kubewire.reflector.metadata import METADATA_OF_ONE, collection_path
from kubewire.runtime.tasks import now
from nfd_agent.api.resources import NODE_FEATURES
from nfd_agent.features.model import Machine
from nfd_agent.features.node_feature import PUBLISHED_LABEL, as_node_feature

_JSON_PATCH = "application/json-patch+json"
_CHECK_SECONDS = 600.0
_GONE_OR_CHANGED = (404, 409, 422)
_WOULD_RECUR = (400, 403, 413, 422)
_LABELS = {PUBLISHED_LABEL: "true"}


class Publisher:
    """Writes the whole object once, and then only the features that change. Most of it is the kernel's options."""

    def __init__(self, write: Callable[..., Awaitable[Object]], namespace: str, node_name: str) -> None:
        """`write` takes a method, a path, a body and the options of a call."""
        self._write, self._name = write, node_name
        self._collection = collection_path(NODE_FEATURES, namespace)
        self._sent: dict[str, Any] = {}
        """The object's parts, by their JSON pointers."""
        self._version, self._sent_at = "", -math.inf
        self._refusal: ApiError | None = None

    async def publish(self, machine: Machine, node_uid: str) -> None:
        """Raises one of PEER_ERRORS."""
        whole = as_node_feature(machine, self._name)
        owners = [{"apiVersion": NODES.api_version, "kind": "Node", "name": self._name, "uid": node_uid}]
        metadata: Object = {
            "/metadata/annotations": whole["metadata"]["annotations"],
            "/metadata/ownerReferences": owners,
        }
        parts = metadata | {"/spec/labels": whole["spec"]["labels"]}
        for kind, features in whole["spec"]["features"].items():
            for name, feature in features.items():
                parts[f"/spec/features/{kind}/{name.replace('~', '~0').replace('/', '~1')}"] = feature
        if now() < self._sent_at + _CHECK_SECONDS:
            if self._refusal:
                raise self._refusal.with_traceback(None)
            if parts == self._sent:
                return
        if self._sent.keys() == parts.keys():
            changed = {path: part for path, part in parts.items() if part != self._sent[path]}
            with suppress_codes(ApiError, *_GONE_OR_CHANGED):
                await self._patch(("/metadata/resourceVersion", self._version), changed, parts)
                return
        self._sent, self._refusal = {}, None
        with suppress_codes(ApiError, 409):
            empty = {"metadata": {"name": self._name, "labels": _LABELS, "ownerReferences": owners}, "spec": {}}
            await self._write("POST", self._collection, whole | empty)
        try:
            # Without managedFields, which would name each element again, the object is half the size.
            everything: Object = metadata | {"/metadata/managedFields": [{}], "/spec": whole["spec"]}
            await self._patch(("/metadata/labels", _LABELS), everything, parts)
        except ApiError as error:
            if error.code in _WOULD_RECUR:  # and so much must not cross a thin link at every scan
                self._refusal, self._sent_at = error, now()
            raise

    async def _patch(self, expected: tuple[str, object], changes: dict[str, Any], result: dict[str, Any]) -> None:
        operations = [{"op": "test", "path": expected[0], "value": expected[1]}]
        operations += [{"op": "add", "path": path, "value": value} for path, value in changes.items()]
        target = f"{self._collection}/{self._name}"
        reply = await self._write("PATCH", target, operations, content_type=_JSON_PATCH, accept=METADATA_OF_ONE)
        self._sent, self._version, self._sent_at = result, reply["metadata"]["resourceVersion"], now()
