"""Draws charts of bars, such as the README's of the comparison."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.contenders import DIRECT
from bench.figures import OURS, Figures, Measure, shown

_PANELS = {
    Measure.UPDATE_BYTES: "Link bytes, 10 nodes and 1,000 updates (MB)",
    Measure.LISTS: "Lists a second (more is better)",
    Measure.EVENT_CPU: "CPU per delivered event (µs)",
    Measure.LARGE_MEMORY: "Memory with 10,000 slices (MB)",
    Measure.DELAY_P99: "Delay added to an event, p99 (ms)",
    Measure.GET: "Delay added to a proxied GET, p50 (ms)",
}


def _colour(name: str) -> str:
    return "#1f6fb2" if name in OURS else "#9aa0a6" if name == DIRECT.name else "#d9822b"


def draw(figures: Figures, path: Path) -> None:
    panels = {
        title: {name: found[measure] for name, found in figures.items() if measure in found}
        for measure, title in _PANELS.items()
    }
    draw_panels(panels, path)


def draw_panels(panels: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """Draws six panels, each a title and its contenders' values, in the format that the path's suffix names."""
    bars_in_panel = max(map(len, panels.values()))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "yurthub", "font.size": 9}):
        figure = Figure(figsize=(9, 3 * (0.5 + 0.22 * bars_in_panel)), layout="constrained")
        for panel, (title, values) in zip(figure.subplots(3, 2).flat, panels.items(), strict=True):
            widths = [each if math.isfinite(each) else 0 for each in values.values()]
            bars = panel.barh(list(values), widths, color=list(map(_colour, values)))
            panel.bar_label(bars, list(map(shown, values.values())), padding=3)
            panel.set_title(title, loc="left", fontsize=9, fontweight="bold")
            panel.invert_yaxis()
            panel.margins(x=0.15)
            panel.set_xticks([])
            panel.tick_params(length=0)
            panel.spines[["top", "right", "bottom"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
