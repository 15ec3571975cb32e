"""Who may borrow and who lends, from members' reports to a hub's roster."""

import msgspec
import pytest

from coordinator.server.views import make_view
from poolapi.protocol import MemberReport, RelayStatus
from yurthub.pool.relay.roster import RelayRoster

OFFER = RelayStatus("192.168.1.11", 10269, "ab")


def view_of(**reports):
    return make_view("store", None, reports, set(), {})


def test_a_member_outlasts_its_note_by_the_grace_and_its_offer_does_not():
    roster = RelayRoster("a", grace=15)
    roster.take({"b": OFFER}, "", 0)
    for now, known in ((100, True), (114, True), (115, False)):
        roster.take({}, "", now)
        assert ("b" in roster.members, roster.offers) == (known, {})


def test_only_other_nodes_with_a_link_of_their_own_are_offers():
    roster = RelayRoster("a", grace=15)
    notes = {
        "a": OFFER,
        "b": OFFER,
        "c": RelayStatus(),
        "d": RelayStatus("192.168.1.13", 1, via="b"),
        "e": RelayStatus("", 1),
    }
    roster.take(notes, "192.168.1.10", 0)
    assert roster.offers == {"b": OFFER, "e": RelayStatus("192.168.1.10", 1)}
    assert set(roster.members) == set(notes)


@pytest.mark.parametrize("host", ["example.invalid", "0.0.0.0", "224.0.0.1", "fe80::1", "fd00::1%eth0", "a\r\nb"])
def test_an_offer_at_no_machines_address_is_left_out(host):
    roster = RelayRoster("a", grace=15)
    roster.take({"b": RelayStatus(host, 1)}, "", 0)
    assert roster.offers == {}


def test_a_hub_that_knows_nothing_of_relaying_counts_as_a_candidate_with_a_link():
    relayed = MemberReport(6, cloud_healthy=True, candidate=True, relay=RelayStatus(via="b"))
    earlier = msgspec.json.decode(b'{"seconds": 6, "cloud_healthy": true, "candidate": true}', type=MemberReport)
    assert not view_of(a=relayed, b=MemberReport(6, cloud_healthy=True, relay=OFFER)).has_linked_candidate
    view = view_of(a=relayed, c=earlier)
    assert (view.has_linked_candidate, view.relays) == (True, {"a": RelayStatus(via="b")})
