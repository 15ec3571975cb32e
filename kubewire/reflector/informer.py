"""An informer: lists and watches one collection, and keeps of each object only what its owner needs.

It holds decoded objects and no history. To serve watches from a copy, use a mirror and its reflector instead.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar
from urllib.parse import urlencode

import msgspec

from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.client.rest import JSON, Object, RestClient
from kubewire.codec.decoding import METADATA_ONLY, split_event
from kubewire.codec.objects import decode_json
from kubewire.errors import PEER_ERRORS, ApiError, WireError, describe, expired
from kubewire.reflector.listwatch import OVERDUE_SECONDS, run_forever, watch_frames, watch_timeout
from kubewire.reflector.metadata import METADATA_OF_ONE, ListMeta, named
from kubewire.runtime.tasks import Backoff, Pacer, do_nothing, first_of, now

T = TypeVar("T")

_PAGE = 500
_MOVE_CHECK_SECONDS = 15.0
_PAGE_LIMITS = (330.0, 64 * limits.MIB)
_WHOLE_LIST_LIMITS = (86400.0, limits.LIST_BODY)  # in seconds and bytes; a list with no pages cannot be resumed
_TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"


@dataclass(frozen=True, slots=True)
class Collection:
    """Says what an informer lists and watches: a path, selectors, and how much of each object to ask for."""

    path: str
    only_name: str = ""
    metadata_only: bool = False
    may_be_undefined: bool = False
    """Whether a 404, as for a custom resource whose CRD is not installed, counts as an empty list."""
    labels: str = ""
    """A label selector."""
    names_only: bool = False
    """Whether to read a Table, whose rows are a fraction of the metadata's size. Each object is then an empty dict."""
    page: int = _PAGE
    """How many objects to list at a time."""

    def target(self, query: dict[str, object]) -> str:
        selectors = {"labelSelector": self.labels, "includeObject": "None" if self.names_only else ""}
        query = named(self.only_name) | {name: value for name, value in selectors.items() if value} | query
        return f"{self.path}?{urlencode(query)}"

    def accept(self, metadata_only: str) -> str:
        return _TABLE if self.names_only else metadata_only if self.metadata_only else JSON


def whole_object(item: Object) -> Object:
    """A `keep` function for an informer that wants the whole object. It drops only managedFields."""
    item.get("metadata", {}).pop("managedFields", None)
    return item


class _Page(msgspec.Struct):
    metadata: ListMeta
    items: list[msgspec.Raw] | None = None
    rows: list[Object] | None = None


class Informer(Generic[T]):
    """Keeps one collection's decoded objects in `items` and calls back on changes, like a client-go informer.

    `items` never holds part of a list. It is the server's present state only while `live` is true.
    """

    frugal = False
    """If true, asks for no bookmarks and no pages. For a few objects on a thin link, listing again costs less."""

    def __init__(self, what: str, client: RestClient, where: Callable[[], Collection], keep: Callable[[Object], T]):
        """`what` names the collection in errors, and `keep` reduces each object to the value that is stored.

        `where` is called after the client's credential was loaded, which may be what names the namespace.
        """
        self.what, self._client, self._where, self._keep = what, client, where, keep
        self.items: dict[str, T] = {}
        """The stored values, by name or by `namespace/name`."""
        self.live = False
        self.lists = 0
        self.listed_at = -math.inf
        """When the last list ended, by the event loop's clock."""
        self.interruptions = 0
        """How many times `live` has gone from true to false."""
        self.problem = ""
        self.on_item: Callable[[str, T | None], None] = lambda key, value: None
        self.on_change: Callable[[], None] = lambda: None
        """Called when an item, `live` or `problem` has changed."""
        self.on_state: Callable[[], None] = lambda: None
        """Called when `live` or `problem` has changed."""
        self.handlers: list[Callable[[str, T | None, T | None], None]] = []
        """For an informer that is shared. Each is called with an item's key, its old value and its new one."""
        self._versions: dict[str, int] = {}
        self._position = 0
        self._listed = Collection("")
        self._must_list = True
        self._watch_began = math.inf

    @property
    def watch_age(self) -> float:
        """How long ago the server accepted this attempt's watch; negative if it has not. A slow list does not count."""
        return now() - self._watch_began

    async def run(self) -> None:
        await run_forever(self.follow, Backoff(0.1, 10), went_well=lambda: self.watch_age > 1)

    async def follow(self, updated: Callable[[], Awaitable[None]] = do_nothing) -> None:
        """Lists if it must, and watches once. `updated` is awaited after the list and after each group of events."""
        # After any failure it lists: a watch that resumed on a restored cluster would wait in silence.
        must_list, self._must_list, self._watch_began = self._must_list, True, math.inf
        try:
            if must_list:
                await self.load()
                await updated()
            if self._position:
                await first_of(self._watch(updated), self._fail_if_moved())
                self._must_list = False
        except PEER_ERRORS as error:
            gone = isinstance(error, ApiError) and error.code == 410
            self._set_state(False, "" if gone else self.failure(error))
            if not gone:
                raise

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
        self.lists, self.listed_at = self.lists + 1, now()
        self._set_state(True, self.problem if position else "")

    async def confirm(self) -> None:
        """Raises unless the server answers a request now. A link that has just died still looks like a quiet watch."""
        await self._page(self._where(), {"limit": 1})

    def absorb(self, written: Object) -> None:
        """Stores the reply to a write before its watch event arrives.

        The writer then does not act on the old object again.
        """
        key, version = _stamp(written)
        if version > max(self._position, self._versions.get(key, 0)):
            self._versions[key] = version
            self._put(key, self._keep(written))

    async def _list(self, where: Collection) -> tuple[int, dict[str, tuple[int, T]]]:
        found: dict[str, tuple[int, T]] = {}
        query: dict[str, object] = {} if self.frugal else {"limit": where.page}
        pacer = Pacer()
        while True:
            page = await self._page(where, query)
            for raw in page.items or ():
                item = decode_json(bytes(raw), dict)
                key, version = _stamp(item)
                found[key] = version, self._keep(item)
                await pacer.breathe()
            for name in _row_names(page.rows):
                found[name] = 0, self._keep({})
            if not page.metadata.more:
                return _number(page.metadata.resource_version), found
            query["continue"] = page.metadata.more

    async def _page(self, where: Collection, query: dict[str, object]) -> _Page:
        target, accept = where.target(query), where.accept(METADATA_ONLY)
        seconds, limit = _WHOLE_LIST_LIMITS if self.frugal else _PAGE_LIMITS
        return await self._client.call_as(_Page, "GET", target, accept=accept, seconds=seconds, limit=limit)

    def _watch_client(self) -> RestClient:
        return self._client

    async def _watch(self, updated: Callable[[], Awaitable[None]]) -> None:
        where, seconds = self._listed, watch_timeout()
        query: dict[str, object] = {"watch": "true", "resourceVersion": self._position, "timeoutSeconds": seconds}
        target = where.target(query if self.frugal else query | {"allowWatchBookmarks": "true"})
        with await self._watch_client().get(target, where.accept(METADATA_OF_ONE)) as reply:
            self._watch_began = now()
            self._set_state(True, "")
            async with self._client.within(seconds + OVERDUE_SECONDS):
                async for frames in watch_frames(reply, Encoding.JSON):
                    for frame in frames:
                        self._apply(*split_event(frame, Encoding.JSON))
                    await updated()

    async def _fail_if_moved(self) -> None:
        """Raises a 410 once `where` names another collection.

        It reloads the credential itself, because a quiet watch makes no request that would.
        """
        while self._listed == self._where():
            await asyncio.sleep(_MOVE_CHECK_SECONDS)
            await self._client.refresh()
        raise expired("the collection has moved")

    def _apply(self, event_type: str, body: bytes) -> None:
        item = decode_json(body, dict)
        key, self._position = _stamp(item)
        if self._listed.names_only:
            key, item = next(_row_names(item.get("rows")), key), {}
        if event_type == "BOOKMARK" or self._position < self._versions.get(key, 0):
            return
        if event_type == "DELETED":
            self._versions.pop(key, None)
            self._put(key, None)
        else:
            self._versions[key] = self._position
            self._put(key, self._keep(item))

    def _put(self, key: str, value: T | None) -> None:
        if value == (old := self.items.get(key)):
            return
        if value is None:
            del self.items[key]
        else:
            self.items[key] = value
        self.on_item(key, value)
        for handler in self.handlers:
            handler(key, old, value)
        self.on_change()

    def _set_state(self, live: bool, problem: str) -> None:
        if (live, problem) != (self.live, self.problem):
            self.interruptions += self.live and not live
            self.live, self.problem = live, problem
            self.on_state()
            self.on_change()


def _row_names(rows: list[Object] | None) -> Iterator[str]:
    return (str(row["cells"][0]) for row in rows or () if row.get("cells"))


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
