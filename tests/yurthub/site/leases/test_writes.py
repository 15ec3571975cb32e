"""What the differential tests cannot ask the apiserver: what is stored, the limits, and what guards a new holder."""

import copy
import random

import pytest

from kubewire.errors import ApiError
from tests.support.lease_requests import APPLY, FRESH, JSON_PATCH, MERGE, YAML, Ask, Store, applied, random_ask
from yurthub.site.leases.lease import holder
from yurthub.site.leases.presentation import spelt_age


@pytest.fixture
def store():
    (made := Store()).ask(Ask("POST", "", applied("a", {"holderIdentity": "one", "leaseDurationSeconds": 40})))
    return made


def attempt(store, ask, fresh=FRESH):
    try:
        return store.ask(ask, fresh)
    except ApiError as error:
        return error


def random_writes(seed):
    rng = random.Random(seed)
    asks = (random_ask(rng) for _ in range(300))
    return [each for each in asks if each.method != "GET" and (each.method, each.target[:1]) != ("DELETE", "?")]


@pytest.mark.parametrize("seed", range(3))
def test_whatever_the_verb_only_a_new_holder_waits_for_the_store_to_age(seed):
    store, new_holders = Store(), 0
    for ask in random_writes(seed):
        before = dict(store.leases)
        unchanged = copy.deepcopy(before)
        outcome = attempt(store, ask)
        assert before == unchanged
        if isinstance(outcome, ApiError) or "dryRun" in ask.target:
            assert store.leases == before
            continue
        taken = [each for key, each in store.leases.items() if holder(each) not in ("", holder(before.get(key)))]
        assert outcome.min_age == sum(each["spec"].get("leaseDurationSeconds", 15) for each in taken)
        assert "resourceVersion" not in (outcome.body or "")
        new_holders += len(taken)
    assert new_holders > 5


@pytest.mark.parametrize("seed", range(3))
def test_a_clock_that_jumps_changes_no_decision(seed):
    steady, jumping, rng = Store(), Store(), random.Random(seed)
    for ask in random_writes(seed):
        wrong = FRESH._replace(time=f"{rng.randint(1970, 2100)}-01-01T00:00:00Z")
        assert (attempt(steady, ask).code, steady.version) == (attempt(jumping, ask, wrong).code, jumping.version)


def test_a_holder_with_no_duration_counts_as_one_of_15_seconds(store):
    assert store.ask(Ask("POST", "", applied("b", {"holderIdentity": "one"}))).min_age == 15
    assert store.ask(Ask("PATCH", "/a", {"spec": {"holderIdentity": "two"}}, MERGE)).min_age == 40


def test_a_propagation_policy_leaves_no_finalizer_that_nothing_would_remove(store):
    assert store.ask(Ask("DELETE", "/a?propagationPolicy=Foreground")).reply["status"] == "Success"
    assert not store.leases


def test_the_oldest_of_many_managers_are_merged(store):
    for number in range(12):
        patch = Ask("PATCH", f"/a?fieldManager=m{number}", {"metadata": {"labels": {f"l{number}": ""}}}, MERGE)
        store.ask(patch, FRESH._replace(time=f"2031-01-01T00:00:{number:02}Z"))
    ancient, *others = store.leases["shop/a"]["metadata"]["managedFields"]
    assert [each["manager"] for each in (ancient, *others)] == [
        "ancient-changes",
        *(f"m{each}" for each in range(3, 12)),
    ]
    assert ancient["fieldsV1"]["f:metadata"] == {"f:labels": {".": {}, "f:l0": {}, "f:l1": {}, "f:l2": {}}}
    assert "f:holderIdentity" in ancient["fieldsV1"]["f:spec"]


DOUBLING = [{"op": "copy", "from": "/spec", "path": f"/spec/{number}"} for number in range(100)]
NESTING = [
    *[{"op": "add", "path": "/x", "value": {}}, {"op": "move", "from": "/spec", "path": "/x/y"}],
    {"op": "move", "from": "/x", "path": "/spec"},
]


@pytest.mark.parametrize(
    ("ask", "code", "said"),
    [
        (Ask("POST", "", applied("b", annotations={"a": "x" * 33_000})), 413, "32768"),
        (Ask("POST", "", applied("b", labels={f"label-{each}": "" for each in range(1500)})), 413, "32768"),
        (Ask("POST", "", b"#" * 70_000, YAML), 413, "65536"),
        (Ask("PATCH", "/a", DOUBLING, JSON_PATCH), 413, "524288"),
        (Ask("PATCH", "/a", [{}] * 1001, JSON_PATCH), 413, "1000"),
        (Ask("PATCH", "/a", NESTING * 300, JSON_PATCH), 422, "nested deeper"),
        (Ask("POST", "", b"[" * 50_000), 400, "nested deeper"),
        (Ask("POST", "", b"[" * 50_000, YAML), 400, "nested deeper"),
        (Ask("PATCH", "/a?fieldManager=m", b"a: &a [1]\nb: *a", APPLY), 400, "aliases"),
    ],
)
def test_a_limit_is_named(store, ask, code, said):
    refusal = attempt(store, ask)
    assert (refusal.code, said in refusal.message) == (code, True)


def test_ages_are_spelt_as_kubectl_spells_them():
    ages = {-5: "0s", 119: "119s", 120: "2m", 125: "2m5s", 601: "10m", 10_860: "3h1m", 47 * 3600: "47h"}
    ages |= {49 * 3600: "2d1h", 700 * 86400: "700d", 731 * 86400: "2y1d", 3000 * 86400: "8y"}
    assert {seconds: spelt_age(seconds) for seconds in ages} == ages
