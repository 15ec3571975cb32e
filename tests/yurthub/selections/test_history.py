"""Readers that come, stall and leave at random each get every event after their version, or are closed."""

import random
from dataclasses import dataclass, field

import pytest

from yurthub.selections.history import MOST_BEHIND, READ_AHEAD, History

LARGEST = 500_000


@dataclass(eq=False)
class Place:
    after: int
    offset: int
    eagerness: float
    seen: list = field(default_factory=list)


@pytest.mark.parametrize("seed", range(20))
def test_no_reader_has_a_gap_and_memory_is_bounded(seed):
    rng, history, versions, readers, everyone = random.Random(seed), History(10), [], [], []
    for _ in range(2000):
        readers = [each for each in readers if each.offset >= history.start and rng.random() > 0.005]
        offsets = [each.offset for each in readers]
        if history.has_room(offsets):
            version, is_bookmark = history.version + rng.randint(1, 3), rng.random() < 0.2
            history.add(version, bytes(rng.choice([100, 100, 20_000, LARGEST])), is_bookmark=is_bookmark)
            versions += [] if is_bookmark else [version]
        if rng.random() < 0.02:
            after = rng.randint(history.floor, history.version + 5)
            everyone.append(Place(after, history.offset_after(after), rng.choice([0, 0.1, 1])))
            readers.append(everyone[-1])
        for reader in readers:
            if rng.random() < reader.eagerness and (events := history.read(reader.offset, 100_000)):
                reader.offset = events[-1].end
                reader.seen += [each.version for each in events if each.version > reader.after and not each.is_bookmark]
        history.trim([each.offset for each in readers])
        assert history.end - history.start <= MOST_BEHIND + READ_AHEAD + 2 * LARGEST
    for reader in everyone:
        assert reader.seen == [each for each in versions if each > reader.after][: len(reader.seen)]
    assert sum(len(each.seen) for each in everyone) > 100


def test_a_client_that_takes_no_bookmarks_can_resume_from_its_last_event():
    history = History(1)
    history.add(5, b"event")
    history.add(9, b"bookmark", is_bookmark=True)
    history.trim([history.end], kept=0)
    assert (history.floor, history.offset_after(5)) == (5, history.end)
