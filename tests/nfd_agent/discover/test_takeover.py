"""What becomes of the entries that NFD has left on a Node."""

import pytest

from nfd_agent.api.ownership import ANNOTATION
from nfd_agent.discover.node_patches import Node, metadata_patch, resources_patch, taints_patch
from nfd_agent.discover.takeover import explained, nfds_entries, take_over, with_inherited_labels
from nfd_agent.discover.worker_labels import configured
from nfd_agent.features.model import Features, Machine
from nfd_agent.features.worker_config import WorkerConfig
from nfd_agent.rules.evaluation import evaluate
from nfd_agent.rules.model import RuleObject
from nfd_agent.rules.outputs import Outputs
from tests.support.rules import op, rule, term

NFD, LISTS = "feature.node.kubernetes.io/", "nfd.node.kubernetes.io/"


def test_each_kind_of_entry_of_each_instance_is_taken_over_and_no_other():
    role = "node-role.kubernetes.io/gpu"
    labels = {f"{NFD}gpu": "true", "a.io/second": "1", "a.io/admins": "1", role: ""}
    annotations = {
        f"{LISTS}feature-labels": f"gpu,gone,{role}",
        f"second.{LISTS}feature-labels": "a.io/second",
        f"{LISTS}feature-annotations": "note",
        f"{LISTS}extended-resources": "a.io/lanes",
        f"{LISTS}taints": "a.io/t=1:NoSchedule,a.io/u:NoExecute",
        f"{NFD}note": "text",
    }
    taints = [{"key": "a.io/t", "value": "1", "effect": each} for each in ("NoSchedule", "NoExecute")]
    taints.append({"key": "a.io/u", "effect": "NoExecute"})
    _, node = take_over(Node("1", labels, annotations, {"a.io/lanes": "4", "cpu": "2"}, taints))
    changes = [make(node, Outputs(), True).changes for make in (metadata_patch, resources_patch, taints_patch)]
    assert changes == [
        {"labels": {f"{NFD}gpu": None, "a.io/second": None}, "annotations": {f"{NFD}note": None}},
        {"resources": {"a.io/lanes": None}},
        {"taints": {"a.io/t:NoSchedule": None, "a.io/u:NoExecute": None}},
    ]
    # A node may not remove that label, and the apiserver would refuse the whole patch.
    assert node.annotations.keys() == {ANNOTATION, f"{NFD}note", f"{LISTS}feature-labels"}
    assert (node.annotations[f"{LISTS}feature-labels"], list(nfds_entries(node))) == (role, [])


def test_a_built_in_label_stays_while_it_is_true_or_cannot_be_known():
    names = ["kernel-version.major", "pci-10de.present", "pci-0300_1002.present", "cpu-cpuid.AVX10", "cpu-cpuid.SSE2"]
    labels = {NFD + name: "true" for name in names}
    _, node = take_over(Node("1", labels, {f"{LISTS}feature-labels": ",".join(names)}, {}, []))
    devices = {"pci.device": [{"class": "0302", "vendor": "10de"}]}
    features = Features({"cpu.cpuid": frozenset(["SSE2", "AVX"])}, {"kernel.version": {"major": "6"}}, devices)

    def changes(**unknown):
        outputs = with_inherited_labels(Outputs(), node, Machine(features, **unknown))
        return {
            key.removeprefix(NFD): each for key, each in metadata_patch(node, outputs, True).changes["labels"].items()
        }

    assert changes(hidden={"cpu.cpuid": {"AVX10"}}) == {"kernel-version.major": "6", "pci-0300_1002.present": None}
    assert changes(unreadable={"pci.device", "cpu.cpuid"}) == {"kernel-version.major": "6"}


def machine(**unknown):
    features = Features({"cpu.cpuid": frozenset(["AMXBF16"])}, {"kernel.version": {"major": "6"}}, {"pci.device": []})
    return Machine(features, hidden={"cpu.cpuid": frozenset(["AMXFP16", "AVX10"])}, **unknown)


def left_by_nfd(names):
    return Node("1", {NFD + name: "true" for name in names}, {f"{LISTS}feature-labels": ",".join(names)}, {}, [])


def removed(names, *rules, on=None):
    """Which of those labels go once they are taken over, and the problems."""
    on, (_, node) = on or machine(), take_over(left_by_nfd(names))
    found = evaluate([RuleObject("a", {"rules": list(rules)})], on)
    changes = metadata_patch(node, with_inherited_labels(found.outputs, node, on), found.complete).changes
    gone = [key.removeprefix(NFD) for key, value in changes.get("labels", {}).items() if value is None]
    return gone, " ".join(found.problems)


FP16, CARD = term("cpu.cpuid", AMXFP16=op("Exists")), term("pci.device", vendor=["10de"])
EACH_FLAG = "{{range .cpu.cpuid}}x-{{.Name}}=true\n{{end}}"
X = {"x-AMXFP16": "true"}


def earlier(name):
    return term("rule.matched", **{name: op("IsTrue")})


@pytest.mark.parametrize(
    "rules",
    [
        [rule(FP16, labels=X)],
        [rule(FP16, labelsTemplate=EACH_FLAG)],
        [rule({"feature": "cpu.cpuid", "matchName": op("InRegexp", "^AMX")}, labelsTemplate=EACH_FLAG)],
        [rule(matchAny=[{"matchFeatures": [each]} for each in (term("cpu.cpuid"), FP16)], labelsTemplate=EACH_FLAG)],
        [rule(FP16, varsTemplate=EACH_FLAG), rule(earlier("x-AMXFP16"), labels=X)],
        [rule(FP16, vars={"v": "true"}), rule({"feature": "rule.matched", "matchName": op("In", "v")}, labels=X)],
        [rule(FP16, vars={"v": "true"}), rule(labels={"x-AMXFP16": "@rule.matched.v"})],
    ],
)
def test_a_label_that_hangs_on_a_hidden_flag_stays_with_a_problem_and_holds_back_no_other(rules):
    gone, problems = removed(["x-AMXFP16", "gpu"], *rules, rule(earlier("card"), labels={"gpu": "true"}))
    assert (gone, "Linux does not show AMXFP16" in problems) == (["gpu"], True)


@pytest.mark.parametrize(
    "rules",
    [
        [rule(earlier("v"), CARD, labels={"gpu": "true"})],
        [rule(CARD, earlier("v"), labels={"gpu": "true"})],
        [rule(term("rule.matched", v=op("IsTrue"), card=op("IsTrue")), labels={"gpu": "true"})],
        [rule(earlier("v"), CARD, vars={"both": "true"}), rule(earlier("both"), labels={"gpu": "true"})],
        [rule(vars={"v": "false"}), rule(earlier("v"), labels={"gpu": "true"})],
    ],
)
def test_a_label_goes_if_its_rule_fails_whatever_the_hidden_flag_is(rules):
    assert removed(["gpu"], rule(FP16, vars={"v": "true"}), *rules)[0] == ["gpu"]


BUILT_IN = ["kernel-version.major", "kernel-config.NO_HZ", "cpu-cpuid.AVX10", "pci-0300_10de.present"]


@pytest.mark.parametrize("with_builtin_labels", [False, True])
@pytest.mark.parametrize(
    ("config", "gone"),
    [
        (None, BUILT_IN[3:]),
        (WorkerConfig(denied_cpu_flags=frozenset()), BUILT_IN[3:]),
        (WorkerConfig(), BUILT_IN[2:]),
        (WorkerConfig(label_sources=frozenset(["pci"])), BUILT_IN),
        (WorkerConfig(label_pattern="NO_HZ"), [BUILT_IN[0], *BUILT_IN[2:]]),
    ],
)
def test_built_in_labels_follow_the_configuration_and_an_unreadable_feature_keeps_only_its_own(
    config, gone, with_builtin_labels
):
    on = configured(machine(unreadable={"kernel.config"}), config, with_builtin_labels=with_builtin_labels)
    assert set(removed(BUILT_IN, on=on)[0]) == set(gone)


def test_what_a_skipped_rule_may_have_given_is_not_explained_and_stays_on_nfds_list():
    node = left_by_nfd(["gpu", "either", "ok", "kernel-version.major", "kernel-ok"])
    skipped = rule(labels={"either": "true"}, labelsTemplate='ok={{ urlquery "a" }}')
    found = evaluate([RuleObject("a", {"rules": [rule(CARD, labels={"gpu": "1", "either": "1"}), skipped]})], machine())
    _, after = take_over(node, explained(node, found, machine()))
    assert (found.has_skipped, after.annotations[f"{LISTS}feature-labels"]) == (True, "either,ok,kernel-ok")
    by_worker = configured(machine(), WorkerConfig(custom_rules=[skipped]), with_builtin_labels=True)
    assert evaluate([], by_worker).has_skipped
