"""What the users of nfd-agent write: templates, rules, quantities, local features and Subscriptions."""

import operator
import re
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction

import msgspec

from kubewire.api.selectors import is_label_key, is_label_value
from nfd_agent import limits
from nfd_agent.aggregate.thresholds import parse_prefix
from nfd_agent.api import ownership, quantities
from nfd_agent.api.subscriptions import parse_selector, rule_feeds
from nfd_agent.budget import Budget
from nfd_agent.features.local import parse_local
from nfd_agent.features.model import Features, Machine
from nfd_agent.rules.evaluation import evaluate
from nfd_agent.rules.expressions import OPERATORS, parse_expression
from nfd_agent.rules.model import RuleObject
from nfd_agent.template.execution import render
from nfd_agent.template.functions import FUNCTIONS
from nfd_agent.template.parser import parse_template
from tests.fuzz.target import Target, json_of, outcome, text_of
from tests.support.rules import op, rule, term

_STEPS = 5000
_ARGUMENTS = {"string": '"a-%d b"', "regexp": '"(a)|b*"', "int": "2", "list": "(list 1 `b`)", "map": '(dict "a" 1)'}
_TEMPLATES = [
    "{{ range $i, $d := .pci.device }}{{ $i }}-{{ $d.class | upper }}=true\n{{ else }}x{{ end }}",
    '{{ define "v" }}{{ if eq . 1 }}a{{ else if not . }}b{{ end }}{{ end }}{{- template "v" 0x1F -}} {{/* c */}}',
    "{{ $n := 0 }}{{ range 3 }}{{ $n = add $n . }}{{ break }}{{ end }}{{ with $n }}{{ . }}{{ end }}{{ 'a' }}{{ 1e3 }}",
    '{{ printf "%5.2f %q %v %x %03d %t" 1.5 "\\u00e9\\101" (list 1) "a" 7 true }}',
    '{{ $d := dict }}{{ $_ := set $d "a" (list 1) }}{{ $d }}{{ index $d "a" 0 }}',
]


def _template_seeds():
    """With a call of every function."""
    arguments = {
        name: " ".join(_ARGUMENTS.get(kind.rstrip("*"), "1.5") for kind in signature.split())
        for name, (signature, _) in FUNCTIONS.items()
    }
    return [*_TEMPLATES * 10, *(f"{{{{ {name} {given} }}}}" for name, given in arguments.items())]


def _rendered(text):
    try:
        return render(parse_template(text), {"pci": {"device": [{"class": "0200"}, {"class": "a"}]}}, Budget(_STEPS))
    except (ValueError, RecursionError):  # the evaluation of a rule reports both
        return None


def template(data):
    text = text_of(data)
    output = _rendered(text)
    assert output is None or len(output) <= limits.TEMPLATE_TEXT
    if "{{" not in text and len(data) < limits.TEMPLATE:
        assert output == text
    elif output is not None and len(data) < limits.TEMPLATE - 20:
        assert _rendered("{{/* nothing */}}" + text) == output


def expression(data):
    raw = json_of(data)
    if not (parsed := outcome(parse_expression, raw, Budget(_STEPS))):
        return
    assert parsed.holds(None) == (parsed.op == "DoesNotExist")
    given = raw if isinstance(raw, list) else raw.get("value")
    for value in ("", "7", "-1", "true", "6.1.0-rc", "a"):
        held = outcome(parsed.holds, value)
        if not (isinstance(given, list) and all(isinstance(each, str) for each in given)):
            continue
        if parsed.op in ("In", "NotIn"):
            assert held == ((value in given) == (parsed.op == "In"))
        elif parsed.op in ("Gt", "Ge", "Lt", "Le") and held is not None and not raw.get("type"):
            assert held == getattr(operator, parsed.op.lower())(Decimal(value), Decimal(given[0]))


def rules(data):
    features = Features(
        {"cpu.cpuid": frozenset(["AVX"])}, {"kernel.version": {"major": "6"}}, {"pci.device": [{"a": "1"}]}
    )
    found = evaluate([RuleObject("o", json_of(data), "")], Machine(features))
    # One label that the apiserver refuses would fail the patch of all the others.
    outputs = found.outputs
    assert all(is_label_key(key) and is_label_value(value) for key, value in outputs.labels.items())
    assert all(map(is_label_key, [*outputs.annotations, *outputs.resources]))
    assert all(quantities.parse_quantity(each) is not None for each in outputs.resources.values())
    assert msgspec.json.encode([outputs, found.problems])
    assert found.problems or all(each.result != "error" for each in found.rule_results)


def _rule_seeds():
    outputs = {
        "labels": {"a": "b", "example.com/c": "@kernel.version.major"},
        "annotations": {"d": "e"},
        "vars": {"f": "g"},
        "extendedResources": {"h": "2Ki"},
        "taints": [{"key": "example.com/i", "value": "j", "effect": "NoSchedule"}],
    }
    named = {"feature": "cpu.cpuid", "matchName": op("InRegexp", "^A")}
    templated = rule(term("pci.device", a=["1"]), labelsTemplate="{{ range .pci.device }}k-{{ .a }}=l{{ end }}")
    return [
        {"rules": [rule(term("kernel.version", major=op("Gt", "5")), **outputs), rule(term("rule.matched", f=["g"]))]},
        {"rules": [templated, rule(matchAny=[{"matchFeatures": [named]}], annotations={"m": "n"})]},
    ]


def quantity(data):
    text = text_of(data)
    if (value := quantities.parse_quantity(text)) is None:
        assert not re.fullmatch(r"[0-9]{1,18}(\.[0-9]{1,9})?([KMG]i|[mkMG])?", text)
        return
    number, suffix = re.fullmatch("(.*?)([A-Za-z]*)", text).groups()
    scale = (
        1024 ** ("KMGTPE".index(suffix[0]) + 1)
        if "i" in suffix
        else Fraction(1000) ** ("num kMGTPE".index(suffix or " ") - 3)
    )
    assert value == Fraction(Decimal(number)) * scale
    if value.denominator == 1 and 0 <= value < 2**63:
        assert quantities.parse_quantity(quantities.binary_quantity(int(value))) == value


def local_features(data):
    today = datetime(2030, 1, 1, tzinfo=UTC)
    found = parse_local(text_of(data), today)
    again = parse_local("".join(f"{name}={value}\n" for name, value in found.labels.items()), today)
    assert again.labels == again.features == found.labels


def subscription(data):
    outcome(rule_feeds, json_of(data))
    if selector := outcome(parse_selector, json_of(data)):
        plain = selector.select({"a": "b"}, ())
        tainted = selector.select({"a": "b"}, ({"key": "k", "effect": "NoExecute"},))
        assert plain.selected or not tainted.selected
        assert plain.may_stay == plain.selected


def owned_record(data):
    if found := outcome(ownership.read_record, {ownership.ANNOTATION: text_of(data)}):
        written = ownership.write_record(found)
        kept = {name: section for name, section in found.items() if section}
        assert (ownership.read_record({ownership.ANNOTATION: written}) if written else {}) == kept


def threshold(data):
    if found := outcome(parse_prefix, text_of(data)):
        assert text_of(data).startswith(found[0])
        assert found[1] is None or 0 <= found[1] <= 1


_AFFINITY = {"matchLabels": {"a": "b"}, "matchExpressions": [{"key": "c", "operator": "NotIn", "values": ["d"]}]}
_SUBSCRIPTION = {
    "subscribers": [{"clusterAffinity": _AFFINITY}],
    "clusterTolerations": [{"key": "k", "operator": "Exists", "effect": "NoExecute"}],
    "feeds": [{"kind": "NodeFeatureRule", "apiVersion": "nfd.k8s-sigs.io/v1alpha1", "name": "r"}],
}
_TEMPLATE_WORDS = '{{ }} ( ) | $ . nil -1 1e308 0.0 9223372036854775807 "" (list) (dict) $d % * \\ {{end}} {{else}} '
TARGETS = {
    "template": Target(template, _template_seeds, _TEMPLATE_WORDS + " ".join(FUNCTIONS), quick_runs=3000),
    "expression": Target(
        expression,
        lambda: [
            ["a", "7"],
            op("Gt", "5"),
            op("InRegexp", "^a+$"),
            op("GeLe", "5.1", "v7", type="version"),
            op("IsTrue"),
        ],
        " ".join(OPERATORS),
    ),
    "rules": Target(rules, _rule_seeds, "@ / kubernetes.io/a rule.matched Exists", quick_runs=600),
    "quantity": Target(quantity, lambda: ["4", "1500m", "2.5Gi", "-1e3", ".5E"], "Ki Ei E e . + - n"),
    "local-features": Target(
        local_features,
        lambda: [
            "a\nb = c\n# +no-label\nd=e\n# +expiry-time=2029-01-31T12:00:00Z\nf\n",
            "# +expiry-time=0001-01-01T00+23\na",
        ],
        "= # + Z +23:59",
        quick_runs=500,
    ),
    "subscription": Target(subscription, lambda: [_SUBSCRIPTION], "In Exists Equal DoesNotExist", quick_runs=600),
    "owned-record": Target(owned_record, lambda: [{"version": 1, "labels": {"a": "b"}, "taints": {}}], quick_runs=300),
    "threshold": Target(threshold, lambda: ["example.com/a=0.8", "a-=any", "b"], "= . / 1", quick_runs=300),
}
