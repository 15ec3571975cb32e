"""Prints a benchmark's results against their targets."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kubewire.runtime.program import print_table
from lab.script import ProgressLog, run_script


class Row(NamedTuple):
    """Holds one measured figure, its target, and whether the target was met."""

    measure: str
    figure: str
    target: str = ""
    met: bool = True


def report(rows: Sequence[Row]) -> bool:
    """Prints the rows. Returns whether every target was met."""
    print_table([("", "MEASURED", "TARGET", ""), *((*row[:3], "" if row.met else "MISSED") for row in rows)])
    return all(row.met for row in rows)


def report_times(times: Mapping[tuple[str, int], Sequence[float]]) -> bool:
    """Prints the range of each measurement's runs. Returns whether every run met its target.

    A key is the measurement's name and its target in seconds, where 0 means no target.
    """
    rows = [(name, f"{min(runs):.1f} to {max(runs):.1f} s", target or "none") for (name, target), runs in times.items()]
    print_table([("", "TOOK", "TARGET"), *rows])
    return all(max(runs) <= target for (_, target), runs in times.items() if target)


Part = Callable[[Path, ProgressLog], Awaitable[list[Row]]]


def run_part(measure: Part) -> int:
    """Runs one benchmark and prints its rows. Returns the exit code, which is 1 if a target was missed."""

    async def script(folder: Path) -> bool:
        return report(await measure(folder, ProgressLog()))

    return run_script(script)
