import json

from hypothesis import given
from hypothesis import strategies as st

from kubewire.mirror import Mirror
from tests.support.mirrors import SHAPE, entry, filled, query

KEYS = st.sampled_from(["a/x", "a/y", "a-b/x", "b/x", "b/y", "b/z"])
STEPS = st.lists(st.tuples(KEYS, st.sampled_from(["red", "blue", None]), st.integers(1, 3)), max_size=40)


def play(mirror, steps):
    """Returns the true state at each version. A colour of None deletes."""
    state, version = {}, mirror.version
    states = {version: {}}
    for key, colour, gap in steps:
        version += gap
        if colour:
            mirror.apply("MODIFIED" if key in state else "ADDED", entry(key, version, {"colour": colour}))
            state[key] = (version, colour)
        elif key in state:
            mirror.apply("DELETED", entry(key, version, {"colour": state.pop(key)[1]}))
        else:
            mirror.advance(version)
        states[version] = dict(state)
    return states


def held(entries):
    return [(each.key, (each.version, each.labels["colour"])) for each in entries]


def test_never_seen_differs_from_known_to_be_empty():
    assert (Mirror().shape, filled().shape) == (None, SHAPE)


@given(STEPS, st.integers(0, 8000))
def test_a_snapshot_is_the_true_state_at_each_version_that_is_remembered(steps, history_limit):
    mirror = filled(history_limit=history_limit)
    states = play(mirror, steps)
    remembered = [version for version in states if version >= mirror.floor]
    assert remembered
    for version in remembered:
        assert held(mirror.snapshot(version).entries()) == sorted(states[version].items())
    history = mirror.events_after(mirror.floor)
    assert len(history) <= 1 or sum(event.size for event in history) <= history_limit


@given(STEPS, st.sampled_from(["", "colour=red", "colour!=red"]), st.data())
def test_a_filtered_list_and_then_its_events_give_the_filtered_state(steps, selector, data):
    mirror = filled()
    start = data.draw(st.sampled_from(list(play(mirror, steps))))
    asked = query(f"labelSelector={selector}&resourceVersion={start}&resourceVersionMatch=Exact")
    cache = {each.key: each for each in asked.page(mirror).entries}
    for event in mirror.events_after(start):
        if seen := asked.view(SHAPE, event):
            event_type, body = seen
            assert json.loads(body.raw)["metadata"]["resourceVersion"] == str(event.entry.version)
            assert (event_type == "ADDED") == (cache.pop(body.key, None) is None)
            cache |= {} if event_type == "DELETED" else {body.key: body}
    assert sorted(held(cache.values())) == held(query(f"labelSelector={selector}").page(mirror).entries)


@given(STEPS, st.lists(STEPS, min_size=7, max_size=7), st.integers(1, 3), st.sampled_from(["", "/namespaces/b"]))
def test_pages_are_of_one_state_whatever_happens_between_them(steps, between, limit, scope):
    mirror, path = filled(), f"/api/v1{scope}/endpoints"
    play(mirror, steps)
    expected, seen, token = query(path=path).page(mirror).entries, [], ""
    for writes in between:
        page = query(f"limit={limit}&continue={token}", path=path).page(mirror)
        seen += page.entries
        assert page.metadata.get("remainingItemCount", 0) == len(expected) - len(seen)
        if not (token := page.metadata.get("continue")):
            break
        play(mirror, writes)
    assert seen == expected


def test_an_event_that_is_not_new_changes_nothing():
    mirror = filled(10, [entry("a", 9)])
    mirror.apply("DELETED", entry("a", 10))
    mirror.advance(3)
    assert (len(mirror), mirror.version, mirror.events_after(0)) == (1, 10, [])


def test_leaving_a_selection_does_not_change_the_entry_that_others_share():
    mirror = filled(10, [before := entry("a", 9, {"colour": "red"})])
    raw = before.raw
    mirror.apply("MODIFIED", entry("a", 11, {"colour": "blue"}))
    event_type, body = query("labelSelector=colour=red").view(SHAPE, mirror.events_after(10)[0])
    assert (event_type, body.version, body.labels) == ("DELETED", 11, {"colour": "red"})
    assert (before.raw, before.version) == (raw, 9)


def test_a_restore_that_was_seen_is_not_forgotten_even_if_the_epoch_keeps_its_name():
    mirror = filled(1000)
    mirror.end_epoch()
    assert not mirror.continues("one")
    mirror.replace(SHAPE, "one", 900, [])
    assert (mirror.continues("one"), mirror.epochs_begun) == (True, 2)
    assert [mirror.is_of_earlier_epoch(version) for version in (900, 901, 1000, 1001)] == [False, True, True, False]
