"""Caches the replies to lists of a mirror. Each serves all clients that ask for the same, until the mirror changes."""

from __future__ import annotations

import zlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from kubewire.api.negotiation import Encoding
from kubewire.codec.encoding import Pieces, encode_list, grouped
from kubewire.codec.objects import CachedObject, Shape, item_bytes
from kubewire.mirror import Mirror
from kubewire.runtime.recent import remember
from kubewire.runtime.tasks import Pacer
from kubewire.watchcache.query import Page, Query
from kubewire.watchcache.views import TransformedView

_MOST_PAGES = 8
_MOST_BODIES = 4
_GZIP = 31


class ListBody:
    """An encoded reply that refers to the mirror's bytes instead of copying them, and joins a batch at a time."""

    def __init__(self, pieces: Pieces) -> None:
        self.size = sum(map(len, pieces))
        self._batches = list(grouped(pieces))
        self._deflated: list[bytes] = []
        self._deflating = _gzip(self.plain(), 1)

    def plain(self) -> Iterator[bytes]:
        return map(b"".join, self._batches)

    def stored(self) -> Iterator[bytes]:
        """Yields the body as gzip that compresses nothing, and so costs neither end more than a checksum."""
        return _gzip(self.plain(), 0)

    def deflated(self) -> Iterator[bytes]:
        """Yields the body as compressed gzip. Whichever reader is ahead compresses the next batch, for all of them."""
        for place in range(len(self._batches) + 1):
            if place == len(self._deflated):
                self._deflated.append(next(self._deflating))
            yield self._deflated[place]


def _gzip(batches: Iterator[bytes], level: int) -> Iterator[bytes]:
    compressor = zlib.compressobj(level, wbits=_GZIP)
    yield from map(compressor.compress, batches)
    last = compressor.flush()
    del compressor  # a kept body never runs this generator to its end
    yield last


@dataclass(slots=True)
class _Selected:
    """The objects that one list selects, and the replies that have been encoded from them."""

    page: Page
    bodies: dict[Hashable, tuple[list[CachedObject], ListBody]] = field(default_factory=dict)
    """By view and encoding: the entries that were shown, and the body made of them."""


class ListCache:
    """Keeps the selected objects and the encoded replies of a mirror's most recent lists."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._selected: dict[Hashable, _Selected] = {}

    def forget(self) -> None:
        """Empties the cache. It must be called whenever the mirror changes."""
        self._selected.clear()

    def _select(self, query: Query) -> _Selected:
        options = query.options
        key = (query.selection, options.exact and options.version, options.limit, options.continuation)
        selected = self._selected.get(key) or _Selected(query.page(self._mirror))
        return remember(self._selected, key, selected, _MOST_PAGES)

    async def body(self, shape: Shape, query: Query, view: TransformedView, encoding: Encoding) -> ListBody:
        selected = self._select(query)
        metadata, shown = selected.page.metadata, view.show_all(selected.page.entries)
        key = (view, view.may_hide, encoding)
        # Entries are compared by identity, so this notices a view that has changed, and is quick.
        if (made := selected.bodies.get(key)) and made[0] == shown:
            return made[1]
        if view.may_hide:
            metadata = {name: value for name, value in metadata.items() if name != "remainingItemCount"}
        body = ListBody(encode_list(shape, metadata, await _items(shape, shown, encoding), encoding))
        selected.bodies[key] = (shown, body)
        if len(selected.bodies) > _MOST_BODIES:
            del selected.bodies[next(iter(selected.bodies))]
        return body


async def _items(shape: Shape, entries: list[CachedObject], encoding: Encoding) -> list[bytes]:
    if encoding is shape.encoding:
        return [entry.raw for entry in entries]
    items, pacer = [], Pacer()
    for entry in entries:
        items.append(entry.converted or item_bytes(shape, entry, encoding))
        if pacer.due:
            await pacer.breathe()
    return items
