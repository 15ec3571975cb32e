"""What a check can say."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass


class Severity(enum.Enum):
    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"
    FAULT = "fault"


@dataclass(frozen=True)
class Finding:
    verdict: Severity
    message: str
    fix: str = ""


Findings = Iterator[Finding]


class CannotTell(Exception):  # noqa: N818
    """Ends a check as skipped. Another check reports the cause."""


def ok(message: str) -> Finding:
    return Finding(Severity.OK, message)


def warning(message: str, fix: str) -> Finding:
    return Finding(Severity.WARNING, message, fix)


def fault(message: str, fix: str) -> Finding:
    return Finding(Severity.FAULT, message, fix)
