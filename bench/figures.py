"""Defines what the comparison measures, prints it as a table, and checks it against the targets."""

from __future__ import annotations

import math
from collections.abc import Iterator
from enum import Enum

from bench.contenders import ALONE, DIRECT, GATEWAY, POOL
from bench.report import Row


class Measure(Enum):
    """Names one row of the comparison. Each value is the row's printed title."""

    LIST_BYTES = "Link, the first lists (MB)"
    UPDATE_BYTES = "Link, 1,000 updates (MB)"
    EXACT = "Watchers of 20 with the apiserver's very bytes"
    LISTS = "Lists a second, protobuf"
    GZIP_LISTS = "Lists a second, protobuf, gzip accepted"
    JSON_LISTS = "Lists a second, JSON"
    EVENT_CPU = "CPU per delivered event (µs)"
    DELAY_P50 = "Delay added to an event, p50 (ms)"
    DELAY_P99 = "Delay added to an event, p99 (ms)"
    GET = "Delay added to a GET, p50 (ms)"
    MEMORY = "Memory, 1,000 slices (MB)"
    LARGE_MEMORY = "Memory, 10,000 slices (MB)"
    LARGE_PEAK = "Memory, 10,000 slices, peak (MB)"
    START = "Start to first list, no cloud (s)"


Figures = dict[str, dict[Measure, float]]
"""The results, by contender's name and then by measure."""

OURS = (ALONE.name, POOL.name, GATEWAY.name)


def shown(value: float | None) -> str:
    if value is None:
        return ""
    if math.isinf(value):
        return "never"
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.{1 if value >= 10 else 2}f}"


def table(figures: Figures) -> list[list[str]]:
    rows = [[measure.value, *(shown(found.get(measure)) for found in figures.values())] for measure in Measure]
    return [["", *figures], *rows]


def check_targets(figures: Figures) -> Iterator[Row]:
    """Yields a row for each target. Where all three of our arrangements must meet it, the worst one is shown."""

    def most(measure: Measure) -> float:
        return max(figures[name][measure] for name in OURS)

    def least(measure: Measure) -> float:
        return min(figures[name][measure] for name in OURS)

    def below(measure: Measure, bound: float) -> Row:
        return Row(measure.value, shown(most(measure)), f"under {bound}", most(measure) < bound)

    direct = figures[DIRECT.name]
    for name, target in ((POOL.name, 18), (GATEWAY.name, 1000)):
        share = direct[Measure.UPDATE_BYTES] / figures[name][Measure.UPDATE_BYTES]
        yield Row(f"{name}: the updates' bytes against direct", f"1/{share:.1f}", f"1/{target}", share >= target)
    yield Row(Measure.EXACT.value, shown(least(Measure.EXACT)), "20", least(Measure.EXACT) == 20)
    lists = (Measure.LISTS, Measure.GZIP_LISTS, Measure.JSON_LISTS)
    times = min(least(each) / direct[each] for each in lists)
    yield Row("Lists against the apiserver, in the least favourable form", f"{times:.1f} x", "5 x", times >= 5)
    yield below(Measure.DELAY_P99, 25)
    yield below(Measure.GET, 2)
    yield below(Measure.MEMORY, 70)
    yield below(Measure.START, 1.5)
    for name, other in figures.items():
        if name not in (DIRECT.name, *OURS):
            times = min(least(each) / other[each] for each in lists)
            yield Row(f"Against {name}: lists", f"{times:.1f} x", "over 1 x", times > 1)
            for measure, bound in ((Measure.EVENT_CPU, 1), (Measure.LARGE_MEMORY, 0.5), (Measure.LARGE_PEAK, 0.5)):
                times = most(measure) / other[measure]
                yield Row(f"  {measure.value}", f"{times:.2f} x", f"at most {bound} x", times <= bound)
