"""The gateway's mirrors: one list and watch for each resource, however many hubs read it."""

from __future__ import annotations

import asyncio
import contextlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, Protocol, TypeVar, cast
from weakref import WeakKeyDictionary

from kubewire.api.negotiation import Encoding
from kubewire.api.resources import PROTOBUF_TYPES, Resource
from kubewire.client.apiclient import ApiClient
from kubewire.codec.objects import CachedObject
from kubewire.errors import PEER_ERRORS, ApiError, WireError, describe, too_many_requests, unavailable
from kubewire.mirror import Event, Mirror
from kubewire.reflector.apiserver_source import REFUSALS, ApiserverSource
from kubewire.reflector.listwatch import run_forever
from kubewire.reflector.reflector import Reflector
from kubewire.runtime.logs import FailureLog, log
from kubewire.runtime.recent import remember
from kubewire.runtime.tasks import Backoff, Signal, SingleFlight, TaskOwner, first_of, now
from poolapi.deltastream import deltas

MOST_MIRRORS = 256
STALE_SECONDS = 3.0
"""How long a mirror may stop being live before hubs are sent to the apiserver. Renewing a watch takes less."""
_START_SECONDS = 15.0
_LONGEST_PAUSE = 30
_PARTS = 128


class Delta(NamedTuple):
    """An object, compressed against the object whose key is `base`, or against none if that is empty."""

    base: str
    digest: bytes
    packed: bytes


class Helper(Protocol):
    """Does once, for all senders of one kind, the work that each event of a mirror needs."""

    def __init__(self, upstream: Upstream) -> None: ...

    def mirror_changed(self) -> None:
        """Called after each change of the mirror or of its reflector's state, before any sender runs."""


H = TypeVar("H", bound=Helper)


def _pack(part: list[CachedObject]) -> bytes:
    return deltas.pack(b"".join(deltas.parts(each.raw for each in part)))


class Upstream:
    """One resource's mirror and reflector, with the digests and deltas that all of its readers share."""

    def __init__(self, client: ApiClient, resource: Resource, json_only: bool, history: int) -> None:
        self.changed = Signal(on_notify=self._tell_helpers)
        self._helpers: dict[type[Helper], Helper] = {}
        self.mirror, self.history = Mirror(self.changed.notify, history), history
        self.reflector = Reflector(resource, self.mirror, self._feed_changed)
        self.reflector.json_only = json_only
        self._source = ApiserverSource(client, resource)
        self._source.crosses_link = False
        self.problem = ""
        self.readers = 0
        self.used_at = now()
        self.give_up_at = now() + _START_SECONDS
        """When readers stop waiting for a reflector that is not live."""
        self._was_live, self._refusals = False, 0
        self._failures = FailureLog("a mirror is not being fed")
        self._digests: WeakKeyDictionary[CachedObject, bytes] = WeakKeyDictionary()
        self._deltas: WeakKeyDictionary[CachedObject, Delta] = WeakKeyDictionary()
        self._parts: dict[bytes, bytes] = {}
        self._packing: SingleFlight[bytes] = SingleFlight()

    def helper(self, kind: type[H]) -> H:
        """Returns this mirror's one helper of that class, which is made on first use."""
        if kind not in self._helpers:
            self._helpers[kind] = kind(self)
        return cast(H, self._helpers[kind])

    def _tell_helpers(self) -> None:
        for each in self._helpers.values():
            each.mirror_changed()

    async def run(self) -> None:
        try:
            await run_forever(self._follow, Backoff(0.05, 1))
        finally:
            self.give_up_at = now()
            self.changed.notify()

    async def _follow(self) -> None:
        try:
            await self.reflector.follow(self._source)
            self._refusals = 0
        except PEER_ERRORS as error:
            self._failed(error)
            lasting = isinstance(error, WireError) or (isinstance(error, ApiError) and error.code in REFUSALS)
            self._refusals = self._refusals + 1 if lasting else 0
            await asyncio.sleep(min(self._refusals, _LONGEST_PAUSE))
            raise

    def _failed(self, error: Exception) -> None:
        self._failures.note(describe(error), goes_on=self.problem, resource=str(self.reflector.resource))
        self.problem = describe(error)
        if not self.mirror.shape:
            self.give_up_at = now()
        self.changed.notify()

    def _feed_changed(self) -> None:
        if self.reflector.live:
            self.problem = ""
        elif self._was_live:
            self.give_up_at = now() + STALE_SECONDS
        self._was_live = self.reflector.live
        self.changed.notify()

    async def until_live(self) -> None:
        """Waits until the reflector is live. Raises ApiError if that takes too long."""
        while not self.reflector.live:
            if now() >= self.give_up_at:
                raise unavailable(f"the gateway is not reading it: {self.problem or 'the apiserver is slow to answer'}")
            await self.changed.wait(self.give_up_at - now())

    def digest(self, entry: CachedObject) -> bytes:
        if (found := self._digests.get(entry)) is None:
            found = self._digests[entry] = deltas.digest(entry.raw)
        return found

    async def packed(self, part: list[CachedObject]) -> bytes:
        """Compresses one part of a list, and caches it: when many pools start together, they need the same parts."""
        key = deltas.digest(b"".join(map(self.digest, part)))
        if (found := self._parts.pop(key, None)) is None:
            found = await self._packing.join(key, lambda: asyncio.to_thread(_pack, part))
        return remember(self._parts, key, found, _PARTS)

    def whole(self, entry: CachedObject) -> Delta:
        return Delta("", self.digest(entry), deltas.pack(entry.raw))

    def delta(self, event: Event) -> Delta:
        entry = event.entry
        if (found := self._deltas.get(entry)) is None:
            base = event.previous or self._neighbour(entry)
            found = Delta(base.key, self.digest(entry), deltas.pack(entry.raw, base.raw)) if base else self.whole(entry)
            self._deltas[entry] = found
        return found

    def _neighbour(self, entry: CachedObject) -> CachedObject | None:
        """Chooses the base for a new object's delta: an older object with a nearby key.

        A new object is most like those named like it, and every reader holds an object that has not changed since.
        """
        state = self.mirror.snapshot()
        place = bisect_left(state.keys, entry.key)
        nearby = (place + step for step in (-1, 0, 1, -2, 2))
        found = (state.objects[state.keys[each]] for each in nearby if 0 <= each < len(state.keys))
        return next((each for each in found if each.version < entry.version), None)


class Upstreams:
    """Starts and stops the gateway's mirrors.

    A mirror starts with its first reader, and outlasts the last so that its history covers a hub's outage.
    """

    def __init__(self, client: ApiClient, history: int, idle_seconds: float) -> None:
        self._client, self._history, self._idle_seconds = client, history, idle_seconds
        self.running: dict[tuple[Resource, bool], Upstream] = {}
        """By resource, and whether it was asked for as JSON."""
        self.sent: Counter[tuple[Resource, str]] = Counter()
        """Bytes by resource: of the "objects", and of the "stream" that stood for them."""
        self.endings: Counter[int] = Counter()
        """Subscriptions that the gateway refused or ended, by code."""
        self._tasks = TaskOwner()
        self._keepers: dict[tuple[Resource, bool], asyncio.Task[None]] = {}

    async def close(self) -> None:
        await self._tasks.close()

    @contextlib.contextmanager
    def reading(self, resource: Resource, json_only: bool) -> Iterator[Upstream]:
        """Gives the resource's Upstream, starting it if need be, and counts the caller as a reader during the block.

        A hub that lacks one of the protobuf fields gets the apiserver's own JSON, from a second mirror.
        """
        usual = self.running.get((resource, False))
        is_json = usual and usual.mirror.shape and usual.mirror.shape.encoding is Encoding.JSON
        key = (resource, resource not in PROTOBUF_TYPES or (json_only and not is_json))
        if key not in self.running:
            if len(self.running) >= MOST_MIRRORS:
                self._make_room()
            self.running[key] = Upstream(self._client, *key, self._history)
            self._keepers[key] = self._tasks.spawn(self._keep(key, self.running[key]))
        upstream = self.running[key]
        upstream.readers += 1
        try:
            yield upstream
        finally:
            upstream.readers, upstream.used_at = upstream.readers - 1, now()

    def _make_room(self) -> None:
        """Drops a mirror that has no readers and never listed, or raises a 429 if there is none.

        RBAC rules name no API version, so any node can start mirrors of versions that do not exist.
        """
        key = next((key for key, each in self.running.items() if not (each.readers or each.mirror.shape)), None)
        if key is None:
            raise too_many_requests(f"the gateway keeps at most {MOST_MIRRORS} mirrors")
        del self.running[key]
        self._keepers.pop(key).cancel()

    async def _keep(self, key: tuple[Resource, bool], upstream: Upstream) -> None:
        log.info("starting a mirror", resource=str(key[0]))
        try:
            await first_of(upstream.run(), self._until_idle(upstream))
        finally:
            if self.running.get(key) is upstream:
                del self.running[key], self._keepers[key]
        log.info("stopped a mirror", resource=str(key[0]))

    async def _until_idle(self, upstream: Upstream) -> None:
        def patience() -> float:
            return self._idle_seconds if upstream.mirror.shape else min(self._idle_seconds, 60)

        while upstream.readers or now() - upstream.used_at < patience():
            await asyncio.sleep(min(self._idle_seconds / 4, 10))
