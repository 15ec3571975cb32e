"""Runs a hub, and prints each long turn of its event loop: `turn START SECONDS CPU_SECONDS`, on the monotonic clock.

Time in which the loop's thread was ready but had no core is left out, since that is the machine's doing.
"""

from __future__ import annotations

import asyncio
import os
import sys
import time
from collections.abc import Coroutine
from typing import Any
from unittest.mock import patch

import uvloop

from yurthub.cli.main import main

_TICK_SECONDS, _WORTH_PRINTING = 0.002, 0.005
_run = uvloop.run


async def _timed(hub: Coroutine[Any, Any, int]) -> int:
    loop, schedstat = asyncio.get_running_loop(), os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def clocks() -> tuple[float, float, float]:
        queued = os.pread(schedstat, 100, 0)
        at = time.monotonic()
        while (again := os.pread(schedstat, 100, 0)).split()[1] != queued.split()[1]:
            queued, at = again, time.monotonic()
        return at, int(queued.split()[1]) / 1e9, time.thread_time()

    def tick(before: tuple[float, float, float]) -> None:
        after = clocks()
        passed, queued, cpu = (late - early for early, late in zip(before, after, strict=True))
        if passed - queued > _WORTH_PRINTING:
            print("turn", before[0], passed - queued, cpu, flush=True)
        loop.call_later(_TICK_SECONDS, tick, after)

    tick(clocks())
    return await hub


if __name__ == "__main__":
    with patch("uvloop.run", lambda hub: _run(_timed(hub))):
        sys.exit(main())
