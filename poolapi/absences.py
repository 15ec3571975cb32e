"""The manager's question about a pool's absent nodes, and the hubs' reports that answer it. Both are stored formats.

    manager -> `Questions`, in the pool's ConfigMap -> each hub -> `Report`s, in its own Hub object -> manager

A pool with no absent node has no question, so its hubs send nothing.
"""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum
from typing import Annotated, Any

import msgspec

from kubewire.api.resources import parse_ip
from poolapi import fleet
from poolapi.contract import read_pool_key
from poolapi.fleet import Time

KEY = "absent"
"""The key in the pool's ConfigMap."""
FIELD_MANAGER = "yurthub-witness"
MOST_QUESTIONS = 256
MOST_ADDRESSES = 2
REFRESH_SECONDS = 15.0
"""How often a hub repeats that a node is silent."""
FRESH_SECONDS = 40.0
"""How long such a report counts. One repetition may be lost."""

_FORMAT = 1


def may_be_probed(text: str) -> bool:
    """Whether hubs may connect to this address. A node chooses its own, and could name a metadata service."""
    address = parse_ip(text)
    if not address or "%" in text or getattr(address, "ipv4_mapped", None):
        return False
    return not (address.is_unspecified or address.is_link_local or address.is_multicast)


class Question(msgspec.Struct, frozen=True, rename="camel"):
    """Asks whether one node can be heard on the LAN."""

    node: Annotated[str, msgspec.Meta(min_length=1, max_length=253)]
    absent_since: Time
    """When the node was tainted. It tells this absence from earlier ones."""
    addresses: Annotated[tuple[str, ...], msgspec.Meta(min_length=1, max_length=MOST_ADDRESSES)]
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    """kubelet's."""

    def __post_init__(self) -> None:
        for each in self.addresses:
            if not may_be_probed(each):
                raise ValueError(f"{each[:60]!r} cannot be a node's address")


class Questions(msgspec.Struct, frozen=True):
    """All that the manager asks of one pool."""

    quorum: Annotated[int, msgspec.Meta(ge=1)] = 1
    """Half of the pool's nodes, rounded up."""
    nodes: Annotated[tuple[Question, ...], msgspec.Meta(max_length=MOST_QUESTIONS)] = ()
    format: int = _FORMAT

    @classmethod
    def of(cls, config_map: dict[str, Any] | None) -> Questions:
        """Parses the questions in a pool's ConfigMap. Raises WireError."""
        return read_pool_key(config_map, KEY, cls, _FORMAT) or cls()

    def __str__(self) -> str:
        return msgspec.json.encode(self).decode()


class Finding(Enum):
    """What a hub has found of a node."""

    HEARD = "Heard"
    """The coordinator hears the node, or its kubelet accepts a connection."""
    SILENT = "Silent"
    """Neither is so, and the coordinator hears half of the pool."""
    SILENT_WITHOUT_COORDINATOR = "SilentWithoutCoordinator"
    """kubelet accepts no connection, and this hub has no coordinator that hears half of the pool."""
    AWAITED = "Awaited"
    """The node is silent, but may still be booting after a power cut."""

    @property
    def expires(self) -> bool:
        """Whether it can release pods, and so counts only while it is fresh. Any other stands until it is replaced."""
        return self in (Finding.SILENT, Finding.SILENT_WITHOUT_COORDINATOR)


class Report(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """One hub's answer to one question. Its times are by the cloud's clock."""

    node: str
    absent_since: Time
    finding: Finding
    observed_at: Time
    last_heard_at: Time | None = None


def hub_object(node: str, node_uid: str, reports: Iterable[Report]) -> dict[str, Any]:
    """Builds what a hub applies as FIELD_MANAGER."""
    return fleet.hub_object(node, node_uid, {"absentNodes": list(reports)})


def reports_in(hub: dict[str, Any]) -> dict[str, Report]:
    """Returns a Hub's reports by the node that each is about.

    One that cannot be read is left out: it may be a newer release's.
    """
    found = {}
    for each in (hub.get("status") or {}).get("absentNodes") or ():
        try:
            report = msgspec.convert(each, Report)
        except msgspec.ValidationError:
            continue
        found[report.node] = report
    return found
