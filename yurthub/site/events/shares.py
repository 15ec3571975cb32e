"""Divides the journal's room among authors, and chooses what is dropped when it is full. Pure: no I/O.

The node has half of the room to itself, so no pod can push out kubelet's Events, nor kubelet theirs. Within a half,
room is taken from the author that holds the most, and there from the *source* that holds the most. A source is a pod of
that author or, for the node, the object that an Event is about. So a flood pushes out only itself.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kubewire.limits import KIB
from yurthub.diskcache.keys import NODE

SMALLEST_CHARGE = KIB
"""No Event counts as less, which bounds their number too."""


class Share(NamedTuple):
    """Says whose an Event is."""

    author: str
    source: str


@dataclass(slots=True)
class _Source:
    size: int = 0
    charges: dict[int, int] = field(default_factory=dict)
    """The size that each Event counts as, by its ID, with the oldest first."""


@dataclass(slots=True)
class _Author:
    size: int = 0
    sources: dict[str, _Source] = field(default_factory=dict)


class Shares:
    """The index of the journal: which Events each author has there, and how large they are."""

    def __init__(self, room: int) -> None:
        self._half = room // 2
        self._authors: dict[str, _Author] = {}
        self._shares: dict[int, Share] = {}

    def __len__(self) -> int:
        return len(self._shares)

    def __contains__(self, event: int) -> bool:
        return event in self._shares

    def __iter__(self) -> Iterator[int]:
        return iter(self._shares)

    def share_of(self, event: int) -> Share:
        return self._shares[event]

    def add(self, event: int, share: Share, size: int) -> None:
        charge = max(size, SMALLEST_CHARGE)
        author = self._authors.setdefault(share.author, _Author())
        source = author.sources.setdefault(share.source, _Source())
        author.size, source.size, source.charges[event] = author.size + charge, source.size + charge, charge
        self._shares[event] = share

    def remove(self, event: int) -> None:
        share = self._shares.pop(event)
        author = self._authors[share.author]
        source = author.sources[share.source]
        charge = source.charges.pop(event)
        author.size, source.size = author.size - charge, source.size - charge
        if not source.charges:
            del author.sources[share.source]
        if not author.sources:
            del self._authors[share.author]

    def to_displace(self, share: Share, size: int, replaced: int | None = None) -> list[int] | None:
        """Returns the Events that must go for one of that size to fit, or None if it is the one that must go.

        `replaced` is an earlier state of the new Event, which goes anyway. This changes nothing.
        """
        half = {name: each for name, each in self._authors.items() if (name == NODE) == (share.author == NODE)}
        # The sizes as they would be, for authors and for those sources that change.
        authors = dict.fromkeys([share.author], 0) | {name: each.size for name, each in half.items()}
        change = {share: max(size, SMALLEST_CHARGE)}
        room = max(self._half, sum(authors.values()))  # it holds more if the limit has been lowered
        authors[share.author] += change[share]
        gone: list[int] = []

        def take(event: int) -> None:
            holder = self._shares[event]
            charge = half[holder.author].sources[holder.source].charges[event]
            authors[holder.author] -= charge
            change[holder] = change.get(holder, 0) - charge
            gone.append(event)

        if replaced is not None:
            take(replaced)
        while sum(authors.values()) > room:
            # Of equals the first is chosen, and that is the writer.
            author = max(authors, key=authors.__getitem__)
            held = half[author].sources if author in half else {}
            sizes = dict.fromkeys([share.source] * (author == share.author), 0)
            sizes |= {name: each.size for name, each in held.items()}
            for holder, more in change.items():
                if holder.author == author:
                    sizes[holder.source] += more
            # A source's first Event is not refused for being larger than those of the others.
            candidates = (
                event
                for name in sorted(sizes, key=sizes.__getitem__, reverse=True)
                for event in (held[name].charges if name in held else ())
                if event not in gone
            )
            if (oldest := next(candidates, None)) is None:
                return None
            take(oldest)
        return [each for each in gone if each != replaced]

    def in_turn(self) -> Iterator[tuple[Share, int]]:
        """Yields each source's oldest Event, beginning with the author and the source that have waited longest."""
        for name, author in self._authors.items():
            for source, held in author.sources.items():
                yield Share(name, source), next(iter(held.charges))

    def to_back(self, event: int) -> None:
        """Makes an Event, its source and its author the last in turn."""
        share = self._shares[event]
        author = self._authors[share.author] = self._authors.pop(share.author)
        source = author.sources[share.source] = author.sources.pop(share.source)
        source.charges[event] = source.charges.pop(event)
