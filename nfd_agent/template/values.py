"""Prints a template's values as Go does, and bounds their size."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from nfd_agent import limits
from nfd_agent.api.fields import quoted
from nfd_agent.budget import Budget

Function = tuple[str, Callable[..., Any]]
"""The kinds of a function's arguments, and the function. A last kind that ends in `*` may come any number of times."""


class Struct(dict[str, Any]):
    """Stands for a Go value that has fields, and that prints as its field `String`."""


_KINDS = {str: "string", int: "int", float: "float64", bool: "bool", list: "list", dict: "map", type(None): "nil"}
_VERB = re.compile(r"%([-+ #0]*+)([0-9]{0,3})(?:\.([0-9]{0,3}))?(.?)", re.DOTALL)
_VERBS = {"string": "svqxX", "int": "dvxXob", "float64": "feEv", "bool": "tv", "list": "v", "map": "v", "nil": "v"}
_CHARACTERS_A_STEP = 16


def kind_of(value: object) -> str:
    return "map" if isinstance(value, Struct) else _KINDS[type(value)]


def check_length(length: int) -> None:
    if length > limits.TEMPLATE_TEXT:
        raise ValueError(f"it makes more text than the limit of {limits.TEMPLATE_TEXT} characters")


def weigh(value: object, budget: Budget, depth: int = 0) -> None:
    """Charges the budget for walking a value. A short list can contain itself, or another list many times over."""
    if depth > limits.TEMPLATE_DEPTH:
        raise ValueError(f"a value is nested deeper than the limit of {limits.TEMPLATE_DEPTH}")
    if isinstance(value, str):
        check_length(len(value))
        budget.spend(1 + len(value) // _CHARACTERS_A_STEP)
        return
    budget.spend()
    if isinstance(value, list | dict):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            weigh(each, budget, depth + 1)


def show(value: object) -> str:
    """Formats a value as Go's `%v` does."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return _show_float(value)
    if isinstance(value, list):
        return f"[{' '.join(map(show, value))}]"
    if isinstance(value, Struct) and isinstance(value.get("String"), str):
        return str(value["String"])
    if isinstance(value, dict):
        return f"map[{' '.join(f'{key}:{show(value[key])}' for key in sorted(value))}]"
    return "<nil>" if value is None else str(value)


def _show_float(value: float) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "+Inf" if value > 0 else "-Inf"
    shortest = Decimal(repr(value)).normalize()
    if -4 <= shortest.adjusted() < 6:
        return f"{shortest:f}"
    return f"{value:.{len(shortest.as_tuple().digits) - 1}e}"


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def sprint(*values: object) -> str:
    """Joins values as Go's `Sprint` does: a space goes between two of them only if neither is a string."""
    pieces = []
    for place, value in enumerate(values):
        if place and not isinstance(value, str) and not isinstance(values[place - 1], str):
            pieces.append(" ")
        pieces.append(show(value))
    return "".join(pieces)


def sprintf(layout: str, *values: object) -> str:
    """Formats as Go's `Sprintf` does. Where Go would print an error such as `%!d(string=a)`, it raises ValueError.

    No label could hold such text.
    """
    waiting, length = list(reversed(values)), 0

    def fill(found: re.Match[str]) -> str:
        nonlocal length
        if found[4] == "%":
            return "%"
        if not waiting:
            raise ValueError(f"{quoted(found[0])} has no value")
        text = _format(waiting.pop(), *found.groups())
        check_length(length := length + len(text))
        return text

    result = _VERB.sub(fill, layout)
    if waiting:
        raise ValueError(f"{quoted(layout)} has fewer verbs than values")
    return result


def _format(value: Any, flags: str, width: str, precision: str | None, verb: str) -> str:
    kind = kind_of(value)
    if not verb or verb not in _VERBS[kind]:
        raise ValueError(f"{quoted('%' + verb)} cannot print a {kind}")
    places = None if precision is None else int(precision or 0)
    sign = ""
    if kind in ("int", "float64"):
        sign = "-" if value < 0 else "+" if "+" in flags and verb != "v" else " " if " " in flags else ""
        if kind == "int":
            sign += {"x": "0x", "X": "0X", "b": "0b", "o": "0"}.get(verb, "") if "#" in flags else ""
            text = format(abs(value), verb.replace("v", "d")).zfill(places or 0)
        else:
            text = show(abs(value)) if verb == "v" else format(abs(value), f".{6 if places is None else places}{verb}")
    else:
        text = show(value)[:places]
        text = {"q": quote(text), "x": text.encode().hex(), "X": text.encode().hex().upper()}.get(verb, text)
    columns = int(width or 0)
    if "-" in flags:
        return (sign + text).ljust(columns)
    return sign + text.rjust(columns - len(sign), "0") if "0" in flags else (sign + text).rjust(columns)
