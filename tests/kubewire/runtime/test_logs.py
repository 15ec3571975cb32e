import asyncio
import itertools
from unittest.mock import patch

from kubewire.runtime import logs
from tests.support.virtual_time import run_on_virtual_time


def lines_for(retries):
    """`retries` are two seconds apart. Each is a cause, or None for one that worked."""

    async def retry():
        failures, failing = logs.FailureLog("it fails"), False
        for cause in retries:
            if cause:
                failures.note(cause, goes_on=failing)
            failing = bool(cause)
            await asyncio.sleep(2)

    with patch.object(logs, "log") as log:
        run_on_virtual_time(retry())
    return [each.kwargs for each in log.warning.call_args_list]


def test_causes_that_take_turns_are_each_logged_once_and_then_hourly():
    causes = itertools.islice(itertools.cycle(["timed out", "the link is down"]), 3 * 1800)
    assert [(each["error"], each.get("hours")) for each in lines_for(causes)] == [
        ("timed out", None),
        ("the link is down", None),
        ("the link is down", 1),
        ("the link is down", 2),
    ]


def test_a_cause_that_differs_each_time_does_not_flood():
    assert len(lines_for(f"port {each}" for each in range(1000))) == 3


def test_a_failure_after_a_success_is_logged_again():
    assert lines_for(["refused", "refused", None, "refused"]) == [{"error": "refused"}] * 2
