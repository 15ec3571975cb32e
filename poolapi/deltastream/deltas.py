"""Compressing an object against another, and the digests that show whether both ends hold the same."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator

import zstandard

from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.codec.framing import Framer
from kubewire.errors import WireError

DIGEST_SIZE = 8
LARGEST_UNPACKED = limits.WATCH_EVENT + limits.MIB
_LEVEL = 6
_PART = 256 * limits.KIB


class MismatchError(WireError):
    """An object could not be rebuilt from the one that is held."""


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:DIGEST_SIZE]


def state_digest(digests: Iterable[bytes]) -> bytes:
    return digest(b"".join(sorted(digests)))


def split_digests(joined: bytes) -> list[bytes]:
    if len(joined) % DIGEST_SIZE:
        raise WireError(f"digests are {DIGEST_SIZE} bytes each")
    return [joined[start : start + DIGEST_SIZE] for start in range(0, len(joined), DIGEST_SIZE)]


def _dictionary(base: bytes) -> zstandard.ZstdCompressionDict | None:
    return zstandard.ZstdCompressionDict(base, zstandard.DICT_TYPE_RAWCONTENT) if base else None


def pack(data: bytes, base: bytes = b"") -> bytes:
    # With the level's default window and tables, zstd would find no matches in most of a large base.
    reach = min(max((len(base) + len(data)).bit_length(), 10), 25)
    tables = {"window_log": reach, "hash_log": min(reach, 22), "chain_log": min(reach, 22)} if base else {}
    parameters = zstandard.ZstdCompressionParameters.from_level(
        _LEVEL, source_size=len(data), dict_size=len(base), write_content_size=True, **tables
    )
    packed = zstandard.ZstdCompressor(dict_data=_dictionary(base), compression_params=parameters).compress(data)
    return bytes(memoryview(packed))  # a copy: the library's result keeps its worst-case allocation


def unpack(packed: bytes, base: bytes = b"", largest: int = LARGEST_UNPACKED) -> bytes:
    """Decompresses data that was packed against `base`. Raises WireError."""
    try:
        # The library allocates whatever size a frame claims.
        if not 0 <= zstandard.frame_content_size(packed) <= largest:
            raise WireError(f"compressed data must state its size, of at most {largest} bytes")
        return zstandard.ZstdDecompressor(_dictionary(base)).decompress(packed, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise (MismatchError if base else WireError)(f"bad compressed data: {error}") from None


def rebuild(packed: bytes, base: bytes, expected: bytes) -> bytes:
    """Unpacks an object and checks its digest. Raises MismatchError if the base may be at fault, and else WireError."""
    raw = unpack(packed, base)
    if digest(raw) != expected:
        raise (MismatchError if base else WireError)("an object does not have the digest that was sent with it")
    return raw


def parts(objects: Iterable[bytes]) -> Iterator[bytes]:
    """Joins objects into parts, each small enough that another resource's changes do not wait long behind it."""
    part = bytearray()
    for raw in objects:
        part += len(raw).to_bytes(4) + raw
        if len(part) >= _PART:
            yield bytes(part)
            part.clear()
    if part:
        yield bytes(part)


def joined(objects: Iterable[bytes]) -> bytes:
    """Joins objects into one part, however large."""
    return b"".join(piece for raw in objects for piece in (len(raw).to_bytes(4), raw))


def split_part(part: bytes) -> Iterator[bytes]:
    framer = Framer(Encoding.PROTOBUF)
    for start in range(0, len(part), _PART):  # a part of millions of empty objects then fails at the first
        yield from framer.feed(part[start : start + _PART])
    if framer.mid_frame or not part:
        raise WireError("a part of a list does not end with an object")
