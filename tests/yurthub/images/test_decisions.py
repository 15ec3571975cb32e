"""Who fetches, what is dropped, who may have what, and how much is in flight."""

import random
from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st

from yurthub.images import choice, eviction, records, window
from yurthub.images.choice import Offer, Stage, Step
from yurthub.images.eviction import Disk, Held
from yurthub.images.names import MANIFESTS, Credential, OciError, Pull, digest_of
from yurthub.images.records import ANONYMOUS, Answer, Repository

DIGEST = digest_of(b"")
TAG = Pull("ghcr.io", "shop/till", MANIFESTS, "1")
EMPTY = Repository(1, TAG.repository)


def fetchers(seed, *, hears_claims=True):
    """Hubs want one blob, and every question and answer is delayed at random. Returns those that fetch it."""
    rng = random.Random(seed)
    nodes = [f"till-{seed}-{each}" for each in range(rng.randint(2, 6))]
    stage, claims, answers = dict.fromkeys(nodes, Stage.IDLE), {each: {} for each in nodes}, {}

    def claim(node):
        stage[node], claims[node], answers[node] = Stage.CLAIMING, {}, {}
        pending.extend((ask, node, each) for each in nodes if each != node)

    def ask(node, other):
        claims[other][node] = Offer(Stage.CLAIMING)
        pending.append((answer, node, other, Offer(stage[other])))

    def answer(node, other, offer):
        answers[node][other] = offer
        if len(answers[node]) == len(nodes) - 1:
            step = choice.next_step(
                node, DIGEST, 0, choice.with_claims(answers[node], claims[node] if hears_claims else {})
            )
            stage[node] = Stage.FETCHING if step.fetch else Stage.IDLE
            pending.extend([(claim, node)] * (step == Step()))

    pending = [(claim, each) for each in nodes]
    while pending:
        action, *arguments = pending.pop(rng.randrange(len(pending)))
        action(*arguments)
    return [each for each in nodes if stage[each] is Stage.FETCHING]


def test_exactly_one_hub_fetches_in_any_order_of_messages():
    assert {len(fetchers(seed)) for seed in range(1500)} == {1}


def test_that_simulation_finds_a_hub_that_ignores_claims():
    assert any(len(fetchers(seed, hears_claims=False)) > 1 for seed in range(1500))


def test_a_whole_copy_comes_before_a_download_and_that_before_a_longer_part():
    offers = {"whole": Offer(Stage.WHOLE, 9), "fetches": Offer(Stage.FETCHING, 1), "ahead": Offer(Stage.IDLE, 5)}
    for name in list(offers):
        assert choice.next_step("own", DIGEST, 2, offers) == Step(source=name)
        del offers[name]
    assert choice.next_step("own", DIGEST, 2, {"behind": Offer(Stage.IDLE, 2)}) == Step(fetch=True)


@given(st.text(), st.text())
def test_of_two_hubs_that_both_fetch_exactly_one_yields(one, other):
    one, other, fetching = f"a{one}", f"b{other}", Offer(Stage.FETCHING, 100)
    assert choice.should_yield(one, DIGEST, 100, {other: fetching}) != choice.should_yield(
        other, DIGEST, 100, {one: fetching}
    )


@pytest.mark.parametrize(("size", "groups"), [(1, 1), (64, 1), (65, 2), (200, 4)])
def test_all_hubs_of_a_pool_agree_on_its_groups(size, groups):
    nodes = {f"till-{each}" for each in range(size)}
    found = {frozenset([each, *choice.group_of(each, nodes - {each})]) for each in nodes}
    assert (len(found), sum(map(len, found))) == (groups, size)
    assert max(map(len, found)) <= 64


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(0, 9), st.booleans())), st.integers(-9, 999))
def test_what_a_pod_uses_is_dropped_last_and_no_more_is_dropped_than_needed(files, excess):
    held = [Held(str(number), size, at) for number, (size, at, _) in enumerate(files)]
    in_use = {str(number) for number, each in enumerate(files) if each[2]}
    chosen = eviction.victims(held, excess, in_use)
    assert sum(each.size for each in chosen) >= excess or len(chosen) == len(held)
    assert not chosen or sum(each.size for each in chosen[:-1]) < excess
    if any(each.digest in in_use for each in chosen):
        assert all(each in chosen for each in held if each.digest not in in_use)


@given(st.integers(0, 500), st.integers(0, 500), st.none() | st.integers(0, 2000))
def test_a_full_store_leaves_a_fifth_of_the_disk_free(available, used, limit):
    allowed = eviction.capacity(Disk(1000, available), used, limit, 20)
    assert allowed == 0 or available + used - allowed >= 200
    assert allowed <= ((available + used) / 4 if limit is None else limit)


def yes(at, content=b""):
    return Answer(at, True, digest_of(content))


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from("xyz"), st.booleans())), st.permutations(range(3)))
def test_offline_each_caller_gets_the_registrys_last_decision_whichever_hub_heard_it(history, order):
    hubs, last, meaning = [EMPTY] * 3, {}, None
    for at, (hub, caller, is_allowed) in enumerate(history):
        if is_allowed:
            hubs[hub] = records.after_yes(hubs[hub], caller, TAG, meaning := yes(at, bytes(at)))
        else:
            hubs[hub] = records.after_denial(hubs[hub], caller, at)
        last[caller] = is_allowed
    site = reduce(records.merged, (hubs[each] for each in order))
    for caller in (*"xyz", ANONYMOUS):
        if last.get(caller):
            assert records.recall(site, caller, TAG) == meaning
        else:
            with pytest.raises(OciError, match="has not allowed"):
                records.recall(site, caller, TAG)


def test_a_denial_counts_although_the_clock_has_gone_back():
    assert not records.may_pull(records.after_denial(records.after_yes(EMPTY, "x", TAG, yes(100)), "x", 1), "x")


def test_a_hub_whose_clock_is_behind_overrides_the_meaning_that_it_has_merged():
    ahead = records.after_yes(EMPTY, "x", TAG, yes(100, b"old"))
    behind = records.after_yes(records.merged(EMPTY, ahead), "x", TAG, yes(99, b"new"))
    assert records.recall(records.merged(ahead, behind), "x", TAG).digest == digest_of(b"new")


def test_wrong_passwords_and_a_strangers_404_take_nothing_from_an_allowed_caller():
    record = records.after_not_found(records.after_yes(EMPTY, "x", TAG, yes(0)), ANONYMOUS, TAG, 1)
    for each in range(200):
        record = records.after_denial(record, str(each), each)
    assert records.recall(record, "x", TAG) == yes(0)
    assert len(record.callers) == 65


def test_a_repository_that_hides_itself_with_a_404_is_no_longer_public():
    record = records.after_not_found(records.after_yes(EMPTY, ANONYMOUS, TAG, yes(0)), ANONYMOUS, TAG, 1)
    assert not records.may_pull(records.after_yes(record, "x", TAG, yes(2)), ANONYMOUS)


def test_one_password_has_another_key_in_each_pool_and_repository():
    places = (("shop", "a"), ("shop", "b"), ("depot", "a"))
    assert len({records.caller_key(Credential(b"user", b"password"), *each) for each in places}) == 3


@pytest.mark.parametrize("downloads", [1, 3])
@pytest.mark.parametrize("round_trip", [0.002, 0.05, 0.6])
@pytest.mark.parametrize("bits", [256e3, 10e6, 200e6])
def test_the_windows_fill_the_link_and_keep_its_queue_short(bits, round_trip, downloads):
    """On a model link, whose queue holds whatever is in flight beyond one round trip."""
    rate, windows, seconds = (
        bits / 8,
        [window.FIRST * (each + 1) for each in range(downloads)],
        window.period(round_trip),
    )
    for _ in range(60):
        delay = max(sum(windows) / rate, round_trip)
        windows = [window.next_window(each, each / delay * seconds, seconds, round_trip, 1448) for each in windows]
    assert 0.1 < sum(windows) / rate - round_trip < 0.4
