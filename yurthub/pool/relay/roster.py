"""Who takes part in relaying, as the coordinator last told. Pure: the caller gives the time."""

from __future__ import annotations

import ipaddress
from collections.abc import Mapping

from msgspec.structs import replace

from poolapi.protocol import RelayStatus


class RelayRoster:
    """It stands while no coordinator answers, so that losing one does not cut a relayed node off too."""

    def __init__(self, node: str, grace: float) -> None:
        """A member outlasts its note by `grace`, since a late report or a rebuilt coordinator drops that too."""
        self._node, self._grace = node, grace
        self.members: dict[str, float | None] = {}
        """Each with the time since which it has been missing."""
        self.offers: dict[str, RelayStatus] = {}

    def take(self, notes: Mapping[str, RelayStatus], coordinator_host: str, now: float) -> None:
        missing = {node: now if since is None else since for node, since in self.members.items()}
        self.members = {node: since for node, since in missing.items() if now < since + self._grace}
        self.members |= dict.fromkeys(notes)
        self.offers = {
            node: replace(note, host=note.host or coordinator_host)
            for node, note in notes.items()
            if node != self._node and note.port and not note.via and (not note.host or _is_a_machines(note.host))
        }


def _is_a_machines(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return not (address.is_unspecified or address.is_multicast or address.is_link_local or "%" in host)
