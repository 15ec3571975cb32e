"""Implements the Sprig functions that suit labels. Time, random and key functions would make labels flap."""

from __future__ import annotations

import copy
import math
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from kubewire.api.selectors import parse_int64
from nfd_agent import limits
from nfd_agent.patterns import Pattern
from nfd_agent.template import semver
from nfd_agent.template.conversions import CONVERSIONS
from nfd_agent.template.values import Function, check_length, kind_of, quote, show

_MOST_BITS = 4096
_GO_KINDS = {"list": "slice", "nil": "invalid"}
_GROUP = re.compile(r"\$(\$|\{\w+\}|\w+)", re.ASCII)


def _integer(value: Any) -> int:
    """Converts as Sprig does: text is read as a Go literal, and what is no number is 0. `010` is 8; `22.04` is 0."""
    if isinstance(value, str):
        digits = re.sub(r"\.0+$", "", value[:80])
        try:
            number = int(digits, 8 if re.match(r"[+-]?0[0-9]", digits) else 0)
        except ValueError:
            return 0
        return number if digits == digits.strip() and number == _wrapped(number) else 0
    return _wrapped(int(value)) if isinstance(value, int | float) else 0


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _product(*values: Any) -> int:
    product = 1
    for value in values:
        product = _wrapped(product * _integer(value))
    return product


def _quotient(left: Any, right: Any) -> int:
    """Divides, rounding towards zero as Go does."""
    dividend, divisor = _integer(left), _integer(right)
    return abs(dividend) // abs(divisor) * (1 if (dividend < 0) == (divisor < 0) else -1)


def _real(value: Any) -> float:
    try:
        return 0.0 if isinstance(value, str) and value != value.strip() else float(value)
    except (ValueError, TypeError):
        return 0.0


def _exactly(combine: Callable[[Fraction, Fraction], Fraction]) -> Callable[..., float]:
    """Returns a function that computes on its arguments' decimal digits, so that 0.1 and 0.2 make 0.3."""

    def compute(*values: Any) -> float:
        result, *others = (Fraction(repr(_real(each))) for each in values)
        for other in others:
            result = combine(result, other)
            if max(result.numerator.bit_length(), result.denominator.bit_length()) > _MOST_BITS:
                raise ValueError("the result has too many digits")
        return float(result)

    return compute


def _decimal_quotient(dividend: Fraction, divisor: Fraction) -> Fraction:
    if not divisor:
        raise ValueError("it divides by zero")
    return round(dividend / divisor, 16)


def _round(value: Any, places: int, *up_from: float) -> float:
    scale = 10.0**places
    scaled = _real(value) * scale
    return (math.ceil if math.modf(scaled)[0] >= (*up_from, 0.5)[0] else math.floor)(scaled) / scale


def _octal(value: Any) -> int:
    return int(show(value), 8) if re.fullmatch("[+-]?[0-7]{1,21}", show(value)) else 0


def _sequence(*given: int) -> str:
    """Takes the arguments of the shell's `seq`: the last number, or the first and the last, or a step between them."""
    if not 1 <= len(given) <= 3:
        return ""
    first, last = given[0] if len(given) > 1 else 1, given[-1]
    direction = -1 if last < first else 1
    return " ".join(map(str, _steps(first, last + direction, given[1] if len(given) == 3 else direction)))


def _indent(columns: int, text: str) -> str:
    margin = _repeat(columns, " ")
    return margin + _replace("\n", "\n" + margin, text)


def _repeat(count: int, text: str) -> str:
    if count < 0:
        raise ValueError("the count is negative")
    check_length(count * len(text))
    return text * count


def _replace(old: str, new: str, text: str) -> str:
    check_length(len(text) + text.count(old) * (len(new) - len(old)))
    return text.replace(old, new)


def _substring(start: int, end: int, text: str) -> str:
    if start > len(text) or 0 <= end < start or (start < 0 and not 0 <= end <= len(text)):
        raise ValueError(f"{start} to {end} is out of range")
    return text[max(start, 0) : end if end >= 0 else None]


def _split(separator: str, text: str) -> list[str]:
    return text.split(separator) if separator else list(text)


def _numbered(pieces: list[str]) -> dict[str, str]:
    return {f"_{place}": each for place, each in enumerate(pieces)}


def _split_at_most(separator: str, most: int, text: str) -> dict[str, str]:
    pieces = _split(separator, text)
    if 0 < most < len(pieces):
        pieces[most - 1 :] = [separator.join(pieces[most - 1 :])]
    return _numbered(pieces if most else [])


def _strings(value: Any) -> list[str]:
    return [show(each) for each in (value if isinstance(value, list) else [value]) if each is not None]


def _join(separator: str, value: Any) -> str:
    pieces = _strings(value)
    check_length(len(separator) * len(pieces))
    return separator.join(pieces)


def _steps(start: int, stop: int, step: int) -> list[int]:
    numbers = range(start, stop, step) if step else range(0)
    if numbers[limits.RULE_STEPS :]:
        raise ValueError(f"it needs more than the limit of {limits.RULE_STEPS} steps")
    return list(numbers)


def _slice(items: list[Any], *bounds: Any) -> list[Any] | None:
    if not items:
        return None
    start = _integer(bounds[0]) if bounds else 0
    end = _integer(bounds[1]) if len(bounds) > 1 else len(items)
    if not 0 <= start <= end <= len(items):
        raise ValueError(f"{start} to {end} is out of range")
    return items[start:end]


def _identity(value: Any) -> tuple[str, str]:
    return kind_of(value), show(value)


def _without(items: list[Any], *unwanted: Any) -> list[Any]:
    dropped = set(map(_identity, unwanted))
    return [each for each in items if _identity(each) not in dropped]


def _dictionary(*items: Any) -> dict[str, Any]:
    return dict(zip(map(show, items[::2]), (*items[1::2], ""), strict=False))


def _set(target: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    target[key] = value
    return target


def _unset(target: dict[str, Any], key: str) -> dict[str, Any]:
    target.pop(key, None)
    return target


def _omit(found: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: found[key] for key in sorted(found.keys() - keys)}


def _dig(*given: Any) -> Any:
    *keys, fallback, found = given
    for key in keys:
        if not (isinstance(found, dict) and isinstance(key, str)):
            raise ValueError(f"cannot index {kind_of(found)} with {kind_of(key)}")
        if key not in found:
            return fallback
        found = found[key]
    return found


def _merge(target: dict[str, Any], *sources: dict[str, Any], overwrite: bool = False) -> dict[str, Any]:
    # Copies, because a source may hold the target, and would then grow with it.
    for source in [copy.deepcopy(each) for each in sources]:
        for key, value in source.items():
            if isinstance(value, dict) and isinstance(target.get(key), dict):
                _merge(target[key], value, overwrite=overwrite)
            elif overwrite or (not target.get(key) and value is not None):
                target[key] = value
    return target


def _chunks(size: int, items: list[Any]) -> list[list[Any]]:
    if size < 1:
        raise ValueError("the size is less than 1")
    return [items[start : start + size] for start in range(0, len(items), size)]


def _same(left: Any, right: Any) -> bool:
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_same(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(_same, left, right))
    return type(left) is type(right) and bool(left == right)


def _go_kind(value: Any) -> str:
    return _GO_KINDS.get(kind_of(value), kind_of(value))


def _split_on(pattern: Pattern, text: str, most: int) -> list[str]:
    if not text:
        return [""] if most and pattern.source else []
    # An empty match at either end of the text separates nothing.
    cuts = [found.span() for found in pattern.matches(text) if found.end() and found.start() < len(text)]
    cuts = cuts[: most - 1] if most > 0 else cuts
    starts, ends = [0, *(end for _, end in cuts)], [*(start for start, _ in cuts), len(text)]
    return [text[start:end] for start, end in zip(starts, ends, strict=True)] if most else []


def _find_all(pattern: Pattern, text: str, most: int) -> list[str]:
    return [found.group() for found in pattern.matches(text)][: most if most >= 0 else None]


def _replace_all(pattern: Pattern, text: str, replacement: str, *, literal: bool = False) -> str:
    # Literal text and references to groups take turns.
    parts = [replacement] if literal else _GROUP.split(replacement)
    pieces, position, length = [], 0, 0
    for found in pattern.matches(text):
        pieces.append(text[position : found.start()])
        position = found.end()
        for place, part in enumerate(parts):
            pieces.append(_group(found, part.strip("{}")) if place % 2 else part)
            length += len(pieces[-1]) or 1
            check_length(length)
    return "".join(pieces) + text[position:]


def _group(found: Any, name: str) -> str:
    """Returns what `$1`, `${name}` or `$$` stands for in a replacement."""
    if name == "$":
        return name
    try:
        return str(found.group(int(name) if name.isdigit() else name) or "")
    except IndexError:
        return ""


def _fail(message: str) -> None:
    raise ValueError(repr(message[:200]))


_TEXT: dict[str, Function] = {
    "trim": ("string", str.strip),
    "trimAll": ("string string", lambda characters, text: text.strip("".join(set(characters)))),
    "trimPrefix": ("string string", lambda prefix, text: text.removeprefix(prefix)),
    "trimSuffix": ("string string", lambda suffix, text: text.removesuffix(suffix)),
    "upper": ("string", str.upper),
    "lower": ("string", str.lower),
    "title": ("string", lambda text: re.sub(r"\b\w", lambda first: first[0].upper(), text)),
    "untitle": ("string", lambda text: re.sub(r"(?<!\S)\S", lambda first: first[0].lower(), text)),
    "initials": ("string", lambda text: "".join(word[0] for word in text.split())),
    "abbrev": ("int string", lambda width, text: f"{text[: width - 3]}..." if 4 <= width < len(text) else text),
    "indent": ("int string", _indent),
    "nindent": ("int string", lambda *given: "\n" + _indent(*given)),
    "plural": ("string string int", lambda one, many, count: one if count == 1 else many),
    "nospace": ("string", lambda text: "".join(text.split())),
    "repeat": ("int string", _repeat),
    "replace": ("string string string", _replace),
    "substr": ("int int string", _substring),
    "trunc": ("int string", lambda count, text: text[:count] if count >= 0 else text[count:]),
    "contains": ("string string", lambda part, text: part in text),
    "hasPrefix": ("string string", lambda prefix, text: text.startswith(prefix)),
    "hasSuffix": ("string string", lambda suffix, text: text.endswith(suffix)),
    "quote": ("any*", lambda *values: " ".join(map(quote, _strings(list(values))))),
    "squote": ("any*", lambda *values: " ".join(f"'{each}'" for each in _strings(list(values)))),
    "cat": ("any*", lambda *values: " ".join(_strings(list(values)))),
    "split": ("string string", lambda *given: _numbered(_split(*given))),
    "splitn": ("string int string", _split_at_most),
    "splitList": ("string string", _split),
    "join": ("string any", _join),
    "toString": ("any", show),
    "toStrings": ("any", _strings),
    "semver": ("string", semver.parts),
    "semverCompare": ("string string", semver.compare),
    "regexSplit": ("regexp string int", _split_on),
    "regexQuoteMeta": ("string", lambda text: re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)),
    "regexMatch": ("regexp string", Pattern.found_in),
    "regexFind": ("regexp string", lambda pattern, text: next((each.group() for each in pattern.matches(text)), "")),
    "regexFindAll": ("regexp string int", _find_all),
    "regexReplaceAll": ("regexp string string", _replace_all),
    "regexReplaceAllLiteral": ("regexp string string", lambda *given: _replace_all(*given, literal=True)),
}
_NUMBERS: dict[str, Function] = {
    "atoi": ("string", lambda text: parse_int64(text) or 0),
    "int": ("any", _integer),
    "int64": ("any", _integer),
    "float64": ("any", _real),
    "add": ("any*", lambda *values: _wrapped(sum(map(_integer, values)))),
    "add1": ("any", lambda value: _wrapped(_integer(value) + 1)),
    "sub": ("any any", lambda left, right: _wrapped(_integer(left) - _integer(right))),
    "mul": ("any any*", _product),
    "div": ("any any", _quotient),
    "mod": ("any any", lambda left, right: _integer(left) - _quotient(left, right) * _integer(right)),
    "max": ("any any*", lambda *values: max(map(_integer, values))),
    "min": ("any any*", lambda *values: min(map(_integer, values))),
    "addf": ("any*", lambda *values: _exactly(operator.add)(0, *values)),
    "add1f": ("any", lambda value: _exactly(operator.add)(value, 1)),
    "subf": ("any any*", _exactly(operator.sub)),
    "mulf": ("any any*", _exactly(operator.mul)),
    "divf": ("any any*", _exactly(_decimal_quotient)),
    "maxf": ("any any*", lambda *values: max(map(_real, values))),
    "minf": ("any any*", lambda *values: min(map(_real, values))),
    "round": ("any int float64*", _round),
    "toDecimal": ("any", _octal),
    "seq": ("int*", _sequence),
    "floor": ("any", lambda value: float(math.floor(_real(value)))),
    "ceil": ("any", lambda value: float(math.ceil(_real(value)))),
    "until": ("int", lambda count: _steps(0, count, 1 if count >= 0 else -1)),
    "untilStep": ("int int int", _steps),
}
_COLLECTIONS: dict[str, Function] = {
    "list": ("any*", lambda *items: list(items)),
    "first": ("list", lambda items: items[0] if items else None),
    "last": ("list", lambda items: items[-1] if items else None),
    "rest": ("list", lambda items: items[1:]),
    "initial": ("list", lambda items: items[:-1]),
    "append": ("list any", lambda items, item: [*items, item]),
    "prepend": ("list any", lambda items, item: [item, *items]),
    "concat": ("list*", lambda *lists: [item for each in lists for item in each]),
    "reverse": ("list", lambda items: items[::-1]),
    "uniq": ("list", lambda items: list({_identity(each): each for each in items}.values())),
    "without": ("list any*", _without),
    "has": ("any list", lambda item, items: _identity(item) in map(_identity, items)),
    "compact": ("list", lambda items: [each for each in items if each]),
    "slice": ("list any*", _slice),
    "chunk": ("int list", _chunks),
    "sortAlpha": ("any", lambda items: sorted(_strings(items))),
    "dict": ("any*", _dictionary),
    "get": ("map string", lambda found, key: found.get(key, "")),
    "set": ("map string any", _set),
    "unset": ("map string", _unset),
    "dig": ("string any any any*", _dig),
    "pick": ("map string*", lambda found, *keys: {key: found[key] for key in keys if key in found}),
    "omit": ("map string*", _omit),
    "merge": ("map map*", _merge),
    "mergeOverwrite": ("map map*", lambda *maps: _merge(*maps, overwrite=True)),
    "deepCopy": ("any", copy.deepcopy),
    "hasKey": ("map string", lambda found, key: key in found),
    "keys": ("map*", lambda *maps: [key for each in maps for key in sorted(each)]),
    "values": ("map", lambda found: [found[key] for key in sorted(found)]),
    "pluck": ("string map*", lambda key, *maps: [each[key] for each in maps if key in each]),
}
_CHOICES: dict[str, Function] = {
    "default": ("any any*", lambda fallback, *given: given[0] if given and given[0] else fallback),
    "empty": ("any", lambda value: not value),
    "coalesce": ("any*", lambda *values: next(filter(None, values), None)),
    "all": ("any*", lambda *values: all(values)),
    "any": ("any*", lambda *values: any(values)),
    "ternary": ("any any bool", lambda yes, no, condition: yes if condition else no),
    "deepEqual": ("any any", _same),
    "kindOf": ("any", _go_kind),
    "kindIs": ("string any", lambda kind, value: kind == _go_kind(value)),
    "fail": ("string", _fail),
}
_SYNONYMS = {"biggest": "max", "push": "append", "mustPush": "append", "trimall": "trimAll", "tuple": "list"}
# Each of these already fails on a wrong argument, as Sprig's `must` form of it does.
_WITH_MUST = """
    append chunk compact deepCopy first has initial last merge mergeOverwrite prepend regexFind regexFindAll regexMatch
    regexReplaceAll regexReplaceAllLiteral regexSplit rest reverse slice toJson toPrettyJson toRawJson uniq without
"""
SPRIG = _TEXT | _NUMBERS | _COLLECTIONS | _CHOICES | CONVERSIONS
SPRIG |= {synonym: SPRIG[name] for synonym, name in _SYNONYMS.items()}
SPRIG |= {f"must{name[0].upper()}{name[1:]}": SPRIG[name] for name in _WITH_MUST.split()}
