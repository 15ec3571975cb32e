"""Decides what this hub can say of another node. No I/O: the caller gives the time, on a monotonic clock.

| The node | This hub | Finding |
|---|---|---|
| was heard in the last 20 s, by the coordinator or a probe | | HEARD |
| fails its probes | never heard its kubelet, and has listened for under 10 minutes | AWAITED |
| fails its probes | has a coordinator that hears half of the pool | SILENT |
| fails its probes | has none | SILENT_WITHOUT_COORDINATOR |

A hub *listens* while it reaches a coordinator or the cloud. After a start, or a minute with neither, it knows nothing:
the site may have lost power, and the others may still be booting.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from poolapi.absences import Finding
from poolapi.pod_reports import POLL_SECONDS, PodReportUpdate

LOST_SECONDS = 20.0
BOOT_SECONDS = 600.0
DEAF_SECONDS = 60.0
_SETTLE_SECONDS = 8.0
"""The time for the pool's hubs to meet at a coordinator. Until then, who is missing there says nothing."""
_LAPSE_SECONDS = 3 * POLL_SECONDS
"""How long a coordinator goes on listing a hub that has died."""
VOUCHING_SECONDS = 50.0
"""A hub that has started vouches for its kubelet for one Lease of 40 s, even if that has yet to start."""
_PROBING_SECONDS = 3.0
"""How long probes must have failed. kubelet refuses them for a moment when it restarts."""
_PROBE_LASTS_SECONDS = 8.0


@dataclass(frozen=True, slots=True)
class Observation:
    """A finding, when it was made, and when the node was last heard, if it was."""

    finding: Finding
    at: float
    last_heard_at: float | None = None


class Hearing:
    """Remembers when this hub last heard each other node, and how well it could have heard it since."""

    def __init__(self) -> None:
        self._listening_since = self._listened_at = -math.inf
        self._contact_since = self._contact_at = -math.inf
        self._in_contact = False
        self._at_coordinator: set[str] = set()
        self._silent_kubelets: set[str] = set()
        self._heard_at: dict[str, float] = {}
        self._first_heard_at: dict[str, float] = {}
        self._kubelet_awaited: set[str] = set()
        """The nodes whose hub has started, and has then found that kubelet has not."""
        self._failing: dict[str, tuple[float, float]] = {}
        """By node: when the first of its failed probes began, and when the last ended."""

    def note_cloud(self, now: float) -> None:
        """Notes that the cloud answers. While it does, this must be called well within DEAF_SECONDS."""
        self._listen(now)

    def note_pool(self, news: PodReportUpdate | None, now: float) -> None:
        """Takes the coordinator's answer to a poll, or None when this hub has lost or left that coordinator."""
        if news is None:
            self._in_contact = False
            return
        self._listen(now)
        if not self._has_contact(now):
            self._contact_since = now
        self._in_contact, self._contact_at = True, now
        self._at_coordinator = {*news.members, *news.stated}
        self._silent_kubelets = (self._silent_kubelets & self._at_coordinator).difference(news.statements)
        for name in (name for name, report in news.statements.items() if report.kubelet_silent):
            self._silent_kubelets.add(name)
            if self._was_heard_briefly(name):
                self._kubelet_awaited.add(name)
        for name in self._at_coordinator - self._silent_kubelets:
            self._hear(name, now - _LAPSE_SECONDS)

    def needs_probe(self, node: str, now: float) -> bool:
        """Whether to probe the node now. kubelet logs each probe, so a node that is heard gets few or none."""
        return now - self._heard_at.get(node, -math.inf) >= LOST_SECONDS / 2

    def note_probe(self, node: str, *, accepted: bool, began: float, now: float) -> None:
        if accepted:
            self._hear(node, now)
        else:
            first, last = self._failing.get(node, (began, began))
            self._failing[node] = first if began - last <= _PROBE_LASTS_SECONDS else began, now

    def observe(self, node: str, quorum: int, now: float) -> Observation | None:
        """Returns what can be said of the node, or None while that is about to become clear."""
        heard_at = self._heard_at.get(node)
        if heard_at is not None and now - heard_at < LOST_SECONDS:
            return Observation(Finding.HEARD, now)
        first, last = self._failing.get(node, (now, now))
        if last - first < _PROBING_SECONDS or now - last > _PROBE_LASTS_SECONDS:
            return None
        contact = self._has_contact(now)
        moving = (now - self._contact_since < _SETTLE_SECONDS) if contact else (now - self._contact_at < LOST_SECONDS)
        if moving:
            return None
        # A hub that is alone with a coordinator may itself be the one that has lost the LAN.
        in_company = contact and len(self._at_coordinator - {node}) >= quorum
        # Only a coordinator passes on that a hub is still there, and that its kubelet has yet to start.
        in_doubt = node in self._kubelet_awaited or (not in_company and self._was_heard_briefly(node))
        unproven = heard_at is None or in_doubt
        if now - self._listened_at > DEAF_SECONDS or (unproven and now - self._listening_since < BOOT_SECONDS):
            return Observation(Finding.AWAITED, last)
        return Observation(Finding.SILENT if in_company else Finding.SILENT_WITHOUT_COORDINATOR, last, heard_at)

    def _was_heard_briefly(self, node: str) -> bool:
        return self._heard_at.get(node, 0) - self._first_heard_at.get(node, 0) < VOUCHING_SECONDS

    def _has_contact(self, now: float) -> bool:
        return self._in_contact and now - self._contact_at <= _LAPSE_SECONDS

    def _listen(self, now: float) -> None:
        if now - self._listened_at > DEAF_SECONDS:
            self._listening_since = now
            self._heard_at.clear()
            self._first_heard_at.clear()
            self._kubelet_awaited.clear()
            self._failing.clear()
        self._listened_at = now

    def _hear(self, node: str, at: float) -> None:
        self._heard_at[node] = max(at, self._heard_at.get(node, at))
        if node in self._kubelet_awaited:  # either kubelet has started, or its hub has started again
            self._kubelet_awaited.remove(node)
            self._first_heard_at.pop(node, None)
        self._first_heard_at.setdefault(node, at)
        self._failing.pop(node, None)
