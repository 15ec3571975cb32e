"""A controller's view of one collection: list, then watch, keeping only what the controller needs of each object."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from kubewire.apiclient import JSON, ApiClient, Object
from kubewire.decoding import decode_status
from kubewire.entries import decode_json
from kubewire.errors import PEER_ERRORS, ApiError, WireError, describe, expired
from kubewire.framing import Framer
from kubewire.negotiation import Encoding
from kubewire.tasks import Backoff, Pacer, first_of, now

T = TypeVar("T")

_PAGE = 500
_WATCH_SECONDS = (1800, 3600)
_OVERDUE_SECONDS = 60
_SHORTEST_WATCH_SECONDS = 1.0
_MOVE_CHECK_SECONDS = 15.0
_METADATA = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1"


@dataclass(frozen=True, slots=True)
class Collection:
    path: str
    only_name: str = ""
    metadata_only: bool = False
    may_be_undefined: bool = False
    """Whether a custom resource that has no definition counts as empty."""
    labels: str = ""
    """A label selector."""


class _ListMeta(msgspec.Struct):
    version: str = msgspec.field(name="resourceVersion")
    more: str = msgspec.field(name="continue", default="")


class _Page(msgspec.Struct):
    metadata: _ListMeta
    items: list[msgspec.Raw] | None = None


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class Informer(Generic[T]):
    """`items` never holds part of a list. They are the server's present state only while `live` is true."""

    def __init__(self, what: str, client: ApiClient, where: Callable[[], Collection], keep: Callable[[Object], T]):
        """`where` is asked after the client's credential was loaded, which may be what names the namespace."""
        self.what, self._client, self._where, self._keep = what, client, where, keep
        self.items: dict[str, T] = {}
        """By name, or by `namespace/name`."""
        self.live = False
        self.lists = 0
        self.interruptions = 0
        """How often it has stopped being live."""
        self.problem = ""
        self.on_item: Callable[[str, T | None], None] = lambda key, value: None
        self.on_change: Callable[[], None] = lambda: None
        """Called when an item, `live` or `problem` has changed."""
        self._versions: dict[str, int] = {}
        self._position = 0
        self._listed = Collection("")

    async def run(self) -> None:
        backoff = Backoff(0.1, 10)
        while True:
            try:
                # A list after each failure: a watch that resumed on a restored cluster would wait in silence.
                await self.load()
                while self._position:
                    began = now()
                    try:
                        await first_of(self._watch(), self._fail_if_moved())
                    finally:
                        if now() - began > _SHORTEST_WATCH_SECONDS:
                            backoff.reset()
                    await asyncio.sleep(backoff.delay())
            except PEER_ERRORS as error:
                refusal = error if isinstance(error, ApiError) else ApiError(0, "", "")
                self._set_state(False, "" if refusal.code == 410 else self.failure(error))
                await asyncio.sleep(min(refusal.retry_after, 60))
            await asyncio.sleep(backoff.delay())

    def failure(self, error: Exception) -> str:
        undefined = isinstance(error, ApiError) and error.code == 404
        return (
            f"cannot read {self.what}: {'their CustomResourceDefinition is missing' if undefined else describe(error)}"
        )

    async def load(self) -> None:
        """Lists once."""
        await self._client.refresh()
        where = self._where()
        try:
            position, found = await self._list(where)
        except ApiError as error:
            if error.code != 404 or not where.may_be_undefined:
                raise
            position, found = 0, {}
        self._position, self._listed = position, where
        self._versions = {key: version for key, (version, _) in found.items()}
        for key in self.items.keys() - found.keys():
            self._put(key, None)
        for key, (_, value) in found.items():
            self._put(key, value)
        self.lists += 1
        self._set_state(True, self.problem if position else "")

    async def confirm(self) -> None:
        """Raises unless the server answers now. A link that has just died still looks like a quiet watch."""
        await self._page(self._where(), {"limit": 1})

    def absorb(self, written: Object) -> None:
        """Takes the reply to a write, so that the writer does not act again on what it has just replaced."""
        key, version = _stamp(written)
        if version > max(self._position, self._versions.get(key, 0)):
            self._versions[key] = version
            self._put(key, self._keep(written))

    async def _list(self, where: Collection) -> tuple[int, dict[str, tuple[int, T]]]:
        found: dict[str, tuple[int, T]] = {}
        query: dict[str, object] = {"limit": _PAGE}
        pacer = Pacer()
        while True:
            page = await self._page(where, query)
            for raw in page.items or ():
                item = decode_json(bytes(raw), dict)
                key, version = _stamp(item)
                found[key] = version, self._keep(item)
                await pacer.breathe()
            if not page.metadata.more:
                return _number(page.metadata.version), found
            query["continue"] = page.metadata.more

    async def _page(self, where: Collection, query: dict[str, object]) -> _Page:
        accept = _METADATA.format("List") if where.metadata_only else JSON
        reply = await self._client.open("GET", where.path, query=query | _selection(where), accept=accept)
        page: _Page = decode_json(await self._client.read(reply), _Page)
        return page

    async def _watch(self) -> None:
        where, seconds = self._listed, random.randint(*_WATCH_SECONDS)
        query = {"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": self._position}
        query |= {"timeoutSeconds": seconds} | _selection(where)
        accept = _METADATA.format("") if where.metadata_only else JSON
        framer, pacer = Framer(Encoding.JSON), Pacer()
        with await self._client.open("GET", where.path, query=query, accept=accept) as reply:
            self._set_state(True, "")
            async with self._client.within(seconds + _OVERDUE_SECONDS):
                async for chunk in reply.plain_chunks():
                    for frame in framer.feed(chunk):
                        self._apply(decode_json(frame, _Event))
                    await pacer.breathe()

    async def _fail_if_moved(self) -> None:
        """A quiet watch makes no request that would load a new credential."""
        while self._listed == self._where():
            await asyncio.sleep(_MOVE_CHECK_SECONDS)
            await self._client.refresh()
        raise expired("the collection has moved")

    def _apply(self, event: _Event) -> None:
        if event.type == "ERROR":
            raise decode_status(bytes(event.object), Encoding.JSON)
        item = decode_json(bytes(event.object), dict)
        key, self._position = _stamp(item)
        if event.type == "BOOKMARK" or self._position < self._versions.get(key, 0):
            return
        if event.type == "DELETED":
            self._versions.pop(key, None)
            self._put(key, None)
        else:
            self._versions[key] = self._position
            self._put(key, self._keep(item))

    def _put(self, key: str, value: T | None) -> None:
        if value == self.items.get(key):
            return
        if value is None:
            del self.items[key]
        else:
            self.items[key] = value
        self.on_item(key, value)
        self.on_change()

    def _set_state(self, live: bool, problem: str) -> None:
        if (live, problem) != (self.live, self.problem):
            self.interruptions += self.live and not live
            self.live, self.problem = live, problem
            self.on_change()


def _selection(where: Collection) -> dict[str, object]:
    selectors = {"fieldSelector": where.only_name and f"metadata.name={where.only_name}", "labelSelector": where.labels}
    return {name: value for name, value in selectors.items() if value}


def _stamp(item: Object) -> tuple[str, int]:
    metadata = item.get("metadata")
    if not isinstance(metadata, dict):
        raise WireError("an object has no metadata")
    name, namespace = metadata.get("name", ""), metadata.get("namespace")
    return f"{namespace}/{name}" if namespace else name, _number(metadata.get("resourceVersion"))


def _number(version: object) -> int:
    if not (isinstance(version, str) and version.isascii() and version.isdigit() and len(version) <= 20):
        raise WireError("a resourceVersion is not a number")
    return int(version)
