import pytest

from lab.machines import write_tree
from nfd_agent import limits
from nfd_agent.features.local import FOLDER
from nfd_agent.features.machine import read_machine
from nfd_agent.features.model import Features, Machine
from nfd_agent.rules.evaluation import evaluate
from nfd_agent.rules.model import RuleObject
from tests.support.rules import op, rule, term

NS = "feature.node.kubernetes.io/"
FEATURES = Features(
    flags={"kernel.loadedmodule": frozenset(["dummy", "vfio"])},
    attributes={
        "kernel.config": {"X86": "y", "HZ": "250", "LSM": "yama,apparmor", "ON": "true", "OFF": "false"},
        "kernel.version": {"full": "6.10.2-1.el9_4", "major": "6"},
    },
    instances={"pci.device": [{"vendor": "8086", "class": "0200"}, {"vendor": "10de", "class": "0302", "vfs": "8"}]},
)


def run(*rules, machine=None):
    return evaluate([RuleObject("object", {"rules": list(rules)})], machine or Machine(FEATURES))


def result(*terms, **fields):
    return run(rule(*terms, **fields)).rule_results[0].result


def labels(*rules):
    return {key.removeprefix(NS): value for key, value in run(*rules).outputs.labels.items()}


@pytest.mark.parametrize(
    ("element", "yes", "no"),
    [
        ("X86", op("In", "m", "y"), op("In", "Y")),
        ("X86", ["y"], ["m"]),
        ("X86", op("NotIn", "m"), op("NotIn", "m", "y")),
        ("X86", op("Exists"), op("DoesNotExist")),
        ("ARM", op("DoesNotExist"), op("Exists")),
        ("ON", op("IsTrue"), op("IsFalse")),
        ("OFF", op("IsFalse"), op("IsTrue")),
        ("X86", op("Exists"), op("IsTrue")),
        ("HZ", op("Gt", "249"), op("Gt", "250")),
        ("HZ", op("Ge", "250"), op("Ge", "1000")),
        ("HZ", op("Lt", "1000"), op("Lt", "250")),
        ("HZ", op("Le", "250"), op("Le", "-250")),
        ("HZ", op("GtLt", "249", "251"), op("GtLt", "250", "300")),
        ("HZ", op("GeLe", "100", "250"), op("GeLe", "251", "300")),
    ],
)
def test_each_operator(element, yes, no):
    assert [result(term("kernel.config", **{element: each})) for each in (yes, no)] == ["matched", "unmatched"]


def test_not_in_on_a_missing_key_is_false():
    assert result(term("kernel.config", ARM=op("NotIn", "y"))) == "unmatched"
    assert result(term("pci.device", vfs=op("NotIn", "8"))) == "unmatched"


def test_a_missing_feature_fails_even_does_not_exist():
    assert result(term("usb.device", vendor=op("DoesNotExist"))) == "unmatched"
    assert result(term("usb.device")) == "unmatched"


@pytest.mark.parametrize(
    "each", [op("In", "true", ""), op("NotIn", "x"), op("InRegexp", ""), op("IsTrue"), op("Gt", "0")]
)
def test_flag_features_never_match_value_operators(each):
    assert result(term("kernel.loadedmodule", dummy=each)) == "unmatched"


def test_flags_exist_or_do_not():
    assert result(term("kernel.loadedmodule", dummy=op("Exists"), nfs=op("DoesNotExist"))) == "matched"
    assert result(term("kernel.loadedmodule", dummy=op("DoesNotExist"))) == "unmatched"


def test_one_instance_must_satisfy_all_of_a_terms_expressions():
    intel, display = {"vendor": ["8086"]}, {"class": ["0302"]}
    assert result(term("pci.device", **intel, **display)) == "unmatched"
    assert result(term("pci.device", **intel), term("pci.device", **display)) == "matched"


def test_regular_expressions_are_unanchored_re2():
    patterns = ["arm", "^arm", r"(?i)\pL+,APP[[:alpha:]]+\z", "(?=yama)", r"(a)\1"]
    results = [result(term("kernel.config", LSM=op("InRegexp", each))) for each in patterns]
    assert results == ["matched", "unmatched", "matched", "error", "error"]


def test_comparisons_take_integers_or_versions():
    def full(*given, **more):
        return result(term("kernel.version", full=op(*given, **more)))

    assert full("Gt", "6.9", type="version") == full("GeLe", "v6.10.2", "6.10.2", type="version") == "matched"
    assert full("Gt", "6.10.2", type="version") == "unmatched"
    assert full("Gt", "6") == result(term("kernel.config", X86=op("Gt", "1", type="version"))) == "error"


def test_an_unreadable_value_is_no_error_where_another_expression_fails():
    assert result(term("kernel.config", X86=op("Gt", "1"), ARM=op("Exists"))) == "unmatched"


def test_a_rule_with_no_matchers_always_matches():
    assert evaluate([RuleObject("o", {"rules": [rule(labels={"a": "b"})]})], Machine()).outputs.labels == {
        f"{NS}a": "b"
    }


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (
            rule(term("kernel.config", X86=op("in", "y"))),
            "matchFeatures[0]: 'X86': 'in' is not an operator (did you mean In?)",
        ),
        (rule(term("kernel.config", X86=op("In"))), "In needs at least one value"),
        (rule(term("kernel.config", X86=op("Exists", "y"))), "Exists takes no value"),
        (rule(term("kernel.config", X86={"op": "In", "value": "y"})), "value must be a list"),
        (rule(term("kernel.config", X86={"op": "In", "values": ["y"]})), "did you mean value?"),
        (rule(term("kernel.config", X86="y")), "it must be an expression"),
        (rule(term("kernel.config", HZ=op("Gt", "1.10"))), "versions need `type: version`"),
        (rule(term("kernel.config", HZ=op("GtLt", "2", "1"))), "must be less than the second"),
        (rule(term("kernel.config", HZ=op("GtLt", "2"))), "exactly two values"),
        (rule(term("kernel.config", HZ=op("Gt", "2", type="float"))), "type can only be version"),
        (rule(term("kernel")), "such as kernel.config"),
        (rule(matchFeature=[]), "did you mean matchFeatures?"),
        (rule(matchAny=[term("kernel.config")]), "matchAny[0]: it has an unknown field 'feature'"),
        (rule(labels={"a": 1.1}), "put it in quotes"),
        (rule(labels={"a": "\ud800"}), "not a character"),
        (rule(term("kernel.config"), labelsTemplate="bare", labels={"a": "b"}), "'bare', which is not key=value"),
        (rule(term("kernel.config"), varsTemplate="{{ .cpu }}"), "varsTemplate: line 1: there is no 'cpu'"),
        (rule(term("kernel.config", X86=op("InRegexp", r"(\pL{1000}){5}"))), "not an RE2 regular expression"),
        (rule(term("kernel.config", X86=op("InRegexp", "a" * 5000))), "longer than the limit"),
        ({"labels": {"a": "b"}}, "rule 2 is skipped: it has no name"),
        ("text", "must be a mapping"),
    ],
)
def test_a_rule_in_error_is_named_and_skipped_and_the_others_still_run(bad, cause):
    found = run(rule(labels={"before": "1"}), bad, rule(labels={"after": "1"}))
    assert list(found.outputs.labels) == [f"{NS}before", f"{NS}after"]
    (problem,) = found.problems
    assert problem.startswith("NodeFeatureRule 'object', rule ")
    assert cause in problem


def test_objects_run_in_name_order_later_output_wins_and_feeds_later_rules():
    first = rule(labels={"who": "a", "from-a": "true"}, vars={"level": "3"})
    early = rule(term("rule.matched", who=op("Exists")), labels={"too-early": "true"})
    second = rule(term("rule.matched", **{"from-a": op("IsTrue"), "level": op("Gt", "2")}), labels={"who": "b"})
    objects = [RuleObject("b", {"rules": [second]}), RuleObject("a", {"rules": [early, first]})]
    assert evaluate(objects, Machine(FEATURES)).outputs.labels == {f"{NS}who": "b", f"{NS}from-a": "true"}
    assert "rule.matched" not in FEATURES


def test_static_labels_and_vars_beat_templates():
    both = rule(term("kernel.config"), labels={"a": "static"}, labelsTemplate="a=made\nb=made")
    found = run(both | {"vars": {"v": "static"}, "varsTemplate": "v=made\n w=x=y "})
    assert (labels(both), found.variables) == ({"a": "static", "b": "made"}, {"v": "static", "w": "x=y"})


def test_templates_see_the_matches_of_every_term_for_a_feature():
    by_name = {"feature": "kernel.config", "matchName": op("InRegexp", "^O")}
    template = "{{ range .kernel.config }}{{ .Name }}={{ .Value }}\n{{ end }}"
    assert labels(rule(term("kernel.config", X86=["y"]), by_name, labelsTemplate=template)) == {
        "X86": "y",
        "OFF": "false",
        "ON": "true",
    }


def test_match_name_tries_flags_attributes_and_instances():
    for feature, name in (("kernel.loadedmodule", "vfio"), ("kernel.config", "HZ"), ("pci.device", "vfs")):
        results = [result({"feature": feature, "matchName": op("In", each)}) for each in (name, "other")]
        assert results == ["matched", "unmatched"]


def test_match_any_needs_one_and_runs_the_template_on_each_that_matches():
    options = [{"matchFeatures": [term("pci.device", vendor=[each])]} for each in ("8086", "1002", "10de")]
    template = "{{ range .pci.device }}v{{ .vendor }}=true{{ end }}"
    assert labels(rule(matchAny=options, labelsTemplate=template)) == {"v8086": "true", "v10de": "true"}
    assert result(matchAny=options[1:2]) == result(term("usb.device"), matchAny=options) == "unmatched"


def test_values_are_looked_up_and_short_keys_get_nfds_namespace():
    outputs = run(
        rule(
            labels={f"{NS}a": "long", "a": "short", "sub.profile.node.kubernetes.io/b": "@kernel.config.HZ"},
            annotations={"note": "@text, as it is"},
            extendedResources={"ticks": "@kernel.config.HZ", "example.com/memory": "2Gi"},
            taints=[{"key": "example.com/t", "effect": "NoExecute"}],
        )
    ).outputs
    assert outputs.labels == {f"{NS}a": "long", "sub.profile.node.kubernetes.io/b": "250"}
    assert outputs.annotations == {f"{NS}note": "@text, as it is"}
    assert outputs.resources == {f"{NS}ticks": "250", "example.com/memory": "2Gi"}
    assert outputs.taints == {"example.com/t:NoExecute": ""}


@pytest.mark.parametrize(
    "fields",
    [
        {"labels": {"kubernetes.io/hostname": "x"}},
        {"labels": {"node-role.kubernetes.io/control-plane": ""}},
        {"labels": {"notfeature.node.kubernetes.io/a": "x"}},
        {"labels": {"x.k8s.io/a": "x"}},
        {"labels": {"a b": "x"}},
        {"labels": {"a": "x" * 64}},
        {"labels": {"a": "@kernel.config.LSM"}},
        {"labels": {"a": "@kernel.config.ARM"}},
        {"labels": {"a": "@kernel"}},
        {"annotations": {"nfd-agent.yurthub/owned": "{}"}},
        {"annotations": {"profile.node.kubernetes.io/a": "x"}},
        {"annotations": {"a": "x" * 1025}},
        {"extendedResources": {"kubernetes.io/cpu": "1"}},
        {"extendedResources": {"a": "1500m"}},
        {"extendedResources": {"a": "-1"}},
        {"extendedResources": {"a": "1e99999999"}},
        {"taints": [{"key": "short", "effect": "NoSchedule"}]},
        {"taints": [{"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}]},
        {"taints": [{"key": "example.com/t"}]},
    ],
)
def test_an_output_beyond_nfds_limits_is_left_out_alone(fields):
    found = run(rule(name="bad", **fields), rule(labels={"good": "true"}))
    assert found.outputs == run(rule(labels={"good": "true"})).outputs
    (problem,) = found.problems
    assert "rule 'bad'" in problem


def test_too_many_labels_are_cut_off_with_one_message():
    found = run(rule(term("kernel.config"), labelsTemplate="{{ range 2000 }}a{{ . }}=b\n{{ end }}"))
    assert (len(found.outputs.labels), len(found.problems)) == (limits.ENTRIES, 1)


def test_a_flood_of_problems_is_counted():
    found = run(rule(term("kernel.config"), labelsTemplate="{{ range 2000 }}not a key {{ . }}=b\n{{ end }}"))
    assert found.problems[100:] == ["and 1900 more problems"]


def test_a_regular_expression_cannot_hang_the_agent():
    machine = Machine(Features(attributes={"local.feature": {"short": "a" * 200 + "!", "long": "a" * 60_000}}))
    backtracking = rule(term("local.feature", short=op("InRegexp", "^(a+)+$", "(a|aa)*b")))
    costly = rule(term("local.feature", long=op("InRegexp", "(.*a){900}b")))
    first, second = run(backtracking, costly, machine=machine).rule_results
    assert (first.result, second.result, "steps" in second.reason) == ("unmatched", "error", True)


def test_many_costly_rules_end_the_pass_and_remove_nothing():
    machine = Machine(Features(attributes={"local.feature": {"long": "a" * 60_000}}))
    found = run(*[rule(term("local.feature", long=op("InRegexp", "(.*a){900}b")))] * 1000, machine=machine)
    assert (len(found.rule_results), found.complete) == (limits.PASS_STEPS // limits.RULE_STEPS, False)


def test_a_feature_that_could_not_be_read_matters_only_to_rules_that_use_it():
    machine = Machine(unreadable={"kernel.config"})
    rules = [rule(term("pci.device")), rule(term("kernel.config")), rule(labels={"a": "@kernel.config.HZ"})]
    assert [run(each, machine=machine).complete for each in rules] == [True, False, False]


@pytest.mark.parametrize(
    ("finds_it", "asks"),
    [
        ({"vars": {"gpu": "t4"}}, {"gpu": op("DoesNotExist")}),
        ({"varsTemplate": "gpu=t4"}, {"gpu": op("DoesNotExist")}),
        ({"vars": {"tier": "high"}}, {"tier": ["low"]}),
    ],
)
def test_what_could_not_be_read_is_not_taken_for_absent_by_later_rules(finds_it, asks):
    rules = [
        rule(vars={"tier": "low", "sure": "true"}),
        rule(term("pci.device", vendor=["10de"]), **finds_it),
        rule(term("rule.matched", **asks), vars={"poor": "true"}),
        rule(term("rule.matched", sure=op("IsTrue")), labels={"a.test/sure": "true"}),
        rule(term("rule.matched", poor=op("DoesNotExist")), labels={"a.test/rich": "true"}),
        rule(term("rule.matched", poor=op("IsTrue")), taints=[{"key": "a.test/poor", "effect": "NoExecute"}]),
    ]
    assert run(*rules, machine=Machine()).outputs.taints
    unknown = run(*rules, machine=Machine(unreadable={"pci.device"}))
    assert (unknown.outputs.taints, unknown.outputs.labels) == ({}, {"a.test/sure": "true"})
    assert unknown.rule_results[1].reason == "pci.device cannot be read"


def test_a_local_file_that_could_not_be_read_may_hold_any_feature(tmp_path):
    folder = write_tree(tmp_path / FOLDER, {"good": "camera"})
    rules = [rule(term("local.feature", camera=op("Exists"))), rule(term("local.feature", fpga=op("DoesNotExist")))]

    def results():
        return [each.result for each in run(*rules, machine=read_machine(tmp_path, "n")).rule_results]

    assert results() == ["matched", "matched"]
    (folder / "loop").symlink_to("loop")
    assert results() == ["matched", "unmatched"]
