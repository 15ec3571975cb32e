"""Lists again after a 410, without downloading the objects that a mirror already holds.

The cloud's history is short, so a 410 is common, and usually little has changed. The objects'
metadata shows what has, at a small part of a list's size.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from urllib.parse import urlencode

from kubewire import limits
from kubewire.client.messages import Response
from kubewire.codec.decoding import METADATA_ONLY, decode_list
from kubewire.codec.objects import CachedObject, Shape, parse_object
from kubewire.errors import ApiError
from kubewire.mirror import Mirror
from kubewire.reflector.metadata import ObjectMeta, collection_path, named, parse_metadata_list
from kubewire.runtime.tasks import Pacer

Get = Callable[[str, str], Awaitable[Response]]
"""Sends a GET, given its target and Accept header, and returns the successful reply."""

_AT_ONCE = 16
_MOST_FETCHES = 500
_FETCH_OVERHEAD = 500
_GZIP_RATIO = 4  # a whole list is gzipped, and single objects are not


async def relist(mirror: Mirror, get: Get) -> tuple[int, list[CachedObject]] | None:
    """Returns the cloud's version and all objects at that version, or None if a full list is the better way."""
    shape = mirror.shape
    assert shape
    with await get(shape.type.resource.path, METADATA_ONLY) as reply:
        listing = parse_metadata_list(await reply.read(limits.LIST_BODY))
    if mirror.is_contradicted_by((each.key, each.version) for each in listing.items):
        return None  # in another history, an equal version does not mean an equal object
    kept, wanted, pacer = [], [], Pacer()
    for found in listing.items:
        held = mirror.get(found.key)
        if held and held.version == found.version:
            kept.append(held)
        else:
            wanted.append((found, held))
        await pacer.breathe()

    kept_size = sum(len(entry.raw) for entry in kept)
    typical = kept_size // max(len(kept), 1)
    wanted_size = sum(len(held.raw) if held else typical for _, held in wanted)
    if (
        len(wanted) > _MOST_FETCHES
        or wanted_size + len(wanted) * _FETCH_OVERHEAD > (kept_size + wanted_size) / _GZIP_RATIO
    ):
        return None
    for start in range(0, len(wanted), _AT_ONCE):
        fetches = (_fetch(shape, found, listing.version, get) for found, _ in wanted[start : start + _AT_ONCE])
        for fetched in await asyncio.gather(*fetches, return_exceptions=True):
            if isinstance(fetched, BaseException):
                raise fetched
            if fetched is None:
                return None
            kept.append(fetched)
    return listing.version, kept


async def _fetch(shape: Shape, wanted: ObjectMeta, version: int, get: Get) -> CachedObject | None:
    """Fetches one object as a list of one at the exact version. A plain get could be newer than the other objects."""
    query = urlencode(named(wanted.name) | {"resourceVersion": version, "resourceVersionMatch": "Exact"})
    try:
        with await get(
            f"{collection_path(shape.type.resource, wanted.namespace)}?{query}", shape.encoding.value
        ) as reply:
            items = decode_list(await reply.read(), shape.encoding).items
    except ApiError as error:
        if error.code == 429:
            raise
        return None
    entry = parse_object(shape, items[0]) if len(items) == 1 else None
    return entry if entry and entry.version == wanted.version else None
