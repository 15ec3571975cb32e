"""Each kind of label that `aggregate` sets, from whole Nodes and pods, on virtual time."""

import itertools
import math
import random
from fractions import Fraction
from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubewire.api.selectors import is_label_key
from kubewire.runtime.clock import rfc3339
from nfd_agent import limits
from nfd_agent.aggregate import vendors
from nfd_agent.aggregate.availability import availability
from nfd_agent.aggregate.census import Census
from nfd_agent.aggregate.free_resources import Claim, Claims
from nfd_agent.aggregate.nodes import Node
from nfd_agent.aggregate.planner import LabelPlanner
from nfd_agent.aggregate.settings import Settings, parse_combination
from nfd_agent.aggregate.thresholds import Thresholds
from nfd_agent.api.derived_labels import APPLICATION_LABEL, AT_LEAST, Derived, subject_of
from nfd_agent.api.node_groups import ANNOTATION, read_groups, write_groups
from poolapi.contract import AUTONOMY_DURATION, AUTONOMY_FOR_EVER, POOL_LABEL

DELAY, HOUR = 30, 3600
GPU, SRIOV, OS, CARDS = "any.io/gpu", "any.io/sriov", "most.io/os", "any.io/cards"
BOTH = "same-node.nfd-agent.yurthub/both"
SHARES = Thresholds({"any.io/": Fraction(0), "most.io/": Fraction(4, 5)})
PLAIN = Settings(SHARES, pool_seconds=72 * HOUR, settle_seconds=DELAY)
FULL = Settings(SHARES, dict([parse_combination(f"both:{GPU},{SRIOV}=true")]), (GPU, BOTH), (CARDS,), 72 * HOUR, DELAY)
IN_POOL = {POOL_LABEL: "shop"}


def node(labels=None, ready="True", verdict=None, cards=0, annotations=None, verdict_at=0, **spec):
    conditions = [{"type": "Ready", "status": ready, "lastTransitionTime": rfc3339(0)}] if ready else []
    if verdict:
        conditions.append({"type": "SilentInPool", "status": verdict, "lastTransitionTime": rfc3339(verdict_at)})
    status = {"conditions": conditions, "allocatable": {CARDS: str(cards), "cpu": "4"}}
    return {"metadata": {"labels": labels or {}, "annotations": annotations or {}}, "spec": spec, "status": status}


def container(cards, **more):
    return {"resources": {"requests": {CARDS: str(cards), "cpu": "100m"}}, **more}


def pod(on, cards, phase="Running", namespace="shop", labels=None, **spec):
    return {
        "metadata": {"namespace": namespace, "labels": labels},
        "spec": {"nodeName": on, "containers": [container(cards)], **spec},
        "status": {"phase": phase},
    }


class Site:
    def __init__(self, settings=FULL, **nodes):
        self.settings, self.claims, self.pods = settings, Claims(), {}
        self.census, self.planner = Census(settings, self.claims), LabelPlanner(DELAY, HOUR)
        self.labels, self.now = {}, 0
        for name, found in nodes.items():
            self.put(name, found)

    def put(self, name, found):
        self.census.put(name, found and Node.of(found, self.settings), self.now)
        self.planner.node_changed(self.census)

    def put_pod(self, name, found):
        old, self.pods[name] = self.pods.get(name), found and Claim.of(found, self.settings.resources)
        self.claims.replace(old, self.pods[name])
        for claim in filter(None, (old, self.pods[name])):
            self.census.recount_free(claim.node)
        self.planner.node_changed(self.census)

    def step(self, after=0):
        self.now += after
        self.census.expire(self.now)
        self.plan = self.planner.plan(self.census, self.labels, self.labels, self.now)
        self.planner.applied(self.plan, self.now)
        self.labels = self.plan.owned
        return self.labels

    def settled(self):
        self.step()
        return self.step(DELAY)

    def highest(self, kind, subject):
        found = filter(None, map(Derived.parse, self.labels))
        return max((each.step for each in found if (each.kind, each.subject) == (kind, subject)), default=0)


def taint(name, effect="NoExecute"):
    return {"taints": [{"key": f"node.kubernetes.io/{name}", "effect": effect, "timeAdded": rfc3339(0)}]}


@pytest.mark.parametrize(
    ("state", "counts_for"),
    [
        (node(), math.inf),
        (node(taints=[{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]), math.inf),
        (node(**taint("not-ready", "NoSchedule")), math.inf),  # about to be taken off
        (node(unschedulable=True), 0),
        (node(ready="False"), 0),
        (node(ready=None), 0),
        (node(ready="Unknown"), 0),
        (node(**taint("unreachable")), 0),
        (node(**taint("not-ready")), 0),
        (node(IN_POOL, ready="False"), 0),
        (node(IN_POOL, ready="Unknown"), 72 * HOUR),
        (node(IN_POOL, ready="Unknown", verdict="False"), 72 * HOUR),
        (node(ready="Unknown", verdict="Unknown"), 72 * HOUR),  # in a pool by OpenYurt's label
        (node(IN_POOL, ready="Unknown", verdict="True"), 0),
        (node(IN_POOL, ready="Unknown", verdict="True", verdict_at=-60), 72 * HOUR),
        (node(IN_POOL, ready="Unknown", unschedulable=True), 0),
        (node(IN_POOL, ready="Unknown", **taint("out-of-service")), 0),
        (node(IN_POOL, ready="Unknown", annotations={AUTONOMY_DURATION: "1h"}), HOUR),
        (node(ready="Unknown", annotations={AUTONOMY_DURATION: "0"}), math.inf),
        (node(ready="Unknown", annotations={AUTONOMY_DURATION: "3d"}), math.inf),
        (node(ready="Unknown", annotations={AUTONOMY_FOR_EVER: "true"}), math.inf),
        (node(ready="Unknown", verdict="True", annotations={AUTONOMY_FOR_EVER: "true"}), 0),
        (node() | {"metadata": {"deletionTimestamp": rfc3339(0)}}, 0),
    ],
)
def test_a_node_counts_while_it_can_take_a_pod_or_its_site_keeps_it(state, counts_for):
    assert max(availability(state, 72 * HOUR).until, 0) == counts_for


def test_a_pools_node_does_not_count_where_no_pods_are_kept():
    assert availability(node(IN_POOL, ready="Unknown"), 0).why_not == "unreachable"


def test_a_dead_node_gives_no_label_and_one_that_dies_keeps_it_for_the_delay():
    site = Site(PLAIN, a=node({GPU: "T4", OS: "6"}, ready="Unknown"))
    assert site.settled() == {OS: "6"}  # a share counts nodes, ready or not
    assert str(site.census.best(GPU, None)) == "0 of 1 nodes have it; it needs 1; not counted: 1 unreachable"
    site.put("a", node({GPU: "T4", OS: "6"}))
    assert site.step(DELAY - 1) == {OS: "6"}
    assert str(site.census.best(GPU, None)).endswith("not counted: 1 back for less than --removal-delay")
    assert site.step(1)[GPU] == "T4"
    site.put("a", node({GPU: "T4", OS: "6"}, unschedulable=True))
    site.step()
    assert GPU in site.step(DELAY - 1)
    assert site.step(1) == {OS: "6"}


def test_a_site_that_is_cut_off_keeps_its_labels_as_long_as_its_pods():
    site = Site(a=node({GPU: "T4", SRIOV: "true"} | IN_POOL, cards=2))
    before = site.step()
    site.put("a", node({GPU: "T4", SRIOV: "true"} | IN_POOL, cards=2, ready="Unknown"))
    assert site.census.expire(0) == 72 * HOUR
    assert site.step(72 * HOUR - 1) == site.step(1) == before
    assert site.step(DELAY) == {}


def test_each_value_has_a_key_beside_the_one_that_has_the_commonest():
    site = Site(PLAIN, a=node({GPU: "A100", OS: "6"}), b=node({GPU: "T4", OS: "6"}), c=node({GPU: "T4", OS: "6"}))
    assert site.step() == {GPU: "T4", "has.any.io/gpu--A100": "true", "has.any.io/gpu--T4": "true", OS: "6"}
    site.put("a", None)
    assert site.settled() == {GPU: "T4", "has.any.io/gpu--T4": "true", OS: "6"}


def test_a_listed_value_needs_the_share_of_its_prefix():
    nodes = {str(number): node({GPU: value}) for number, value in enumerate("aabbc")}
    site = Site(Settings(Thresholds({"any.io/": Fraction(2, 5)})), **nodes)
    assert site.step().keys() == {GPU, "has.any.io/gpu--a", "has.any.io/gpu--b"}


def test_a_serial_number_is_not_listed_and_takes_no_listed_value_away():
    site = Site(PLAIN, first=node({GPU: "first"}))
    before = site.step()
    for number in range(limits.LISTED_VALUES):
        site.put(str(number), node({GPU: str(number)}))
    assert (site.settled(), site.census.keys_with_too_many_values()) == (before, [GPU])


def test_a_combination_needs_one_node_that_has_all_of_it():
    site = Site(a=node({GPU: "T4", BOTH: "true"}), b=node({SRIOV: "true"}), c=node({GPU: "T4", SRIOV: "true"}, "False"))
    assert {GPU, SRIOV, BOTH} & site.step().keys() == {GPU, SRIOV}
    site.put("c", node({GPU: "T4", SRIOV: "true"}))
    assert (site.settled()[BOTH], site.highest(AT_LEAST, BOTH)) == ("true", 1)


def test_a_count_has_every_step_up_to_it_rises_at_once_and_falls_after_the_delay():
    site = Site(**{str(number): node({GPU: "T4"}) for number in range(15)}, off=node({GPU: "T4"}, unschedulable=True))
    counts = sorted(each.step for each in filter(None, map(Derived.parse, site.step())) if each.kind == AT_LEAST)
    assert counts == [1, 2, 3, 4, 5, 6, 7, 8, 12]
    site.put("new", node({GPU: "T4"}))
    assert site.step()["at-least-16.any.io/gpu--T4"] == "true"
    site.put("0", None)
    assert "at-least-16.any.io/gpu--T4" in site.step()
    site.step(DELAY)
    assert site.highest(AT_LEAST, "any.io/gpu--T4") == 12


def test_what_is_free_is_what_available_nodes_have_and_no_pod_holds():
    site = Site(a=node(cards=4), b=node(cards=2), cordoned=node(cards=8, unschedulable=True), small=node(cards=1))
    pods = [pod("a", 1), pod("a", 2, "Succeeded"), pod("", 2, "Pending"), pod("cordoned", 1), pod("small", 3)]
    for number, each in enumerate(pods):
        site.put_pod(number, each)
    site.step()
    assert (site.highest("free", CARDS), site.highest("fits", CARDS)) == (5, 3)
    site.put_pod(0, pod("a", 1, "Failed"))
    site.step()
    assert (site.highest("free", CARDS), site.highest("fits", CARDS)) == (6, 4)


@pytest.mark.parametrize(
    ("spec", "held"),
    [
        ({"containers": [container(1), container(2)]}, 3),
        ({"initContainers": [container(4), container(2)]}, 4),
        ({"initContainers": [container(2, restartPolicy="Always")]}, 3),
        ({"initContainers": [container(2, restartPolicy="Always"), container(4)]}, 6),
        ({"initContainers": [container(4), container(2, restartPolicy="Always")]}, 4),
        ({"overhead": {CARDS: "1k"}}, 1001),
    ],
)
def test_a_pod_holds_what_the_scheduler_reserves_for_it(spec, held):
    assert Claim.of(pod("a", 1, **spec), [CARDS]) == ("a", ((CARDS, held),), "shop")


def test_while_the_pods_are_unknown_no_free_label_comes_or_goes_and_the_others_do():
    site = Site(a=node(cards=2))
    before = site.step()
    site.census.claims_known = False
    site.put("a", node({OS: "6"}, cards=8))
    site.put_pod("p", pod("a", 8))
    assert site.settled() == site.step(HOUR) == before | {OS: "6"}
    site.census.claims_known = True
    now = {OS: "6", f"used-by.{CARDS}--shop": "true"}
    assert (site.step(), site.step(DELAY)) == (before | now, now)


def test_whoever_takes_the_last_card_has_a_label_to_stay_by_before_the_free_one_goes():
    site = Site(a=node(cards=2), b=node(cards=1))
    site.step()
    site.put_pod("p", pod("a", 2))
    site.put_pod("q", pod("b", 1, labels={APPLICATION_LABEL: "camera"}))
    site.put_pod("waits", pod("", 1, "Pending", "office"))
    shop, camera = f"used-by.{CARDS}--shop", f"used-by.{CARDS}--shop.camera"
    assert {shop, camera, f"free-3.{CARDS}"} <= site.step().keys()
    assert site.step(HOUR).keys() == {shop, camera}
    site.put_pod("p", None)  # as between the pods of two releases
    assert {shop, f"fits-2.{CARDS}"} <= site.step().keys()
    site.put("b", node(cards=1, ready="False"))
    assert [key for key in site.settled() if key.startswith("used-by")] == []


def test_no_kind_of_label_crowds_out_another():
    many = {f"any.io/{number}": "true" for number in range(limits.ENTRIES)}
    site = Site(a=node(many | {GPU: "T4", SRIOV: "true"}, cards=5))
    site.put_pod("p", pod("a", 1))
    assert {BOTH, f"at-least-1.{BOTH}", f"free-4.{CARDS}", f"fits-4.{CARDS}", f"used-by.{CARDS}--shop"} <= {
        *site.step()
    }
    assert sum(key.startswith("has.") for key in site.labels) == limits.DERIVED_LABELS


EQUIPPED = {GPU: "T4", SRIOV: "true", OS: "6"}
MORE_CARDS = [["A100"], ["V100"], ["A100", "T4"], ["A100", "A100"]]


@pytest.mark.parametrize(
    "down",
    [
        node(EQUIPPED, cards=4, ready="False"),
        node(EQUIPPED, cards=4, ready="Unknown"),
        node(EQUIPPED | IN_POOL, cards=4, ready="Unknown", verdict="True"),
        node(EQUIPPED, cards=4, unschedulable=True),
        node(EQUIPPED, cards=0),
        node(cards=4),
        None,
        pod("flapping", 4),
    ],
    ids=["not-ready", "unreachable", "silent", "cordoned", "no-cards", "no-labels", "deleted", "a-pod"],
)
@pytest.mark.parametrize("others", [[], *(pytest.param(each, marks=pytest.mark.long) for each in MORE_CARDS)], ids=str)
def test_a_node_that_flaps_every_ten_seconds_for_ten_minutes_changes_no_label(down, others):
    up = node(EQUIPPED, cards=4)
    site = Site(flapping=up, **{str(place): node({GPU: each, OS: "6"}, cards=1) for place, each in enumerate(others)})
    before = site.settled()
    assert {BOTH, "has.any.io/gpu--T4", "at-least-1.any.io/gpu--T4", f"free-4.{CARDS}", f"fits-4.{CARDS}"} <= {*before}
    for second in range(0, 600 + 2 * DELAY, 10):
        is_down = second < 600 and second // 10 % 2 == 0
        if down and "metadata" not in down:
            site.put_pod("p", down if is_down else None)
        else:
            site.put("flapping", down if is_down else up)
        for after in (0, 10):
            # The pod's first coming is a change of its own, and gives it a label to stay by.
            assert {key: value for key, value in site.step(after).items() if "used-by" not in key} == before


STEADY = node({OS: "6"}, cards=1)


@pytest.mark.parametrize("flaps", [4, pytest.param(30, marks=pytest.mark.long)])
@pytest.mark.parametrize("starts_up", [False, True])
@pytest.mark.parametrize(
    ("up", "down", "others"),
    [
        *(
            (node(EQUIPPED, cards=4), node(EQUIPPED | IN_POOL, **{"cards": 4} | state), others)
            for state in (
                {"ready": "False"},
                {"ready": "Unknown", "verdict": "True"},
                {"unschedulable": True},
                {"cards": 0},
                {"cards": 3},
            )
            for others in ([], [node({GPU: "T4"}, cards=1)], [node({GPU: "A100"}, cards=1)])
        ),
        (node(), None, [STEADY] * 3),  # without it, the others are a large enough share
    ],
)
def test_a_flapping_node_gives_no_new_label_whichever_state_it_starts_in(up, down, others, starts_up, flaps):
    first, second = (up, down) if starts_up else (down, up)
    site = Site(flapping=first, **{str(place): each for place, each in enumerate(others)})
    site.put_pod("p", down and pod("flapping", 1))
    before = site.settled()
    for state in [second, first] * flaps:
        site.put("flapping", state)
        assert site.step() == site.step(10) == before
    site.put("flapping", second)
    assert site.settled() != before


def test_a_node_that_had_only_just_come_back_when_the_agent_started_must_settle_too():
    def ready_since(seconds):
        found = node({GPU: "T4"})
        found["status"]["conditions"][0]["lastTransitionTime"] = rfc3339(HOUR + seconds)
        found["metadata"]["creationTimestamp"] = rfc3339(0)
        site = Site(PLAIN)
        site.now = HOUR
        site.put("a", found)
        return [GPU in site.step(each) for each in (0, DELAY)]

    assert [ready_since(each) for each in (-DELAY, -5, HOUR)] == [[True, True], [False, True], [False, True]]


def test_a_node_that_is_known_to_return_must_settle_before_it_makes_up_a_share():
    site = Site(PLAIN)
    site.census.put("a", Node.of(STEADY, PLAIN), 0, returns=True)
    assert (site.step(DELAY - 1), site.step(1)) == ({}, {OS: "6"})


def test_a_node_that_tips_the_majority_every_ten_seconds_changes_no_value():
    site = Site(PLAIN, a=node({GPU: "A100"}), b=node({GPU: "T4"}), flapping=node({GPU: "T4"}))
    before = site.settled()
    for value in ["A100", "T4"] * 30:
        site.put("flapping", node({GPU: value}))
        assert site.step() == site.step(10) == before
    site.put("flapping", node({GPU: "A100"}))
    assert site.settled()[GPU] == "A100"


def test_a_value_that_swings_back_and_forth_is_followed_once():
    """Its first change cannot be told from one that lasts, which must arrive at once."""
    site, seen = Site(PLAIN, only=node({OS: "5"})), []
    for value in ["5", "6"] * 30 + ["5"]:
        site.put("only", node({OS: value}))
        seen += [site.step()[OS], site.step(10)[OS]]
    assert [value for value, _ in itertools.groupby(seen)] == ["5", "6"]
    assert site.step(DELAY)[OS] == "5"


states = st.none() | st.builds(
    node,
    st.fixed_dictionaries({}, optional={GPU: st.sampled_from(["T4", "A100"]), SRIOV: st.just("true")}),
    ready=st.sampled_from(["True", "True", "False"]),
    cards=st.integers(0, 2),
)


@pytest.mark.long
@given(st.lists(st.tuples(st.sampled_from("abcd"), states, st.integers(0, 2)), max_size=20))
def test_whatever_came_before_the_labels_say_what_the_nodes_can_run_now(history):
    site, nodes = Site(), {}
    for name, state, held in history:
        site.put(name, state)
        site.put_pod(name, pod(name, held))
        nodes[name] = state, held
        site.step(7)
    ready = [pair for pair in nodes.values() if pair[0] and pair[0]["status"]["conditions"][0]["status"] == "True"]
    labels = [each["metadata"]["labels"] for each, _ in ready]
    free = [max(int(each["status"]["allocatable"][CARDS]) - held, 0) for each, held in ready]
    site.step(DELAY)
    found = site.settled()
    assert (f"used-by.{CARDS}--shop" in found) == any(held for _, held in ready)
    for value in ("T4", "A100"):
        having = sum(each.get(GPU) == value for each in labels)
        assert (f"has.{GPU}--{value}" in found, site.highest(AT_LEAST, f"{GPU}--{value}")) == (having > 0, having)
    assert found.get(GPU) in ({each[GPU] for each in labels if GPU in each} or {None})
    assert (BOTH in found) == any(len(each) == 2 for each in labels)
    assert (site.highest("free", CARDS), site.highest("fits", CARDS)) == (sum(free), max(free, default=0))


def test_every_label_and_value_gets_a_valid_key_of_its_own():
    keys = ["a", "b.io/a", "b.io/a--b", "b.io/" + "a" * 63, f"{'c' * 60}." * 4 + "io/a", "nfd-agent.yurthub/a"]
    pairs = list(itertools.product(keys, ["", "true", "b", "B", "b--c", "c", "x" * 63, "x" * 62 + "y"]))
    made = {Derived(AT_LEAST, 2**62, subject_of(*each)).key for each in pairs}
    assert (len(made), all(map(is_label_key, made))) == (len(pairs), True)


@pytest.mark.parametrize("seed", range(30))
def test_the_groups_tell_of_any_labels_whether_one_node_has_them_all(seed):
    chance = random.Random(seed)
    nodes = {key: chance.randrange(1, 64) for key in "abcde"}
    written = write_groups(nodes)
    groups = read_groups({ANNOTATION: written} if written else {})
    for keys in itertools.chain(*(itertools.combinations(nodes, size) for size in range(1, 6))):
        together = [reduce(int.__and__, (each.get(key, -1) for key in keys)) != 0 for each in (nodes, groups)]
        assert together[0] == together[1]
    in_another_order = {key: int(f"{bits:06b}"[::-1], 2) for key, bits in nodes.items()}
    assert write_groups(in_another_order) == written


def test_too_many_groups_and_a_later_format_are_unknown():
    assert read_groups({ANNOTATION: write_groups({str(each): 1 << each for each in range(300)})}) is None
    assert read_groups({ANNOTATION: '{"version":2,"labels":{}}'}) is read_groups({ANNOTATION: "["}) is None


def test_vendors_labels_that_are_not_lifted_are_named_with_the_flag():
    labels = {"nvidia.com/gpu.product": "T4", "feature.node.kubernetes.io/cpu-cpuid.AVX": "true", "notnvidia.com/a": ""}
    site = Site(PLAIN, a=node(labels))
    (note,) = vendors.notes(site.census.vendors, [], PLAIN)
    assert note.endswith(
        "--labels-aggregate-prefix any.io/=any,most.io/=0.8,feature.node.kubernetes.io/=any,nvidia.com/=any"
    )
    lifted = ["free-1.nvidia.com/gpu", "feature.node.kubernetes.io/memory-numa"]
    assert list(vendors.notes(site.census.vendors, lifted, PLAIN)) == []
    site.put("a", node())
    assert list(vendors.notes(site.census.vendors, [], PLAIN)) == []
