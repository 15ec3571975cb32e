"""Provides regular expressions as Go has them: RE2, whose running time is linear in the text."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import re2

from nfd_agent import limits
from nfd_agent.api.fields import quoted
from nfd_agent.budget import Budget

_INSTRUCTIONS_A_STEP = 200


@lru_cache(maxsize=64)
def _compile(source: str) -> Any:
    options = re2.Options()
    options.log_errors, options.max_mem = False, limits.PATTERN_MEMORY
    try:
        return re2.compile(source, options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error.args[0]
        raise ValueError(f"{quoted(source)} is not an RE2 regular expression: {cause[:80]}") from None


class Pattern:
    """Matches an RE2 expression, and charges the work to a budget.

    It raises ValueError for an invalid expression, and when the budget is used up.
    """

    def __init__(self, source: str, budget: Budget) -> None:
        if len(source) > limits.PATTERN:
            raise ValueError(f"a regular expression is longer than the limit of {limits.PATTERN} characters")
        self.source, self._budget = source, budget
        budget.spend(len(source))
        try:
            self._compiled = _compile(source)
        except ValueError:
            budget.spend(limits.RULE_STEPS // 20)  # finding that it is too large took time too
            raise
        self._size: int = self._compiled.programsize
        budget.spend(self._size)

    def found_in(self, text: str) -> bool:
        self._pay_for(text)
        return self._compiled.search(text) is not None

    def matches(self, text: str) -> Iterator[Any]:
        """Yields each match. As in Go, an empty match that touches the one before it does not count."""
        self._pay_for(text)
        last_end = -1
        for found in self._compiled.finditer(text):
            if found.end() > last_end:
                yield found
            last_end = found.end()
            self._pay_for(text)

    def _pay_for(self, text: str) -> None:
        self._budget.spend(2 + len(text) * self._size // _INSTRUCTIONS_A_STEP)
