"""The soak's judge catches a leak that is planted in noisy readings, and passes them without it."""

import random

import pytest

from bench.soak.flatness import FEWEST_ROUNDS, Reading, judge


def readings(rounds, seed, leak=(0, 0, 0)):
    """Caches fill for two rounds, and one reading is taken in the middle of some work."""
    chance = random.Random(seed)
    busy = chance.randrange(rounds)
    return [
        Reading(
            100 + 20 * min(number, 2) + chance.uniform(-0.5, 0.5) + 15 * (number == busy) + leak[0] * number,
            60 + chance.randrange(2) + 9 * (number == busy) + leak[1] * number,
            37 + chance.randrange(2) + 9 * (number == busy) + leak[2] * number,
        )
        for number in range(rounds)
    ]


def missed(taken):
    return [row.measure for row in judge("hub", taken) if not row.met]


def test_warming_up_noise_and_one_busy_moment_are_flat():
    assert [missed(readings(20, seed)) for seed in range(50)] == [[]] * 50


@pytest.mark.parametrize(
    ("leak", "what"), [((0.5, 0, 0), "memory"), ((0, 0.34, 0), "tasks"), ((0, 0, 0.34), "file descriptors")]
)
def test_a_slow_leak_is_caught_and_named(leak, what):
    assert [missed(readings(20, seed, leak)) for seed in range(50)] == [[f"hub: {what}"]] * 50


def test_the_shortest_run_catches_one_leak_a_round_and_a_shorter_one_is_not_judged():
    leaking = [Reading(100 + number, 60 + number, 37 + number) for number in range(FEWEST_ROUNDS)]
    assert len(missed(leaking)) == 3
    assert missed([Reading(100, 60, 37)] * (FEWEST_ROUNDS - 1)) == ["hub"]
