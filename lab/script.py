"""Runs a demo or a benchmark in a temporary folder, and prints its progress."""

from __future__ import annotations

import asyncio
import signal
import tempfile
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any


class ProgressLog:
    """Prints lines of progress, each with the seconds since the start."""

    def __init__(self) -> None:
        self._began = time.monotonic()

    def say(self, text: str, end: str = "\n") -> None:
        print(f"[{time.monotonic() - self._began:4.0f}s] {text}", end=end, flush=True)


def run_script(script: Callable[[Path], Coroutine[Any, Any, bool]]) -> int:
    """Runs `script` with a temporary folder. Returns the exit code, which is 0 if `script` returned True."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with it ignored
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with tempfile.TemporaryDirectory(prefix="yurthub-demo-") as folder:
        try:
            return 0 if asyncio.run(script(Path(folder))) else 1
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
