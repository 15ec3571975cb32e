"""Judges whether a program's size stays flat, from one reading for each round. It does no I/O."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from bench.report import Row

FEWEST_ROUNDS = 9


class Reading(NamedTuple):
    """Holds a program's megabytes, asyncio tasks and file descriptors, taken at the same point of each round."""

    memory: float
    tasks: float
    descriptors: float


# Growth over all the judged rounds together. From round to round, a hub's memory differs by about 1% either way.
_MEMORY_SHARE = 0.03
_COUNT = 2  # what leaks once in a round exceeds it in the shortest run
_NAMES = (("memory", " MB", 1), ("tasks", "", 0), ("file descriptors", "", 0))


def growth(values: Sequence[float]) -> float:
    """Returns the growth from first to last, along the median of all pairs' slopes, which one outlier cannot tilt."""
    slopes = ((late - early) / (j - i) for (i, early), (j, late) in combinations(enumerate(values), 2))
    return statistics.median(slopes) * (len(values) - 1)


def judge(name: str, readings: Sequence[Reading]) -> list[Row]:
    """Returns a row for each measure. It leaves out the first third, in which caches fill and the allocator settles."""
    if len(readings) < FEWEST_ROUNDS:
        return [Row(name, f"{len(readings)} rounds", f"at least {FEWEST_ROUNDS}", met=False)]
    judged, rows = readings[len(readings) // 3 :], []
    most = Reading(_MEMORY_SHARE * min(each.memory for each in judged), _COUNT, _COUNT)
    for (what, unit, digits), values, allowed in zip(_NAMES, zip(*judged, strict=True), most, strict=True):
        grown = growth(values)
        figure = f"{min(values):.{digits}f} to {max(values):.{digits}f}{unit}, trend {grown:+.1f}"
        rows.append(Row(f"{name}: {what}", figure, f"at most {allowed:+.{digits}f}", grown <= allowed))
    return rows
