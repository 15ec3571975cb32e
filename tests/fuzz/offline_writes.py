"""What a local caller can send as an Event or a review, and what the cloud answers to a review."""

from functools import partial

from kubewire.api.negotiation import Encoding
from kubewire.codec.objects import decode_json
from kubewire.errors import WireError
from tests.fuzz.target import Target, outcome
from tests.support.events import core_event, new_event, recurred, series
from yurthub.diskcache.keys import NODE
from yurthub.diskcache.tokens import CREDENTIAL_ID, POD_UID
from yurthub.diskcache.writes.review_questions import KINDS, Question
from yurthub.diskcache.writes.review_store import key_of
from yurthub.site.events.event import Event, Json, is_recurrence

_WORDS = """extra Event . .. / % 0001-01-01T00:00:00+01:00 9999-12-31T23:59:59.9999999Z 9999-12-31T23:59:59-01:00
    1970-01-01T00:00:00Z 2020-02-30T00:00:00Z 2020-01-01T00:00:00 2016-12-31T23:59:60Z"""
_OWNER = {"apiVersion": "v1", "kind": "Pod", "name": "web", "uid": "u", "controller": True}
_METADATA = {"generateName": "a-", "labels": {"k": "v"}, "finalizers": ["x.io/a"], "ownerReferences": [_OWNER]}
_EVENTS = {"core": ("", core_event, recurred), "new": ("events.k8s.io", new_event, series)}

_WHO = {"uid": "u", "groups": ["b", "a"], "extra": {POD_UID: ["p"], CREDENTIAL_ID: ["JTI=1"]}}
_SELECTOR = {"requirements": [{"key": "a", "operator": "In", "values": ["b"]}]}
_ATTRIBUTES = {"resourceAttributes": {"verb": "list", "resource": "pods", "labelSelector": _SELECTOR}}
_ALLOWED = {"allowed": True, "reason": "a binding"}
_REVIEWS = {
    "TokenReview": (
        {"token": "a.e30.c", "audiences": ["a"]},
        {"authenticated": True, "user": {"username": "a"} | _WHO},
    ),
    "SubjectAccessReview": ({"user": "a"} | _WHO | _ATTRIBUTES, _ALLOWED),
    "SelfSubjectAccessReview": ({"nonResourceAttributes": {"verb": "get", "path": "/metrics"}}, _ALLOWED),
}

_unless_refused = partial(outcome, refusal=WireError)


def _check_kept(event):
    """An Event that is acknowledged can be read from the journal as it was, and sent in either encoding."""
    assert Event.parse(event.group, event.encode(Encoding.JSON), Encoding.JSON) == event
    again = Event.parse(event.group, event.encode(Encoding.PROTOBUF), Encoding.PROTOBUF)
    assert (again.progress, again.subject, again.name) == (event.progress, event.subject, event.name)


def create_event(group, encoding, data):
    if event := _unless_refused(lambda: Event.parse(group, data, encoding).placed("shop")):
        assert (event.namespace, "/" in event.name) == ("shop", False)
        _check_kept(event)


def patch_event(group, make, data):
    before, patch = Event.from_json(group, make("shop", "a")), _unless_refused(decode_json, data, Json)
    if patch and is_recurrence(group, patch) and (after := _unless_refused(before.patched, patch)):
        assert (after.name, after.is_same(before)) == ("a", True)
        _check_kept(after)


def _events(group, make, patch, encoding):
    seeds = [make("shop", "a"), make("shop", "a") | patch(2) | {"metadata": _METADATA}]
    return seeds if encoding is Encoding.JSON else [Event.from_json(group, each).encode(encoding) for each in seeds]


def _patches(patch):
    return [patch(2), patch(3) | series(3) | {"metadata": {"name": "a"}}]


def review(resource, encoding, data):
    """The data is both the question and the cloud's reply. A replayed answer asks and decides the same."""
    if not (question := _unless_refused(Question.parse, resource, data, encoding)):
        return
    key = key_of(NODE, "", question)
    if not (answer := _unless_refused(question.answer_in, data, encoding)):
        return
    for form in Encoding:
        if (reply := _unless_refused(question.reply, answer.status, form)) and form is encoding:
            assert question.answer_in(reply, form).granted == answer.granted
            assert question.unknown or key_of(NODE, "", Question.parse(resource, reply, form)) == key


def _reviews(resource, encoding):
    spec, status = _REVIEWS[KINDS[resource]]
    return [Question(resource, spec).reply(each, encoding) for each in (status, {})]


def _targets():
    for api, (group, make, patch) in _EVENTS.items():
        yield f"{api}-event-patch", partial(patch_event, group, make), partial(_patches, patch)
        for form in Encoding:
            seeds = partial(_events, group, make, patch, form)
            yield f"{api}-event-{form.name.lower()}", partial(create_event, group, form), seeds
    for resource in [each for each, kind in KINDS.items() if kind in _REVIEWS]:
        for form in Encoding:
            seeds = partial(_reviews, resource, form)
            yield f"{resource.name}-{form.name.lower()}", partial(review, resource, form), seeds


TARGETS = {name: Target(check, make_seeds, _WORDS, quick_runs=500) for name, check, make_seeds in _targets()}
