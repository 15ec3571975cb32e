"""The results that a check can report."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass


class Severity(enum.Enum):
    """How a finding is rated. Only a FAULT makes doctor exit with 1."""

    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"
    FAULT = "fault"


@dataclass(frozen=True)
class Finding:
    """One result of a check, with advice on how to fix it if it is a warning or a fault."""

    verdict: Severity
    message: str
    fix: str = ""


Findings = Iterator[Finding]


class CannotTell(Exception):  # noqa: N818
    """Raised to end a check as skipped. Another check reports the cause."""


def ok(message: str) -> Finding:
    return Finding(Severity.OK, message)


def warning(message: str, fix: str) -> Finding:
    return Finding(Severity.WARNING, message, fix)


def fault(message: str, fix: str) -> Finding:
    return Finding(Severity.FAULT, message, fix)
