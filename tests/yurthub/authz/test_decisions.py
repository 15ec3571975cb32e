import asyncio
import contextlib
import fcntl
import resource
import shutil

import pytest
from structlog.testing import capture_logs

from lab.processes import eventually
from yurthub.authz.decisions import THE_NODE, DecisionStore


async def opened(folder, **settings):
    await (decisions := DecisionStore(folder, **settings)).open()
    return decisions


async def test_old_answers_make_room_but_not_the_nodes_or_those_still_in_use(tmp_path):
    decisions = await opened(tmp_path, capacity=10)
    await decisions.record(THE_NODE, b"q", True)
    for number in range(40):
        await decisions.record(b"pod", b"%d" % number, True)
        await decisions.record(b"steady", b"q", True)
    answers = [
        await decisions.recall(*key) for key in ((THE_NODE, b"q"), (b"steady", b"q"), (b"pod", b"39"), (b"pod", b"20"))
    ]
    assert answers == [True, True, True, None]
    await decisions.close()


async def test_an_unchanged_answer_is_not_written_again(tmp_path):
    decisions = await opened(tmp_path)
    await decisions.record(b"pod", b"q", True)
    before = (tmp_path / "access.db-wal").read_bytes()
    await decisions.record(b"pod", b"q", True)
    assert (tmp_path / "access.db-wal").read_bytes() == before
    await decisions.close()


async def test_what_the_disk_does_not_take_overrules_the_file_and_is_written_later(tmp_path):
    async def answers():
        return [await decisions.recall(each, b"q") for each in (b"refused", b"forgotten", b"untouched", b"new")]

    decisions = await opened(tmp_path)
    for each in (b"refused", b"forgotten", b"untouched"):
        await decisions.record(each, b"q", True)
    await decisions._database.run(lambda sql: sql.execute("PRAGMA query_only = true").fetchall())
    await decisions.record(b"refused", b"q", False)
    await decisions.forget(b"forgotten")
    assert (await answers(), "readonly" in decisions.problem) == ([False, None, True, None], True)
    await decisions._database.run(lambda sql: sql.execute("PRAGMA query_only = false").fetchall())
    await decisions.record(b"new", b"q", True)
    assert not decisions.problem
    await decisions.close()
    decisions = await opened(tmp_path)
    assert await answers() == [False, None, True, True]
    await decisions.close()


async def filled(folder, **settings):
    decisions = await opened(folder, **settings)
    for each in (THE_NODE, b"pod"):
        await decisions.record(each, b"q", True)
    return decisions


async def recalled(decisions):
    return [await decisions.recall(each, b"q") for each in (THE_NODE, b"pod", b"new")]


async def after_a_crash(folder):
    """What a hub would recall that started from the files as they are now."""
    copy = folder / "copy"
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("copy"))
    answers = await recalled(decisions := await opened(copy))
    await decisions.close()
    return answers


@contextlib.contextmanager
def in_use(folder):
    with open(folder / "access.db.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def no_file_can_be_written():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        with capture_logs():  # pytest's own capture is a file
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


async def recovers(decisions):
    await eventually(lambda: not decisions.problem, "the file to be written again", 20)


async def test_a_file_that_could_not_be_opened_is_opened_later_and_told_what_it_missed(tmp_path):
    await (await filled(tmp_path)).close()
    with in_use(tmp_path):
        decisions = await opened(tmp_path)
        await decisions.record(b"new", b"q", True)
        await decisions.forget(b"pod")
        assert "another process is using it" in decisions.problem
    await recovers(decisions)
    assert await recalled(decisions) == await after_a_crash(tmp_path) == [True, None, True]
    await decisions.close()


@pytest.mark.parametrize("overruled", ["refused", "forgotten"])
async def test_an_old_answer_does_not_come_back_when_more_was_missed_than_memory_holds(tmp_path, overruled):
    await (await filled(tmp_path)).close()
    with in_use(tmp_path):
        decisions = await opened(tmp_path, capacity=3)
        for each in (b"1", b"2", b"3", b"4", b"pod"):
            await (decisions.record(each, b"q", False) if overruled == "refused" else decisions.forget(each))
    await recovers(decisions)
    assert not await decisions.recall(b"pod", b"q")
    await decisions.close()


async def test_a_file_that_is_damaged_while_in_use_is_replaced(tmp_path):
    await (await filled(tmp_path)).close()
    decisions = await opened(tmp_path)
    file = tmp_path / "access.db"
    file.write_bytes(b"\xff" * file.stat().st_size)
    await decisions._database.run(lambda sql: sql.execute("PRAGMA shrink_memory").fetchall())
    await decisions.record(b"new", b"q", True)
    await recovers(decisions)
    assert (tmp_path / "access.db.damaged").exists()
    assert await after_a_crash(tmp_path) == [None, None, True]
    await decisions.close()


async def test_forgetting_all_outlasts_a_crash_and_keeps_what_is_recorded_afterwards(tmp_path):
    decisions = await filled(tmp_path)
    *_, under_way = await asyncio.gather(
        decisions.record(b"pod", b"q", False),
        decisions.recall(THE_NODE, b"q"),
        decisions.forget_all(),
        recalled(decisions),
    )
    assert under_way == await after_a_crash(tmp_path) == [None, None, None]
    await asyncio.gather(
        decisions.record(b"new", b"q", True), decisions.forget_all(), decisions.record(b"new", b"q", True)
    )
    assert await recalled(decisions) == await after_a_crash(tmp_path) == [None, None, True]
    await decisions.close()


async def test_forgetting_all_on_a_full_disk_outlasts_a_crash(tmp_path):
    decisions = await filled(tmp_path)
    with no_file_can_be_written():
        await decisions.forget_all()
        await decisions.record(b"new", b"q", True)
        held, problem = await recalled(decisions), decisions.problem
    assert (held, bool(problem), (await after_a_crash(tmp_path))[:2]) == ([None, None, True], True, [None, None])
    await recovers(decisions)
    assert await after_a_crash(tmp_path) == [None, None, True]
    await decisions.close()


async def test_forgetting_all_reaches_a_file_that_is_opened_only_later(tmp_path):
    await (await filled(tmp_path)).close()
    with in_use(tmp_path):
        await (decisions := await opened(tmp_path)).forget_all()
    await recovers(decisions)
    assert await recalled(decisions) == await after_a_crash(tmp_path) == [None, None, None]
    await decisions.close()
