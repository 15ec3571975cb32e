"""Tells a dead node of a pool from one that is cut off, by what its neighbours report. No I/O.

| The pool's nodes that the cloud hears | Reason | Pods released |
|---|---|---|
| are fewer than half of the pool | POOL_UNREACHABLE | |
| include one that hears the node | HEARD, or DIVIDED if another does not | |
| include half of the pool with a fresh `SILENT` | SILENT, or ANNOTATED | all, or only ours |
| include half with that or `SILENT_WITHOUT_COORDINATOR` | NO_COORDINATOR | only ours |
| have reported anything else, or nothing | TOO_FEW | |

The Node's condition is the record of a verdict. Pods are released only once it is written, and their time is counted
from it, so a manager that takes over needs nothing else.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from coordinator.manager.tolerations import NodeTerms, PodTerms, can_be_released
from poolapi.absences import FRESH_SECONDS, MOST_QUESTIONS, Finding, Question, Questions, Report
from poolapi.fleet import as_time

ANSWER_SECONDS = 12.0
"""How long a verdict waits for the last hub to answer. That one may hear the node."""
NOTICE_SECONDS = 40.0
"""The soonest that Kubernetes taints a node that has lost power, and so begins to count its pods' tolerations."""
BACKDATE_SECONDS = 30.0
"""The most of a toleration that may have passed before the verdict. In the rest, the node can still come back."""
_UNDECIDED_SECONDS = 900.0
"""How long a pool is asked about a node that has no pod to release, only so that its condition is true."""
_CLOCKS_DIFFER = 10.0


class Reason(Enum):
    """The reason of a Node's condition."""

    SILENT = "ReportedSilent"
    ANNOTATED = "ReportedSilentButAnnotated"
    NO_COORDINATOR = "ReportedSilentWithoutCoordinator"
    HEARD = "HeardInPool"
    DIVIDED = "ReportsDivided"
    TOO_FEW = "TooFewReports"
    POOL_UNREACHABLE = "PoolUnreachable"
    NO_ADDRESS = "NoAddress"

    @property
    def is_silent(self) -> bool:
        return self in (Reason.SILENT, Reason.ANNOTATED, Reason.NO_COORDINATOR)


@dataclass(frozen=True, slots=True)
class Recorded:
    """What a Node's condition says."""

    reason: Reason | None
    """None if it is none of ours."""
    at: float


@dataclass(frozen=True, slots=True)
class Member:
    """What the manager needs to know of a Node, to judge it or to take its word."""

    terms: NodeTerms
    pool: str = ""
    heard: bool = True
    """Whether the cloud hears its kubelet, ready or not."""
    addresses: tuple[str, ...] = ()
    port: int = 0
    recorded: Recorded | None = None

    @property
    def is_in_question(self) -> bool:
        return bool(self.pool and self.terms.seconds and self.terms.absent_since is not None and not self.heard)

    @property
    def verdict(self) -> Recorded | None:
        """The condition, if it is about the present absence."""
        since = self.terms.absent_since
        return self.recorded if self.recorded and since is not None and self.recorded.at >= since else None


@dataclass(frozen=True, slots=True)
class Verdict:
    """What the reports on one node amount to."""

    reason: Reason
    pool_size: int
    present: int
    """How many of the pool's nodes the cloud hears."""
    silent_to: tuple[str, ...] = ()
    heard_by: tuple[str, ...] = ()
    last_heard_at: float = -math.inf
    awaited_by: tuple[str, ...] = ()


@dataclass(slots=True)
class Review:
    """The outcome of one look at all absent nodes."""

    verdicts: dict[str, Verdict] = field(default_factory=dict)
    """By node. One that waits for its first answers has none, nor has one for which they no longer matter."""
    questions: dict[str, Questions] = field(default_factory=dict)
    """By pool."""
    holds_until: float = math.inf
    """When it may change by the clock alone."""

    def released_from(self, name: str, node: Member, pod: PodTerms) -> float | None:
        """Returns the time from which the pod's own toleration runs, or None if the pod is not released."""
        verdict, recorded = self.verdicts.get(name), node.verdict
        if not (verdict and recorded and node.is_in_question and recorded.reason is verdict.reason):
            return None
        if not (verdict.reason.is_silent and (pod.ours or verdict.reason is Reason.SILENT) and _may_go(pod, node)):
            return None
        return max(verdict.last_heard_at + NOTICE_SECONDS, recorded.at - BACKDATE_SECONDS)


class Inquiry:
    """Decides what to ask each pool, and judges the answers. It remembers only since when it has asked."""

    def __init__(self) -> None:
        self._asked_at: dict[tuple[str, float], float] = {}
        """By node and absence."""

    def review(
        self,
        nodes: Mapping[str, Member],
        reports: Mapping[str, Mapping[str, Report]],
        pods_on: Callable[[str], Iterable[PodTerms]],
        now: float,
    ) -> Review:
        """`reports` are by the node whose Hub has them, and then by the node that they are about."""
        pools: dict[str, list[str]] = {each.pool: [] for each in nodes.values() if each.is_in_question}
        for name, node in nodes.items() if pools else ():
            if node.pool in pools:
                pools[node.pool].append(name)
        review, earlier, self._asked_at = Review(), self._asked_at, {}
        for pool, members in pools.items():
            present = sorted(each for each in members if nodes[each].heard)
            asked: list[Question] = []
            for name in sorted(each for each in members if nodes[each].is_in_question):
                node = nodes[name]
                since = node.terms.absent_since or 0
                matters = any(_may_go(pod, node) and can_be_released(pod, node.terms, now) for pod in pods_on(name))
                decided = bool(node.verdict and node.verdict.reason and node.verdict.reason.is_silent)
                if decided and not matters:
                    continue
                if len(present) < quorum(len(members)) or not (node.addresses and node.port):
                    reason = Reason.POOL_UNREACHABLE if len(present) < quorum(len(members)) else Reason.NO_ADDRESS
                    review.verdicts[name] = Verdict(reason, len(members), len(present))
                    continue
                if len(asked) == MOST_QUESTIONS:
                    continue
                asked_at = self._asked_at[name, since] = earlier.get((name, since), now)
                if not matters and now - asked_at > _UNDECIDED_SECONDS:
                    continue
                asked.append(Question(name, as_time(since), node.addresses, node.port))
                answers = _answers(asked[-1], present, reports, now)
                verdict = _judge(answers, len(members), len(present), annotated=node.terms.annotated)
                stands = node.verdict is not None and node.verdict.reason is verdict.reason
                if len(answers) < len(present) and now < asked_at + ANSWER_SECONDS and not stands:
                    review.holds_until = min(review.holds_until, asked_at + ANSWER_SECONDS)
                else:
                    review.verdicts[name] = verdict
                ends = (
                    each.observed_at.timestamp() + FRESH_SECONDS for each in answers.values() if each.finding.expires
                )
                review.holds_until = min([review.holds_until, *ends])
            if asked:
                review.questions[pool] = Questions(quorum(len(members)), tuple(asked))
        return review


def quorum(pool_size: int) -> int:
    return (pool_size + 1) // 2


def _may_go(pod: PodTerms, node: Member) -> bool:
    return pod.ours or not node.terms.annotated


def _answers(
    question: Question, present: Sequence[str], reports: Mapping[str, Mapping[str, Report]], now: float
) -> dict[str, Report]:
    """Returns the reports that count, by their author."""
    found = {}
    for name in present:
        report = reports.get(name, {}).get(question.node)
        if report and report.absent_since == question.absent_since and _is_fresh(report, now):
            found[name] = report
    return found


def _is_fresh(report: Report, now: float) -> bool:
    return not report.finding.expires or -_CLOCKS_DIFFER <= now - report.observed_at.timestamp() < FRESH_SECONDS


def _judge(answers: Mapping[str, Report], pool_size: int, present: int, *, annotated: bool) -> Verdict:
    by_finding: dict[Finding, list[str]] = defaultdict(list)
    for name, report in answers.items():
        by_finding[report.finding].append(name)
    heard, silent = by_finding[Finding.HEARD], by_finding[Finding.SILENT]
    either = sorted(silent + by_finding[Finding.SILENT_WITHOUT_COORDINATOR])
    if heard:
        return Verdict(Reason.DIVIDED if either else Reason.HEARD, pool_size, present, tuple(either), tuple(heard))
    if len(silent) >= quorum(pool_size):
        reason, witnesses = Reason.ANNOTATED if annotated else Reason.SILENT, silent
    else:
        reason, witnesses = Reason.NO_COORDINATOR if len(either) >= quorum(pool_size) else Reason.TOO_FEW, either
    times = [at.timestamp() for each in either if (at := answers[each].last_heard_at)]
    last_heard_at, awaited_by = max(times, default=-math.inf), tuple(by_finding[Finding.AWAITED])
    return Verdict(reason, pool_size, present, tuple(witnesses), (), last_heard_at, awaited_by)
