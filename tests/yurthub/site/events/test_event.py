import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubewire.api.negotiation import Encoding
from kubewire.codec import protobuf
from kubewire.codec.encoding import MAGIC
from kubewire.errors import WireError
from tests.support.events import core_event, new_event, recurred, series
from yurthub.site.events.event import Event

APIS = [("", core_event, recurred), ("events.k8s.io", new_event, series)]
NAMES = [*core_event("", ""), *new_event("", ""), "series", "lastObservedTime", "name", "labels", "seconds", "related"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(0, 9) | st.text() | st.just("9999-12-31T23:59:59-23:00"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=3),
)


@pytest.mark.parametrize(("group", "make", "patch"), APIS)
def test_both_encodings_keep_every_field_and_the_microseconds(group, make, patch):
    fields = make("shop", "name") | patch(3)
    for encoding in Encoding:
        assert Event.parse(group, Event.from_json(group, fields).encode(encoding), encoding).fields == fields


def test_what_the_server_sets_is_dropped_and_a_time_in_any_zone_is_the_same_time():
    metadata = {"name": "a", "resourceVersion": "5", "uid": "u", "creationTimestamp": None, "managedFields": [{}]}
    event = Event.from_json("", {"metadata": metadata, "lastTimestamp": "2020-01-01T05:30:00+05:30", "newer": 1})
    assert event.fields == {"metadata": {"name": "a"}, "lastTimestamp": "2020-01-01T00:00:00Z"}


@pytest.mark.parametrize(("group", "make", "patch"), APIS)
@given(counts=st.lists(st.integers(2, 59), min_size=1))
def test_the_latest_state_says_all_that_the_patches_did(group, make, patch, counts):
    first = Event.from_json(group, make("shop", "name"))
    states = [first.patched(patch(count)) for count in counts]
    latest = max(states, key=lambda each: each.progress)
    assert latest.fields == make("shop", "name") | patch(max(counts))
    assert all(each.patched(latest.recurrence) == latest and each.is_same(latest) for each in (first, *states))


def test_a_patch_of_anything_else_is_not_a_recurrence():
    assert Event.from_json("", core_event("shop", "a")).patched({"count": 2, "metadata": {"name": "b"}}) is None
    assert Event.from_json("events.k8s.io", new_event("shop", "a")).patched(series(2) | {"note": "other"}) is None


@given(st.sampled_from(APIS), st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=2))
def test_any_json_is_refused_or_survives_the_journal(api, changes):
    group, make, _ = api
    sound = make("shop", "name")
    for read in (
        lambda: Event.parse(group, json.dumps(sound | changes).encode(), Encoding.JSON).placed("shop"),
        lambda: Event.from_json(group, sound).patched(changes),
    ):
        try:
            event = read()
        except WireError:
            continue
        for encoding in Encoding if event else ():
            again = Event.parse(group, event.encode(encoding), encoding)
            assert (again.progress, again.subject, again.name) == (event.progress, event.subject, event.name)


@given(st.sampled_from(APIS), st.lists(st.tuples(st.integers(0, 150), st.integers(0, 255)), min_size=1, max_size=3))
def test_any_protobuf_is_refused_or_survives_the_journal(api, flips):
    group, make, patch = api
    envelope = Event.from_json(group, make("shop", "name") | patch(2)).encode(Encoding.PROTOBUF)
    raw = bytearray(protobuf.parse("Envelope", envelope[len(MAGIC) :]).raw)
    for place, value in flips:
        raw[place % len(raw)] = value
    body, event = MAGIC + protobuf.serialize("Envelope", {"typeMeta": {"kind": "Event"}, "raw": bytes(raw)}), None
    with contextlib.suppress(WireError):
        event = Event.parse(group, body, Encoding.PROTOBUF)
    assert not event or Event.parse(group, event.encode(Encoding.JSON), Encoding.JSON).progress == event.progress
