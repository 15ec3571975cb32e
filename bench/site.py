"""Measures how soon a site of two real nodes, with no cloud, stops sending traffic to a failed pod or node."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Awaitable
from pathlib import Path

from bench.report import report_times
from lab.node import missing
from lab.script import run_script
from lab.two_nodes import open_two_nodes

_RUNS = 3


async def _bench(folder: Path) -> bool:
    if lacking := [*missing(), *([] if shutil.which("go") else ["Go"])]:
        print("This benchmark runs real nodes, which need:", *lacking, sep="\n  ", file=sys.stderr)
        return False
    figures: dict[tuple[str, int], list[float]] = {}

    async def timed(name: str, target: int, *steps: Awaitable[object]) -> None:
        began = time.monotonic()
        for step in steps:
            await step
        figures.setdefault((name, target), []).append(time.monotonic() - began)

    async with open_two_nodes(folder) as shop:
        back = shop.back
        await shop.cut()
        for run in range(1, _RUNS + 1):
            print(f"A failed probe, and a power cut: run {run} of {_RUNS}", flush=True)
            stock = await shop.pod("stock")
            # The probe runs every second, and has to fail twice. That time is counted.
            (await back.exec("default", stock.pod, "rm", "/www/ready")).checked()
            await timed("A failing pod leaves the other node's rules", 5, shop.rules_send_to(stock.address, False))
            (await back.exec("default", stock.pod, "touch", "/www/ready")).checked()
            await timed("It is back in them", 0, shop.rules_send_to(stock.address))
            await back.hub.cache_saved()
            await timed(
                "A killed node's pod leaves them", 20, back.power_off(), shop.rules_send_to(stock.address, False)
            )
            await timed("From power-on, it answers at a new address", 0, back.power_on(), shop.stock_answers())
    return report_times(figures)


if __name__ == "__main__":
    sys.exit(run_script(_bench))
