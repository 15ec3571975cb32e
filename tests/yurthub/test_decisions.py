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


async def test_a_refusal_that_could_not_be_written_does_not_leave_the_old_permission(tmp_path):
    decisions = Decisions(tmp_path)
    await decisions.record(b"pod", b"q", True)
    await decisions._database.run(lambda sql: sql.execute("PRAGMA query_only = true").fetchall())
    await decisions.record(b"pod", b"q", False)
    assert (await decisions.recall(b"pod", b"q"), "readonly" in decisions.problem) == (None, True)
    await decisions._database.run(lambda sql: sql.execute("PRAGMA query_only = false").fetchall())
    await decisions.record(b"other", b"q", True)
    assert (await decisions.recall(b"pod", b"q"), await decisions.recall(b"other", b"q")) == (None, True)
    await decisions.close()
