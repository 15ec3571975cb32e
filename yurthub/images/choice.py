"""Decides which hub fetches a blob from the registry, and from whom the others copy it.

A hub that needs a blob first claims it, and then asks every neighbour for its offer. The question carries the claim.
So of two hubs that claim at once, the lower in rank either learns of the other's claim before it decides, and waits,
or is already fetching when the other's question arrives. No coordinator takes part.

Hubs that could not hear each other may both fetch. They go on asking, and `should_yield` then stops one.
"""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Collection, Mapping
from typing import Annotated, NamedTuple

import msgspec

MOST_IN_GROUP = 64
_WORTH_A_SWITCH = 256 * 1024


class Stage(enum.Enum):
    """What a hub is doing about one blob."""

    IDLE = "idle"
    CLAIMING = "claiming"
    FETCHING = "fetching"
    WHOLE = "whole"


class Offer(msgspec.Struct, frozen=True):
    """A hub's stage, and how many of the blob's first bytes it has."""

    stage: Stage = Stage.IDLE
    size: Annotated[int, msgspec.Meta(ge=0)] = 0


class Step(NamedTuple):
    """What to do next: fetch, or copy from `source`. With neither, wait a moment and ask again."""

    fetch: bool = False
    source: str = ""


def _rank(*names: str) -> bytes:
    return hashlib.sha256(" ".join(names).encode()).digest()


def with_claims(answers: Mapping[str, Offer], claims: Mapping[str, Offer]) -> dict[str, Offer]:
    """Adds the claims that arrived while this hub was asking. An idle answer may be older than its hub's claim."""
    busy = {node: each for node, each in answers.items() if each.stage is not Stage.IDLE}
    return {**answers, **claims, **busy}


def next_step(node: str, digest: str, size: int, offers: Mapping[str, Offer]) -> Step:
    """`size` is how much this node has, and `offers` are its neighbours'."""

    def at(stage: Stage) -> list[str]:
        return [name for name, each in offers.items() if each.stage is stage]

    if holders := at(Stage.WHOLE):
        return Step(source=max(holders, key=lambda name: _rank(digest, name, node)))
    if fetchers := at(Stage.FETCHING):
        return Step(source=max(fetchers, key=lambda name: _rank(digest, name)))
    if ahead := [name for name, each in offers.items() if each.size > size]:
        return Step(source=max(ahead, key=lambda name: (offers[name].size, name)))
    return Step(fetch=all(_rank(digest, name) < _rank(digest, node) for name in at(Stage.CLAIMING)))


def should_yield(node: str, digest: str, size: int, offers: Mapping[str, Offer]) -> bool:
    """Whether a hub that is fetching should stop, and choose again."""
    return any(
        each.stage is Stage.WHOLE
        or each.size > size + _WORTH_A_SWITCH
        or (each.stage is Stage.FETCHING and _rank(digest, name) > _rank(digest, node))
        for name, each in offers.items()
    )


def group_of(node: str, members: Collection[str]) -> list[str]:
    """Returns the neighbours that this node shares with. Since everyone asks everyone, a large pool is divided."""
    ordered = sorted({node, *members}, key=_rank)
    groups = -(-len(ordered) // MOST_IN_GROUP)
    own = ordered.index(node) * groups // len(ordered)
    return [each for at, each in enumerate(ordered) if at * groups // len(ordered) == own and each != node]
