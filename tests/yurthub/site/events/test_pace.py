import random

import pytest

from yurthub.site.events.pace import LONGEST_CATCH_UP, LONGEST_YIELD, STATUS_SECONDS, Pace

STEP = 0.01


def first_free(pace, start, *, has_kubelet=False, longest_wait=0, each_step=lambda _: None):
    for step in range(100_000):
        each_step(moment := start + step * STEP)
        if not pace.wait(moment, has_kubelet=has_kubelet, longest_wait=longest_wait):
            return pytest.approx(moment, abs=2 * STEP)
    return None


@pytest.fixture
def pace():
    made = Pace()
    made.link_returned(0)
    return made


def test_nothing_is_sent_before_the_link_has_returned():
    assert first_free(Pace(), 0) is None


def test_kubelet_goes_first_but_cannot_hold_the_events_back_for_ever(pace):
    assert (first_free(pace, 0), first_free(pace, 0, has_kubelet=True)) == (1, LONGEST_CATCH_UP)
    pace.lease_renewed(3)
    assert first_free(pace, 3, has_kubelet=True) == STATUS_SECONDS
    pace.node_wrote(15)
    assert first_free(pace, 15, has_kubelet=True) == 17
    assert first_free(pace, 15, has_kubelet=True, each_step=pace.node_wrote) == 1 + LONGEST_CATCH_UP
    pace.link_returned(100)
    assert first_free(pace, 100, has_kubelet=True) == 100 + LONGEST_CATCH_UP


def test_a_slow_a_queued_a_busy_and_a_failing_link_each_lengthen_the_pause(pace):
    pace.sent(10, 0.5)
    assert first_free(pace, 10) == 11
    assert first_free(pace, 10, longest_wait=0.1) == 11 + LONGEST_YIELD
    pace.sent(30, 1.5)
    assert first_free(pace, 30) == 37
    pace.failed(40, 20)
    assert first_free(pace, 40) == 60
    pace.failed(60, 0)
    assert first_free(pace, 60) == 100
    pace.succeeded()
    pace.failed(100, 0)
    assert first_free(pace, 100) == 101


@pytest.mark.parametrize("seed", range(5))
def test_no_event_is_on_the_link_when_kubelet_renews_and_yet_they_flow(pace, seed):
    chance, renewal, busy_until, renewals, sent = random.Random(seed), 0.0, 0.0, 0, 0
    for moment in (step * STEP for step in range(30_000)):
        if moment >= renewal:
            assert renewals < 2 or busy_until <= moment
            pace.lease_renewed(moment)
            renewal, renewals = moment + 10 * chance.uniform(1, 1.04), renewals + 1
        if moment >= busy_until and not pace.wait(moment, has_kubelet=True, longest_wait=0):
            busy_until, sent = moment + (took := chance.uniform(0.2, 0.3)), sent + 1
            pace.sent(busy_until, took)
    assert 200 < sent < 400
