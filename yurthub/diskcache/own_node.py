"""Recognises a copy of this node's Node that only has newer heartbeat times, which is not worth a write to flash."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import msgspec

from kubewire.api.negotiation import Encoding
from kubewire.api.resources import NODES
from kubewire.codec import protobuf
from kubewire.codec.editing import Json
from kubewire.codec.forms import Form
from kubewire.codec.objects import decode_json
from kubewire.errors import WireError
from kubewire.runtime.recent import remember
from yurthub.diskcache.keys import Key
from yurthub.diskcache.store import StoredObject
from yurthub.diskcache.tables import Collection

_NODES = str(NODES)
_MOST_COPIES = 256


def _without_heartbeat(body: bytes, encoding: Encoding) -> bytes:
    """Leaves out the conditions' heartbeat times, and what each write changes with them. Raises WireError."""
    if encoding is Encoding.PROTOBUF:
        parsed = protobuf.parse("NodeHeartbeats", body)  # which keeps the fields that it does not name
        parsed.metadata.ClearField("resourceVersion")
        parsed.metadata.ClearField("managedFields")
        for condition in parsed.status.conditions:
            condition.ClearField("lastHeartbeatTime")
        return bytes(parsed.SerializeToString())
    node = decode_json(body, dict[str, Json | str])
    match node:
        case {"metadata": dict(metadata)}:
            metadata |= {"resourceVersion": None, "managedFields": None}
    match node:
        case {"status": {"conditions": list(conditions)}}:
            for each in conditions:
                if isinstance(each, dict):
                    each.pop("lastHeartbeatTime", None)
    return msgspec.json.encode(node)


class OwnNode:
    """Remembers a digest of each cached copy of the Node, less its heartbeat."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._digests: dict[Key, tuple[int, bytes]] = {}
        """By collection: the resourceVersion of the copy that it was last given, and that copy's digest."""

    def only_beats(self, key: Key, name: str, item: StoredObject, copies: Iterable[Collection]) -> bool:
        """Whether the item only adds a heartbeat to the newest of `copies`. Call it before storing it as `key`."""
        if (key.resource, name) != (_NODES, self._name):
            return False
        try:
            digest = hashlib.sha256(_without_heartbeat(item.body, Form.parse(key.form).encoding)).digest()
        except WireError:
            return False
        alike = (each for each in copies if each.key.form == key.form and name in each.held)
        newest = max(alike, key=lambda each: each.held[name].version, default=None)
        found = bool(newest and self._digests.get(newest.key) == (newest.held[name].version, digest))
        remember(self._digests, key, (item.version, digest), _MOST_COPIES)
        return found
