"""Picks the Nodes of a mirror that are worth writing to disk. Their status reports would be gigabytes a day."""

from __future__ import annotations

from itertools import islice

from kubewire.codec.objects import CachedObject
from kubewire.mirror import Mirror
from poolapi.node_reports import substance
from yurthub.diskcache.tables import Collection

_AT_ONCE = 200  # about 10 ms


class NodeChanges:
    """Compares the Nodes that have had an event with what was saved of them."""

    def __init__(self) -> None:
        self._saved: dict[str, bytes] = {}
        """The substance of each saved Node, as far as it has been worked out."""
        self._unchecked: dict[str, None] = {}
        self._swaps, self._version = -1, 0

    @property
    def are_all_taken(self) -> bool:
        return not self._unchecked

    def note_saved(self, node: CachedObject) -> None:
        self._saved[node.key] = substance(node)

    def begin_again(self) -> None:
        """Call it when all Nodes have been saved anew."""
        self._saved, self._swaps = {}, -1

    def take(self, mirror: Mirror, saved: Collection) -> dict[str, CachedObject | None]:
        """Returns Nodes that the caller must now save, with None for one that has gone. Call it repeatedly."""
        if self._swaps != mirror.swaps or self._version < mirror.floor:
            self._unchecked = dict.fromkeys([*mirror.snapshot().keys, *saved.held])
        else:
            self._unchecked |= dict.fromkeys(each.entry.key for each in mirror.events_after(self._version))
        self._swaps, self._version = mirror.swaps, mirror.version
        found: dict[str, CachedObject | None] = {}
        for name in list(islice(self._unchecked, _AT_ONCE)):
            del self._unchecked[name]
            node, held, earlier = mirror.get(name), saved.held.get(name), self._saved.pop(name, None)
            if node:
                self.note_saved(node)
            if not (node and held and (held.version == node.version or earlier == self._saved[name])) and (
                node or held
            ):
                found[name] = node
        return found
