"""What this hub knows of the pool's other nodes, and which of them are silent. Pure: the caller gives the time."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass

from poolapi.pod_reports import PodReport, PodReportUpdate

GRACE_SECONDS = 8.0
"""For a hub to restart, or to find a coordinator again. It adds to the time in which its membership lapses."""
_FORGET_SECONDS = 600.0
_CLOUD_SECONDS = 120.0
"""For the cloud to find a dead node by itself."""


@dataclass(slots=True)
class Neighbour:
    statement: PodReport | None = None
    """Its last, which a silent node keeps. None while nothing is known of its pods."""
    absent: bool = False
    """Its hub has left the pool, or has died."""
    current: bool = False
    """The coordinator has that statement now."""
    member_at: float = 0
    stated_at: float = 0
    needed_at: float = 0
    left_to_cloud_at: float | None = None
    """Since when the cloud alone has told of it."""

    @property
    def silent(self) -> bool:
        return self.absent or bool(self.statement and self.statement.kubelet_silent)

    @property
    def cut_off(self) -> bool:
        return bool(self.current and self.statement and self.statement.cut_off)


class Neighbours:
    def __init__(self, own_name: str, known: Iterable[str], silent: Container[str], now: float) -> None:
        """`known` are from an earlier run: after a power cut, no coordinator remembers a node that stayed off."""
        self._own_name = own_name
        self.nodes = {name: Neighbour(absent=name in silent, needed_at=now) for name in known if name != own_name}
        self.in_contact = False

    def take(self, news: PodReportUpdate, now: float) -> None:
        members, stated = set(news.members), set(news.stated)
        for name in (members | stated) - {self._own_name}:
            self.nodes.setdefault(name, Neighbour(member_at=now, stated_at=now, needed_at=now))
        for name, node in self.nodes.items():
            if not self.in_contact:  # the others need as long to find the coordinator as this hub did
                node.member_at = node.stated_at = now
            node.statement, node.current = news.statements.get(name, node.statement), name in stated
            if name in members:
                node.member_at, node.needed_at = now, now
            if node.current or name not in members:  # a hub that is back has time to make its statement
                node.stated_at = now
            if node.current:
                node.absent = False
            elif now - node.stated_at >= GRACE_SECONDS:
                node.absent, node.statement = False, None
            elif now - node.member_at >= GRACE_SECONDS:
                node.absent = True
        self.in_contact = True

    def lose_contact(self) -> None:
        """That says nothing of the others, so none of them falls silent by it."""
        self.in_contact = False
        for node in self.nodes.values():
            node.current = False

    def tidy(self, followed: Container[str], now: float, *, online: bool = False) -> None:
        """Drops what the cloud knows better. `followed` are the nodes for which it does not."""
        for name, node in list(self.nodes.items()):
            if name in followed or not self.in_contact:
                node.needed_at = now
            elif now - node.needed_at > _FORGET_SECONDS:
                del self.nodes[name]
            if self.in_contact or name in followed or not online:
                node.left_to_cloud_at = None
            elif node.left_to_cloud_at is None:
                node.left_to_cloud_at = now
            elif now - node.left_to_cloud_at > _CLOUD_SECONDS:
                node.absent = False  # it may be back, and the next outage would withdraw its pods
            if not self.in_contact and name not in followed and not node.absent:
                node.statement = None
