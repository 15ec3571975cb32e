"""The checker passes a sound history, and names each fault that is planted in it."""

from dataclasses import replace

import pytest

from tests.robustness.history import (
    Change,
    Client,
    Conditions,
    History,
    Listed,
    Release,
    Site,
    StoreWrite,
    Unanswered,
    Watched,
)
from tests.robustness.promises import violations


def sound():
    truth = [
        Change(11, "ADDED", "b", 1),
        Change(13, "MODIFIED", "a", 2),
        Change(14, "DELETED", "b", 3),
        Change(17, "MODIFIED", "a", 4),
    ]
    steady = [Listed(10, {"a": 0}), Watched(10, [*truth[:3], Change(16, "BOOKMARK")]), Watched(16, truth[3:])]
    expired = [Listed(11, {"a": 0, "b": 1}), Watched(11, error=410), Listed(18, {"a": 4})]
    clients = [Client("steady", reads=steady), Client("expired", reads=expired), Client("stranger", allowed=False)]
    return History(Listed(10, {"a": 0}), truth, clients, [("a", 13)], [StoreWrite("s", 1, 1), StoreWrite("s", 2, 2)])


def events(history):
    return history.clients[0].reads[1].events


FAULTS = {
    "has a gap: it missed 13": lambda history: events(history).pop(1),
    "has a gap: it missed 14": lambda history: events(history).pop(2),
    "has a gap: it missed 17": lambda history: events(history).append(Change(17, "BOOKMARK")),
    "got 11 after 11: a duplicate": lambda history: events(history).insert(0, events(history)[0]),
    "got 11 after 13": lambda history: events(history).insert(0, events(history).pop(1)),
    "never sent": lambda history: events(history).append(replace(history.truth[3], body="forged")),
    "never had": lambda history: history.clients[1].reads[0].items.pop("b"),
    "told that there is nothing": lambda history: history.clients[1].reads[0].items.clear(),
    "end with 500": lambda history: setattr(history.clients[1].reads[1], "error", 500),
    "reported as done": lambda history: history.acknowledged.append(("a", 15)),
    "is forbidden, but read": lambda history: history.clients[2].reads.append(Listed(10, {"a": 0})),
    "did not reach": lambda history: history.clients[0].reads.pop(),
    "a second writer: lease 1": lambda history: history.store_writes.append(StoreWrite("s", 2, 1)),
    "while None led": lambda history: history.store_writes.append(StoreWrite("s", None, 2)),
}


def test_a_sound_history_passes():
    assert violations(sound()) == []


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(fault):
    history = sound()
    FAULTS[fault](history)
    assert any(fault in each for each in violations(history))


def sound_with_an_outage_and_a_restore():
    """The cloud fails from 100 s to 200 s, and at 300 s goes back to version 11."""
    truth = [Change(11, "MODIFIED", "a", 1, finished=10), Change(12, "MODIFIED", "a", 2, finished=50)]
    reads = [
        Listed(11, {"a": 1}, 20, 21, consistent=True),
        Listed(12, {"a": 2}, 60, 61, consistent=True),
        Listed(12, {"a": 2}, 105, 130, consistent=True, warned=True),
        Listed(12, {"a": 2}, 160, 160.1, consistent=True, warned=True),
        Listed(12, {"a": 2}, 310, 310),
        Listed(12, {"a": "new"}, 400, 401, consistent=True),
    ]
    history = History(Listed(10, {"a": 0}), truth, [Client("poller", reads=reads, conditions=Conditions([(100, 200)]))])
    history.restore(11, at=300)
    history.truth.append(Change(12, "MODIFIED", "a", "new", finished=301))
    return history


def alter(place, **changes):
    return lambda client: client.reads.__setitem__(place, replace(client.reads[place], **changes))


LATER_FAULTS = {
    "missed a finished write in a list at 11": alter(1, version=11, items={"a": 1}),
    "missed a finished write in a list at 12": alter(4, consistent=True),
    "was warned at 61.0s": alter(1, warned=True),
    "had no answer by 145.0s": alter(2, ended=150),
    "had no answer by 161.0s": alter(3, ended=165),
    "had no answer by 171.0s": lambda client: client.unanswered.append(Unanswered(170, 170)),
    "went back from 12 to 11": alter(3, version=11, items={"a": 1}),
    "what the restore at 300.0s had undone": alter(4, began=350),
    "never sent": lambda client: client.reads.insert(1, Watched(11, [Change(12, "MODIFIED", "a", "neither's")])),
}


def test_a_sound_history_with_an_outage_and_a_restore_passes():
    assert violations(sound_with_an_outage_and_a_restore()) == []


@pytest.mark.parametrize("fault", LATER_FAULTS)
def test_a_fault_in_an_outage_or_after_a_restore_is_named(fault):
    history = sound_with_an_outage_and_a_restore()
    LATER_FAULTS[fault](history.clients[0])
    assert any(fault in each for each in violations(history))


def site_with_a_release(*, down=(), apart="", offline="abcd", unmanaged=(), by_kubernetes=False):
    """Of four nodes, `a` is released at 100 s. Those in `apart` cannot reach it, and those in `offline` the cloud."""
    site = Site(tuple("abcd"), unmanaged=list(unmanaged), releases=[Release("a", 100, by_kubernetes)])
    site.down["a"] += down
    site.apart.update({frozenset(("a", each)): [(50, 60)] for each in apart})
    site.offline.update({each: [(0, 200)] for each in offline})
    return History(Listed(0, {}), sites=[site])


@pytest.mark.parametrize(
    ("truth", "fault"),
    [
        ({"down": [(0, 200)]}, None),
        ({"down": [(0, 41)]}, None),
        ({"apart": "bc"}, None),
        ({"apart": "bcd", "offline": "a"}, None),
        ({"by_kubernetes": True, "unmanaged": [(70, 200)]}, None),
        ({}, "released at 100s, though most of the pool could reach it"),
        ({"down": [(0, 39), (101, 200)], "apart": "b"}, "though most of the pool could reach it"),
        ({"apart": "bc", "offline": "a"}, "though d could reach it, and the cloud"),
        ({"apart": "bcd", "offline": ""}, "though it reached the cloud"),
        ({"unmanaged": [(70, 90)]}, "released at 100s"),
        ({"by_kubernetes": True, "unmanaged": [(0, 30)]}, "evicted at 100s"),
    ],
)
def test_a_release_is_judged_by_what_really_happened_to_the_node(truth, fault):
    found = violations(site_with_a_release(**truth))
    assert [fault in each for each in found] == ([True] if fault else [])
