"""Turns the figures into tables, and judges them against the targets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from bench.report import Row
from bench.shop.contenders import Contender
from bench.shop.figures import Figures, Sample, bytes_a_day, total_a_day
from bench.shop.workload import DAY_SECONDS, DAYS_IN_MONTH, IDLE_MINUTES, NODES_IN_SITE, Part

MB = 1e6
_MOST_OF_OPENYURT = 1 / 20
_MOST_IDLE_MB = {Contender.POOL: 20, Contender.GATEWAY: 5}
_MOST_WATCHERS = {
    (Part.NODES, Contender.POOL): 1.2,
    (Part.NODES, Contender.GATEWAY): 0.25,
    (Part.CONFIGURATION, Contender.GATEWAY): 0.25,
}
Table = list[list[str]]


def shown(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _over(value: float | None, unit: float | None) -> float | None:
    return value / unit if value is not None and unit else None


def _share_of_openyurt(figures: Figures, contender: Contender) -> float | None:
    own, theirs = (total_a_day(figures, each, with_release=False) for each in (contender, Contender.OPENYURT))
    return _over(own, theirs)


def _idle_mb_of_node(figures: Figures, contender: Contender) -> float | None:
    return _over(bytes_a_day(figures, contender, Part.IDLE), NODES_IN_SITE * MB)


def _direct_watchers(figures: Figures, contender: Contender, part: Part) -> float | None:
    """Each node of the direct site has one watcher of Nodes, and one of the ConfigMap."""
    one = _over(bytes_a_day(figures, Contender.DIRECT, part), NODES_IN_SITE)
    return _over(bytes_a_day(figures, contender, part), one)


def day_table(figures: Figures) -> Table:
    table = [["", *(each.label for each in figures)]]

    def add(name: str, figure: Callable[[Contender], float | None], unit: float = 1) -> None:
        table.append([name, *(shown(_over(figure(each), unit)) for each in figures)])

    for part in Part:
        add(f"{part.label} (MB a day)", partial(bytes_a_day, figures, part=part), MB)
    for name, with_release in (("Without the release", False), ("In all", True)):
        total = partial(total_a_day, figures, with_release=with_release)
        add(f"{name} (MB a day)", total, MB)
        add(f"{name} (MB a month)", total, MB / DAYS_IN_MONTH)
    add("Without the release, as a share of OpenYurt's", partial(_share_of_openyurt, figures))
    add("Idle, for a node (MB a day)", partial(_idle_mb_of_node, figures))
    for part in (Part.NODES, Part.CONFIGURATION):
        add(f"{part.label}, in direct watchers", partial(_direct_watchers, figures, part=part))
    return table


def sample_table(figures: Figures) -> Table:
    """Shows what was counted, before it was scaled."""
    table = [["Samples", "", "Bytes", "Seconds", "Events", "Commit"]]
    for contender, parts in figures.items():
        for part, it in parts.items():
            counts = (f"{it.sample.total:,}", f"{it.sample.seconds:.0f}", str(it.sample.events or ""))
            table.append([contender.label, part.label, *counts, it.commit])
    return table


def idle_table(figures: Figures, title: str, counts: Callable[[Sample], dict[str, int]], unit: float = 1) -> Table:
    """Breaks the idle part down, scaled to a day, with the largest rows first."""
    idle = {name: parts[Part.IDLE].sample for name, parts in figures.items() if Part.IDLE in parts}
    scaled = [
        {key: count * DAY_SECONDS / it.seconds / unit for key, count in counts(it).items()} for it in idle.values()
    ]
    sums: Counter[str] = Counter()
    for each in scaled:
        sums.update(each)
    rows = [[key, *(shown(each.get(key)) for each in scaled)] for key, _ in sums.most_common()]
    return [[title, *(each.label for each in idle)], *rows]


def check_targets(figures: Figures) -> Iterator[Row]:
    """Yields a row for each target. One that these figures cannot judge says so, and is not missed."""

    def row(name: str, contender: Contender, figure: float | None, most: float) -> Row:
        measure, target = f"{contender.label}: {name}", f"at most {most:g}"
        return (
            Row(measure, "not measured", target)
            if figure is None
            else Row(measure, shown(figure), target, figure <= most)
        )

    share = _share_of_openyurt(figures, Contender.GATEWAY)
    yield row("the day without the release, as a share of OpenYurt's", Contender.GATEWAY, share, _MOST_OF_OPENYURT)
    for contender, most_idle in _MOST_IDLE_MB.items():
        yield row("idle, for a node (MB a day)", contender, _idle_mb_of_node(figures, contender), most_idle)
    for (part, contender), most in _MOST_WATCHERS.items():
        yield row(f"{part.label}, in direct watchers", contender, _direct_watchers(figures, contender, part), most)


def shortcomings(figures: Figures) -> Iterator[str]:
    """Says how these figures fall short of a full run."""
    for contender in Contender:
        parts = figures.get(contender, {})
        if lacking := [each for each in Part if each not in parts]:
            yield f"{contender.label}: {'left out' if not parts else 'lacks ' + ', '.join(lacking)}."
        if Part.IDLE in parts and (seconds := round(parts[Part.IDLE].sample.seconds)) < IDLE_MINUTES * 60:
            yield f"{contender.label}: idle for only {seconds} s, which can miss status reports and renewed watches."
        if not all(each.with_flannel for each in parts.values()):
            yield f"{contender.label}: ran without flannel, so nothing watched Nodes and the idle part is too low."
