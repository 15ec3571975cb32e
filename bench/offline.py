"""Measures how soon a real node works again after a reboot with no cloud, and how soon a silent link is noticed."""

from __future__ import annotations

import asyncio
import sys
import time
from pathlib import Path

from bench.report import report_times
from lab.node import missing
from lab.processes import eventually
from lab.script import run_script
from lab.shop import Shop, open_shop

_RUNS = 3
_BOOT_TARGET, _NOTICE_TARGET = 10, 20


async def _silence(shop: Shop) -> tuple[float, float]:
    """Stalls the link. Returns the seconds until the hub notices, and until every request sent before then ends."""
    hub = shop.node.hub
    await hub.link.restore()
    await eventually(hub.reaches_cloud, "the link to be healthy")
    await hub.api.read("/version")
    hub.link.stall()
    began = time.monotonic()
    async with asyncio.TaskGroup() as requests:
        while await hub.reaches_cloud():
            requests.create_task(hub.api.get("/version"))
            requests.create_task(hub.api.call("DELETE", "/api/v1/namespaces/default/pods/none"))
            await asyncio.sleep(0.25)
        noticed = time.monotonic() - began
    return noticed, time.monotonic() - began


async def _bench(folder: Path) -> bool:
    if lacking := missing():
        print("This benchmark runs a real node, which needs:", *lacking, sep="\n  ", file=sys.stderr)
        return False
    figures: dict[tuple[str, int], list[float]] = {}

    def note(name: str, target: int, seconds: float) -> None:
        figures.setdefault((name, target), []).append(seconds)

    async with open_shop(folder) as shop:
        for run in range(1, _RUNS + 1):
            print(f"A silent link, and two reboots: run {run} of {_RUNS}", flush=True)
            noticed, answered = await _silence(shop)
            note("A silent link is noticed", _NOTICE_TARGET, noticed)
            note("The last request that waited on it ends", _NOTICE_TARGET, answered)
            for link in ("silent", "refusing"):
                boot = await shop.reboot()
                note(f"Reboot, {link} link: pods run", _BOOT_TARGET, boot.pods_running)
                note(f"Reboot, {link} link: a Service answers by name", 0, boot.service_answering)
                await shop.node.hub.link.cut()
    return report_times(figures)


if __name__ == "__main__":
    sys.exit(run_script(_bench))
