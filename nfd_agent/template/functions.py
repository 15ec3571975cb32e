"""Implements Go's built-in template functions, and checks the arguments and the cost of every call."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from nfd_agent.budget import Budget
from nfd_agent.patterns import Pattern
from nfd_agent.template.sprig import SPRIG
from nfd_agent.template.values import Function, kind_of, show, sprint, sprintf, weigh

# These do not walk a list or map, so they are not charged for its size, and a loop may call them on a large one.
_SHALLOW = frozenset(["and", "or", "not", "len", "index", "first", "last", "get", "set", "hasKey", "default", "empty"])


def _equal(first: Any, *others: Any) -> bool:
    for other in others:
        if first is not None and other is not None:
            _check_comparable(first, other, ("string", "int", "float64", "bool"))
        if first == other:
            return True
    return False


def _ordered(compare: Callable[[Any, Any], bool]) -> Function:
    def checked(left: Any, right: Any) -> bool:
        _check_comparable(left, right, ("string", "int", "float64"))
        return compare(left, right)

    return "any any", checked


def _check_comparable(left: object, right: object, kinds: tuple[str, ...]) -> None:
    if kind_of(left) != kind_of(right) or kind_of(left) not in kinds:
        raise ValueError(f"cannot compare {kind_of(left)} with {kind_of(right)}; atoi turns text into a number")


def _length(value: Any) -> int:
    if not isinstance(value, str | list | dict):
        raise ValueError(f"a {kind_of(value)} has no length")
    return len(value.encode() if isinstance(value, str) and not value.isascii() else value)


def _index(value: Any, *keys: Any) -> Any:
    for key in keys:
        if isinstance(value, dict) and isinstance(key, str):
            value = value.get(key, "")
        elif isinstance(value, list | str) and kind_of(key) == "int":
            if not 0 <= key < len(value):
                raise ValueError(f"{key} is out of range")
            value = value[key] if isinstance(value, list) else ord(value[key])
        else:
            raise ValueError(f"cannot index {kind_of(value)} with {kind_of(key)}")
    return value


FUNCTIONS: dict[str, Function] = SPRIG | {
    # `execution` stops evaluating arguments at the one that decides, so that one is last.
    "and": ("any any*", lambda *values: values[-1]),
    "or": ("any any*", lambda *values: values[-1]),
    "not": ("any", operator.not_),
    "eq": ("any any any*", _equal),
    "ne": ("any any", lambda left, right: not _equal(left, right)),
    "lt": _ordered(operator.lt),
    "le": _ordered(operator.le),
    "gt": _ordered(operator.gt),
    "ge": _ordered(operator.ge),
    "len": ("any", _length),
    "index": ("any any*", _index),
    "print": ("any*", sprint),
    "println": ("any*", lambda *values: " ".join(map(show, values)) + "\n"),
    "printf": ("string any*", sprintf),
}

_REASONS = {
    "a label must not depend on the time": """
        ago date dateInZone dateModify date_in_zone date_modify duration durationRound htmlDate htmlDateInZone
        mustDateModify mustToDate must_date_modify now toDate unixEpoch
    """,
    "a label must not depend on chance": """
        randAlpha randAlphaNum randAscii randBytes randInt randNumeric shuffle uuidv4
    """,
    "a label must not hold keys or passwords": """
        bcrypt buildCustomCert decryptAES derivePassword encryptAES genCA genCAWithKey genPrivateKey genSelfSignedCert
        genSelfSignedCertWithKey genSignedCert genSignedCertWithKey htpasswd
    """,
    "NFD leaves it out too": "env expandenv getHostByName",
    "it needs Go's own types": "call typeIs typeIsLike typeOf",
    "it is made for prose and web pages": "abbrevboth hello html js urlJoin urlParse urlquery wrap wrapWith",
}
LEFT_OUT = {name: reason for reason, names in _REASONS.items() for name in names.split()}
"""The other functions of Go and Sprig, each with the reason."""


def call(name: str, values: list[Any], budget: Budget) -> Any:
    signature, function = FUNCTIONS[name]
    kinds = signature.split()
    try:
        if kinds[-1].endswith("*"):
            kinds[-1:] = [kinds[-1][:-1]] * (len(values) - len(kinds) + 1)
        if len(values) != len(kinds):
            raise ValueError(f"it takes ({signature.replace(' ', ', ')}), and was given {len(values)}")
        for value in values:
            if name not in _SHALLOW or isinstance(value, str):
                weigh(value, budget)
        result = function(*(_argument(value, kind, budget) for value, kind in zip(values, kinds, strict=True)))
        if name not in _SHALLOW:
            weigh(result, budget)
    except (ValueError, ArithmeticError) as error:
        raise ValueError(f"{name}: {error}") from None
    return result


def _argument(value: Any, kind: str, budget: Budget) -> Any:
    wanted = "string" if kind == "regexp" else kind
    if wanted not in ("any", kind_of(value)):
        raise ValueError(f"it needs {wanted} where it was given {kind_of(value)}")
    return Pattern(value, budget) if kind == "regexp" else value
