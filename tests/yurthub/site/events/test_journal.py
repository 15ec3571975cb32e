import asyncio
import contextlib
import os
import random
import sqlite3
import threading

import pytest

from kubewire.limits import KIB, MIB
from kubewire.runtime.database import DiskError
from lab.processes import eventually
from yurthub.diskcache.keys import NODE
from yurthub.site.events.journal import OWN_BURST, Journal, NoRoomError
from yurthub.site.events.tables import Row
from yurthub.site.events.tally import Loss, Tally


@pytest.fixture
async def opened(tmp_path):
    async with contextlib.AsyncExitStack() as stack:

        async def open_journal(tally=None):
            await stack.aclose()
            journal = Journal(tmp_path / "events.db", MIB, tally or Tally())
            stack.push_async_callback(journal.close)
            await journal.open()
            return journal

        yield open_journal


def put(journal, name, body=b"{}", author=NODE, source=""):
    return journal.update(name.encode(), lambda _: Row(name.encode(), author, source, "", "", 0, body))


async def bodies(journal):
    return [(await journal.read(each)).body for each in list(journal.shares)]


@pytest.mark.parametrize("sizes", [(900, 1000), (2000, 2100), (4000, 4700), (1, 16 * KIB)])
async def test_rows_of_any_size_fit_the_file_whichever_are_displaced(opened, tmp_path, sizes):
    journal, chance, kept = await opened(tally := Tally()), random.Random(1), 0
    for number in range(700):
        author, source = chance.choice([NODE, NODE, "a", "b"]), str(chance.randrange(500))
        with contextlib.suppress(NoRoomError):
            await put(journal, f"{number:016}", bytes(chance.randint(*sizes)), author, source)
            kept += 1
    assert (kept > 650, len(journal.shares) + tally.dropped[Loss.DISPLACED]) == (True, kept)
    assert max(each.stat().st_size for each in tmp_path.iterdir()) <= MIB
    before = await bodies(journal)
    assert await bodies(await opened()) == before


async def test_a_source_that_has_filled_its_share_stops_causing_writes(opened, monkeypatch):
    monkeypatch.setattr("yurthub.site.events.journal.now", lambda: clock)
    journal, clock = await opened(), 0
    for number in range(256 + OWN_BURST):
        await put(journal, str(number))
    with pytest.raises(NoRoomError):
        await put(journal, "more")
    await put(journal, "another's", source="another")
    clock = 1
    await put(journal, "more")


async def test_delivering_an_earlier_state_does_not_remove_a_later_one(opened):
    journal = await opened()
    await put(journal, "a", b"1")
    (in_delivery,) = journal.shares
    await put(journal, "a", b"2")
    assert (await journal.remove(in_delivery), await journal.delete_if_empty()) == (False, False)
    assert await bodies(await opened()) == [b"2"]


async def test_the_index_follows_the_file_when_a_writer_leaves(opened):
    journal, changing = await opened(), asyncio.Event()

    def change(_):
        changing.set()
        return Row(b"a", NODE, "", "", "", 0, b"1")

    async with asyncio.TaskGroup() as tasks:
        writing = tasks.create_task(journal.update(b"a", change))
        await changing.wait()
        writing.cancel()
    assert not await journal.delete_if_empty()
    assert await bodies(journal) == [b"1"]


async def test_an_emptied_journal_leaves_no_thread_and_no_file_but_its_lock(opened, tmp_path):
    before = set(threading.enumerate())
    await put(journal := await opened(), "a")
    (thread,) = set(threading.enumerate()) - before
    assert (await journal.remove(*journal.shares), await journal.delete_if_empty()) == (True, True)
    await eventually(lambda: not thread.is_alive(), "the thread to end")
    assert os.listdir(tmp_path) == ["events.db.lock"]


async def test_a_damaged_file_is_set_aside_and_a_new_one_begun(opened, tmp_path):
    await put(journal := await opened(), "a")
    await journal.close()
    (tmp_path / "events.db").write_bytes(os.urandom(20_000))
    await put(journal := await opened(), "b", b"2")
    assert (await bodies(journal), (tmp_path / "events.db.damaged").exists()) == ([b"2"], True)


async def test_a_newer_releases_file_is_neither_used_nor_removed(opened, tmp_path):
    with contextlib.closing(sqlite3.connect(path := tmp_path / "events.db")) as sql:
        sql.execute("PRAGMA user_version = 2")
    journal, before = await opened(), path.read_bytes()
    with pytest.raises(DiskError):
        await put(journal, "a")
    assert (await journal.delete_if_empty(), path.read_bytes(), "newer release" in journal.failure) == (
        False,
        before,
        True,
    )
