"""A benchmark's result, and how it is printed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kubewire.program import print_table


class Row(NamedTuple):
    measure: str
    figure: str
    target: str = ""
    met: bool = True


def report(rows: Sequence[Row]) -> bool:
    """Prints them. True if every target was met."""
    print_table([("", "MEASURED", "TARGET", ""), *((*row[:3], "" if row.met else "MISSED") for row in rows)])
    return all(row.met for row in rows)
