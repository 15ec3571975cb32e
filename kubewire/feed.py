"""Keeping a mirror equal to a server's resource: list once, then watch and resume."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Protocol
from urllib.parse import urlencode

import structlog

from kubewire import limits
from kubewire.client.messages import Response
from kubewire.decoding import decode_event, decode_list, item_stamp
from kubewire.entries import Entry, Shape, make_entry
from kubewire.errors import ApiError, LinkError, UnknownFieldError, WireError
from kubewire.framing import Framer
from kubewire.mirror import Mirror
from kubewire.negotiation import EITHER, Encoding
from kubewire.relist import Get, relist
from kubewire.resources import PROTOBUF_TYPES, Resource, ResourceType
from kubewire.tasks import Pacer, Signal, first_of, now

log = structlog.get_logger()

_WATCH_SECONDS = (1800, 3600)
_OVERDUE_SECONDS = 60
_QUIET_SECONDS = 0.25
_SMALL_LIST = 128 * limits.KIB


@dataclass(frozen=True, slots=True)
class Position:
    """Where a source stands, just before it is read."""

    type: ResourceType
    epoch: str
    version: int


class Source(Protocol):
    distant: bool
    """Whether its bytes cross the link, and so are worth saving."""

    async def locate(self, mirror: Mirror) -> Position:
        """An epoch or a type other than the mirror's means that the mirror cannot be resumed."""

    async def release(self) -> str:
        """That of the apiserver whose objects these are."""

    async def get(self, target: str, accept: str, epoch: str) -> Response:
        """A successful reply, or an ApiError."""


class Feed:
    """One mirror's reader. It can be given a different source each time, and resumes where it was."""

    def __init__(
        self, resource: Resource, mirror: Mirror, on_state: Callable[[], None] = lambda: None, only_name: str = ""
    ) -> None:
        self.resource, self.mirror, self._on_state = resource, mirror, on_state
        self._selection = {"fieldSelector": f"metadata.name={only_name}"} if only_name else {}
        self.json_only = resource not in PROTOBUF_TYPES
        self.must_list = False
        self._must_restart = Signal()
        self.expired_by: Source | None = None  # another source may still have the history
        self._last_received_at = 0.0
        self.following: Source | None = None
        self.listing = False
        """Whether the source is sending a list."""
        self.watching = False
        """Whether the source has accepted a watch from the mirror's version."""
        self.live = False
        """Whether a watch is open and has delivered what the source had when it began."""

    def hold_as_json(self, why: str) -> None:
        """For when protobuf would lose a field. It ends the watch, and the next `follow` lists again."""
        log.warning("changing to JSON", resource=str(self.resource), why=why)
        self.json_only = self.must_list = True
        self._must_restart.notify()

    async def fill(self, source: Source, *, anew: bool = False) -> Position:
        """Lists if told to, or if the mirror cannot be resumed."""
        mirror = self.mirror
        position = await source.locate(mirror)
        resumable = mirror.shape and mirror.continues(position.epoch) and position.type == mirror.shape.type
        if resumable and not (anew or self.must_list) and source is not self.expired_by:
            return position
        release = await source.release()

        async def get(target: str, accept: str) -> Response:
            reply = await source.get(target, accept, position.epoch)
            self.begin_listing()
            return reply

        try:
            if not (resumable and source.distant and not self.must_list and await self._relist(get, position, release)):
                await self._list(get, position, release)
        except UnknownFieldError as error:
            self.hold_as_json(str(error))
            await self._list(get, position, release)
        finally:
            self.listing = False
        return position

    async def follow(self, source: Source) -> None:
        """Returns when one watch has ended, and the caller should call again.

        Raises LinkError, WireError or ApiError.
        """
        self.following = source
        position = await self.fill(source)
        try:
            await self._watch(source, position)
        except UnknownFieldError as error:
            self.hold_as_json(str(error))
        except ApiError as error:
            if error.code != 410:
                raise
            log.info("the source no longer has our version; listing again", resource=str(self.resource))
            self.expired_by = source
        finally:
            self.watching = False
            self.set_live(False)

    async def follow_stream(self, source: Source, stream: Coroutine[Any, Any, None]) -> None:
        """As `follow`, where the source's objects come by another way than list and watch."""
        self.following = source
        try:
            await first_of(self._must_restart.wait(), stream)
        except UnknownFieldError as error:
            if self.json_only:
                raise
            self.hold_as_json(str(error))
        finally:
            self.listing = False
            self.set_live(False)

    def begin_listing(self) -> None:
        self.listing = True
        self._on_state()

    def _target(self, **parameters: object) -> str:
        return f"{self.resource.path}?{urlencode(parameters | self._selection)}".removesuffix("?")

    async def _list(self, get: Get, position: Position, release: str) -> None:
        # No version and no limit: the latest state, in one gzipped body. Small pages would not be gzipped.
        accept = Encoding.JSON.value if self.json_only else EITHER
        with await get(self._target(), accept) as reply:
            listing = decode_list(await reply.read(limits.LIST_BODY), reply.encoding)
        shape = Shape(position.type, reply.encoding, listing.kind, tuple(reply.header_values("warning")), release)
        entries, pacer = [], Pacer()
        for item in listing.items:
            entries.append(make_entry(shape, item))
            await pacer.breathe()
        self.swap(shape, position, listing.version, entries)

    async def _relist(self, get: Get, position: Position, release: str) -> bool:
        """Fetches only what differs, where an unchanged version is sure to mean unchanged bytes.

        It is not after an upgrade of the apiserver, nor ever for a custom resource: either can gain defaults.
        """
        shape, held = self.mirror.shape, list(self.mirror.snapshot().entries())
        if not (shape and release and shape.release == release) or self._selection:
            return False
        if sum(len(entry.raw) for entry in held) < _SMALL_LIST or held[0].self_describing:
            return False
        found = await relist(self.mirror, get)
        if found:
            self.swap(shape, position, *found)
        return found is not None

    def swap(self, shape: Shape, position: Position, version: int, entries: list[Entry]) -> None:
        if self.mirror.continues(position.epoch) and version < self.mirror.version:
            raise WireError(f"the source is at version {version}, behind our {self.mirror.version}")
        self.mirror.replace(shape, position.epoch, version, entries)
        self.must_list, self.listing, self.expired_by = False, False, None

    async def _watch(self, source: Source, position: Position) -> None:
        # Always from a version: on etcd 3.4 the apiserver stalls a watch without one.
        mirror, shape = self.mirror, self.mirror.shape
        assert shape
        seconds = random.randint(*_WATCH_SECONDS)
        target = self._target(
            watch="true", allowWatchBookmarks="true", timeoutSeconds=seconds, resourceVersion=mirror.version
        )
        accept = Encoding.JSON.value if shape.encoding is Encoding.JSON else EITHER
        with await source.get(target, accept, position.epoch) as reply:
            if reply.encoding is not shape.encoding:
                raise UnknownFieldError("the source no longer offers protobuf")
            self._last_received_at, self.watching = now(), True
            self._on_state()
            await first_of(self._apply_events(reply, shape, position), self._time(position, seconds))

    async def _apply_events(self, reply: Response, shape: Shape, position: Position) -> None:
        framer, pacer = Framer(shape.encoding), Pacer()
        async for chunk in reply.plain_chunks():
            self._last_received_at = now()
            for frame in framer.feed(chunk):
                event_type, item = decode_event(frame, shape.encoding, shape.type)
                if event_type == "BOOKMARK":
                    self.mirror.advance(item_stamp(item, shape.encoding).version)
                else:
                    self.mirror.apply(event_type, make_entry(shape, item))
            if self.mirror.version >= position.version:
                self.set_live(True)
            await pacer.breathe()

    async def _time(self, position: Position, seconds: int) -> None:
        # Nothing marks the end of a replay, and the source's version may be that of another resource's
        # write. So a watch has caught up when it reaches that version or first falls quiet.
        while self.mirror.version < position.version and now() - self._last_received_at < _QUIET_SECONDS:
            await asyncio.sleep(_QUIET_SECONDS / 4)
        self.set_live(True)
        if not await self._must_restart.until(lambda: self.must_list, seconds + _OVERDUE_SECONDS):
            raise LinkError("the watch outlived its timeout")

    def set_live(self, live: bool) -> None:
        if live != self.live:
            self.live, self.expired_by = live, None if live else self.expired_by
            self._on_state()
