"""Draws the day's bytes, with a panel for the total and for each part."""

from __future__ import annotations

from pathlib import Path

from bench.chart import draw_panels
from bench.shop.figures import Figures, bytes_a_day, total_a_day
from bench.shop.tables import MB
from bench.shop.workload import Part


def draw(figures: Figures, path: Path) -> None:
    panels = {"The day without the release": {it: total_a_day(figures, it, with_release=False) for it in figures}}
    panels |= {part.label: {it: bytes_a_day(figures, it, part) for it in figures} for part in Part}
    in_mb = {
        f"{title} (MB a day)": {it.label: value / MB for it, value in values.items() if value is not None}
        for title, values in panels.items()
    }
    draw_panels(in_mb, path)
