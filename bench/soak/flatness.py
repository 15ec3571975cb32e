"""What counts as flat. Pure: it is given readings that were taken at like moments, one for each round."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from bench.report import Row

FEWEST_ROUNDS = 9


class Reading(NamedTuple):
    memory: float
    tasks: float
    descriptors: float


ALLOWED = Reading(memory=2, tasks=2, descriptors=2)
"""Growth over all the judged rounds together. What leaks once in a round exceeds it in the shortest run."""
_NAMES = (("memory", " MB", 1), ("tasks", "", 0), ("file descriptors", "", 0))


def growth(values: Sequence[float]) -> float:
    """From the first to the last, along the median of all pairs' slopes, which one odd reading cannot tilt."""
    slopes = ((late - early) / (j - i) for (i, early), (j, late) in combinations(enumerate(values), 2))
    return statistics.median(slopes) * (len(values) - 1)


def judge(name: str, readings: Sequence[Reading]) -> list[Row]:
    """The first third is left out: there caches fill, and the allocator finds its level."""
    if len(readings) < FEWEST_ROUNDS:
        return [Row(name, f"{len(readings)} rounds", f"at least {FEWEST_ROUNDS}", met=False)]
    columns, rows = zip(*readings[len(readings) // 3 :], strict=True), []
    for (what, unit, digits), values, allowed in zip(_NAMES, columns, ALLOWED, strict=True):
        grown = growth(values)
        figure = f"{min(values):.{digits}f} to {max(values):.{digits}f}{unit}, trend {grown:+.1f}"
        rows.append(Row(f"{name}: {what}", figure, f"at most {allowed:+g}", grown <= allowed))
    return rows
