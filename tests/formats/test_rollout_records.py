"""A rollout's record, and a hub's upgrade, as an earlier release left them."""

from pathlib import Path

import msgspec
import pytest

from coordinator.manager.fleet.sites import claim_in
from coordinator.manager.rollouts.record import Record
from kubewire.errors import WireError
from poolapi import releases

HERE = Path(__file__).parent


def test_a_record_of_format_1_loses_no_field_and_a_later_one_is_refused():
    text = (HERE / "rollout-record-1.json").read_text().strip()
    assert msgspec.json.decode(str(Record.parse(text))) == msgspec.json.decode(text)
    with pytest.raises(WireError, match="format 2"):
        Record.parse('{"format": 2, "turns": []}')


def test_a_claim_and_an_outcome_of_format_1_lose_no_field():
    claim, outcome = (HERE / "upgrade-claim-1.json").read_text().strip(), HERE / "upgrade-outcome-1.json"
    assert str(claim_in({"data": {releases.KEY: claim}})) == claim
    assert msgspec.json.encode(releases.read_outcome(outcome)) == outcome.read_bytes().strip()
