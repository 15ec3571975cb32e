"""Brings blobs into the store, from a neighbour or else from the registry, and checks them.

A download goes on after its clients have left, and resumes after any break. Hubs that copy from the one that fetches
write to their own disks as they go. So if that one fails, the next takes over from the same byte.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field

from kubewire.client.messages import Response
from kubewire.errors import PEER_ERRORS, LinkError, WireError, describe
from kubewire.runtime.logs import log
from kubewire.runtime.recent import remember
from kubewire.runtime.tasks import Backoff, Signal, SingleFlight, TaskOwner, now
from yurthub.images import choice
from yurthub.images.choice import Offer, Stage
from yurthub.images.files import OpenFile
from yurthub.images.names import OciError, Pull, cannot_serve
from yurthub.images.neighbours import Neighbours
from yurthub.images.partial import Partial
from yurthub.images.registry import REGISTRY_ERRORS, RefusedError, Registries
from yurthub.images.store import BlobStore

MOST_DOWNLOADS = 32
UNASKED_SECONDS = 3600.0
"""How long a download goes on with no client. While a pod needs the image, kubelet asks again every five minutes."""
_GIVEN_UP_SECONDS = 30.0
_LOOK_SECONDS, _WAIT_SECONDS = 2.0, 0.1
_MOST_REFUSALS, _MOST_MISMATCHES, _MOST_STRIKES, _MOST_PULLS = 3, 5, 2, 4
_REGISTRY, _DISK = "the registry", "this node's disk"


@dataclass(eq=False)
class Download:
    """The state of one blob that containerd has asked for."""

    digest: str
    size: int
    pulls: dict[Pull, None] = field(default_factory=dict)
    """The latest requests that were allowed, with whose credentials it is fetched."""
    stage: Stage = Stage.IDLE
    partial: Partial | None = None
    failure: str = ""
    changed: Signal = field(default_factory=Signal)
    clients: int = 0
    asked_at: float = field(default_factory=now)
    progress_at: float = field(default_factory=now)
    claims: dict[str, Offer] = field(default_factory=dict)
    """Those that neighbours have made since this hub made its own."""
    sources: set[str] = field(default_factory=set)
    """Where the bytes in `partial` have come from."""
    last_source: str = ""
    """Several hubs may fetch a part in turn. Only the one that fetches the end keeps the blob."""
    is_copy: bool = False
    strikes: Counter[str] = field(default_factory=Counter)
    fetched: int = 0
    """The bytes from the registry that no client has been charged with."""
    task: asyncio.Task[None] | None = None

    @property
    def held(self) -> int:
        return self.partial.size if self.partial else 0

    def note_progress(self) -> None:
        self.progress_at = now()
        self.changed.notify()

    def enter(self, stage: Stage) -> None:
        self.stage = stage
        self.changed.notify()

    def trusted(self, offers: dict[str, Offer]) -> dict[str, Offer]:
        return {node: each for node, each in offers.items() if self.strikes[node] < _MOST_STRIKES}

    @contextlib.contextmanager
    def client(self) -> Iterator[None]:
        self.clients += 1
        try:
            yield
        finally:
            self.clients, self.asked_at = self.clients - 1, now()
            self.changed.notify()


class Downloads:
    """Runs one download for each blob, however many clients want it."""

    def __init__(self, store: BlobStore, registries: Registries, neighbours: Neighbours) -> None:
        self._store, self._registries, self._neighbours = store, registries, neighbours
        self.running: dict[str, Download] = {}
        self._given_up: dict[str, tuple[str, float]] = {}
        self._tasks = TaskOwner()
        self._checks: SingleFlight[None] = SingleFlight()
        self.received = Counter({"registry": 0, "neighbour": 0})
        self.mismatches = 0

    async def close(self) -> None:
        await self._tasks.close()
        await self._checks.close()

    def give_up(self, digest: str, why: str) -> None:
        """Refuses the blob for a while, so that containerd, which asks again at once, goes to the registry itself."""
        log.warning("containerd is left to pull a layer itself", digest=digest, why=why)
        remember(self._given_up, digest, (why, now()), 256)
        if (download := self.running.get(digest)) and download.task and download.stage is not Stage.WHOLE:
            download.failure = why
            download.task.cancel()

    def check_not_given_up(self, digest: str) -> None:
        """Raises OciError."""
        why, since = self._given_up.get(digest, ("", 0))
        if why and now() - since < _GIVEN_UP_SECONDS:
            raise cannot_serve(why)

    async def join(self, pull: Pull, size: int, *, at_any_cost: bool) -> Download | None:
        """Returns None if there is no room. The caller must become its client at once. Raises OciError or OSError."""
        digest = pull.reference
        if digest not in self.running:
            if len(self.running) >= MOST_DOWNLOADS:
                raise cannot_serve(f"{MOST_DOWNLOADS} layers are already on their way")
            is_here = (await self.offer(digest)).stage is Stage.WHOLE
            if not (is_here or await self._store.reserve(digest, size, at_any_cost=at_any_cost)):
                return None
        if not (download := self.running.get(digest)):
            download = self.running[digest] = Download(digest, size)
            download.task = self._tasks.spawn(self._run(download))
            download.task.add_done_callback(lambda _: self._end(download))  # if it is cancelled before its first step
        if download.size != size:
            raise cannot_serve("two repositories give that blob different sizes")
        remember(download.pulls, pull, None, _MOST_PULLS)
        return download

    async def offer(self, digest: str, node: str = "", claim: Offer | None = None) -> Offer:
        """Answers a neighbour's question. Its claim is noted in the same step as this hub's stage is read."""
        found = Offer()
        if digest not in self.running or self.running[digest].stage is Stage.IDLE:
            if file := await self._store.open_whole(digest):
                with file:
                    return Offer(Stage.WHOLE, file.size)
            with contextlib.suppress(OSError), await self._store.open_partial(digest) as file:
                found = Offer(Stage.IDLE, file.size)
        if not (download := self.running.get(digest)):
            return found
        if claim:
            download.claims[node] = claim
        return Offer(download.stage, max(download.held, found.size))

    async def check(self, digest: str) -> None:
        """Checks this hub's copy, in which a neighbour has found a fault."""

        async def check() -> None:
            if partial := await self._sound_copy(digest, lambda: None, lambda _: None):
                partial.file.close()

        await self._checks.join(digest, check)

    async def _run(self, download: Download) -> None:
        digest = download.digest
        try:
            if not await self._sound_copy(digest, download.note_progress, lambda it: setattr(download, "partial", it)):
                file = await self._complete(download)
                download.is_copy = download.last_source not in (_REGISTRY, "")
                if not download.is_copy:
                    await self._store.keep(digest, file, download.size)
            elif download.held != download.size:
                raise cannot_serve("the registry gives that blob a wrong size")
            download.enter(Stage.WHOLE)
            await download.changed.until(lambda: not download.clients)
        except (OciError, OSError) as error:
            download.task, download.failure = None, describe(error)
            self.give_up(digest, download.failure)
        finally:
            self._end(download)

    def _end(self, download: Download) -> None:
        if self.running.get(digest := download.digest) is not download:
            return
        del self.running[digest]
        if download.stage is not Stage.WHOLE:
            download.failure = download.failure or "the download was ended"
        download.enter(Stage.IDLE)
        if download.partial:
            if download.is_copy:
                # At once, so that a new download cannot open it. The open descriptor keeps this quick.
                with contextlib.suppress(OSError):
                    download.partial.file.path.unlink()
            download.partial.file.close()
        self._store.release(digest)

    async def _sound_copy(
        self, digest: str, on_progress: Callable[[], None], on_open: Callable[[Partial | None], None]
    ) -> Partial | None:
        """Returns a whole copy on this node that matches its digest. Those that do not are discarded."""
        tried = set()
        while (file := await self._store.open_whole(digest)) is not None:
            with contextlib.ExitStack() as unless_sound:
                unless_sound.enter_context(file)
                if file.path in tried:
                    break
                tried.add(file.path)
                on_open(partial := Partial(file, on_progress))
                with contextlib.suppress(OSError):
                    await partial.load()
                if partial.digest == digest:
                    await self._store.touch(file)
                    unless_sound.pop_all()
                    return partial
                on_open(None)
                self._note_mismatch(digest, {_DISK})
                await self._store.discard(file)
        return None

    def _note_mismatch(self, digest: str, sources: set[str]) -> None:
        self.mismatches += 1
        log.warning(
            "a layer does not match its digest, and is discarded", digest=digest, source=", ".join(sorted(sources))
        )

    async def _complete(self, download: Download) -> OpenFile:
        """Returns the file once it is whole and sound. Raises OciError or OSError."""
        if not await self._store.reserve(download.digest, download.size, at_any_cost=True):
            raise cannot_serve("the store has no room")
        for _ in range(_MOST_MISMATCHES):
            file = await self._store.open_partial(download.digest, create=True)
            partial = download.partial = Partial(file, download.note_progress)
            await partial.load()
            download.sources = {_DISK} if partial.size else set()
            await self._fill(download, partial)
            if (partial.digest, partial.size) == (download.digest, download.size):
                return file
            self._note_mismatch(download.digest, download.sources)
            download.partial = None
            await self._store.discard(file)
            file.close()
            download.enter(Stage.IDLE)
            if download.sources == {_REGISTRY}:
                raise cannot_serve("what the registry has sent does not match its digest")
            for node in download.sources - {_REGISTRY, _DISK}:
                download.strikes[node] += 1
                await self._neighbours.report_damage(node, download.digest)
        raise cannot_serve(f"{_MOST_MISMATCHES} copies have not matched the digest")

    async def _fill(self, download: Download, partial: Partial) -> None:
        backoff, refusals = Backoff(0.25, 4), 0
        while (before := partial.size) < download.size:
            if not download.clients and now() - download.asked_at > UNASKED_SECONDS:
                raise cannot_serve("nobody asks for it any more")
            download.claims = {}
            download.enter(Stage.CLAIMING)
            answers = await self._neighbours.offers(download.digest, Offer(Stage.CLAIMING, before))
            offers = download.trusted(choice.with_claims(answers, download.claims))
            step = choice.next_step(self._neighbours.node, download.digest, before, offers)
            download.enter(Stage.FETCHING if step.fetch else Stage.IDLE)
            pause = _WAIT_SECONDS
            if step.source:
                await self._copy(download, partial, step.source)
                if partial.size == before and offers[step.source].stage is not Stage.FETCHING:
                    download.strikes[step.source] += 1
            elif step.fetch:
                try:
                    await self._fetch(download, partial)
                except REGISTRY_ERRORS as error:
                    log.debug("a layer's download has broken off", digest=download.digest, error=describe(error))
                    refusals += not isinstance(error, LinkError)
                    if refusals >= _MOST_REFUSALS and partial.size == before:
                        raise cannot_serve(describe(error)) from None
                pause = backoff.delay()
            if partial.size == before:
                download.enter(Stage.IDLE)  # meanwhile a neighbour may try, whose link or credential may be better
                await asyncio.sleep(pause)
            else:
                backoff, refusals = Backoff(0.25, 4), 0

    async def _copy(self, download: Download, partial: Partial, node: str) -> None:
        before = partial.size
        with contextlib.suppress(*PEER_ERRORS):
            await partial.extend(self._neighbours.read(node, download.digest, before, download.size), durably=False)
        if partial.size > before:
            download.sources.add(node)
            download.last_source = node
            self.received["neighbour"] += partial.size - before

    async def _fetch(self, download: Download, partial: Partial) -> None:
        pull, tasks = next(reversed(download.pulls)), TaskOwner()
        try:
            async with self._registries.blob(pull, partial.size, download.size) as (reply, break_off):
                tasks.spawn(self._watch_for_reason_to_stop(download, break_off))
                await partial.extend(self._new_bytes(download, reply, partial.size), durably=True)
        except RefusedError as error:
            if error.status < 500 and len(download.pulls) > 1:
                download.pulls.pop(pull, None)
            raise
        finally:
            await tasks.close()

    async def _new_bytes(self, download: Download, reply: Response, held: int) -> AsyncIterator[bytes]:
        at = held if reply.status == 206 else 0
        async for chunk in reply.chunks():
            self.received["registry"] += len(chunk)
            download.fetched += len(chunk)
            download.note_progress()
            if at + len(chunk) > download.size:
                raise WireError("the registry has sent more than the blob's size")
            if new := chunk[max(held - at, 0) :]:
                download.sources.add(_REGISTRY)
                download.last_source = _REGISTRY
                yield new
            at += len(chunk)
        if at < download.size:
            raise WireError("the registry has sent less than the blob's size")

    async def _watch_for_reason_to_stop(self, download: Download, break_off: Callable[[str], None]) -> None:
        while download.clients or now() - download.asked_at <= UNASKED_SECONDS:
            await asyncio.sleep(_LOOK_SECONDS)
            offers = download.trusted(await self._neighbours.offers(download.digest))
            if choice.should_yield(self._neighbours.node, download.digest, download.held, offers):
                return break_off("a neighbour has it, or is fetching it too")
        return break_off("nobody asks for it any more")
