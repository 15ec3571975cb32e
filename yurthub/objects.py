"""Single objects that the hub reads or makes for itself, over connections that it already has."""

from __future__ import annotations

import asyncio
import random
from collections.abc import AsyncGenerator
from typing import Any, Protocol

import msgspec

from kubewire.client.messages import Response
from kubewire.entries import decode_json
from kubewire.errors import ApiError, LinkError
from kubewire.framing import Framer
from kubewire.negotiation import Encoding

Object = dict[str, Any]

_JSON = Encoding.JSON.value
_ANSWER_SECONDS = 60.0
_WATCH_SECONDS = (1800, 3600)
_PAUSE_SECONDS = 1.0


class Asker(Protocol):
    async def ask(self, target: str, accept: str, *, post: bytes = b"") -> Response: ...


async def call(asker: Asker, path: str, post: Object | None = None) -> Object:
    """Raises one of PEER_ERRORS."""
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            with await asker.ask(path, _JSON, post=msgspec.json.encode(post) if post else b"") as reply:
                found: Object = decode_json(await reply.read(), dict)
                return found
    except TimeoutError:
        raise LinkError(f"no answer within {_ANSWER_SECONDS:g}s") from None


async def find(asker: Asker, path: str) -> Object | None:
    """None for what is not there, or is not for this caller to read."""
    try:
        return await call(asker, path)
    except ApiError as error:
        if error.code not in (403, 404):
            raise
        return None


async def states(asker: Asker, collection: str, name: str) -> AsyncGenerator[Object | None]:
    """The object now and after each change; None while there is none. Raises one of PEER_ERRORS."""
    selected = f"{collection}?fieldSelector=metadata.name%3D{name}"
    while True:
        listed = await call(asker, selected)
        yield next(iter(listed.get("items") or ()), None)
        version, seconds = listed.get("metadata", {}).get("resourceVersion", ""), random.randint(*_WATCH_SECONDS)
        framer = Framer(Encoding.JSON)
        with await asker.ask(f"{selected}&watch=1&resourceVersion={version}&timeoutSeconds={seconds}", _JSON) as reply:
            async for chunk in reply.plain_chunks():
                for event in (decode_json(frame, dict) for frame in framer.feed(chunk)):
                    if event.get("type") in ("ADDED", "MODIFIED", "DELETED"):
                        yield None if event["type"] == "DELETED" else event.get("object")
        await asyncio.sleep(_PAUSE_SECONDS)
