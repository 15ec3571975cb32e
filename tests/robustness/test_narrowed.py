"""The checker of filtered clients must find what is planted in a history."""

import pytest

from tests.robustness.history import Change, Client, History, Listed, Watched
from tests.robustness.narrowed import faults

START = Listed(1, {"web": "a"})
ELSEWHERE, HERE, BACK = (
    Change(version, "MODIFIED", "web", body, finished=version) for version, body in ((2, "a"), (3, "b"), (4, "a"))
)
BOOKMARK = Change(4, "BOOKMARK")


@pytest.mark.parametrize(
    ("reads", "fault"),
    [
        ([START, Watched(1, [HERE, BACK])], ""),
        ([START, Watched(1, [ELSEWHERE, HERE, HERE]), Watched(3, [BACK, BOOKMARK], 410)], ""),
        ([START, Watched(1, [BOOKMARK])], "did not see each state"),
        ([START, Watched(1, [Change(2, "MODIFIED", "web", "another site's")])], "did not see each state"),
        ([START, Watched(1, [HERE, BACK, ELSEWHERE])], "out of order"),
        ([START, Watched(1, [], 500)], "end with"),
        ([Listed(3, {"web": "a"})], "never had"),
        ([Listed(2, {"web": "a"}, began=3.5, consistent=True)], "missed a finished write"),
    ],
)
def test_faults(reads, fault):
    found = " ".join(faults(History(START, [ELSEWHERE, HERE, BACK]), Client("", reads=reads)))
    assert fault in found if fault else not found
