"""Takes a blob from a neighbour without writing it, for a node whose store has no room.

It is read twice. The first reading checks the digest, and notes the hash of each piece. The second passes on only
pieces that have those hashes.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable

from kubewire.errors import PEER_ERRORS, WireError
from yurthub.images.choice import Stage
from yurthub.images.files import PIECE, in_thread
from yurthub.images.neighbours import Neighbours

_MOST_TRIES = 8


async def _pieces(chunks: AsyncIterator[bytes], size: int) -> AsyncGenerator[bytes, None]:
    """Cuts `size` bytes into pieces of PIECE. A piece that is cut short is dropped."""
    gathered = bytearray()
    async for chunk in chunks:
        gathered += chunk
        while size and len(gathered) >= (wanted := min(PIECE, size)):
            yield bytes(gathered[:wanted])
            del gathered[:wanted]
            size -= wanted


class PassThrough:
    """One blob on its way from a neighbour to one client."""

    def __init__(self, neighbours: Neighbours, digest: str, size: int) -> None:
        self._neighbours, self._digest, self._size = neighbours, digest, size
        self._hashes: list[bytes] = []
        self._refused: set[str] = set()
        self._source = ""
        self.first_piece = b""

    async def find_source(self) -> bool:
        """Whether a neighbour has the blob, or is about to."""
        offers = await self._neighbours.offers(self._digest)
        ranked = [
            node for it in (Stage.WHOLE, Stage.FETCHING, Stage.CLAIMING) for node in offers if offers[node].stage is it
        ]
        self._source = next((each for each in ranked if each not in self._refused), "")
        return bool(self._source)

    async def check(self, on_progress: Callable[[], None]) -> bool:
        """Reads the blob until a copy matches its digest. Returns False if none does."""
        whole, tries = hashlib.sha256(), 0
        while tries < _MOST_TRIES and await self.find_source():
            tries += 1
            with contextlib.suppress(*PEER_ERRORS):
                async for piece in self._read(len(self._hashes)):
                    self.first_piece = self.first_piece if self._hashes else piece
                    await in_thread(whole.update, piece)
                    self._hashes.append((await in_thread(hashlib.sha256, piece)).digest())
                    tries = 0
                    on_progress()
            if len(self._hashes) * PIECE >= self._size:
                if f"sha256:{whole.hexdigest()}" == self._digest:
                    return True
                self._refused.add(self._source)
                await self._neighbours.report_damage(self._source, self._digest)
                whole, self._hashes = hashlib.sha256(), []
        return False

    async def checked(self, wanted: range) -> AsyncIterator[bytes]:
        """Yields those bytes, after `check`. Raises one of PEER_ERRORS."""
        number = wanted.start // PIECE
        async with contextlib.aclosing(self._read(number)) as pieces:
            async for piece in pieces:
                if (await in_thread(hashlib.sha256, piece)).digest() != self._hashes[number]:
                    break
                yield piece[max(wanted.start - number * PIECE, 0) : wanted.stop - number * PIECE]
                if (number := number + 1) * PIECE >= wanted.stop:
                    return
        raise WireError(f"{self._source} no longer has the layer that was checked")

    def _read(self, number: int) -> AsyncGenerator[bytes, None]:
        offset = number * PIECE
        return _pieces(self._neighbours.read(self._source, self._digest, offset, self._size), self._size - offset)
