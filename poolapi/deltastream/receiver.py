"""A hub's end of one subscription: rebuilding each object, verifying it, and only then giving it to the mirror."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace
from itertools import compress
from typing import TypeVar

from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.codec.objects import CachedObject, Shape, parse_object
from kubewire.errors import WireError
from kubewire.mirror import cluster_of
from kubewire.reflector.reflector import Reflector, SourcePosition
from kubewire.runtime.tasks import Pacer, do_nothing
from poolapi.deltastream import deltas, protocol
from poolapi.deltastream.client import GatewayConnection, Subscription
from poolapi.deltastream.essence import essence, narrowed_fingerprint, split
from poolapi.deltastream.protocol import (
    Batch,
    Bookmark,
    Change,
    Compare,
    Digests,
    Flush,
    Live,
    Objects,
    Resume,
    Skipped,
    State,
)
from poolapi.topology import Narrowing

T = TypeVar("T")


class Receiver:
    """Keeps one mirror up to date from a subscription at the gateway. The caller must close it.

    `open` leaves the mirror alone, so a watch on the apiserver can go on until `run` is called.
    """

    def __init__(
        self,
        reflector: Reflector,
        position: SourcePosition,
        on_object: Callable[[int], None] = lambda _: None,
        check: Callable[[list[CachedObject]], Awaitable[None]] = do_nothing,
        narrowing: Narrowing | None = None,
    ) -> None:
        """`position` must come from the apiserver: the hub does not trust the gateway for the epoch.

        `check` is given each full list before the mirror is, and refuses it by raising.
        """
        self._check = check
        self._reflector = reflector
        self._mirror = reflector.mirror
        self._position = position
        self._on_object = on_object
        self._subscription: Subscription | None = None
        self._start: Resume | Compare | None = None
        self._narrowing = narrowing
        self._takes_flush = False
        self._cursor = self._flushed = 0
        """The version that the stream has reached, which the mirror can be ahead of; that of the last Flush."""
        self.on_skipped: Callable[[Skipped], None] = lambda _: None

    def flush(self, version: int) -> None:
        """Asks the gateway for what it is holding back, up to that version."""
        if self._subscription and self._takes_flush and version > max(self._mirror.version, self._flushed):
            self._subscription.send(Flush(self._subscription.channel, version))
            self._flushed = version

    def _essence(self, shape: Shape, entry: CachedObject) -> bytes:
        return essence(shape, entry, self._narrowing, split) if self._narrowing else entry.raw

    async def _held(self) -> protocol.HeldState | None:
        mirror, shape, version, position = self._mirror, self._mirror.shape, self._mirror.version, self._position
        if (
            not (shape and mirror.continues(position.epoch) and shape.type == position.type)
            or self._reflector.must_list
        ):
            return None
        if self._narrowing:
            fingerprint = await narrowed_fingerprint(shape, list(mirror.snapshot().entries()), self._narrowing, split)
        else:
            fingerprint = mirror.fingerprint(version)
        return protocol.HeldState(shape.type, shape.encoding, version, fingerprint)

    def close(self) -> None:
        if self._subscription:
            self._subscription.close()

    async def open(
        self,
        connection: GatewayConnection,
        on_bytes: Callable[[int], None] = lambda _: None,
        *,
        bridge: int = 0,
        may_compare: bool = False,
        wary: bool = False,
    ) -> None:
        """Subscribes, and returns once the gateway has accepted. Raises one of PEER_ERRORS."""
        reflector, narrowing, held = self._reflector, self._narrowing, await self._held()
        if narrowing and narrowing.id != connection.narrowing:
            connection.send(protocol.Narrow(deltas.pack(narrowing.text())))
            connection.narrowing = narrowing.id
        json_only = reflector.json_only or (held is not None and held.encoding is Encoding.JSON)
        about = (str(reflector.resource), cluster_of(self._position.epoch), json_only, held)
        named = narrowing.id if narrowing else ""
        self._subscription = connection.subscribe(
            lambda channel: protocol.Subscribe(channel, *about, bridge, may_compare, wary, True, named), on_bytes
        )
        start = await self._subscription.next()
        resumes = isinstance(start, Resume) and held and held.version <= start.version <= max(held.version, bridge)
        if not isinstance(start, Resume | Compare) or (isinstance(start, Resume) and not resumes):
            raise WireError("the gateway's first answer does not fit what was asked")
        self._start = start
        self._takes_flush = await connection.offers(protocol.NARROWING if narrowing else protocol.BATCHES)

    async def run(self) -> None:
        """Applies the gateway's messages to the mirror, until it raises one of PEER_ERRORS.

        It returns only if the reflector was asked to list again since `open`.
        """
        assert self._subscription
        assert self._start
        if isinstance(self._start, Compare):
            await self._compare(self._subscription, self._start)
        elif self._reflector.must_list:
            return
        else:
            self._advance(self._start.version)
        pacer = Pacer()
        while True:
            match await self._subscription.next():
                case Change() as change:
                    self._apply(change)
                case Batch() as batch:
                    self._apply_batch(batch)
                case Bookmark(version=version):
                    self._advance(version)
                case Skipped() as skipped if self._narrowing:
                    self._advance(skipped.version)
                    self.on_skipped(skipped)
                case Live(live=live):
                    self._reflector.set_live(live)
                case other:
                    raise _out_of_turn(other)
            await pacer.breathe()

    def _advance(self, version: int) -> None:
        self._cursor = version
        self._mirror.advance(version)

    def _apply_batch(self, batch: Batch) -> None:
        mirror = self._mirror
        assert mirror.shape
        if self._cursor < mirror.floor:
            raise deltas.MismatchError("a batch is based on a state that this hub no longer has")
        state, places = mirror.snapshot(self._cursor), batch.bases
        if len(set(places)) < len(places) or max(places, default=0) >= len(state.keys):
            raise deltas.MismatchError("a batch is based on objects that this hub lacks")
        base = deltas.joined(state.objects[state.keys[each]].raw for each in places)
        for raw in deltas.split_part(deltas.rebuild(batch.packed, base, batch.digest)):
            entry = parse_object(mirror.shape, raw)
            self._cursor = entry.version
            self._on_object(len(raw))
            mirror.apply("MODIFIED", entry)

    def _apply(self, change: Change) -> None:
        mirror, self._cursor = self._mirror, change.version
        assert mirror.shape
        if change.version <= mirror.version:
            return  # the apiserver's watch brought it while this subscription was being opened
        base = mirror.get(change.base) if change.base else None
        if change.base and not base:
            raise deltas.MismatchError("a change is based on an object that this hub lacks")
        against = self._essence(mirror.shape, base) if base else b""
        entry = parse_object(mirror.shape, deltas.rebuild(change.packed, against, change.digest))
        if entry.version != change.version:
            raise WireError(f"an object of version {entry.version} was sent as version {change.version}")
        self._on_object(len(entry.raw))
        mirror.apply(protocol.EVENT_TYPES[change.event], entry)

    async def _compare(self, subscription: Subscription, start: Compare) -> None:
        reflector, mirror, position, pacer = self._reflector, self._mirror, self._position, Pacer()
        reflector.begin_listing()
        shape, held, digests = mirror.shape, list(mirror.snapshot().entries()), []
        for entry in held:
            assert shape
            digests.append(deltas.digest(self._essence(shape, entry)))
            await pacer.breathe()
        subscription.send(Digests(subscription.channel, b"".join(digests)))

        state = await _expect(subscription, State)
        kept = deltas.unpack(state.kept)
        if state.shape.type != position.type or (reflector.json_only and state.shape.encoding is not Encoding.JSON):
            raise WireError("the gateway holds the resource in another form than was asked for")
        if len(kept) != len(held):
            raise WireError("the gateway compared other digests than were sent")
        listed = {entry.key: (entry, digest) for entry, digest in compress(zip(held, digests, strict=True), kept)}
        count = size = 0
        while count < state.added:
            part = deltas.unpack((await _expect(subscription, Objects)).packed)
            if (size := size + len(part)) > limits.LIST_BODY:
                raise WireError(f"a list is larger than the limit of {limits.LIST_BODY} bytes")
            for raw in deltas.split_part(part):
                entry, count = parse_object(state.shape, raw), count + 1
                listed[entry.key] = (entry, deltas.digest(self._essence(state.shape, entry)))
                self._on_object(len(raw))
                await pacer.breathe()
        entries = [entry for entry, _ in listed.values()]
        if deltas.state_digest(digest for _, digest in listed.values()) != state.digest:
            raise WireError("the objects do not add up to the gateway's digest")
        await self._check(entries)
        if start.diverged:  # there was a restore, and the cluster's version has since passed the mirror's
            mirror.end_epoch()
            position = replace(position, epoch=mirror.epoch_for_list())
        reflector.swap(state.shape, position, state.version, entries)
        self._cursor = state.version


async def _expect(subscription: Subscription, kind: type[T]) -> T:
    message = await subscription.next()
    if not isinstance(message, kind):
        raise _out_of_turn(message)
    return message


def _out_of_turn(message: object) -> WireError:
    return WireError(f"the gateway sent {type(message).__name__} out of turn")
