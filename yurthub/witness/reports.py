"""Decides when a hub has to write its reports. No I/O."""

from __future__ import annotations

import math

from poolapi.absences import REFRESH_SECONDS, Question, Questions, Report
from poolapi.fleet import as_time
from yurthub.witness.hearing import Hearing


class Reports:
    """Answers the manager's questions from a `Hearing`, and remembers what the cloud holds of the answers."""

    def __init__(self, own_name: str, hearing: Hearing) -> None:
        self._own_name, self._hearing = own_name, hearing
        self.asked: tuple[Question, ...] = ()
        self._quorum = 1
        self._latest: list[Report] = []
        self._written: list[Report] | None = []
        """None from the start of a write until it succeeds: one that fails may still have been stored."""
        self._written_at = -math.inf

    @property
    def idle(self) -> bool:
        """Whether nothing is asked, and the last answers have been withdrawn."""
        return not self.asked and self._written == []

    def ask(self, questions: Questions) -> None:
        self.asked = tuple(each for each in questions.nodes if each.node != self._own_name)
        self._quorum = questions.quorum

    def begin_write(self, now: float, cloud_time: float) -> list[Report] | None:
        """Returns the reports to write now, or None if the cloud's will do. Call `written` once they are stored."""
        earlier = {(each.node, each.absent_since): each for each in self._latest}
        found = [
            # While nothing can be said, the last report stands with its own time, and so goes stale.
            self._report(each, now, cloud_time - now) or earlier.get((each.node, each.absent_since))
            for each in self.asked
        ]
        self._latest = [each for each in found if each]
        if self._written is not None and _findings(self._latest) == _findings(self._written):
            newer = any(each.finding.expires and each not in self._written for each in self._latest)
            if not newer or now - self._written_at < REFRESH_SECONDS:
                return None
        self._written, self._written_at = None, now
        return self._latest

    def written(self) -> None:
        self._written = self._latest

    def _report(self, question: Question, now: float, offset: float) -> Report | None:
        if not (seen := self._hearing.observe(question.node, self._quorum, now)):
            return None
        heard = None if seen.last_heard_at is None else as_time(seen.last_heard_at + offset)
        return Report(question.node, question.absent_since, seen.finding, as_time(seen.at + offset), heard)


def _findings(reports: list[Report]) -> list[object]:
    return [(each.node, each.absent_since, each.finding) for each in reports]
