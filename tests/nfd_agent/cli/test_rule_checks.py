"""What `discover` says of a rule that cannot work, here or in a cluster."""

import json

import pytest
import yaml

from lab.machines import make_machine, write_tree
from tests.support.fleet import run_in_process
from tests.support.rules import op, rule, rule_object, term

HEAD = "apiVersion: nfd.k8s-sigs.io/v1alpha1\nkind: NodeFeatureRule\nmetadata: {name: a}\n"
LABEL = {"a.io/x": "true"}
CPU = "vendor_id: AuthenticAMD\ncpu family: 23\nmodel: 1\nsiblings: 4\ncpu cores: 4\n"
CPU += "flags: fpu sse ht avx avx2 irperf amx_fp16\n"


@pytest.fixture
def dry_run(tmp_path):
    def run(text, *more, cpu=CPU):
        root = write_tree(make_machine(tmp_path / "machine"), {"proc/cpuinfo": cpu, "sys/bus/pci/devices/.keep": ""})
        write_tree(tmp_path, {"rules.yaml": text if isinstance(text, str) else yaml.safe_dump(rule_object("a", *text))})
        flags = ("--dry-run", "-o", "json", "--host-root", root, "--rules", tmp_path / "rules.yaml")
        outcome = run_in_process("discover", *flags, *more)
        found = json.loads(outcome.out)
        return outcome.code, found["labels"], "\n".join(found["problems"])

    return run


def with_rule(fields, head=HEAD):
    return f"{head}spec:\n  rules:\n  - {{name: r, labels: {{a.io/x: 'true'}}, {fields}}}\n"


def on_major(expression):
    return with_rule(f"matchFeatures: [{{feature: kernel.version, matchExpressions: {{major: {expression}}}}}]")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (on_major('["6"]'), "matchExpressions['major']: it must be an expression"),
        (on_major("{op: Gt, value: [5]}"), 'value[0]: it must be text; write "5"'),
        (on_major("{op: NotIn, value: [~]}"), "value[0]: it must be text"),
        (with_rule("").replace("'true'", "true"), "labels['a.io/x']: it must be text; write \"true\""),
        (with_rule("vars: {a: y}"), 'write "y"'),
        (with_rule("vars: {a: 1e3}"), 'write "1e3"'),
        (with_rule("vars: {a: !!int '5'}"), 'write "5"'),
        (with_rule("vars: {on: a}"), "kubectl would change"),
        (with_rule("vars: {a: }"), "it has no value"),
        (with_rule("matchAny: [{}]"), "matchAny[0].matchFeatures: it is missing"),
        (with_rule("", HEAD.replace("{name: a}", "{name: My_Rule}")), "metadata.name: 'My_Rule' is not a name"),
        (with_rule("", HEAD.replace("{name: a}", "{name: a, label: {}}")), "did you mean labels?"),
        (with_rule("", HEAD.replace("v1alpha1", "v1")), "is not nfd.k8s-sigs.io/v1alpha1"),
        (with_rule("", "kind: NodeFeatureRule\n"), "apiVersion: it is missing"),
        ("%YAML 1.1\n---\n" + with_rule(""), "line 1, or miss what follows it"),
        (with_rule("") + "---\n" + with_rule(""), "a second NodeFeatureRule 'a'"),
        (with_rule(f"vars: {{a: {'b' * 300_000}}}"), "that `kubectl apply` can keep"),
        (json.dumps(rule_object("a", rule(labels=LABEL, vars={"a": 1.5})), indent="\t"), 'write "1.5"'),
    ],
    ids=lambda value: value[-40:],
)
def test_what_a_cluster_would_not_take_fails_only_a_strict_run(dry_run, text, cause):
    assert dry_run(text) == (0, LABEL, "")
    code, _, problems = dry_run(text, "--strict")
    assert code == 1
    assert cause in problems


def test_text_needs_no_quotes_where_kubectl_reads_it_as_text(dry_run):
    text = with_rule("vars: {a: 6.1.0, b: 0b40, c: 2024-01-31, d: !!str 5, e: &e yess, 5: f, true: g}")
    assert dry_run(text, "--strict") == (0, LABEL, "")


@pytest.mark.parametrize(
    ("wrong", "nearest"),
    [
        (
            rule(term("kernel.verison", major=op("Exists"))),
            "no feature 'kernel.verison'; the nearest is kernel.version",
        ),
        (rule(term("kernal.config")), "the nearest is kernel.config"),
        (rule(term("pic.device")), "the nearest is pci.device"),
        (rule(term("usb.device", vendor=op("Exists")), term("pci.devices")), "the nearest is pci.device"),
        (rule(matchAny=[{"matchFeatures": []}, {"matchFeatures": [term("cpu.cpuinfo")]}]), "the nearest is cpu.cpuid"),
        (rule(term("usb.device"), labels={"a": "@kernel.verison.major"}), "the nearest is kernel.version"),
        (rule(term("kernel.version", mayor=op("Exists"))), "no element 'mayor'; the nearest is major"),
        (rule(term("pci.device", vendorID=op("Exists"))), "the nearest is vendor"),
        (rule(term("cpu.cpuid", avx2=op("Exists"))), "the nearest is AVX2"),
        (rule(term("cpu.cpuid", SSE4_2=op("Exists"))), "the nearest is SSE42"),
        (rule({"feature": "cpu.cpuid", "matchName": op("In", "AVX512_VNI")}), "the nearest is AVX512VNNI"),
        (rule(term("kernel.config", CONFIG_X86=op("Exists"))), "the nearest is X86"),
        (rule(term("kernel.loadedmodule", **{"vfio-pci": op("Exists")})), "the nearest is vfio_pci"),
    ],
)
def test_a_misspelt_name_is_named_with_the_nearest_real_one(dry_run, wrong, nearest):
    code, _, problems = dry_run([wrong], "--strict")
    assert code == 1
    assert nearest in problems


def test_what_this_machine_only_lacks_is_no_mistake(dry_run):
    absent = [term("gpu.device"), term("vendor.config"), term("cpu.cpuid", SVE=op("Exists"), VSX=op("Exists"))]
    assert dry_run([rule(each) for each in absent], "--strict") == (0, {}, "")


def flag(name, operator="Exists"):
    return term("cpu.cpuid", **{name: op(operator)})


@pytest.mark.parametrize(
    ("matchers", "matches", "says_so"),
    [
        ({"matchFeatures": [flag("AVX10")]}, False, True),
        ({"matchFeatures": [flag("AVX10", "DoesNotExist")]}, False, True),
        ({"matchFeatures": [{"feature": "cpu.cpuid", "matchName": op("InRegexp", "^AVX10")}]}, False, True),
        ({"matchAny": [{"matchFeatures": [flag("AVX512F")]}, {"matchFeatures": [flag("AVX10")]}]}, False, True),
        ({"matchAny": [{"matchFeatures": [flag("AVX10")]}, {"matchFeatures": [flag("AVX2")]}]}, True, False),
        ({"matchFeatures": [flag("AVX10"), flag("AVX512F")]}, False, False),
        (
            {"matchFeatures": [flag(each) for each in ("MSRIRC", "AVXSLOW", "TSA_L1_NO", "FXSROPT", "AMXFP16")]},
            True,
            False,
        ),
        ({"matchFeatures": [flag("HTT")]}, False, False),
    ],
)
def test_a_rule_that_hangs_on_a_flag_that_linux_does_not_show_says_so(dry_run, matchers, matches, says_so):
    _, labels, problems = dry_run([rule(labels=LABEL, **matchers)])
    assert (bool(labels), "cannot be decided: cpu.cpuid: Linux does not show AVX10" in problems) == (matches, says_so)


def test_an_undecided_rule_is_not_taken_for_one_that_failed(dry_run):
    later = rule(term("rule.matched", new=op("DoesNotExist")), labels=LABEL)
    rules = [rule(flag("AVX10"), vars={"new": "true"}), later]
    assert dry_run(rules)[1] == {}
    assert dry_run(rules, cpu="Features: fp asimd sme\n") == (0, LABEL, "")
