"""A benchmark's result, and how it is printed."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from kubewire.runtime.program import print_table
from lab.story import Narrator, tell


class Row(NamedTuple):
    measure: str
    figure: str
    target: str = ""
    met: bool = True


def report(rows: Sequence[Row]) -> bool:
    """Prints them. True if every target was met."""
    print_table([("", "MEASURED", "TARGET", ""), *((*row[:3], "" if row.met else "MISSED") for row in rows)])
    return all(row.met for row in rows)


Part = Callable[[Path, Narrator], Awaitable[list[Row]]]


def run_part(measure: Part) -> int:
    """The exit code: 1 if a target was missed."""

    async def story(folder: Path) -> bool:
        return report(await measure(folder, Narrator()))

    return tell(story)
