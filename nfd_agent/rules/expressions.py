"""Parses and evaluates match expressions, each of which is an operator and its values."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kubewire.api.selectors import parse_int64
from kubewire.runtime.flags import suggestion
from nfd_agent.api.fields import mapping, quoted, text, texts
from nfd_agent.budget import Budget
from nfd_agent.patterns import Pattern

_COMPARISONS = {
    "Gt": (operator.gt,),
    "Ge": (operator.ge,),
    "Lt": (operator.lt,),
    "Le": (operator.le,),
    "GtLt": (operator.gt, operator.lt),
    "GeLe": (operator.ge, operator.le),
}
_WITHOUT_VALUES: dict[str, Callable[[str], bool]] = {
    "Exists": lambda _: True,
    "DoesNotExist": lambda _: False,
    "IsTrue": lambda value: value == "true",
    "IsFalse": lambda value: value == "false",
}
OPERATORS = ("In", "NotIn", "InRegexp", *_WITHOUT_VALUES, *_COMPARISONS)
# What follows the numbers is a kernel's flavour or a pre-release, and is not compared.
_VERSION = re.compile(r"v?([0-9]{1,19})(?:\.([0-9]{1,19}))?(?:\.([0-9]{1,19}))?(?:[-+_].*)?")


class IncomparableError(ValueError):
    """A value is not the integer or version that a comparison needs."""


@dataclass(frozen=True, slots=True)
class Expression:
    """Tests one element of a feature, or its name."""

    op: str
    accepts: Callable[[str], bool]
    """Tests the value of an element that exists."""
    values: list[str]

    @property
    def wording(self) -> str:
        return " ".join([self.op, *map(quoted, self.values[:5])])

    def holds(self, value: str | None) -> bool:
        """Tests a value. None is a missing element, which satisfies only DoesNotExist, and not even NotIn."""
        return self.op == "DoesNotExist" if value is None else self.accepts(value)

    def holds_for_flag(self, present: bool) -> bool:
        """Tests a flag. It has no value, so only Exists and DoesNotExist can hold."""
        return self.op == ("Exists" if present else "DoesNotExist")


def parse_expression(raw: Any, budget: Budget) -> Expression:
    if isinstance(raw, list):
        raw = {"op": "In", "value": raw}  # the short form of NFD's guide
    if not isinstance(raw, dict):
        raise ValueError("it must be an expression, such as {op: In, value: [a]}")
    mapping(raw, "the expression", ("op", "value", "type"))
    op, values, kind = text(raw.get("op"), "op"), texts(raw.get("value"), "value"), text(raw.get("type"), "type")
    budget.spend(1 + len(values))
    if op not in OPERATORS:
        hint = suggestion(op[:40].title(), OPERATORS) or f"; use one of {', '.join(OPERATORS)}"
        raise ValueError(f"{quoted(op)} is not an operator{hint}")
    if kind not in ("", "version"):
        raise ValueError(f"type can only be version, not {quoted(kind)}")
    return Expression(op, _test(op, values, kind, budget), values)


def _test(op: str, values: list[str], kind: str, budget: Budget) -> Callable[[str], bool]:
    if op in _WITHOUT_VALUES:
        if values:
            raise ValueError(f"{op} takes no value")
        return _WITHOUT_VALUES[op]
    if op in _COMPARISONS:
        return _comparison(op, values, _version if kind else _integer)
    if not values:
        raise ValueError(f"{op} needs at least one value")
    if op == "InRegexp":
        patterns = [Pattern(each, budget) for each in values]
        return lambda value: any(each.found_in(value) for each in patterns)
    listed = frozenset(values)
    return lambda value: (value in listed) == (op == "In")


def _comparison(op: str, values: list[str], read: Callable[[str], tuple[int, ...]]) -> Callable[[str], bool]:
    checks = _COMPARISONS[op]
    if len(values) != len(checks):
        raise ValueError(f"{op} needs exactly {'one value' if len(checks) == 1 else 'two values'}")
    bounds = [read(each) for each in values]
    # NFD lets a range of versions be a single one, but not a range of integers.
    if len(bounds) == 2 and (bounds[0] >= bounds[1] if read is _integer else bounds[0] > bounds[1]):
        raise ValueError(f"the first value of {op} must be less than the second")
    return lambda value: all(check(read(value), bound) for check, bound in zip(checks, bounds, strict=True))


def _integer(value: str) -> tuple[int, ...]:
    number = parse_int64(value)
    if number is None:
        hint = "; versions need `type: version`" if _VERSION.fullmatch(value) else ""
        raise IncomparableError(f"{quoted(value)} is not an integer{hint}")
    return (number,)


def _version(value: str) -> tuple[int, ...]:
    found = _VERSION.fullmatch(value)
    if not found:
        raise IncomparableError(f"{quoted(value)} is not a version such as 1.10 or 6.1.0")
    return tuple(int(part or 0) for part in found.groups())
