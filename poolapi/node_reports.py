"""Tells a Node's periodic status report from a change that its watchers act on.

Every kubelet reports every five minutes, and every CNI watches all Nodes. So in a fleet nearly all of a site's events
are reports, and they can wait: for a shared packet on the link, and for a later write to the disk.
"""

from __future__ import annotations

import hashlib
from typing import Any

import msgspec
from msgspec import Raw

from kubewire.codec.objects import CachedObject, decode_json
from kubewire.errors import WireError
from kubewire.mirror import Event

_Members = dict[str, Raw]


def substance(node: CachedObject) -> bytes:
    """Returns a digest of a Node in JSON, less its resourceVersion, managedFields, heartbeat times and images."""
    try:
        body: _Members = decode_json(node.raw, _Members)
        metadata, status = (decode_json(body.pop(name, b"{}"), _Members) for name in ("metadata", "status"))
        conditions = decode_json(status.pop("conditions", b"[]"), list[_Members])
    except WireError:
        return hashlib.sha256(node.raw).digest()
    rest: list[Any] = [body, _without(metadata, "resourceVersion", "managedFields"), _without(status, "images")]
    rest += [_without(each, "lastHeartbeatTime") for each in conditions]
    return hashlib.sha256(msgspec.json.encode(rest)).digest()


def _without(members: _Members, *names: str) -> _Members:
    return {name: value for name, value in members.items() if name not in names}


def is_report(event: Event) -> bool:
    return (
        event.type == "MODIFIED" and event.previous is not None and substance(event.previous) == substance(event.entry)
    )
