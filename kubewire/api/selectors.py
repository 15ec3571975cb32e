"""Label and field selectors. A selector that does not parse raises ValueError."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from kubewire.api.resources import is_dns_subdomain

_WORD = r"[^\s=!(),<>]"
_REQUIREMENT = re.compile(
    rf"""\s*+(?:
        !\s*+(?P<absent>{_WORD}++)
      | (?P<key>{_WORD}++)\s*+(?:
            (?P<operator>==|=|!=|<|>)\s*+(?P<value>{_WORD}*+)
          | (?P<set_operator>in|notin)\s*+\((?P<values>[^()]*+)\)
        )?
    )\s*+(?:(?P<comma>,)|\Z)""",
    re.VERBOSE | re.ASCII,
)
_LABEL_NAME = re.compile(r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_INTEGER = re.compile(r"[+-]?0*+[0-9]{0,19}")
_SPACE = " \t\r\n"
_FIELD_TERM = re.compile(r"(?:\\.|[^,\\]|\\\Z)++", re.DOTALL)
_FIELD_PARTS = re.compile(r"(.*?)(!=|==|=)((?:\\[\\,=]|[^\\,=])*+)(.*)", re.DOTALL)


def parse_int64(text: str) -> int | None:
    """Returns the number, or None if Go's ParseInt would refuse the text."""
    if not _INTEGER.fullmatch(text) or not text[-1:].isdigit():
        return None
    number = int(text.lstrip("+-").lstrip("0") or "0") * (-1 if text[0] == "-" else 1)
    return number if -(2**63) <= number < 2**63 else None


def is_label_key(text: str) -> bool:
    """Whether the text is a valid label key. Annotations, taints and resources have keys of the same form."""
    prefix, slash, name = text.rpartition("/")
    return bool(_LABEL_NAME.fullmatch(name)) and (not slash or is_dns_subdomain(prefix))


def is_label_value(text: str) -> bool:
    return not text or bool(_LABEL_NAME.fullmatch(text))


@dataclass(frozen=True, slots=True)
class LabelRequirement:
    """One term of a label selector, like `labels.Requirement`. `=` and `!=` are held as `in` and `notin`."""

    key: str
    operator: Literal["in", "notin", "exists", "absent", "<", ">"]
    values: frozenset[str] = frozenset()
    bound: int = 0

    def matches(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        if self.operator == "in":
            return value in self.values
        if self.operator == "notin":
            return value not in self.values
        if value is None or self.operator in ("exists", "absent"):
            return (value is None) == (self.operator == "absent")
        number = parse_int64(value)
        return number is not None and (number < self.bound if self.operator == "<" else number > self.bound)


@dataclass(frozen=True, slots=True)
class FieldRequirement:
    """One term of a field selector: `field=value`, or `field!=value` if `equal` is false."""

    field: str
    value: str
    equal: bool = True


def parse_labels(text: str) -> tuple[LabelRequirement, ...]:
    if "\v" in text or "\f" in text:
        raise ValueError("unable to parse requirement: it holds a control character")
    requirements = []
    position, more = 0, bool(text.strip(_SPACE))
    while more:
        found = _REQUIREMENT.match(text, position)
        if not found:
            raise ValueError(f"unable to parse requirement: {text[position : position + 80]!r}")
        requirements.append(_label_requirement(found))
        position, more = found.end(), bool(found["comma"])
    return tuple(requirements)


def _label_requirement(found: re.Match[str]) -> LabelRequirement:
    key = found["absent"] or found["key"]
    if not is_label_key(key):
        raise ValueError(f"unable to parse requirement: {key[:80]!r} is not a label key")
    if found["absent"]:
        return LabelRequirement(key, "absent")
    if found["set_operator"]:
        values = frozenset(_label_value(value.strip(_SPACE)) for value in found["values"].split(","))
        return LabelRequirement(key, "in" if found["set_operator"] == "in" else "notin", values)
    operator = found["operator"]
    if not operator:
        return LabelRequirement(key, "exists")
    value = _label_value(found["value"])
    if operator not in ("<", ">"):
        return LabelRequirement(key, "notin" if operator == "!=" else "in", frozenset([value]))
    bound = parse_int64(value)
    if bound is None:
        raise ValueError(f"unable to parse requirement: {operator} needs an integer, not {value!r}")
    return LabelRequirement(key, "<" if operator == "<" else ">", bound=bound)


def _label_value(value: str) -> str:
    if not is_label_value(value):
        raise ValueError(f"unable to parse requirement: {value[:80]!r} is not a label value")
    return value


def parse_fields(text: str) -> tuple[FieldRequirement, ...]:
    requirements = []
    # Sorted, because the apiserver authorizes by the first `metadata.name` term in this order.
    for term in sorted(_FIELD_TERM.findall(text)):
        parts = _FIELD_PARTS.fullmatch(term)
        if not parts or parts[4]:
            raise ValueError(f"invalid selector: can't understand {term[:80]!r}")
        value = re.sub(r"\\(.)", r"\1", parts[3])
        requirements.append(FieldRequirement(parts[1], value, parts[2] != "!="))
    return tuple(requirements)


def required_value(requirements: tuple[FieldRequirement, ...], field: str) -> str | None:
    """The value that `field` must have, if the selector names one."""
    return next((each.value for each in requirements if each.field == field and each.equal), None)
