"""What the planner is told of a fleet, and what it answers. The same for a DaemonSet and for a hub's release."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from coordinator.manager.rollouts.record import Record
from coordinator.manager.rollouts.terms import NO_TERMS, Terms

COMPLETE, PROGRESSING, SOAKING, PULLING = "Complete", "Progressing", "Soaking", "PullingImage"
FOR_CANARY, FOR_WAVE, FOR_WINDOW = "WaitingForCanary", "WaitingForWave", "WaitingForWindow"
FOR_NODES, FOR_REQUESTS, HELD = "WaitingForNodes", "WaitingForRequests", "Held"
STOPPED, SILENT, NOT_PULLED, INVALID = "Stopped", "NodesSilent", "ImageNotPulled", "Invalid"
NEED_ATTENTION = (STOPPED, SILENT, NOT_PULLED, INVALID)
_MOST_NAMES = 3


class Image(Enum):
    """How far the new version's images have come to one node."""

    ABSENT = auto()
    PULLING = auto()
    THERE = auto()


class Pull(NamedTuple):
    """The state of one node's pull, and why it does not get on."""

    image: Image = Image.ABSENT
    problem: str = ""


NO_PULL = Pull()


@dataclass(frozen=True, slots=True)
class Target:
    """One node. It holds no time, since a node's clock may be wrong."""

    name: str
    online: bool = True
    updated: bool = False
    changing: bool = False
    """Whether it is between two versions. It is then neither `updated` nor `ready`."""
    ready: bool = True
    restarts: int = 0
    """Any number that changes when what it runs is restarted."""
    failure: str = ""
    """Why the new version has failed here, if that is clear before the deadline."""
    detail: str = ""
    """Why it is not ready."""
    pull: Pull = NO_PULL
    goes_last: bool = False
    degraded: bool = False
    """Whether it has a problem, although it may count as `ready`."""
    revision: str = ""

    @property
    def is_ailing(self) -> bool:
        return self.degraded or not self.ready

    @property
    def is_old(self) -> bool:
        return not (self.updated or self.changing)


@dataclass(frozen=True, slots=True)
class Site:
    """A pool's nodes, or one node that is in no pool."""

    name: str
    nodes: Sequence[Target]
    terms: Terms = NO_TERMS
    busy: str = ""
    """What else is under way there, so that no node may begin."""
    away: bool = False
    """Whether that is on a node that is offline, and may so last."""
    is_pool: bool = True


@dataclass(frozen=True, slots=True)
class Rules:
    """One rollout's limits. Times are in seconds."""

    soak: float
    """How long the first node, and then each wave, must run the version before the next begins."""
    deadline: float
    """How long a node may take to become ready."""
    most_at_once: int
    settle: float = 0
    """How long any other node must be ready before its site goes on."""
    on_request: bool = False
    """Whether a node is only offered the version, and somebody there changes it."""


class Reason(NamedTuple):
    """Where a rollout or one of its sites stands, as a word and as a sentence."""

    word: str
    message: str = ""


@dataclass(frozen=True, slots=True)
class Progress:
    """What an operator is shown of one rollout."""

    reason: Reason
    nodes: int = 0
    updated: int = 0
    wave: int = 0
    sites: dict[str, Reason] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Plan:
    """The next step. The caller must have stored `record` before it replaces anything."""

    record: Record
    progress: Progress
    pull: list[str]
    """The nodes that are to begin their pull."""
    replace: list[str]
    offered: frozenset[str]
    """The old nodes that the version may reach by now."""
    is_active: bool
    """Whether an online node is pulling, changing or soaking."""
    due: float = math.inf
    """When time alone will change the plan."""


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
