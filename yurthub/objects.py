"""A few objects that the hub reads or makes for itself, over connections that it already has."""

from __future__ import annotations

import asyncio
import enum
import random
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any, Protocol
from urllib.parse import urlencode

import msgspec

from kubewire import limits
from kubewire.client.messages import Response
from kubewire.decoding import METADATA_ONLY, split_event
from kubewire.entries import decode_json, key_of
from kubewire.errors import ApiError, LinkError, WireError
from kubewire.framing import Framer
from kubewire.negotiation import Encoding

Object = dict[str, Any]

_JSON = Encoding.JSON.value
_ANSWER_SECONDS = 60.0
_WATCH_SECONDS = (1800, 3600)
_PAUSE_SECONDS = 1.0


class Asker(Protocol):
    async def ask(self, target: str, accept: str, *, post: bytes = b"") -> Response: ...


@asynccontextmanager
async def _in_time() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            yield
    except TimeoutError:
        raise LinkError(f"no answer within {_ANSWER_SECONDS:g}s") from None


async def answer(asker: Asker, path: str, post: Object | None = None) -> bytes:
    """In JSON. Raises one of PEER_ERRORS."""
    async with _in_time():
        with await asker.ask(path, _JSON, post=msgspec.json.encode(post) if post else b"") as reply:
            return await reply.read()


async def call(asker: Asker, path: str, post: Object | None = None) -> Object:
    """Raises one of PEER_ERRORS."""
    found: Object = decode_json(await answer(asker, path, post), dict)
    return found


async def find(asker: Asker, path: str) -> Object | None:
    """None for what is not there, or is not for this caller to read."""
    try:
        return await call(asker, path)
    except ApiError as error:
        if error.code not in (403, 404):
            raise
        return None


class Detail(enum.Enum):
    """By the Accept header of a list."""

    WHOLE = Encoding.JSON.value
    METADATA = METADATA_ONLY
    NAMES = "application/json;as=Table;g=meta.k8s.io;v=v1"
    """A row is a fraction of a Node's metadata, which is sent again whenever its status is reported."""


class Selection:
    """Unlike a mirror it has no history and asks for no bookmarks: its list costs the link less than they would."""

    def __init__(self, path: str, selectors: dict[str, str], detail: Detail = Detail.WHOLE) -> None:
        self.path, self._accept = path, detail.value
        self._parameters = selectors | ({"includeObject": "None"} if detail is Detail.NAMES else {})
        self.objects: dict[str, Object] | None = None
        """None until it has been listed."""
        self.version = ""
        """Empty while it has to be listed before it can be watched."""

    @property
    def only(self) -> Object | None:
        """For a selection by name."""
        return next(iter((self.objects or {}).values()), None)

    async def list(self, asker: Asker) -> None:
        """Raises one of PEER_ERRORS."""
        with await asker.ask(self._target(), self._accept) as reply:
            listing = decode_json(await reply.read(limits.LIST_BODY), Object)
        self.objects = _named(listing) or dict(map(_keyed, listing.get("items") or ()))
        self.version = _version(listing)

    async def changes(self, asker: Asker) -> AsyncGenerator[None]:
        """One watch, which yields after each event. Raises one of PEER_ERRORS."""
        assert self.objects is not None
        seconds, framer = random.randint(*_WATCH_SECONDS), Framer(Encoding.JSON)
        target = self._target(watch="true", resourceVersion=self.version, timeoutSeconds=seconds)
        with await asker.ask(target, self._accept.replace("MetadataList", "Metadata")) as reply:
            async for chunk in reply.plain_chunks():
                for frame in framer.feed(chunk):
                    try:
                        event_type, body = split_event(frame, Encoding.JSON)
                    except ApiError:  # as a rule, that the version is too old
                        self.version = ""
                        return
                    whole = decode_json(body, Object)
                    self.version = _version(whole)
                    for key, found in (_named(whole) or dict([_keyed(whole)])).items():
                        if event_type == "DELETED":
                            self.objects.pop(key, None)
                        elif event_type != "BOOKMARK":
                            self.objects[key] = found
                    yield
                await asyncio.sleep(0)

    def _target(self, **more: object) -> str:
        return f"{self.path}?{urlencode(self._parameters | more)}"


async def states(asker: Asker, collection: str, name: str) -> AsyncGenerator[Object | None]:
    """The object now and after each change; None while there is none. Raises one of PEER_ERRORS."""
    selection = Selection(collection, {"fieldSelector": f"metadata.name={name}"})
    while True:
        async with _in_time():
            await selection.list(asker)
        yield selection.only
        async with aclosing(selection.changes(asker)) as changes:
            async for _ in changes:
                yield selection.only
        await asyncio.sleep(_PAUSE_SECONDS)


def _named(table: Object) -> dict[str, Object]:
    """Empty unless it is a Table."""
    return {str(row["cells"][0]): {} for row in table.get("rows") or () if row.get("cells")}


def _keyed(found: Object) -> tuple[str, Object]:
    metadata = found.get("metadata") if isinstance(found, dict) else None
    if not isinstance(metadata, dict):
        raise WireError("an object has no metadata")
    metadata.pop("managedFields", None)
    return key_of(metadata.get("namespace", ""), metadata.get("name", "")), found


def _version(found: Object) -> str:
    return str(_keyed(found)[1]["metadata"].get("resourceVersion", ""))
