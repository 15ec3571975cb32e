"""Counts the IP bytes on the link of a site of five real nodes, in an ordinary day. It needs root on Debian."""

from __future__ import annotations

import argparse
import asyncio
import sys
from collections.abc import Sequence
from pathlib import Path

from bench.report import report
from bench.shop import chart, figures, tables
from bench.shop.contenders import ETCD, FLANNEL, OPENYURT, Contender, named_program
from bench.shop.workload import IDLE_MINUTES, Part
from kubewire.runtime.program import print_table
from lab.kubeadm import missing
from lab.processes import spawn
from lab.script import run_script
from release.bundle import SOURCE

_MANUALS_CHART = SOURCE / "docs" / "shop.svg"
_SHORTEST_IDLE_MINUTES = 0.5


def _parse(arguments: list[str]) -> argparse.Namespace:
    about = f"{ETCD} must name etcd 3.5. {FLANNEL} names flanneld, and {OPENYURT} OpenYurt's yurthub."
    parser = argparse.ArgumentParser(prog="python -m bench.shop", description=__doc__, epilog=about)
    add = parser.add_argument
    about = "which to measure; with none, it only prints what --figures holds"
    add("--contenders", nargs="*", type=Contender, choices=list(Contender), default=list(Contender), help=about)
    about = "which to measure; idle is added unless --figures has it, since its rate is subtracted from the others"
    add("--parts", nargs="+", type=Part, choices=list(Part), default=list(Part), help=about)
    add("--idle-minutes", type=float, default=IDLE_MINUTES, metavar="N", help=f"by default {IDLE_MINUTES}")
    about = "a folder that keeps each part's figures; those of earlier runs are joined with the new ones"
    add("--figures", type=Path, metavar="FOLDER", help=about)
    add("--at-once", type=int, default=2, metavar="N", help="how many contenders run side by side; by default 2")
    add("--breakdown", action="store_true", help="also show the idle part by node and by kind of request")
    add(
        "--chart",
        type=Path,
        metavar="FILE",
        help="an .svg or .png to draw; by default a full run redraws docs/shop.svg",
    )
    given = parser.parse_args(arguments)
    if given.chart and (given.chart.suffix not in (".svg", ".png") or not given.chart.parent.is_dir()):
        parser.error("--chart: name an .svg or .png file in a folder that exists")
    if not _SHORTEST_IDLE_MINUTES <= given.idle_minutes <= 1440:
        parser.error(f"--idle-minutes: give from {_SHORTEST_IDLE_MINUTES} to 1440")
    if given.at_once < 1:
        parser.error("--at-once: give 1 or more")
    try:
        if given.contenders:
            _leave_out_what_cannot_run(given)
        if given.figures:
            given.figures.mkdir(parents=True, exist_ok=True)
        if not (given.figures and figures.load(given.figures)) and not (given.contenders and given.parts):
            raise ValueError("there is nothing to measure, and no --figures to print")
    except (ValueError, OSError) as error:
        parser.error(str(error))
    return given


def _leave_out_what_cannot_run(given: argparse.Namespace) -> None:
    if lacking := missing() + ([] if named_program(ETCD) else [f"etcd 3.5 in {ETCD}"]):
        raise ValueError(f"this benchmark needs {'; '.join(lacking)}")
    if not named_program(OPENYURT) and Contender.OPENYURT in given.contenders:
        print(f"Leaving out OpenYurt, since {OPENYURT} does not name its yurthub.")
        given.contenders = [each for each in given.contenders if each is not Contender.OPENYURT]
    if not named_program(FLANNEL):
        print(f"Leaving out flannel and the part Nodes, since {FLANNEL} does not name a flanneld.")
        given.parts = [each for each in given.parts if each is not Part.NODES]


async def _measure(given: argparse.Namespace, folder: Path) -> list[Contender]:
    """Returns the contenders that failed. The figures that they were to replace are gone."""
    turns = asyncio.Semaphore(given.at_once)

    async def fails(contender: Contender) -> bool:
        parts = {*given.parts, *([] if figures.path_of(folder, contender, Part.IDLE).exists() else [Part.IDLE])}
        async with turns:
            for part in parts:
                figures.path_of(folder, contender, part).unlink(missing_ok=True)
            child = await spawn(sys.executable, "-m", "bench.shop.run", contender, folder, given.idle_minutes, *parts)
            try:
                return bool(await child.wait())
            finally:
                if child.returncode is None:
                    child.terminate()
                    await child.wait()

    async with asyncio.TaskGroup() as tasks:
        runs = {each: tasks.create_task(fails(each)) for each in dict.fromkeys(given.contenders)}
    return [contender for contender, run in runs.items() if run.result()]


def _show(found: figures.Figures, breakdown: bool, chart_file: Path | None, failed: Sequence[Contender]) -> bool:
    shown = [tables.sample_table(found), tables.day_table(found)]
    shown.append(tables.idle_table(found, "Idle, by connection (MB a day)", lambda it: it.by_connection, tables.MB))
    if breakdown:
        shown.append(tables.idle_table(found, "Idle, by node (MB a day)", lambda it: it.by_node, tables.MB))
        shown.append(tables.idle_table(found, "Idle, requests to the apiserver a day", lambda it: it.requests))
    for table in shown:
        print()
        print_table(table)
    print()
    met, notes = report(list(tables.check_targets(found))), list(tables.shortcomings(found))
    notes += [f"{each.label}: FAILED, as it says above." for each in failed]
    if notes:
        print("\nThis is not a full run.", *notes, sep="\n  ")
    if found and (path := chart_file or (None if notes else _MANUALS_CHART)):
        chart.draw(found, path)
        print(f"\nThe chart is in {path}")
    return met and not failed


def main(arguments: list[str]) -> int:
    """Returns 1 if a contender failed, or a target was missed."""
    given = _parse(arguments)

    async def script(scratch: Path) -> bool:
        folder = (given.figures or scratch).absolute()
        sys.stdout.flush()
        failed = await _measure(given, folder)
        return _show(figures.load(folder), given.breakdown, given.chart, failed)

    return run_script(script)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
