"""Runs a case against a capped program, and checks its answer, its speed, its memory and the effect on a bystander."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

from bench.report import Row
from kubewire.limits import MIB
from kubewire.runtime.tasks import TaskOwner
from lab.api import PROTOBUF, Api
from lab.processes import Daemon
from lab.rollout import SLICES_PATH, Rollout
from lab.usage import peak_memory
from lab.watchers import Watcher, list_version, watch_from

HUB_CAP, COORDINATOR_CAP, GATEWAY_CAP, NFD_CAP = 512 * MIB, 1024 * MIB, 2048 * MIB, 256 * MIB
"""The charts' memory limits. The hub's unit sets none, so it gets what a small edge machine can spare."""

_FAILURES = (OSError, RuntimeError, aiohttp.ClientError)


def under(cap: int) -> list[object]:
    """Returns a command prefix that caps memory.

    RLIMIT_DATA needs no root, and is stricter than a cgroup: it also counts memory that is never touched.
    """
    return ["prlimit", f"--data={cap}", "--"]


class Refusal(NamedTuple):
    """Says how a program answered input that was past a limit, and how soon."""

    answer: str
    seconds: float
    """The time from the moment at which the input passed the limit."""


Case = tuple[str, Callable[[], Awaitable[Refusal]]]
"""The answer that is expected, and a function that sends the input."""


class Bystander:
    """Watches and lists through `api` while slices change, and compares both with the apiserver's."""

    def __init__(self, api: Api, truth: Api, rollout: Rollout) -> None:
        self._api, self._truth, self._rollout = api, truth, rollout

    async def during(self, work: Callable[[], Coroutine[Any, Any, None]]) -> tuple[bool, float]:
        """Runs `work`. Returns whether all that it saw matched the apiserver, and its longest wait for an answer."""
        target = watch_from(SLICES_PATH, await list_version(self._api, SLICES_PATH, PROTOBUF))
        async with (
            Watcher(self._truth, target, PROTOBUF, keep=False) as truth,
            Watcher(self._api, target, PROTOBUF, keep=False) as own,
            contextlib.AsyncExitStack() as stack,
        ):
            stack.push_async_callback((tasks := TaskOwner()).close)
            working, waits, exact = tasks.spawn(work()), [0.0], True
            while not working.done() or len(waits) < 2:
                count = len(truth.digests) + 1
                await self._rollout.update(1)
                await asyncio.gather(truth.wait_for(count), own.wait_for(count))
                began = time.monotonic()
                listed = await self._api.get(f"{SLICES_PATH}?resourceVersion=0")
                waits += [time.monotonic() - began, own.times[-1] - truth.times[-1]]
                exact &= listed.checked().json["items"] == (await self._truth.read(SLICES_PATH))["items"]
                await asyncio.wait([working], timeout=0.2)
            await working
            return exact and own.digests == truth.digests and not own.ended, max(waits)


async def try_cases(
    title: str, process: Daemon, cap: int, bystander: Bystander, cases: Mapping[str, Case]
) -> list[Row]:
    rows = [Row(f"{title}, capped at {cap // MIB} MiB", "")]
    for name, (expected, send) in cases.items():
        rows.append(await _try(f"  {name}", process, bystander, expected, send))
    return rows


async def _try(
    name: str, process: Daemon, bystander: Bystander, expected: str, send: Callable[[], Awaitable[Refusal]]
) -> Row:
    refusals, logged, target = [], len(process.log()), f"{expected} in 1 s"

    async def work() -> None:
        try:
            refusals.append(await asyncio.wait_for(send(), 180))
        except _FAILURES as error:
            refusals.append(Refusal(f"{error!r:.80}", 0))

    try:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # the peak begins again
        exact, delay = await bystander.during(work)
        peak = peak_memory(process.pid)
    except (*_FAILURES, IndexError) as error:
        return Row(name, f"{'failed' if process.running else 'it died'}: {error!r:.80}", target, met=False)
    answer, seconds = refusals[0]
    sound = not any(sign in process.log()[logged:] for sign in ("Traceback", "MemoryError"))
    figure = (
        f"{answer} in {seconds:.2f} s; peak {peak:.0f} MB; bystander {'exact' if exact else 'WRONG'}, {delay:.2f} s"
    )
    met = answer == expected and seconds <= 1 and exact and delay <= 1 and sound
    return Row(name, figure + ("" if sound else "; it logged a bug"), target, met)
