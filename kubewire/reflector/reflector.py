"""Keeping a mirror equal to a server's resource: list once, then watch and resume."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Protocol
from urllib.parse import urlencode

from kubewire import limits
from kubewire.api.negotiation import EITHER, Encoding
from kubewire.api.resources import PROTOBUF_TYPES, Resource, ResourceType
from kubewire.client.messages import Response
from kubewire.codec.decoding import decode_event, decode_list, item_stamp
from kubewire.codec.objects import CachedObject, Shape, parse_object
from kubewire.errors import ApiError, LinkError, UnknownFieldError, WireError, expired
from kubewire.mirror import Mirror
from kubewire.reflector.consistency import BOOKMARK_WATCH_SECONDS
from kubewire.reflector.listwatch import OVERDUE_SECONDS, watch_frames, watch_timeout
from kubewire.reflector.relist import Get, relist
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Pacer, Signal, first_of, now

_RENEWAL_SECONDS = 5.0
_SMALL_LIST = 128 * limits.KIB
_Listed = tuple[Shape, int, list[CachedObject]]


@dataclass(frozen=True, slots=True)
class SourcePosition:
    """A source's resource type, epoch and present version, as found just before a list or watch."""

    type: ResourceType
    epoch: str
    version: int
    is_cloud: bool = False
    """Whether this is the apiserver's position. The reflector then names a new epoch itself after a restore.

    A coordinator's epochs are named by the pool's leader.
    """


class Source(Protocol):
    """A server that a reflector can list and watch, such as the apiserver or a coordinator.

    It is client-go's `ListerWatcher`, with checks that the server's history is the one that the mirror has followed.
    """

    crosses_link: bool
    """Whether the source's replies cross the link, so that extra requests to save bytes are worthwhile."""

    async def locate(self, mirror: Mirror) -> SourcePosition:
        """Returns the source's position. If its epoch or type is not the mirror's, the mirror cannot be resumed."""

    async def can_resume(self, mirror: Mirror, selection: dict[str, str]) -> bool:
        """False if the source's history, although of the mirror's epoch, may not be the one that led to the mirror."""

    async def begin_list(self) -> str:
        """Called before a list. Returns the release of the apiserver whose objects these are."""

    async def accept_list(self, entries: list[CachedObject], mirror: Mirror) -> None:
        """Called before the mirror takes a list. Raises to refuse it."""

    async def get(self, target: str, accept: str, epoch: str, fingerprint: bytes = b"") -> Response:
        """Sends a list or watch and returns the successful reply, or raises an ApiError.

        Unless the source is `crosses_link`, a watch comes with the fingerprint of the state that it continues.
        """


class Reflector:
    """Fills one mirror by list and watch, like client-go's `Reflector`.

    Each call of `follow` can be given a different source, and resumes from the mirror's version if it can.
    """

    def __init__(
        self, resource: Resource, mirror: Mirror, on_state: Callable[[], None] = lambda: None, only_name: str = ""
    ) -> None:
        self.resource, self.mirror, self._on_state = resource, mirror, on_state
        self._selection = {"fieldSelector": f"metadata.name={only_name}"} if only_name else {}
        self.json_only = resource not in PROTOBUF_TYPES
        self.must_list = False
        self._must_restart = Signal()
        self.expired_by: Source | None = None  # another source may still have the history
        self._renewal: tuple[Source, float] | None = None
        """Set when a live watch ran to its timeout: its source, and until when a new watch may skip the checks."""
        self.listed_from_cloud_at = float("-inf")
        """When the last list from the cloud was asked for. The mirror has every write that had finished by then."""
        self.on_fork: Callable[[], None] = lambda: None
        """Called when a list from the cloud shows that the cluster was restored."""
        self.following: Source | None = None
        self.listing = False
        """Whether the source is sending a list."""
        self.watching = False
        """Whether the source has accepted a watch from the mirror's version."""
        self.live = False
        """Whether a watch is open and has delivered what the source had when it began."""

    def hold_as_json(self, why: str) -> None:
        """Switches to JSON because protobuf would lose a field. It ends the watch, and the next `follow` lists."""
        log.warning("changing to JSON", resource=str(self.resource), why=why)
        self.json_only = True
        self.list_again()

    def list_again(self) -> None:
        """Ends the watch, and has the next `follow` list everything."""
        self.must_list = True
        self._must_restart.notify()

    async def fill(self, source: Source) -> None:
        """Lists from the source, even if the mirror could be resumed."""
        await self._fill(source, await source.locate(self.mirror))

    def _continues(self, position: SourcePosition) -> bool:
        shape = self.mirror.shape
        return bool(
            shape and self.mirror.continues(position.epoch) and position.type == shape.type and not self.must_list
        )

    async def _fill(self, source: Source, position: SourcePosition) -> None:
        release, began = await source.begin_list(), now()

        async def get(target: str, accept: str) -> Response:
            reply = await source.get(target, accept, position.epoch)
            self.begin_listing()
            return reply

        try:
            try:
                found = await self._relist(get, release) if source.crosses_link and self._continues(position) else None
                shape, version, entries = found or await self._list(get, position, release)
            except UnknownFieldError as error:
                self.hold_as_json(str(error))
                shape, version, entries = await self._list(get, position, release)
            await source.accept_list(entries, self.mirror)
            self.swap(shape, position, version, entries)
            self.listed_from_cloud_at = began if position.is_cloud else float("-inf")
        finally:
            self.listing = False

    async def follow(self, source: Source) -> None:
        """Lists if the mirror cannot be resumed, and then watches.

        It returns when the watch has ended, and the caller should call again. Raises LinkError, WireError or ApiError.
        """
        mirror, renewal, self._renewal, self.following = self.mirror, self._renewal, None, source
        try:
            if renewal and renewal[0] is source and now() < renewal[1] and not (self.must_list or mirror.epoch_over):
                await self._watch(source, mirror.version)
                return
            position = await source.locate(mirror)
            if not self._continues(position) or source is self.expired_by:
                await self._fill(source, position)
            elif not await source.can_resume(mirror, self._selection):
                raise expired("the source cannot show that it continues the mirror")
            await self._watch(source, position.version)
        except UnknownFieldError as error:
            if self.json_only:
                raise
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
        """As `follow`, but `stream` updates the mirror in place of a list and watch, as the delta stream does."""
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

    async def _list(self, get: Get, position: SourcePosition, release: str) -> _Listed:
        # No version and no limit: the latest state, in one gzipped body. Small pages would not be gzipped.
        accept = Encoding.JSON.value if self.json_only else EITHER
        with await get(self._target(), accept) as reply:
            listing = decode_list(await reply.read(limits.LIST_BODY), reply.encoding)
        shape = Shape(position.type, reply.encoding, listing.kind, tuple(reply.header_values("warning")), release)
        entries, pacer = [], Pacer()
        for item in listing.items:
            entries.append(parse_object(shape, item))
            await pacer.breathe()
        return shape, listing.version, entries

    async def _relist(self, get: Get, release: str) -> _Listed | None:
        """Fetches only the objects whose version differs. Returns None if a full list is needed or is cheaper.

        An unchanged version must mean unchanged bytes. That is not so after an upgrade of the apiserver, nor ever for a
        custom resource: in both cases an object can gain defaults.
        """
        shape, held = self.mirror.shape, list(self.mirror.snapshot().entries())
        if not (shape and release and shape.release == release) or self._selection:
            return None
        if sum(len(entry.raw) for entry in held) < _SMALL_LIST or held[0].self_describing:
            return None
        found = await relist(self.mirror, get)
        return found and (shape, *found)

    def swap(self, shape: Shape, position: SourcePosition, version: int, entries: list[CachedObject]) -> None:
        """Replaces the mirror's contents with a list. Raises WireError if the list is older, within the same epoch."""
        mirror, epoch = self.mirror, position.epoch
        if mirror.shape and mirror.shape.type.narrowing != shape.type.narrowing and version < mirror.version:
            mirror.end_epoch()  # the mirror can be ahead by a bookmark, and cannot go on under its old narrowing
        if mirror.continues(epoch):
            if version < mirror.version:
                raise WireError(f"the source is at version {version}, behind our {mirror.version}")
            if mirror.is_contradicted_by((each.key, each.version) for each in entries):
                if position.is_cloud:
                    self.on_fork()
                mirror.end_epoch()
        if position.is_cloud and epoch == mirror.epoch:
            epoch = mirror.epoch_for_list()
        mirror.replace(shape, epoch, version, entries)
        self.must_list, self.listing, self.expired_by = False, False, None

    async def _watch(self, source: Source, live_at: int) -> None:
        """Watches from the mirror's version, and marks the mirror live once it has caught up with `live_at`.

        Nothing marks the end of a watch's replay, and `live_at` may be the version of another resource's write, which
        no event here will have. So until the mirror is live, watches are short: the server then sends a bookmark, which
        follows the replay. A server without bookmarks just ends the watch, and had nothing to replay if it sent
        nothing.
        """
        mirror = self.mirror
        while not self.live and mirror.version < live_at:
            before = mirror.version
            if not await self._watch_for(BOOKMARK_WATCH_SECONDS, source, live_at):
                return
            if mirror.version == before:
                live_at = before
        if await self._watch_for(watch_timeout(), source, min(live_at, mirror.version)):
            self._renewal = source, now() + _RENEWAL_SECONDS

    async def _watch_for(self, seconds: int, source: Source, live_at: int) -> bool:
        """Runs one watch request. Returns True if the server ended it at its timeout, and not earlier."""
        # Always from a version: on etcd 3.4 the apiserver stalls a watch without one.
        mirror, shape, began = self.mirror, self.mirror.shape, now()
        assert shape
        target = self._target(
            watch="true", allowWatchBookmarks="true", timeoutSeconds=seconds, resourceVersion=mirror.version
        )
        accept = Encoding.JSON.value if shape.encoding is Encoding.JSON else EITHER
        fingerprint = b"" if source.crosses_link else mirror.fingerprint(mirror.version)
        with await source.get(target, accept, mirror.epoch, fingerprint) as reply:
            if reply.encoding is not shape.encoding:
                raise UnknownFieldError("the source no longer offers protobuf")
            self.watching = True
            self._on_state()
            await first_of(self._apply_events(reply, shape, live_at), self._until_restart(seconds))
        # A process that was paused for longer may have slept through a restore.
        return not self.must_list and seconds - 0.1 <= now() - began < seconds + OVERDUE_SECONDS

    async def _apply_events(self, reply: Response, shape: Shape, live_at: int) -> None:
        mirror = self.mirror
        self.set_live(self.live or mirror.version >= live_at)
        async for frames in watch_frames(reply, shape.encoding):
            for frame in frames:
                event_type, item = decode_event(frame, shape.encoding, shape.type)
                if event_type == "BOOKMARK":
                    mirror.advance(item_stamp(item, shape.encoding).version)
                else:
                    mirror.apply(event_type, parse_object(shape, item))
            self.set_live(self.live or mirror.version >= live_at)

    async def _until_restart(self, seconds: int) -> None:
        """Returns when a new list is asked for. Raises LinkError if the watch outlives its timeout.

        On a slow link a short watch can be late by far more than its length, so that one fails only if it is silent.
        """
        mirror = self.mirror
        while True:
            seen = mirror.version
            if await self._must_restart.until(lambda: self.must_list, seconds + OVERDUE_SECONDS):
                return
            if mirror.version == seen or seconds > BOOKMARK_WATCH_SECONDS:
                raise LinkError("the watch outlived its timeout")

    def set_live(self, live: bool) -> None:
        if live != self.live:
            self.live, self.expired_by = live, None if live else self.expired_by
            self._on_state()
