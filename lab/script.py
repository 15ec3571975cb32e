"""What the demos and benchmarks share: a running commentary, and a folder that goes when they end."""

from __future__ import annotations

import asyncio
import signal
import tempfile
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any


class ProgressLog:
    def __init__(self) -> None:
        self._began = time.monotonic()

    def say(self, text: str, end: str = "\n") -> None:
        print(f"[{time.monotonic() - self._began:4.0f}s] {text}", end=end, flush=True)


def run_script(script: Callable[[Path], Coroutine[Any, Any, bool]]) -> int:
    """The exit code: 0 if the story came out as it should."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with it ignored
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with tempfile.TemporaryDirectory(prefix="yurthub-demo-") as folder:
        try:
            return 0 if asyncio.run(script(Path(folder))) else 1
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
