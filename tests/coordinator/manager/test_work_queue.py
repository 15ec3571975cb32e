from coordinator.manager.work_queue import WorkQueue


async def test_a_key_waits_once_and_is_never_with_two_workers():
    queue = WorkQueue()
    for key in ("a", "", "b", "a"):
        queue.add(key)
    assert queue.take() == "a"
    queue.add("a")
    queue.add("c")
    assert [queue.take() for _ in range(3)] == ["b", "c", ""]
    queue.done("a")
    assert [queue.take() for _ in range(2)] == ["a", ""]


async def test_a_key_comes_when_it_is_due_unless_it_was_taken_before():
    queue = WorkQueue()
    queue.add_after("taken", 0.001)
    queue.add_after("due", 0.01)
    queue.add("taken")
    queue.done(queue.take())
    await queue.changed.until(queue.peek)
    assert [queue.take() for _ in range(2)] == ["due", ""]
