"""Says which labels are lifted, and what share of the nodes each needs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from fractions import Fraction
from math import ceil

from kubewire.api.selectors import is_label_key
from nfd_agent.api.derived_labels import SAME_NODE
from nfd_agent.api.fields import quoted

DEFAULT_PREFIX = "node.clusternet.io/"
# Never lifted: a node can give itself these labels, and on a ManagedCluster they state its identity and its creator.
_RESERVED = ("clusters.clusternet.io/", "apps.clusternet.io/", "clusternet.io/", SAME_NODE)


def parse_share(text: str) -> Fraction:
    """Parses `any` or a number from 0 to 1. The result is exact, so that 0.8 of 5 nodes is 4."""
    if text == "any":
        return Fraction(0)
    if not re.fullmatch(r"[01]|[01]?\.[0-9]{1,9}", text) or Fraction(text) > 1:
        raise ValueError(f"{quoted(text)} is neither `any` nor a share from 0 to 1, such as 0.8")
    return Fraction(text)


def parse_prefix(text: str) -> tuple[str, Fraction | None]:
    """Parses `PREFIX` or `PREFIX=SHARE`."""
    prefix, equals, share = text.partition("=")
    if not prefix or not any(is_label_key(prefix + rest) for rest in ("", "a", "/a", "a/a")):
        raise ValueError(f"no label can begin with {quoted(prefix)}")
    return prefix, parse_share(share) if equals else None


def needed(share: Fraction, nodes: int) -> int:
    return max(1, ceil(share * nodes))


class Thresholds:
    """Maps label prefixes to the share of the nodes that a label needs in order to be lifted."""

    def __init__(self, shares: Mapping[str, Fraction]) -> None:
        self.shares = dict(shares)
        self._longest_first = dict(sorted(shares.items(), key=lambda pair: -len(pair[0])))
        self._prefixes = tuple(shares)

    def covers(self, key: str) -> bool:
        return key.startswith(self._prefixes) and not key.startswith(_RESERVED)

    def share(self, key: str) -> Fraction:
        """Returns the share of the longest prefix that matches. The key must be one that `covers` accepts."""
        return next(share for prefix, share in self._longest_first.items() if key.startswith(prefix))
