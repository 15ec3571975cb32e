"""Chooses which request headers go into HTTP/2's table, from which a later request names one in a byte."""

from __future__ import annotations

import hpack
from hpack.table import table_entry_size

from kubewire import limits

_LONGEST_HUFFMAN = 4 * limits.KIB
_UNGUESSABLE = 100
_AUTHORIZATION = b"authorization"


class HeaderEncoder(hpack.Encoder):
    """Keeps pods' tokens in the table. Each is over a kilobyte, and the apiserver's table holds only 4 KiB.

    h2 keeps every credential out of the table, because a peer that sees the requests' sizes could test guesses at one.
    It would have to guess the whole value (RFC 7541, 7.1.3), so a long token is safe. client-go stores it too.
    """

    _has_tokens = False

    def add(self, to_add: tuple[bytes, bytes], sensitive: bool, huffman: bool = False) -> bytes:
        name, value = to_add
        size = table_entry_size(name, value)
        if name == _AUTHORIZATION:
            is_token = value.startswith(b"Bearer ") and len(value) >= _UNGUESSABLE
            unstored = not is_token or size > self.header_table_size
            self._has_tokens |= not unstored
        elif name == b":path":  # client-go's watches have a random timeout, so their paths never come again
            unstored = self._has_tokens or b"allowWatchBookmarks=" in value
        else:
            unstored = sensitive or (self._has_tokens and self._would_evict_token(size))
        # hpack's Huffman coding takes quadratic time: a URL of 60 KB would stop the event loop for a second.
        return super().add(to_add, unstored, huffman and size <= _LONGEST_HUFFMAN)

    def _would_evict_token(self, size: int) -> bool:
        """The oldest entries are evicted, so a token goes once it no longer fits with all that is newer."""
        for name, value in self.header_table.dynamic_entries:
            size += table_entry_size(name, value)
            if name == _AUTHORIZATION and size > self.header_table_size:
                return True
        return False
