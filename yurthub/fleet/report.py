"""Completes a Hub's status from the facts: its health, its conditions and its words, within the CRD's limits. Pure."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from kubewire.runtime.program import printable
from poolapi import fleet
from poolapi.fleet import (
    LONGEST_TEXT,
    MOST_ENTRIES,
    Condition,
    FailedCheck,
    HubStatus,
    Summary,
    as_time,
    duration_in_words,
    in_words,
)
from poolapi.pool_settings import APPLIED, APPLYING

STOPPED = "the hub was stopped"
_COLUMN = 120


def clipped(text: str, most: int = LONGEST_TEXT) -> str:
    """The text is shown in an operator's terminal, and parts of it come from pods and servers."""
    text = printable(text[: most + 1])
    return text if len(text) <= most else f"{text[: most - 3]}..."


def _conditions(status: HubStatus, unchecked: str, *, running: bool) -> Iterator[tuple[str, str, str, str]]:
    """Messages are left out where another field has them, since each byte crosses the link."""
    yield (fleet.RUNNING, "True", "Running", "") if running else (fleet.RUNNING, "False", "Stopped", "")
    if status.offline_ready is None:
        yield fleet.OFFLINE_READY, "Unknown", "NotChecked", clipped(unchecked)
    else:
        yield fleet.OFFLINE_READY, str(status.offline_ready), "Passed" if status.offline_ready else "ChecksFailed", ""
    if settings := status.settings:
        word = {APPLIED: "True", APPLYING: "Unknown"}.get(settings.state, "False")
        yield fleet.SETTINGS_APPLIED, word, settings.state, settings.message if word == "False" else ""


def _summary(status: HubStatus) -> Summary:
    counts, outage = status.link_bytes, status.last_outage
    return Summary(
        problem=clipped(status.first_problem, _COLUMN),
        link_today=in_words(counts.today) if counts else "",
        link_this_month=in_words(counts.this_month) if counts else "",
        saved_this_month=in_words(counts.saved_this_month) if counts else "",
        last_outage=f"{duration_in_words(outage.seconds)} on {outage.ended_at:%Y-%m-%d}" if outage else "",
    )


def completed(facts: HubStatus, unchecked: str, earlier: HubStatus, time: float, *, running: bool = True) -> HubStatus:
    """`unchecked` says why there is no offline verdict. A condition that has not turned keeps its time in `earlier`."""
    problems = tuple(map(clipped, facts.problems[:MOST_ENTRIES])) if running else (STOPPED,)
    status = replace(
        facts,
        health=fleet.OFFLINE if not running else fleet.DEGRADED if problems else fleet.HEALTHY,
        problems=problems,
        failed_checks=tuple(FailedCheck(it.check, clipped(it.message)) for it in facts.failed_checks[:MOST_ENTRIES]),
        settings=facts.settings and replace(facts.settings, message=clipped(facts.settings.message)),
        reported_at=as_time(time),
    )
    conditions = []
    for kind, word, reason, message in _conditions(status, unchecked, running=running):
        before = earlier.condition(kind)
        since = before.last_transition_time if before and before.status == word else as_time(time)
        conditions.append(Condition(kind, word, reason, since, message))
    return replace(status, summary=_summary(status), conditions=tuple(conditions))
