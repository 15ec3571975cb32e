import asyncio

from kubewire.runtime.restarts import Restarter
from kubewire.runtime.tasks import TaskOwner
from lab.processes import eventually


async def test_a_task_that_fails_is_restarted_and_is_reported():
    restarter, tasks, began = Restarter(0.001, 0.01), TaskOwner(), []

    async def work():
        began.append(True)
        if len(began) < 3:
            raise KeyError("a secret")
        await asyncio.Future()

    running = tasks.spawn(restarter.run("the work", work))
    await eventually(lambda: len(began) == 3, "two restarts")
    assert restarter.problem == "the work failed with KeyError and was restarted; the log has the cause"
    await tasks.close()
    assert running.cancelled()


async def test_a_task_that_has_run_steadily_again_is_no_longer_reported():
    restarter, tasks, failures = Restarter(0.001, 0.01, steady_seconds=0.05), TaskOwner(), [KeyError()]

    async def work():
        if failures:
            raise failures.pop()
        await asyncio.Future()

    tasks.spawn(restarter.run("the work", work))
    await eventually(lambda: not failures and not restarter.problem, "the problem to end")
    await tasks.close()
