"""The gateway's end of one hub's connection: its subscriptions, its credit and its heartbeat."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from coordinator.gateway.choice import SenderChoice
from coordinator.gateway.fetches import Fetches
from coordinator.gateway.leases import LeaseRenewals
from coordinator.gateway.reviews import AccessReviews, Peer
from coordinator.gateway.sender import TooYoungError
from coordinator.gateway.upstream import Upstreams
from kubewire import limits
from kubewire.api.resources import Resource
from kubewire.errors import ApiError, WireError, bad_request, conflict, describe
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Signal, TaskOwner, first_of, now
from kubewire.server.memory_budget import CLIENT_MEMORY
from poolapi.deltastream import protocol
from poolapi.deltastream.protocol import (
    Beat,
    Bookmark,
    Cancel,
    Credit,
    Digests,
    End,
    Fetch,
    FromHub,
    Hello,
    HoldLease,
    Message,
    Renew,
    Subscribe,
    Welcome,
)

FEATURES: tuple[str, ...] = (protocol.BATCHES, protocol.NARROWING, protocol.FETCH, protocol.LEASES)
STUCK_SECONDS = 120.0
_HELLO_SECONDS = 30.0
_UNUSED_SECONDS = 60.0
_AWAITED_SECONDS = 5.0
_RECORD = 16 * limits.KIB  # a connection's TLS buffer grows to its largest write, and never shrinks
_ORDINARY_DIGESTS = 256 * limits.KIB


class _LeaseChannel(NamedTuple):
    """A connection's one channel for its node's Lease."""

    number: int
    task: asyncio.Task[None]
    renewals: asyncio.Queue[Renew]


class Connection:
    """Serves one hub: runs a `Sender` for each subscription, and writes their messages within the hub's credit."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        peer: Peer,
        upstreams: Upstreams,
        reviews: AccessReviews,
        held_by_user: Counter[str],
        fetches: Fetches | None = None,
        leases: LeaseRenewals | None = None,
    ) -> None:
        """`held_by_user` counts, over all connections, the bytes of digests and of frames that are not whole yet."""
        self._reader, self._writer, self._peer = reader, writer, peer
        self._upstreams, self._reviews, self._held_by_user = upstreams, reviews, held_by_user
        self._subscriptions: dict[int, tuple[asyncio.Task[None], asyncio.Future[bytes]]] = {}
        self._senders: dict[tuple[Resource, bool], asyncio.Task[object]] = {}
        self._choice = SenderChoice()
        self._last_channel = self._held = 0
        self._tasks = TaskOwner()
        self._fetches, self._fetching = fetches, 0
        self._leases = leases
        self._lease: _LeaseChannel | None = None
        self._awaited_until = 0.0
        self._bookmarks: dict[int, bytes] = {}
        """Each channel's last Bookmark, if it waits for the next write. A packet of its own would cost more than it."""
        self._outbox = bytearray(protocol.PREFACE)
        self._credit = protocol.FIRST_CREDIT
        self._flushed = Signal()
        self._written_at = self._used_at = now()
        self._beat_seconds: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        try:
            self._flush()
            await first_of(self._receive(), self._beat())
        except WireError as error:
            log.warning("closing a hub's connection", user=self._peer.user, error=str(error))
        except OSError as error:
            log.debug("a hub's connection has failed", user=self._peer.user, error=describe(error))
        finally:
            self._hold(0)
            await self._tasks.close()

    async def _receive(self) -> None:
        decoder: protocol.Decoder[FromHub] = protocol.Decoder(FromHub, protocol.LARGEST_FROM_HUB)
        while data := await self._reader.read(64 * limits.KIB):
            for message, size in decoder.feed(data):
                if isinstance(message, Subscribe) and size > protocol.LARGEST_SUBSCRIBE:  # it stays in memory
                    raise WireError(f"a Subscribe may take at most {protocol.LARGEST_SUBSCRIBE} bytes")
                self._handle(message)
                self._hurry_bookmarks(message)
            self._hold(decoder.buffered + self._digest_bytes())
            await asyncio.sleep(0)  # a read from a full buffer does not yield

    def _digest_bytes(self) -> int:
        return sum(
            len(each.result()) for _, each in self._subscriptions.values() if each.done() and not each.cancelled()
        )

    def _hold(self, size: int) -> None:
        held, user, growth = self._held_by_user, self._peer.user, size - self._held
        if growth > 0 and held[user] + growth > protocol.MOST_HELD_FOR_A_USER:
            raise WireError(f"a user's digests and frames may take at most {protocol.MOST_HELD_FOR_A_USER} bytes")
        self._held, held[user] = size, held[user] + growth
        if not held[user]:
            del held[user]
        if size > _ORDINARY_DIGESTS:
            CLIENT_MEMORY.hold(self._dismiss, size)
        else:
            CLIENT_MEMORY.release(self._dismiss)

    def _dismiss(self) -> None:
        self._writer.transport.abort()

    def _handle(self, message: FromHub) -> None:
        if isinstance(message, Hello) == self._beat_seconds.done():
            raise WireError("the first message, and no other, must be Hello")
        match message:
            case Hello():
                self._beat_seconds.set_result(message.beat_seconds)
                if message.takes_welcome:
                    self._outbox += protocol.encode(Welcome(FEATURES))
                    self._flush()
            case Credit():
                self._credit += message.size
                self._flush()
            case Subscribe():
                if message.channel <= self._last_channel or len(self._subscriptions) >= protocol.MOST_SUBSCRIPTIONS:
                    raise WireError(f"channels must rise, and at most {protocol.MOST_SUBSCRIPTIONS} may be open")
                self._last_channel, digests = message.channel, asyncio.get_running_loop().create_future()
                task = self._tasks.spawn(self._serve(message, digests))
                self._subscriptions[message.channel] = (task, digests)
                task.add_done_callback(partial(self._ended, message.channel))
            case Fetch() if self._fetches:
                if message.channel <= self._last_channel or self._fetching >= protocol.MOST_FETCHES:
                    raise WireError(f"channels must rise, and at most {protocol.MOST_FETCHES} Fetches may wait")
                self._last_channel, self._fetching = message.channel, self._fetching + 1
                self._tasks.spawn(self._fetch(self._fetches, message)).add_done_callback(self._fetched)
            case Digests() if found := self._subscriptions.get(message.channel):
                if len(message.digests) + self._digest_bytes() > protocol.MOST_DIGEST_BYTES:
                    raise WireError(f"a connection's digests may take at most {protocol.MOST_DIGEST_BYTES} bytes")
                if not found[1].done():
                    found[1].set_result(message.digests)
            case Cancel() if found := self._subscriptions.get(message.channel):
                found[0].cancel()
            case protocol.Narrow() | protocol.Flush():
                self._choice.handle(message)
            case HoldLease() | Renew() | Cancel() if self._leases:
                self._handle_for_lease(self._leases, message)

    def _handle_for_lease(self, leases: LeaseRenewals, message: HoldLease | Renew | Cancel) -> None:
        held = self._lease
        if isinstance(message, HoldLease):
            if message.channel <= self._last_channel or (held and not (held.task.done() or held.task.cancelling())):
                raise WireError("channels must rise, and only one may be open for a Lease")
            renewals = asyncio.Queue[Renew]()
            task = self._tasks.spawn(self._hold_lease(leases, message, renewals))
            task.add_done_callback(self._lease_ended)
            self._last_channel, self._lease = message.channel, _LeaseChannel(message.channel, task, renewals)
        elif held and held.number == message.channel:
            if isinstance(message, Cancel):
                held.task.cancel()
            elif held.renewals.empty():
                held.renewals.put_nowait(message)
            else:
                raise WireError("a Renew must wait for the answer to the last")

    async def _hold_lease(self, leases: LeaseRenewals, asked: HoldLease, renewals: asyncio.Queue[Renew]) -> None:
        with contextlib.suppress(OSError):  # `run` ends too
            try:
                await leases.serve(self._peer, asked, renewals, self._send)
            except ApiError as error:
                log.info("leaving a Lease to the apiserver", user=self._peer.user, why=error.message)
                await self._send([End(asked.channel, error.code, error.reason, error.message)])

    def _lease_ended(self, task: asyncio.Task[None]) -> None:
        if self._lease and self._lease.task is task:
            self._lease, self._used_at = None, now()

    def _ended(self, channel: int, task: asyncio.Task[None]) -> None:
        del self._subscriptions[channel]
        self._used_at = now()
        if not task.cancelled() and task.exception():
            self._writer.transport.abort()  # or the heartbeat would vouch for a subscription that a bug has ended

    async def _serve(self, asked: Subscribe, digests: asyncio.Future[bytes]) -> None:
        with contextlib.suppress(OSError):  # `run` ends too
            try:
                await self._feed(asked, digests)
            except ApiError as error:
                self._upstreams.endings[error.code] += 1
                log.info("ending a subscription", user=self._peer.user, resource=asked.resource, why=error.message)
                floor = error.floor if isinstance(error, TooYoungError) else 0
                await self._send([End(asked.channel, error.code, error.reason, error.message, floor)])

    async def _fetch(self, fetches: Fetches, asked: Fetch) -> None:
        with contextlib.suppress(OSError):  # `run` ends too
            try:
                resource, answer, stands_for = await fetches.answer(self._peer, asked)
            except ApiError as error:
                self._upstreams.endings[error.code] += 1
                log.info("refusing a Fetch", user=self._peer.user, resource=asked.resource, why=error.message)
                await self._send([End(asked.channel, error.code, error.reason, error.message)])
            else:
                size = await self._send([answer])
                self._upstreams.sent.update({(resource, "stream"): size, (resource, "objects"): stands_for})

    def _fetched(self, task: asyncio.Task[None]) -> None:
        self._fetching, self._used_at = self._fetching - 1, now()
        if not task.cancelled() and task.exception():
            self._writer.transport.abort()  # or the hub would wait for ever

    async def _feed(self, asked: Subscribe, digests: asyncio.Future[bytes]) -> None:
        upstreams, reviews = self._upstreams, self._reviews
        try:
            resource = Resource.parse(asked.resource)
        except ValueError as error:
            raise bad_request(str(error)) from None

        async def send(messages: list[Message], stands_for: int) -> None:
            size = await self._send(messages)
            upstreams.sent.update({(resource, "stream"): size, (resource, "objects"): stands_for})

        require = partial(reviews.require, self._peer, resource)
        await require()
        with self._alone_on(resource, bool(asked.narrowing)), upstreams.reading(resource, asked.json_only) as upstream:
            try:
                await first_of(
                    self._choice.serve(asked, upstream, digests, send), reviews.until_revoked(self._peer, require)
                )
            except WireError as error:
                raise bad_request(str(error)) from None

    @contextlib.contextmanager
    def _alone_on(self, resource: Resource, narrowed: bool) -> Iterator[None]:
        """Allows the connection one subscription to a resource at a time, since each can hold a list in memory.

        A subscription that was cancelled does not count, although it may not have ended yet.
        """
        key = (resource, narrowed)
        if (other := self._senders.get(key)) and not other.cancelling():
            raise conflict(f"this connection already reads {resource}")
        own = asyncio.current_task()
        assert own
        self._senders[key] = own
        try:
            yield
        finally:
            if self._senders.get(key) is own:
                del self._senders[key]

    async def _send(self, messages: list[Message]) -> int:
        """Queues messages, and returns their size in bytes.

        It first waits for the outbox to empty, so a hub that does not read costs only one batch of memory.
        """
        if len(messages) == 1 and isinstance(bookmark := messages[0], Bookmark) and now() >= self._awaited_until:
            self._bookmarks[bookmark.channel] = protocol.encode(bookmark)
            return len(self._bookmarks[bookmark.channel])
        await self._writer.drain()
        await self._flushed.until(lambda: not self._outbox)
        data = b"".join(map(protocol.encode, messages))
        self._outbox += self._take_bookmarks() + data
        self._flush()
        return len(data)

    def _hurry_bookmarks(self, message: FromHub) -> None:
        """A hub that has just spoken on a subscription may be waiting for its version."""
        if isinstance(message, protocol.OnChannel) and message.channel in self._subscriptions:
            self._awaited_until = now() + _AWAITED_SECONDS
            self._outbox += self._take_bookmarks()
            self._flush()

    def _take_bookmarks(self) -> bytes:
        waiting, self._bookmarks = self._bookmarks, {}
        return b"".join(waiting.values())

    def _flush(self) -> None:
        if (size := min(self._credit, len(self._outbox))) and not self._writer.is_closing():
            for start in range(0, size, _RECORD):
                self._writer.write(bytes(self._outbox[start : min(start + _RECORD, size)]))
            del self._outbox[:size]
            self._credit, self._written_at = self._credit - size, now()
            self._flushed.notify()

    async def _beat(self) -> None:
        """Sends heartbeats on a quiet connection. Returns when the connection is stuck, or has been unused too long."""
        async with asyncio.timeout(_HELLO_SECONDS):  # `wait_for` loses a cancellation that comes with the result
            interval = await self._beat_seconds
        while self._subscriptions or self._fetching or self._lease or now() - self._used_at < _UNUSED_SECONDS:
            quiet_for = now() - self._written_at
            if self._outbox and quiet_for > interval + STUCK_SECONDS:
                return
            if quiet_for >= interval and not self._outbox:
                self._outbox += self._take_bookmarks() or protocol.encode(Beat())
                self._flush()
            await asyncio.sleep(
                min(interval - quiet_for if quiet_for < interval else interval, _UNUSED_SECONDS) + 0.001
            )
