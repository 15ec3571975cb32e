"""What happened in a run: at the apiserver, at each client, and in the coordinator's store."""

import math
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

from kubewire.runtime.tasks import now


@dataclass(frozen=True)
class Change:
    version: int
    type: str
    key: str = ""
    body: object = None
    """Anything that is equal exactly when the objects are."""
    finished: float = field(default=math.inf, compare=False)
    """A time by which the write had finished."""


@dataclass
class Listed:
    version: int
    items: dict
    began: float = 0
    ended: float = 0
    consistent: bool = False
    """It was asked for with no resourceVersion."""
    warned: bool = False
    """It came with the hub's Warning that the cloud does not work."""


@dataclass
class Unanswered:
    """A list that was refused or timed out."""

    began: float
    ended: float


@dataclass
class Watched:
    start: int
    events: list = field(default_factory=list)
    """Changes and bookmarks."""
    error: int | None = None


@dataclass
class Conditions:
    """What a client's hub went through. Each is a list of (start, end)."""

    outages: list = field(default_factory=list)
    """The cloud did not work for this hub."""
    restarts: list = field(default_factory=list)
    crashes: list = field(default_factory=list)
    """Restarts that lose what had not reached the disk."""


@contextmanager
def during(spans):
    start = now()
    yield
    spans.append((start, now()))


@dataclass
class Client:
    name: str
    allowed: bool = True
    reads: list = field(default_factory=list)
    keeps_up: bool = True
    """It goes on reading until the end."""
    unanswered: list = field(default_factory=list)
    conditions: Conditions = field(default_factory=Conditions)

    def runs(self):
        """Each list, with the watches that followed it."""
        runs = []
        for read in self.reads:
            runs.append([read]) if isinstance(read, Listed) else runs[-1].append(read)
        return runs

    def position(self):
        """The version that it would resume from; None if it has to list."""
        if not self.reads:
            return None
        last = self.reads[-1]
        if isinstance(last, Listed):
            return last.version
        return None if last.error else last.events[-1].version if last.events else last.start

    def cache(self):
        items = None
        for read in self.reads:
            items = dict(read.items) if isinstance(read, Listed) else apply(items, read.events)
        return items


@dataclass(frozen=True)
class StoreWrite:
    store: str
    holder: int | None
    """The lease that was the leader's at that revision."""
    writer: int


@dataclass(frozen=True)
class Release:
    """A pod of an absent node stopped being kept, or was evicted."""

    node: str
    at: float
    by_kubernetes: bool = False
    """Whether this is the eviction, and not the manager's patch."""


def _spans():
    return defaultdict(list)


@dataclass
class Site:
    """What really happened to a pool's nodes, whatever any of them believed. Spans are lists of (start, end)."""

    nodes: tuple
    down: dict = field(default_factory=_spans)
    """By node: it had no power or no kubelet.

    A power cut of the whole site is not in here, nor is the boot after it, unless the node's hub crashed in that boot.
    """
    apart: dict = field(default_factory=_spans)
    """By frozenset of two nodes: the LAN did not join them."""
    offline: dict = field(default_factory=_spans)
    """By node: its hub or kubelet did not run, or its link was cut or held its requests back."""
    unmanaged: list = field(default_factory=list)
    """No manager ran."""
    releases: list = field(default_factory=list)


@dataclass
class Term:
    """A time in which an application acted as the holder of its site's Lease."""

    holder: str
    began: float
    ended: float = math.inf


@dataclass
class History:
    start: Listed
    truth: list = field(default_factory=list)
    clients: list = field(default_factory=list)
    acknowledged: list = field(default_factory=list)
    """The key and version of each write that a hub reported as done."""
    store_writes: list = field(default_factory=list)
    lost: list = field(default_factory=list)
    """For each restore: when it was, and the history that it ended."""
    sites: list = field(default_factory=list)
    terms: list = field(default_factory=list)

    def restore(self, version, at):
        self.lost.append((at, History(self.start, self.truth)))
        self.truth = [each for each in self.truth if each.version <= version]

    def state_at(self, version):
        return apply(dict(self.start.items), [each for each in self.truth if each.version <= version])


def apply(items, changes):
    for change in changes:
        if change.type == "DELETED":
            items.pop(change.key, None)
        elif change.type != "BOOKMARK":
            items[change.key] = change.body
    return items
