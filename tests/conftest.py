import asyncio

import pytest
from hypothesis import settings

# Seeded, and never timed: a slow machine must not change what passes.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


@pytest.fixture
async def no_leaked_tasks():
    before = asyncio.all_tasks()
    yield
    await asyncio.sleep(0)
    leaked = asyncio.all_tasks() - before - {asyncio.current_task()}
    assert not [task for task in leaked if not task.done()]
