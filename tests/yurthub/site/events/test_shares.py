from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from yurthub.diskcache.keys import NODE
from yurthub.site.events.shares import SMALLEST_CHARGE, Share, Shares

HALF = 20 * SMALLEST_CHARGE
SHARES = st.builds(Share, st.sampled_from([NODE, "a", "b", "c"]), st.sampled_from("xyz"))


def write(shares, event, share, size, replaced=None):
    """Returns the shares that lost an Event, or None if this one was refused."""
    if (displaced := shares.to_displace(share, size, replaced)) is None:
        return None
    losers = [shares.share_of(each) for each in displaced]
    for each in [*displaced, *filter(None, [replaced])]:
        shares.remove(each)
    shares.add(event, share, size)
    return losers


@given(st.lists(st.tuples(SHARES, st.integers(1, 6 * SMALLEST_CHARGE), st.booleans()), min_size=40, max_size=150))
def test_each_half_stays_within_its_bound_and_room_comes_from_whoever_has_most(writes):
    shares, charges = Shares(2 * HALF), {}

    def held():
        sizes = Counter()
        for each in shares:
            sizes[shares.share_of(each).author] += charges[each]
        return sizes

    for event, (share, size, replaces) in enumerate(writes, 1):
        replaced = next((each for each in shares if shares.share_of(each) == share), None) if replaces else None
        charges[event], wanted = max(size, SMALLEST_CHARGE), held()
        wanted[share.author] += charges[event] - charges.get(replaced, 0)
        rivals = {author: each for author, each in wanted.items() if (author == NODE) == (share.author == NODE)}
        losers = write(shares, event, share, size, replaced)
        assert (losers == []) == (sum(rivals.values()) <= HALF)
        if losers:
            assert {each.author for each in losers} <= rivals.keys()
            assert rivals[losers[0].author] == max(rivals.values())
        after = held()
        assert max(after[NODE], after.total() - after[NODE]) <= HALF


def test_a_noisy_pod_or_object_displaces_only_its_own_oldest():
    for author in (NODE, "account"):
        shares, quiet, noisy = Shares(2 * HALF), Share(author, "quiet"), Share(author, "noisy")
        for event in range(1, 101):
            write(shares, event, quiet if event in (1, 2, 90) else noisy, 100)
        assert sorted(shares) == [1, 2, *range(83, 101)]


def test_a_journal_over_a_lowered_limit_does_not_grow():
    shares = Shares(2 * HALF)
    for event in range(1, 101):
        shares.add(event, Share(NODE, ""), 1)
    assert shares.to_displace(Share(NODE, ""), 1) == [1]


def test_authors_and_their_sources_take_turns():
    shares, order = Shares(2 * HALF), []
    for event, share in enumerate(["ax", "ax", "ax", "ay", "bx", "bx"], 1):
        shares.add(event, Share(*share), 1)
    while shares:
        order.append(event := next(shares.in_turn())[1])
        shares.to_back(event)
        shares.remove(event)
    assert order == [1, 5, 4, 6, 2, 3]
