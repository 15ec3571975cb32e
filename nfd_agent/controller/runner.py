"""Runs a job, either as a daemon or once."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import structlog

from kubewire.client.leader_election import LeaderElection
from kubewire.errors import PEER_ERRORS, LinkError, describe
from kubewire.reflector.informer import Informer
from kubewire.runtime.program import EssentialTasks
from kubewire.runtime.tasks import Backoff, Signal
from nfd_agent.controller.job import Job, is_stale

log = structlog.get_logger()

_GATHER_SECONDS = 0.05  # a burst of changes makes one step
_ATTEMPTS = 5


class Runner:
    """Runs a job's step whenever its informers or the leader election change, and retries with back-off."""

    def __init__(self, job: Job, election: LeaderElection | None = None) -> None:
        self.job, self.election = job, election
        self.steps = 0
        self._changed, self._due = Signal(), True
        self._failure = ""
        self._logged: set[str] = set()
        self._noted: set[str] = set()
        job.wake = self._wake
        job.may_write = lambda: not election or election.leading
        self._sources: list[Informer[Any] | LeaderElection] = [
            *job.informers.values(),
            *([election] if election else []),
        ]
        for source in self._sources:
            source.on_change = self._wake

    @property
    def problems(self) -> list[str]:
        return list(filter(None, [*(each.problem for each in self._sources), self._failure, *self.job.problems]))

    @asynccontextmanager
    async def running(self, essentials: EssentialTasks) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(_close, self.job)
            if self.election:
                stack.push_async_callback(self.election.release)
                essentials.start(self.election.run())
            stack.push_async_callback(essentials.close)
            essentials.start(
                self._repeat(), *(each.run() for each in self.job.informers.values()), *self.job.background()
            )
            yield

    def _wake(self) -> None:
        self._due = True
        self._changed.notify()

    async def _repeat(self) -> None:
        backoff = Backoff(0.1, 30)
        while True:
            self._due = False
            try:
                wait, self._failure = await self.job.step(), ""
                backoff.reset()
            except PEER_ERRORS as error:
                wait, self._failure = backoff.delay(), "" if is_stale(error) else f"will try again: {describe(error)}"
            self.steps += 1
            self._log_problems()
            # While writes fail, changes must not hurry the next attempt by much.
            await asyncio.sleep(min(wait or 0, 1) if self._failure else 0)
            await self._changed.until(lambda: self._due, wait)
            await asyncio.sleep(_GATHER_SECONDS)

    def _log_problems(self) -> None:
        """Logs each problem and note once when it begins, and logs one line when the last has ended."""
        problems = self.problems
        for problem in problems:
            if problem not in self._logged:
                log.warning(problem)
        if self._logged and not problems:
            log.info("all problems are over")
        self._logged = set(problems)
        for note in self.job.notes:
            if note not in self._noted:
                log.warning(note)
        self._noted = set(self.job.notes)


async def run_once(job: Job, *, dry: bool) -> None:
    """Lists and steps until the job has finished. Raises one of PEER_ERRORS if a cluster cannot be read or written."""
    job.may_write = lambda: not dry
    try:
        while (wait := await _fresh_step(job)) is not None and job.unfinished and not dry:
            log.info("waiting for --removal-delay", seconds=round(wait, 1))
            await asyncio.sleep(wait)
    finally:
        await _close(job)


async def _fresh_step(job: Job) -> float | None:
    for attempts_left in reversed(range(_ATTEMPTS)):
        for informer in job.informers.values():
            await list_once(informer)
        try:
            return await job.step()
        except PEER_ERRORS as error:
            if not (attempts_left and is_stale(error)):
                raise
    raise AssertionError("unreachable")


async def list_once(informer: Informer[Any]) -> None:
    """Fills the informer with one list. Raises a LinkError that names what could not be read."""
    try:
        await informer.load()
    except PEER_ERRORS as error:
        raise LinkError(informer.failure(error)) from None


async def _close(job: Job) -> None:
    for client in job.clients:
        await client.close()
