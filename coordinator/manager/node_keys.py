"""Remembers the key that each node last confirmed, so that its earlier keys cannot be used to get a new certificate.

The records are in ConfigMaps of the manager's namespace. On the Node they could be edited by whoever may patch it, and
would be lost when it is deleted and registers again.
"""

from __future__ import annotations

import time
import zlib

import msgspec

from coordinator.manager.manifests import own_metadata
from coordinator.manager.policy import NodeKey
from coordinator.manager.state import ClusterState
from kubewire.api.durations import parse_duration

FORMAT = 1
_CONFIG_MAPS = 16  # each holds over 2,000 nodes, at the longest names


class _Record(msgspec.Struct, frozen=True, rename="camel"):
    """The stored form of a NodeKey."""

    format: int
    key: str
    not_before: int
    not_after: int


def decode(text: str) -> NodeKey:
    """Parses a stored record.

    One that cannot be read matches no key and counts as newer than every certificate, until the node confirms its key
    again.
    """
    try:
        record = msgspec.json.decode(text, type=_Record)
    except msgspec.DecodeError:
        return NodeKey.unreadable()
    return NodeKey(record.key, record.not_before, record.not_after) if record.format == FORMAT else NodeKey.unreadable()


def config_map_of(node: str) -> str:
    return f"yurthub-node-keys-{zlib.crc32(node.encode()) % _CONFIG_MAPS:x}"


class NodeKeys:
    """Reads and writes the record of each node's confirmed key."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state

    def get(self, node: str) -> NodeKey | None:
        text = self._records(node).get(node)
        return None if text is None else decode(text)

    async def put(self, node: str, key: NodeKey) -> None:
        """Records the node's key, and drops the same ConfigMap's outdated records. Raises one of PEER_ERRORS."""
        if key != self.get(node):
            data = {name: text for name, text in self._records(node).items() if self._still_matters(name, text)}
            record = _Record(FORMAT, key.pin, int(key.not_before), int(key.not_after))
            data[node] = msgspec.json.encode(record).decode()
            await self._state.config_maps.put({"metadata": own_metadata(config_map_of(node)), "data": data})

    def _records(self, node: str) -> dict[str, str]:
        return (self._state.config_maps.get(config_map_of(node)) or {}).get("data") or {}

    def _still_matters(self, node: str, text: str) -> bool:
        window = parse_duration(self._state.settings.recovery_window)
        return node in self._state.nodes.items or time.time() <= decode(text).not_after + window
