"""How each command starts and ends."""

from __future__ import annotations

import asyncio
import contextlib
import faulthandler
import os
import resource
import signal
import sys
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import uvloop

from kubewire.errors import ConfigError
from kubewire.runtime import footprint, systemd
from kubewire.runtime.logs import held_logs, journal_prefix
from kubewire.runtime.tasks import TaskOwner
from kubewire.version import VERSION

BAD_INPUT = 2


def release() -> str:
    return VERSION


def printable(text: str) -> str:
    """Escapes control characters, so that the text is one line with nothing that a terminal would obey."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def run_command(name: str, command: Callable[[Sequence[str]], int], arguments: Sequence[str] | None) -> int:
    if os.getpid() == 1:  # a container's first process would ignore SIGTERM until `run_daemon` handles it
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        return command(sys.argv[1:] if arguments is None else arguments)
    except ConfigError as error:
        print(f"{journal_prefix('error')}{name}: {printable(str(error))}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


class EssentialTasks(TaskOwner):
    """Tasks that a daemon cannot do without. If one ends, so does the daemon, and its supervisor restarts it."""

    def __init__(self, stop: asyncio.Event) -> None:
        super().__init__()
        self._stop = stop
        self.failed = False

    def start(self, *work: Coroutine[Any, Any, None]) -> None:
        for each in work:
            self.spawn(each).add_done_callback(self._check)

    def _check(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            self.failed = True
            self._stop.set()


def run_daemon(service: Callable[[EssentialTasks], contextlib.AbstractAsyncContextManager[object]]) -> int:
    """Keeps the service entered until SIGTERM or SIGINT. Returns the exit code."""

    async def run() -> int:
        stop = asyncio.Event()
        essentials = EssentialTasks(stop)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with contextlib.AsyncExitStack() as stack:
            with held_logs():
                await stack.enter_async_context(service(essentials))
            if period := systemd.watchdog_seconds():
                faulthandler.enable()  # the watchdog's SIGABRT then logs where each thread hung
                essentials.start(systemd.feed_watchdog(period))
            essentials.start(footprint.give_back(), footprint.collect_cycles())
            systemd.notify("READY=1")
            await stop.wait()
            systemd.notify("STOPPING=1")
        await essentials.close()
        return int(essentials.failed)

    # Each watch takes a descriptor, and the usual soft limit is 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    footprint.settle()
    return uvloop.run(run())


def print_table(rows: Sequence[Sequence[object]]) -> None:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        print("   ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
