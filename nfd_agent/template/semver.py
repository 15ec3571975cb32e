"""Implements Sprig's `semver` and `semverCompare`.

A constraint may leave out a version's last numbers, or write them as `x` or `*`. It then stands for all versions that
begin with the numbers that it has.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nfd_agent.api.fields import quoted
from nfd_agent.template.values import Struct

_LONGEST = 512
_NUMBER, _WORDS = "[0-9]{1,18}", r"[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*"
_SUFFIXES = rf"(?:-({_WORDS}))?(?:\+({_WORDS}))?"
_VERSION = re.compile(rf"v?({_NUMBER}(?:\.{_NUMBER}){{0,2}}){_SUFFIXES}")
_CONSTRAINT = re.compile(rf"([<>=!~^]*)v?((?:{_NUMBER}|[xX*])(?:\.(?:{_NUMBER}|[xX*])){{0,2}}){_SUFFIXES}")
_SYNONYMS = {"": "=", "=>": ">=", "=<": "<=", "~>": "~"}


@dataclass(frozen=True, slots=True)
class _Version:
    given: tuple[int, ...]
    """The numbers that were written, up to the first wildcard."""
    prerelease: str

    @classmethod
    def of(cls, numbers: str, prerelease: str | None) -> _Version:
        if any(re.fullmatch("0[0-9]+", each) for each in (prerelease or "").split(".")):
            raise ValueError(f"a number in {quoted(prerelease or '')} begins with 0")
        return cls(tuple(map(int, re.findall("[0-9]+", re.split("[xX*]", numbers)[0]))), prerelease or "")

    @property
    def numbers(self) -> tuple[int, ...]:
        return (*self.given, 0, 0, 0)[:3]

    @property
    def rank(self) -> tuple[Any, ...]:
        """Sorts as semantic versions do: a pre-release before its release, and its numbers before its words."""
        words = [(0, int(each), "") if each.isdigit() else (1, 0, each) for each in self.prerelease.split(".")]
        return self.numbers, not self.prerelease, words


def _from_within(version: _Version, bound: _Version, places: int) -> bool:
    """Returns whether the version is at least the bound, and shares so many of its first numbers."""
    return version.rank >= bound.rank and version.numbers[:places] == bound.numbers[:places]


def _equal(version: _Version, bound: _Version) -> bool:
    return version.rank == bound.rank if len(bound.given) == 3 else _from_within(version, bound, len(bound.given))


def _differs(version: _Version, bound: _Version) -> bool:
    places = len(bound.given) or 3
    other_numbers = version.numbers[:places] != bound.numbers[:places]
    return other_numbers or (places > 1 and version.prerelease != bound.prerelease)


def _above(version: _Version, bound: _Version) -> bool:
    places = len(bound.given)
    return version.numbers[:places] > bound.given if places in (1, 2) else version.rank > bound.rank


def _at_most(version: _Version, bound: _Version) -> bool:
    places = len(bound.given) or 2
    return version.numbers[:places] <= bound.numbers[:places] if places < 3 else version.rank <= bound.rank


def _same_minor(version: _Version, bound: _Version) -> bool:
    return _from_within(version, bound, 0 if bound.given == (0, 0, 0) else min(len(bound.given), 2))


def _compatible(version: _Version, bound: _Version) -> bool:
    """The numbers up to the first that is not 0 must stay."""
    nonzero = (place for place, number in enumerate(bound.given, 1) if number)
    return _from_within(version, bound, next(nonzero, len(bound.given) or 3))


_OPERATORS: dict[str, Callable[[_Version, _Version], bool]] = {
    "=": _equal,
    "!=": _differs,
    ">": _above,
    ">=": lambda version, bound: version.rank >= bound.rank,
    "<": lambda version, bound: version.rank < bound.rank,
    "<=": _at_most,
    "~": _same_minor,
    "^": _compatible,
}


def _parse(text: str) -> tuple[_Version, str]:
    """Returns the version, and its build metadata."""
    found = _VERSION.fullmatch(text) if len(text) <= _LONGEST else None
    if not found:
        raise ValueError(f"{quoted(text)} is not a semantic version")
    return _Version.of(found[1], found[2]), found[3] or ""


def _constraints(alternative: str) -> list[tuple[str, _Version]]:
    ranges_spelt_out = re.sub(r"([^\s,]+)\s+-\s+", r">=\1 <=", alternative.strip())
    constraints = []
    for word in re.split(r",\s*|\s+", re.sub(r"(?<=[<>=~^])\s+", "", ranges_spelt_out)):
        found = _CONSTRAINT.fullmatch(word)
        if not found or (operator := _SYNONYMS.get(found[1], found[1])) not in _OPERATORS:
            raise ValueError(f"{quoted(alternative)} is not a constraint such as >=1.2, <2")
        constraints.append((operator, _Version.of(found[2], found[3])))
    return constraints


def compare(constraint: str, text: str) -> bool:
    """A pre-release, such as the kernel `6.1.0-18-amd64`, meets only an alternative that names one, as `>=6-0` does."""
    if len(constraint) > _LONGEST:
        raise ValueError(f"the constraint is longer than the limit of {_LONGEST} characters")
    alternatives, (version, _) = [_constraints(each) for each in constraint.split("||")], _parse(text)
    return any(
        all(_OPERATORS[operator](version, bound) for operator, bound in each)
        for each in alternatives
        if not version.prerelease or any(bound.prerelease for _, bound in each)
    )


def parts(text: str) -> Struct:
    version, metadata = _parse(text)
    whole = ".".join(map(str, version.numbers))
    whole += f"-{version.prerelease}" * bool(version.prerelease) + f"+{metadata}" * bool(metadata)
    numbers = zip(("Major", "Minor", "Patch"), version.numbers, strict=True)
    return Struct(numbers, Prerelease=version.prerelease, Metadata=metadata, Original=text, String=whole)
