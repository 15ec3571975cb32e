"""Says what would keep a rule file from reaching a cluster as it is written, through kubectl and NFD's CRD.

The agent itself reads more than that: unquoted numbers, `name: [a, b]` for `In`, and objects with no name.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from kubewire.api.resources import is_dns_subdomain
from kubewire.api.selectors import is_label_key, is_label_value
from kubewire.limits import KIB
from kubewire.runtime.documents import read_text
from kubewire.runtime.flags import suggestion
from nfd_agent.api.fields import quoted
from nfd_agent.api.manifests import objects_among
from nfd_agent.api.resources import RULES
from nfd_agent.api.unquoted import Unquoted, is_text, read_marked, with_quotes
from nfd_agent.rules.expressions import OPERATORS

REFUSED, CHANGED = "a cluster would refuse", "kubectl would change"
_MOST_PROBLEMS = 20
# A byte-order mark that `cat` has left, a directive, and a document that begins on its marker's line.
_UNSPLITTABLE = re.compile(r"\n\ufeff|^%|^---[ \t]+[^#\s]", re.MULTILINE)
_LARGEST = 255 * KIB  # `kubectl apply` keeps a copy in an annotation


@dataclass(frozen=True, slots=True)
class _Fault:
    place: str
    cause: str
    outcome: str = REFUSED


Check = Callable[[Any, str], Iterator[_Fault]]
"""Takes a value and its place in the object."""


def _text(valid: Callable[[str], object] = lambda _: True, wanted: str = "") -> Check:
    def check(value: Any, place: str) -> Iterator[_Fault]:
        if not is_text(value):
            yield _Fault(place, f"it must be text; write {with_quotes(value)}".removesuffix("; write "))
        elif not valid(value):
            yield _Fault(place, f"{quoted(value)} is not {wanted}")

    return check


def _list(item: Check) -> Check:
    def check(value: Any, place: str) -> Iterator[_Fault]:
        if not isinstance(value, list):
            yield _Fault(place, "it must be a list")
            return
        for number, each in enumerate(value):
            yield from item(each, f"{place}[{number}]")

    return check


def _map(item: Check, key: Check | None = None) -> Check:
    def check(value: Any, place: str) -> Iterator[_Fault]:
        if not isinstance(value, dict):
            yield _Fault(place, "it must be a mapping")
            return
        for name, each in value.items():
            at = f"{place}[{quoted(name)}]"
            if isinstance(name, Unquoted) and name.changes_as_key:
                yield _Fault(at, "the key is not read as text; put it in quotes", REFUSED if name.is_null else CHANGED)
            elif key:
                yield from key(str(name), at)
            yield from [_Fault(at, "it has no value", CHANGED)] if each is None else item(each, at)

    return check


def _fields(fields: Mapping[str, Check], *required: str, example: str = "a mapping") -> Check:
    def check(value: Any, place: str) -> Iterator[_Fault]:
        if not isinstance(value, dict):
            yield _Fault(place, f"it must be {example}")
            return
        for name in required:
            if value.get(name) is None:
                yield _Fault(f"{place}.{name}", "it is missing")
        for name, each in value.items():
            if name not in fields:
                yield _Fault(place, f"there is no field {quoted(name)}{suggestion(name[:100], fields)}")
            elif each is not None:
                yield from fields[name](each, f"{place}.{name}")

    return check


def _bare(pattern: str, wanted: str) -> Check:
    def check(value: Any, place: str) -> Iterator[_Fault]:
        if not (with_quotes(value) and re.fullmatch(pattern, str(value), re.IGNORECASE)):
            yield _Fault(place, f"it must be {wanted}, without quotes")

    return check


def _is_time(text: str) -> bool:
    try:
        datetime.fromisoformat(text)
    except ValueError:
        return False
    return bool(re.fullmatch(r"[0-9-]{10}T[0-9:]{8}(\.[0-9]+)?(Z|[+-][0-9]{2}:[0-9]{2})", text))


_TEXT, _FILLED = _text(), _text(bool, "a name")
_TIME = _text(_is_time, "a time such as 2030-01-31T12:00:00Z")
_TEXTS = _map(_TEXT)
_EXPRESSION = _fields(
    {"op": _text(OPERATORS.__contains__, "an operator"), "value": _list(_TEXT), "type": _TEXT},
    "op",
    example='an expression, such as {op: In, value: ["a"]}',
)
_TERMS = _list(_fields({"feature": _TEXT, "matchExpressions": _map(_EXPRESSION), "matchName": _EXPRESSION}, "feature"))
_TAINT = _fields({"key": _TEXT, "value": _TEXT, "effect": _TEXT, "timeAdded": _TIME}, "key", "effect")
_RULE = _fields(
    dict.fromkeys(("name", "labelsTemplate", "varsTemplate"), _TEXT)
    | dict.fromkeys(("labels", "vars", "annotations", "extendedResources"), _TEXTS)
    | {"taints": _list(_TAINT), "matchFeatures": _TERMS}
    | {"matchAny": _list(_fields({"matchFeatures": _TERMS}, "matchFeatures"))},
    "name",
)
_OWNER = dict.fromkeys(("apiVersion", "kind", "name", "uid"), _FILLED)
_SWITCHES = dict.fromkeys(("controller", "blockOwnerDeletion"), _bare("true|false", "true or false"))
_MANAGER = dict.fromkeys(("manager", "operation", "apiVersion", "fieldsType", "subresource"), _TEXT)
_METADATA = _fields(
    dict.fromkeys(("namespace", "uid", "resourceVersion", "selfLink"), _TEXT)
    | dict.fromkeys(("creationTimestamp", "deletionTimestamp"), _TIME)
    | dict.fromkeys(("generation", "deletionGracePeriodSeconds"), _bare("[0-9]{1,18}", "a number"))
    | {
        "name": _text(is_dns_subdomain, "a name of lower-case letters, digits, '-' and '.'"),
        "generateName": _text(lambda text: is_dns_subdomain(re.sub("-$", "a", text)), "the beginning of a name"),
        "labels": _map(_text(is_label_value, "a label's value"), _text(is_label_key, "a label's key")),
        "annotations": _map(_TEXT, _text(lambda key: is_label_key(key.lower()), "an annotation's key")),
        "finalizers": _list(_text(is_label_key, "a finalizer's name")),
        "ownerReferences": _list(_fields(_OWNER | _SWITCHES, *_OWNER)),
        "managedFields": _list(_fields(_MANAGER | {"time": _TIME, "fieldsV1": lambda *_: iter(())})),
    },
    "name",
)
_PARTS = {
    "apiVersion": _text(RULES.api_version.__eq__, RULES.api_version),
    "kind": _TEXT,
    "metadata": _METADATA,
    "spec": _fields({"rules": _list(_RULE)}, "rules"),
}
_OBJECT = _fields(_PARTS, *_PARTS)


def cluster_problems(path: Path) -> list[str]:
    """Checks a file that the agent itself can read. Raises ConfigError if it cannot."""
    documents = read_marked(path)
    objects = objects_among(documents, path, "NodeFeatureRule")
    problems = [
        f"{REFUSED} its {each['kind']}: apiVersion is missing"
        for each in documents
        if each["kind"] in ("List", "NodeFeatureRuleList") and not each.get("apiVersion")
    ]
    if found_line := _UNSPLITTABLE.search(text := read_text(path)):
        line, cause = text.count("\n", 0, found_line.end()) + 1, "kubectl takes only a plain `---` between documents"
        problems.append(f"{REFUSED} line {line}, or miss what follows it: {cause}")
    names = [str(each["metadata"].get("name") or "") if each.get("metadata") else "" for each in objects]
    for name, found in zip(names, objects, strict=True):
        faults = list(_OBJECT(found, ""))
        if len(json.dumps(found, separators=(",", ":"))) > _LARGEST:
            faults.append(_Fault("", f"it is larger than the {_LARGEST} bytes that `kubectl apply` can keep"))
        for each in faults:
            place = each.place.removeprefix(".") or "it"
            problems.append(f"{each.outcome} NodeFeatureRule {quoted(name)}: {place}: {each.cause}")
    twice = [name for name, count in Counter(names).items() if name and count > 1]
    problems += [f"{REFUSED} a second NodeFeatureRule {quoted(name)}, or let it replace the first" for name in twice]
    if len(problems) > _MOST_PROBLEMS:
        problems[_MOST_PROBLEMS:] = [f"and {len(problems) - _MOST_PROBLEMS} more that a cluster would not take"]
    return [f"{path}: {each}" for each in problems]
