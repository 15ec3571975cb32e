import asyncio

import pytest

from kubewire.errors import ApiError
from kubewire.runtime.sliced_jobs import SlicedJob
from kubewire.runtime.tasks import TaskOwner


def steps(done, name, count=3):
    def plan():
        for _ in range(count):
            done.append(name)
            yield

    return plan


async def test_short_work_is_done_at_once(monkeypatch):
    monkeypatch.setattr("kubewire.runtime.sliced_jobs._SLICE_SECONDS", 60)
    SlicedJob(TaskOwner()).ask(steps(done := [], "a"))
    assert done == ["a"] * 3


async def test_a_run_is_finished_between_other_work_and_only_the_latest_of_those_that_wait_follows(monkeypatch):
    monkeypatch.setattr("kubewire.runtime.sliced_jobs._SLICE_SECONDS", 0)
    job, done = SlicedJob(TaskOwner()), []
    for name in "abc":
        job.ask(steps(done, name))
    await asyncio.sleep(0)
    done.append("-")
    await job.done()
    assert "".join(done) == "aa-accc"


async def test_nobody_takes_work_that_failed_for_done():
    job = SlicedJob(TaskOwner())
    job.ask(steps(None, "a"))
    with pytest.raises(ApiError, match="could not prepare"):
        await job.done()
    job.ask(steps([], "b"))
    await job.done()
