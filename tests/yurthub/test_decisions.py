from yurthub.decisions import THE_NODE, Decisions


async def test_old_answers_make_room_but_not_the_nodes_or_those_still_in_use(tmp_path):
    decisions = Decisions(tmp_path, capacity=10)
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
    decisions = Decisions(tmp_path)
    await decisions.record(b"pod", b"q", True)
    before = (tmp_path / "access.db-wal").read_bytes()
    await decisions.record(b"pod", b"q", True)
    assert (tmp_path / "access.db-wal").read_bytes() == before
    await decisions.close()


async def test_what_the_disk_does_not_take_overrules_the_file_and_is_written_later(tmp_path):
    async def answers():
        return [await decisions.recall(each, b"q") for each in (b"refused", b"forgotten", b"untouched", b"new")]

    decisions = Decisions(tmp_path)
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
    decisions = Decisions(tmp_path)
    assert await answers() == [False, None, True, True]
    await decisions.close()
