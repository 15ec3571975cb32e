"""Lease election on virtual time, against a store that compares and swaps."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubewire.client.leader_election import Candidate, LeaseTimings

TIMINGS = LeaseTimings()
moves = st.tuples(
    st.sampled_from("abc"), st.sampled_from(["read", "read", "write", "write", "lose the reply"]), st.integers(0, 8)
)


@given(st.lists(moves, max_size=60))
def test_two_never_lead_at_once_however_late_their_writes_land(schedule):
    candidates = {name: Candidate(name, TIMINGS) for name in "abc"}
    stored, version, now, pending = None, 0, 0, {}
    for number, (name, move, pause) in enumerate(schedule):
        now += pause
        if move == "read":
            pending[name] = candidates[name].claim(stored, now, str(number)), version, now
        elif name in pending:
            spec, read_version, asked_at = pending.pop(name)
            if spec and read_version == version:
                stored, version = spec, version + 1
                if move == "write":
                    candidates[name].won(asked_at)
        assert sum(each.leads(now) for each in candidates.values()) <= 1


def test_a_lease_runs_out_by_our_clock_and_not_by_the_times_in_it():
    theirs = {"holderIdentity": "b", "leaseDurationSeconds": 20, "renewTime": "1970-01-01T00:00:00.000000Z"}
    candidate = Candidate("a", TIMINGS)
    assert [candidate.claim(spec, at, "") for spec, at in ((theirs, 100), (theirs, 110), (None, 119))] == [None] * 3
    assert candidate.claim(theirs, 120, "").items() >= {"holderIdentity": "a", "leaseTransitions": 1}.items()
    assert Candidate("c", TIMINGS).claim(theirs | {"holderIdentity": ""}, 0, "")["holderIdentity"] == "c"


def test_timings_that_would_allow_two_leaders_are_refused():
    with pytest.raises(ValueError, match="must outlast"):
        LeaseTimings(10, 10, 2)
