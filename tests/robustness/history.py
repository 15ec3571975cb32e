"""What happened in a run: at the apiserver, at each client, and in the coordinator's store."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Change:
    version: int
    type: str
    key: str = ""
    body: object = None
    """Anything that is equal exactly when the objects are."""


@dataclass
class Listed:
    version: int
    items: dict


@dataclass
class Watched:
    start: int
    events: list = field(default_factory=list)
    """Changes and bookmarks."""
    error: int | None = None


@dataclass
class Client:
    name: str
    allowed: bool = True
    reads: list = field(default_factory=list)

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


@dataclass
class History:
    start: Listed
    truth: list = field(default_factory=list)
    clients: list = field(default_factory=list)
    acknowledged: list = field(default_factory=list)
    """The key and version of each write that a hub reported as done."""
    store_writes: list = field(default_factory=list)

    def state_at(self, version):
        return apply(dict(self.start.items), [each for each in self.truth if each.version <= version])


def apply(items, changes):
    for change in changes:
        if change.type == "DELETED":
            items.pop(change.key, None)
        elif change.type != "BOOKMARK":
            items[change.key] = change.body
    return items
