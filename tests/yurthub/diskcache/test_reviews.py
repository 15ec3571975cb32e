import base64
import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubewire.api.negotiation import Encoding
from kubewire.codec import protobuf
from kubewire.codec.encoding import MAGIC
from kubewire.errors import WireError
from tests.support.reviews import ACCESS_REVIEWS, CREDENTIAL_ID, TOKEN_REVIEWS, question
from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.keys import NODE
from yurthub.diskcache.store import CacheStore
from yurthub.diskcache.tokens import POD_UID, TokenOwners, caller_with
from yurthub.diskcache.writes.review_guard import ReviewGuard
from yurthub.diskcache.writes.review_questions import Answer, Question
from yurthub.diskcache.writes.review_store import LARGEST_STATUS, MOST_GRANTED, MOST_REFUSED, ReviewStore, key_of

WORD = st.sampled_from(["a", "b", "extra"])
SPECS = st.fixed_dictionaries(
    {},
    optional={
        "user": WORD,
        "uid": WORD,
        "groups": st.lists(WORD, min_size=1, max_size=2).map(sorted),
        "extra": st.dictionaries(WORD, st.lists(WORD, max_size=2), min_size=1, max_size=2),
        "resourceAttributes": st.dictionaries(st.sampled_from(["verb", "name", "subresource"]), WORD),
        "nonResourceAttributes": st.dictionaries(st.sampled_from(["verb", "path"]), WORD),
    },
)


def in_protobuf(asked, more=b""):
    """The same question as a client sends it in protobuf, with more bytes at the end of its spec."""
    raw = protobuf.parse("Envelope", asked.reply({}, Encoding.PROTOBUF)[len(MAGIC) :]).raw
    body = MAGIC + protobuf.serialize("Envelope", {"raw": raw + protobuf.field_header(2, len(more)) + more})
    return Question.parse(asked.resource, body, Encoding.PROTOBUF)


@given(SPECS, SPECS)
def test_two_questions_have_one_digest_only_if_they_are_the_same(one, other):
    asked = question(ACCESS_REVIEWS, one)
    assert (asked.digest == question(ACCESS_REVIEWS, other).digest) == (one == other)
    respelt = {"user": "", "groups": None} | one | {"extra": one.get("extra", {}) | {CREDENTIAL_ID: ["JTI=1"]}}
    assert asked.digest == in_protobuf(asked).digest == in_protobuf(question(ACCESS_REVIEWS, respelt)).digest


def test_a_protobuf_field_of_a_later_release_is_part_of_the_question():
    def digest(token_id, more):
        return in_protobuf(question(ACCESS_REVIEWS, {"user": "a", "extra": {CREDENTIAL_ID: [token_id]}}), more).digest

    assert digest("1", b"\x3a\x01a") == digest("2", b"\x3a\x01a")
    assert len({digest("1", each) for each in (b"", b"\x3a\x01a", b"\x3a\x01b")}) == 3


def test_a_token_that_is_not_text_is_no_question():
    with pytest.raises(WireError):
        in_protobuf(question(TOKEN_REVIEWS, {}), b"\x0a\x01\xff")


@pytest.fixture
async def kept(tmp_path):
    store, cloud = CacheStore(tmp_path, Keyring(None, tmp_path)), SimpleNamespace(time_last_heard=0)
    await store.open()
    tokens = TokenOwners(store, cloud, lambda: {"local"}, lambda uid: uid == "deleted")
    answers = ReviewStore(store, tokens)

    def take(asked, granted=True, subject="user", pod=""):
        answers.take(key := key_of(NODE, "", asked), asked, Answer({"granted": granted}, granted, subject, pod))
        return key

    def hear_cloud(time):
        cloud.time_last_heard = time
        tokens.keep()
        answers.forget_expired(time)

    yield SimpleNamespace(store=store, tokens=tokens, answers=answers, take=take, hear_cloud=hear_cloud)
    await store.close()


def jwt(expires, name=""):
    return f"{name}.{base64.urlsafe_b64encode(json.dumps({'exp': expires}).encode()).decode()}.signature"


def test_a_token_ends_when_the_cloud_is_heard_after_its_expiry_unless_kubelet_would_replay_it(kept):
    tokens = {"remote": jwt(10), "older": jwt(10, "a"), "newest": jwt(11), "later": jwt(30), "static": "no-expiry"}
    for name in ("older", "newest"):
        kept.tokens.issued(tokens[name], "account", "local")
    keys = {name: kept.take(Question.about_token(token, [])) for name, token in tokens.items()}

    def left(time):
        kept.hear_cloud(time)
        return [name for name, key in keys.items() if kept.answers.find(key)]

    assert left(0) == left(10) == list(tokens)
    assert left(20) == ["newest", "later", "static"]
    kept.tokens.issued(jwt(50), "account", "local")
    assert left(21) == ["later", "static"]


def test_a_401_or_a_deleted_pod_ends_an_acceptance(kept):
    own, other = (kept.take(Question.about_token("token", audiences)) for audiences in ([], ["vault"]))
    kept.answers.forget_token(caller_with("token").credential)
    late = kept.take(Question.about_token("late", []), pod="deleted")
    assert [bool(kept.answers.find(each)) for each in (own, other, late)] == [False, True, False]


def test_one_users_questions_push_out_only_each_other(kept):
    def ask(user, path, granted):
        return kept.take(
            question(ACCESS_REVIEWS, {"user": user, "nonResourceAttributes": {"path": path}}), granted, user
        )

    quiet = [ask("quiet", str(granted), granted) for granted in (True, False)]
    for number in range(MOST_GRANTED + 20):
        ask("noisy", f"/yes/{number}", True)
        ask("noisy", f"/no/{number}", False)
    assert len(kept.store.collections) == MOST_GRANTED + MOST_REFUSED
    assert [kept.answers.find(each).verdict.granted for each in quiet] == [True, False]


def test_a_caller_cannot_make_an_answer_large(kept):
    large = "x" * LARGEST_STATUS
    own = question(ACCESS_REVIEWS.replace("/subject", "/selfsubject"), {"extra": {POD_UID: [large]}})
    kept.answers.take(key_of(NODE, "", own), own, own.answer_in(b'{"status":{"allowed":true}}', Encoding.JSON))
    kept.take(Question.about_token("token", ["api", large]))
    assert kept.store.size < LARGEST_STATUS


@pytest.mark.parametrize("evicted", [False, True])
async def test_a_no_that_cannot_be_saved_voids_the_yes_on_disk(kept, evicted):
    key = kept.take(asked := question(ACCESS_REVIEWS, {"user": "a"}))
    assert await kept.store.save()
    await kept.store.disk.run(lambda sql: sql.execute("PRAGMA query_only = ON"))
    if evicted:
        kept.store.drop(key)
    kept.take(asked, granted=False)
    assert not await kept.store.save()
    kept.answers.guard.update()
    assert not ReviewGuard(kept.store).vouches


async def test_only_a_changed_answer_is_written(kept):
    asked = Question.about_token("token", [])
    due = []
    for granted in (True, True, False, False, True):
        key = kept.take(asked, granted)
        due.append(kept.store.due)
        assert (await kept.store.save(), await kept.answers.status(key)) == (True, {"granted": granted})
    assert due == [1, 0, 1, 0, 1]


async def test_another_reason_for_the_same_decision_is_not_written(kept):
    asked, due = question(ACCESS_REVIEWS, {"user": "a"}), []
    for status in ({"reason": "one"}, {"reason": "other"}, {"reason": "other", "denied": True}):
        kept.answers.take(key_of(NODE, "", asked), asked, Answer(status, False, "a", ""))
        due.append(kept.store.due)
        await kept.store.save()
    assert due == [1, 0, 1]
