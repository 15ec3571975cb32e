"""Names the labels that list and count what a cluster's nodes have. Each has the value `true`.

A label selector cannot compare numbers, and a key has one value. So each value, and each step of a count, has a key of
its own, and a cluster has the keys of all steps up to its count:

    has.nvidia.com/gpu.product--T4            a node has nvidia.com/gpu.product=T4
    at-least-4.nvidia.com/gpu.product--T4     so have four nodes
    free-4.nvidia.com/gpu                     four of the extended resource nvidia.com/gpu are free
    fits-4.nvidia.com/gpu                     four are free on one node
    used-by.nvidia.com/gpu--shop              pods in the namespace shop hold some
"""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from kubewire.api.selectors import is_label_key
from nfd_agent.api import ownership

TRUE = "true"
SAME_NODE = f"same-node.{ownership.NAMESPACE}/"
"""The prefix of each combination that the operator has named."""
APPLICATION_LABEL = f"{ownership.NAMESPACE}/application"
"""A pod's label that tells apart the applications of one namespace."""
HAS, AT_LEAST, FREE, FITS, USED_BY = "has", "at-least", "free", "fits", "used-by"
_KEY = re.compile(rf"(?:({HAS}|{USED_BY})|({AT_LEAST}|{FREE}|{FITS})-([1-9][0-9]{{0,18}}))\.([^/]+/.+)")
_LONGEST_DOMAIN, _LONGEST_NAME, _DIGEST = 220, 63, 8


class Derived(NamedTuple):
    """Holds the parts of such a key."""

    kind: str
    step: int
    subject: str
    """A resource's name, or what `subject_of` makes of a node's label, or of a resource and its user."""

    @classmethod
    def parse(cls, key: str) -> Derived | None:
        found = _KEY.fullmatch(key)
        return cls(found[1] or found[2], int(found[3] or 1), found[4]) if found else None

    @property
    def key(self) -> str:
        step = "" if self.kind in (HAS, USED_BY) else f"-{self.step}"
        return f"{self.kind}{step}.{self.subject}"


def subject_of(key: str, value: str) -> str:
    """Returns one key for a label and its value. Where that would be too long or ambiguous, it ends in a digest."""
    domain, _, name = key.rpartition("/")
    whole = name if value == TRUE else f"{name}--{value}"
    if not 0 < len(domain) <= _LONGEST_DOMAIN or "--" in name or not is_label_key(whole):
        digest = hashlib.sha256(f"{key}={value}".encode()).hexdigest()[:_DIGEST]
        whole = f"{whole[: _LONGEST_NAME - _DIGEST - 1]}-{digest}"
    return f"{domain if 0 < len(domain) <= _LONGEST_DOMAIN else ownership.NAMESPACE}/{whole}"


def steps() -> Iterator[int]:
    """Yields 1 to 8, and then 12, 16, 24, 32, 48 and so on."""
    yield from range(1, 9)
    yield from (each * 2**power for power in itertools.count() for each in (12, 16))


def steps_up_to(count: int) -> list[int]:
    return list(itertools.takewhile(lambda step: step <= count, steps()))
