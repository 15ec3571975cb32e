"""Gives one process a wrong clock, with Debian's libfaketime. Go programs, such as kubelet, are not affected."""

from __future__ import annotations

import time
from pathlib import Path

MONTH = 31 * 86400


def library() -> Path | None:
    return next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)


def shifted(seconds: float) -> dict[str, str]:
    """Returns an environment that shifts the clock, for `Daemon.env` or the `env` of `Site.add_hub`."""
    if not (found := library()):
        raise RuntimeError("a wrong clock needs Debian's libfaketime")
    return {
        "LD_PRELOAD": str(found),
        "FAKETIME": f"{round(seconds):+d}",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",
        "NO_FAKE_STAT": "1",
    }


def in_1970() -> dict[str, str]:
    return shifted(10 - time.time())


def a_month_ahead() -> dict[str, str]:
    return shifted(MONTH)
