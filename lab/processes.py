"""Runs child processes that cannot outlive the lab, and waits for conditions."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import fcntl
import inspect
import os
import random
import signal
import socket
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import aiohttp

from lab.programs import cache_folder

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl
_ports_given: set[int] = set()


@cache
def _port_locks() -> int:
    cache_folder().mkdir(parents=True, exist_ok=True)
    return os.open(cache_folder() / "ports.lock", os.O_CREAT | os.O_RDWR)


def free_port() -> int:
    """Returns a port below the kernel's ephemeral range, locked against other labs while this process lives."""
    while True:
        port = random.SystemRandom().randrange(12000, 32000)
        locks = _port_locks()
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            fcntl.lockf(locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            if port not in _ports_given:
                _ports_given.add(port)
                return port


def as_flags(settings: Mapping[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items()]


def _environment(extra: Mapping[str, str] | None) -> dict[str, str]:
    # The machine's own proxy and cluster must never be reached from the lab.
    kept = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    return kept | {"KUBECONFIG": os.devnull} | dict(extra or {})


def _die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


async def spawn(*command: object, env: Mapping[str, str] | None = None, **settings: Any) -> asyncio.subprocess.Process:
    settings.setdefault("stdin", asyncio.subprocess.DEVNULL)
    return await asyncio.create_subprocess_exec(
        *map(str, command), env=_environment(env), preexec_fn=_die_with_parent, start_new_session=True, **settings
    )


@dataclass(frozen=True)
class Outcome:
    """Holds the exit code and the output of a command that has ended."""

    code: int
    out: str
    err: str

    def checked(self) -> str:
        if self.code:
            raise RuntimeError(f"exit code {self.code}: {self.err or self.out}")
        return self.out


async def run(*command: object, stdin: str = "", timeout: float = 120, **settings: Any) -> Outcome:
    pipe = asyncio.subprocess.PIPE
    child = await spawn(*command, stdin=pipe, stdout=pipe, stderr=pipe, **settings)
    try:
        out, err = await asyncio.wait_for(child.communicate(stdin.encode()), timeout)
    finally:
        if child.returncode is None:
            child.kill()
    return Outcome(await child.wait(), out.decode(errors="replace"), err.decode(errors="replace"))


class Daemon:
    """Runs a long-lived program, with its output in a file. It can be started again after it has ended."""

    def __init__(
        self,
        log: Path,
        *command: object,
        env: Mapping[str, str] | None = None,
        ready: Callable[[], object] = lambda: True,
    ) -> None:
        self.log_path, self.command, self.env, self._ready = log, list(command), env, ready
        self._child: asyncio.subprocess.Process | None = None

    @property
    def pid(self) -> int:
        assert self._child
        return self._child.pid

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.returncode is None

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    async def start(self, wait: bool = True) -> None:
        with self.log_path.open("ab") as log:
            self._child = await spawn(*self.command, env=self.env, stdout=log, stderr=log, cwd=self.log_path.parent)

        def alive_and_ready() -> object:
            if not self.running:
                raise RuntimeError(f"{self.command[0]} has ended:\n{self.log()[-3000:]}")
            return self._ready()

        if wait:
            await eventually(alive_and_ready, f"{self.log_path.stem} to start", timeout=90)

    def send_signal(self, number: signal.Signals) -> None:
        if self._child and self.running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._child.pid, number)

    async def stop(self, number: signal.Signals = signal.SIGTERM) -> int | None:
        """Sends the signal, waits for the program to end, and returns its exit code."""
        if not self._child:
            return None
        self.send_signal(number)
        try:
            return await asyncio.wait_for(self._child.wait(), 20)
        except TimeoutError:
            return await self.kill()

    async def kill(self) -> int | None:
        return await self.stop(signal.SIGKILL)


async def eventually(
    condition: Callable[[], object | Awaitable[object]], what: str, timeout: float = 60, longest_pause: float = 0.1
) -> Any:
    """Polls the condition and returns its first true value. A server that does not answer yet counts as false."""
    deadline, pause = time.monotonic() + timeout, 0.01
    while True:
        try:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
        except (aiohttp.ClientError, ConnectionError) as error:
            value = error
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g}s for {what}; last saw {value!r}")
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, longest_pause)


async def accepts_connections(port: int) -> bool:
    _, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.close()
    return True
