import asyncio

from kubewire.restarts import Restarter
from kubewire.tasks import Owner
from lab.processes import eventually


async def test_a_task_that_fails_is_restarted_and_reported_until_it_has_run_steadily():
    restarter, tasks, seen = Restarter(0.001, 0.01, steady_seconds=0.2), Owner(), []

    async def work():
        seen.append(restarter.problem)
        if len(seen) < 3:
            raise KeyError("a secret")
        await asyncio.Future()

    running = tasks.spawn(restarter.run("the work", work))
    await eventually(lambda: len(seen) == 3 and not restarter.problem, "the problem to end")
    assert seen[:2] == ["", "the work failed with KeyError and was restarted; the log has the cause"]
    await tasks.close()
    assert running.cancelled()
