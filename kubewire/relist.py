"""Listing again without sending again what a mirror already holds.

The cloud's history is short, so a 410 is common, and usually little has changed. The objects'
metadata shows what has, at a small part of a list's size.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from urllib.parse import quote

import msgspec

from kubewire import limits
from kubewire.client.messages import Response
from kubewire.decoding import METADATA_ONLY, decode_list
from kubewire.entries import Entry, Shape, decode_json, key_of, make_entry, parse_version
from kubewire.errors import ApiError
from kubewire.mirror import Mirror
from kubewire.negotiation import Encoding
from kubewire.tasks import Pacer

Get = Callable[[str, str], Awaitable[Response]]
"""From a target and an Accept header to a successful reply."""

_AT_ONCE = 16
_MOST_FETCHES = 500
_FETCH_OVERHEAD = 500
_GZIP_RATIO = 4  # a whole list is gzipped, and single objects are not


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    resource_version: str
    namespace: str = ""


class _Item(msgspec.Struct):
    metadata: _Metadata


async def relist(mirror: Mirror, get: Get) -> tuple[int, list[Entry]] | None:
    """The cloud's version and its objects then; None if a whole list is the better way."""
    shape = mirror.shape
    assert shape
    with await get(shape.type.resource.path, METADATA_ONLY) as reply:
        listing = decode_list(await reply.read(limits.LIST_BODY), Encoding.JSON)
    kept, wanted, pacer = [], [], Pacer()
    for item in listing.items:
        found: _Metadata = decode_json(item, _Item).metadata
        held = mirror.get(key_of(found.namespace, found.name))
        if held and held.version == parse_version(found.resource_version):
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


async def _fetch(shape: Shape, wanted: _Metadata, version: int, get: Get) -> Entry | None:
    """As a list of one at the exact version. A plain get could be newer than the others."""
    resource = shape.type.resource
    scope = f"/namespaces/{quote(wanted.namespace, safe='')}" if wanted.namespace else ""
    name = wanted.name.replace("\\", "\\\\").replace(",", "\\,").replace("=", "\\=")
    query = (
        f"fieldSelector={quote(f'metadata.name={name}', safe='')}&resourceVersion={version}&resourceVersionMatch=Exact"
    )
    try:
        with await get(f"{resource.discovery_path}{scope}/{resource.name}?{query}", shape.encoding.value) as reply:
            items = decode_list(await reply.read(), shape.encoding).items
    except ApiError as error:
        if error.code == 429:
            raise
        return None
    entry = make_entry(shape, items[0]) if len(items) == 1 else None
    return entry if entry and entry.version == parse_version(wanted.resource_version) else None
