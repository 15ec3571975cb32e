"""The checker passes a sound history, and names each fault that is planted in it."""

from dataclasses import replace

import pytest

from tests.robustness.history import Change, Client, History, Listed, StoreWrite, Watched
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
