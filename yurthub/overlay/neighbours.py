"""Tracks the pod reports of the pool's other nodes, and which nodes are silent. Pure: the caller gives the time."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass

from poolapi.pod_reports import PodReport, PodReportUpdate

GRACE_SECONDS = 8.0
"""The time for a hub to restart, or to find a coordinator again. It adds to the time that its membership lasts."""
_FORGET_SECONDS = 600.0
_CLOUD_SECONDS = 120.0
"""The time for the cloud to detect a dead node by itself."""


@dataclass(slots=True)
class Neighbour:
    """What this hub knows of one other node of the pool."""

    report: PodReport | None = None
    """The node's last pod report, which is kept when it falls silent. None while nothing is known of its pods."""
    absent: bool = False
    """Whether the node's hub has left the pool, or has died."""
    current: bool = False
    """Whether the coordinator still holds that report."""
    member_at: float = 0
    stated_at: float = 0
    needed_at: float = 0
    left_to_cloud_at: float | None = None
    """Since when this hub has had no coordinator, and has relied on the cloud alone for this node."""

    @property
    def silent(self) -> bool:
        return self.absent or bool(self.report and self.report.kubelet_silent)

    @property
    def cut_off(self) -> bool:
        return bool(self.current and self.report and self.report.cut_off)


class Neighbours:
    """The table of the pool's other nodes, which is updated from the coordinator's pod reports."""

    def __init__(self, own_name: str, known: Iterable[str], silent: Container[str], now: float) -> None:
        """`known` are the nodes from an earlier run.

        After a power cut, no coordinator remembers a node that stayed off.
        """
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
            node.report, node.current = news.statements.get(name, node.report), name in stated
            if name in members:
                node.member_at, node.needed_at = now, now
            if node.current or name not in members:  # a hub that is back gets time to send its report
                node.stated_at = now
            if node.current:
                node.absent = False
            elif now - node.stated_at >= GRACE_SECONDS:
                node.absent, node.report = False, None
            elif now - node.member_at >= GRACE_SECONDS:
                node.absent = True
        self.in_contact = True

    def lose_contact(self) -> None:
        """Notes that the coordinator is lost. That says nothing about the other nodes, so none becomes silent by it."""
        self.in_contact = False
        for node in self.nodes.values():
            node.current = False

    def tidy(self, followed: Container[str], now: float, *, online: bool = False) -> None:
        """Drops the state for which the cloud is the better source.

        `followed` are the nodes that are still overlaid.
        """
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
                node.report = None
