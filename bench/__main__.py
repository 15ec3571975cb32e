"""`make bench`: the side-by-side comparison, and on request the other benchmarks."""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

from bench import chart, figures
from bench.compare import compare
from bench.contenders import ALONE, DIRECT, GATEWAY, POOL, Contender, add_peer_option, peers_of
from bench.report import report
from kubewire.runtime.program import print_table
from lab.script import ProgressLog, run_script

_COMPARISON = "compare"
_WITH_PEERS = ("gets", "dense", "disk")
_OTHERS = (
    *_WITH_PEERS,
    *("scaling", "filtering", "coordinator", "gateway", "limits", "idle", "soak"),
    *("failover", "offline", "site", "filters", "nfd", "stalled", "consistent", "leases", "events"),
    *("manager", "reports", "tunnel", "images", "sharing", "watches", "idle_watches", "refusals", "renewals"),
)
_README_CHART = Path(__file__).parent.parent / "docs" / "comparison.svg"


def _parse(arguments: list[str]) -> tuple[list[str], list[Contender], argparse.Namespace]:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parts = (_COMPARISON, *_OTHERS)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"all, or some of: {', '.join(parts)}")
    add_peer_option(parser)
    parser.add_argument("--chart", type=Path, default=_README_CHART, metavar="FILE", help="an .svg or .png to draw")
    given = parser.parse_args(arguments)
    if unknown := set(given.parts) - {"all", *parts}:
        parser.error(f"no such part: {', '.join(sorted(unknown))}; there are all, {', '.join(parts)}")
    if given.chart.suffix not in (".svg", ".png") or not given.chart.parent.is_dir():
        parser.error("--chart: name an .svg or .png file in a folder that exists")
    contenders = [DIRECT, ALONE, POOL, GATEWAY, *peers_of(parser, given.peer)]
    return list(parts) if "all" in given.parts else given.parts or [_COMPARISON], contenders, given


def main(arguments: list[str]) -> int:
    """Runs the chosen parts. Returns 1 if one of them failed or missed a target."""
    parts, contenders, given = _parse(arguments)
    chart_file, peers = given.chart, [f"--peer={each}" for each in given.peer]

    async def comparison(folder: Path) -> bool:
        found = await compare(folder, ProgressLog(), contenders)
        print()
        print_table(figures.table(found))
        chart.draw(found, chart_file)
        print(f"\nThe chart is in {chart_file}\n")
        return report(list(figures.check_targets(found)))

    missed = []
    for number, part in enumerate(parts, 1):
        print(f"\n=== {part} ({number} of {len(parts)}) ===", flush=True)
        command = [sys.executable, "-m", f"bench.{part}", *(peers if part in _WITH_PEERS else ())]
        code = run_script(comparison) if part == _COMPARISON else subprocess.call(command)
        if code > 128:  # interrupted
            return code
        missed += [part] if code else []
    print(f"\nMissed a target, or failed: {', '.join(missed)}" if missed else "\nEvery target was met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
