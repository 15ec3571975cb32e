"""Parses and formats Kubernetes quantities, such as `4`, `1500m` or `2Gi`."""

from __future__ import annotations

import re
from fractions import Fraction

_FORM = re.compile(
    r"([+-]?(?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30}))(?:[eE]([+-]?[0-9]{1,2})|([KMGTPE]i|[numkMGTPE]?))"
)
_DECIMAL = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_BINARY = ("", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei")


def parse_quantity(text: str) -> Fraction | None:
    found = _FORM.fullmatch(text)
    if not found:
        return None
    number, exponent, suffix = found.groups()
    if exponent or suffix in _DECIMAL:
        return Fraction(number) * Fraction(10) ** (int(exponent) if exponent else _DECIMAL[suffix])
    return Fraction(number) * Fraction(1024) ** _BINARY.index(suffix)


def binary_quantity(number: int) -> str:
    """Formats a number with the largest binary suffix that keeps it exact."""
    power = max(each for each in range(len(_BINARY)) if number % 1024**each == 0) if number else 0
    return f"{number // 1024**power}{_BINARY[power]}"
