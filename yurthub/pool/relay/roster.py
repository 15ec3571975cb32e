"""Tracks which hubs take part in relaying, and which offer their link. Pure: the caller gives the time."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from kubewire.api.resources import parse_ip
from poolapi.protocol import RelayStatus


class RelayRoster:
    """The relay members and their offers, as the coordinator last reported them.

    The roster stays valid while no coordinator answers, so that losing one does not also cut off a relayed node.
    """

    def __init__(self, node: str, grace: float) -> None:
        """A member is kept for `grace` seconds after it has left the coordinator's view.

        A late report or a rebuilt coordinator also removes it from the view for a while.
        """
        self._node, self._grace = node, grace
        self.members: dict[str, float | None] = {}
        """By node, the time since which it has been missing from the view, or None if it is present."""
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
    if not (address := parse_ip(host)):
        return False
    return not (address.is_unspecified or address.is_multicast or address.is_link_local or "%" in host)
