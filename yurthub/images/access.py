"""Decides whether a caller gets a manifest or a blob, and what a tag means.

The registry decides each time. Only if it cannot be reached do its last answers, from any hub of the site, stand in.
For a tag, the cloud must be out of reach too: the fault may be the hub's alone, and containerd then asks for itself.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import os
from functools import reduce

from kubewire.errors import PEER_ERRORS, ConfigError, LinkError, describe
from kubewire.runtime.clock import CLOCK
from kubewire.runtime.logs import FailureLog
from kubewire.runtime.recent import remember
from kubewire.runtime.tasks import SingleFlight, TaskOwner, now
from yurthub.images import records
from yurthub.images.catalog import Catalog
from yurthub.images.choice import Stage
from yurthub.images.files import in_thread
from yurthub.images.manifests import references
from yurthub.images.names import BLOBS, MANIFESTS, OciError, Pull, cannot_serve, digest_of
from yurthub.images.neighbours import Neighbours
from yurthub.images.records import ANONYMOUS, Answer, Repository
from yurthub.images.registry import LARGEST_MANIFEST, REGISTRY_ERRORS, REUSE_SECONDS, RefusedError, Registries
from yurthub.images.store import BlobStore
from yurthub.upstream.link import Link

_ASK_SECONDS = 22.0  # containerd 2 waits 30 s for a reply's headers
_HEARTBEAT_SECONDS = 5.0
_MOST_REMEMBERED, _MOST_OTHERS = 1024, 4
_MOST_SURVEYS, _MOST_SURVEYED = 16, 256


def is_cut_off(link: Link) -> bool:
    """Downloads are not relayed."""
    return link.down or link.relayed


class Access:
    """Looks up and records the registry's answers, and finds manifests."""

    def __init__(
        self, pool: str, registries: Registries, catalog: Catalog, store: BlobStore, neighbours: Neighbours, link: Link
    ) -> None:
        self._pool, self._registries, self._catalog, self._store = pool, registries, catalog, store
        self._neighbours, self._link = neighbours, link
        self._questions: SingleFlight[Answer] = SingleFlight()
        self._fresh: dict[Pull, tuple[Answer, float]] = {}
        self._keys: dict[bytes, str] = {}
        self._pepper, self._hashing = os.urandom(32), asyncio.Lock()
        self._sizes: dict[tuple[str, str], int] = {}
        """By repository and digest, what recent manifests say of their blobs."""
        self._surveys: set[tuple[str, str]] = set()
        self._tasks = TaskOwner()
        self._failures, self._is_failing = FailureLog("a registry cannot be asked"), False
        self.answered_offline = 0

    async def close(self) -> None:
        await self._tasks.close()
        await self._questions.close()

    def forget_old(self) -> None:
        self._fresh = {pull: each for pull, each in self._fresh.items() if now() - each[1] < REUSE_SECONDS}

    async def look_up(self, pull: Pull, *, offline: bool = False) -> Answer | None:
        """Returns None if the caller may pull, but the registry is out of reach and was never asked for this.

        With `offline`, the registry is not tried. Raises OciError.
        """
        if not offline and (answer := await self._online(pull)):
            return answer
        record = await self._site_record(pull.repository)
        answer = records.recall(record, await self._caller(pull) if record.callers else ANONYMOUS, pull)
        self.answered_offline += bool(answer and not offline)
        return answer

    async def learn(self, pull: Pull) -> bool:
        """Asks about an image of which the site has no record. Returns False if that should be tried again later.

        A known tag is left as it is: a newer meaning, which no node has pulled, would be of no use offline.
        """
        try:
            if pull.path not in (await self._site_record(pull.repository)).contents:
                if not (answer := await self._online(pull)):
                    return False
                await self.manifest(pull, answer)
        except OciError as error:
            return error.status < 500
        return True

    def size_in_manifest(self, pull: Pull) -> int | None:
        return self._sizes.get((pull.repository, pull.reference))

    async def manifest(self, pull: Pull, answer: Answer, *, offline: bool = False) -> bytes:
        """Returns the manifest that `look_up` has allowed, from the nearest place that has it. Raises OciError."""
        pull = pull.of(MANIFESTS, answer.digest)
        if not (content := await self._catalog.manifest(answer.digest)):
            if answer.size > LARGEST_MANIFEST:
                raise cannot_serve(f"the manifest is over {LARGEST_MANIFEST} bytes")
            content = await self._from_site(answer)
            if not content and offline:
                raise cannot_serve(f"the site does not hold the manifest {answer.digest}")
            try:
                content = content or await self._registries.manifest(pull)
            except REGISTRY_ERRORS as error:
                raise cannot_serve(f"the site does not hold that manifest, and {describe(error)}") from None
            await self._catalog.put_manifest(content)
        for each in references(content).blobs:
            remember(self._sizes, (pull.repository, each.digest), each.size, _MOST_REMEMBERED)
        if (
            not offline
            and (key := (pull.repository, answer.digest)) not in self._surveys
            and len(self._surveys) < _MOST_SURVEYS
        ):
            self._surveys.add(key)
            self._tasks.spawn(self._survey(pull, content)).add_done_callback(lambda _: self._surveys.discard(key))
        return content

    async def _survey(self, pull: Pull, content: bytes) -> None:
        """Has the registry confirm the rest of an image, since containerd does not ask for the parts that it has.

        A manifest's own word is not enough: whoever can push one could name another repository's private layer in it.
        """
        found = references(content)
        parts = [pull.of(MANIFESTS, each.digest) for each in found.for_this_machine[:4]]
        with contextlib.suppress(OciError):
            for part in [*parts, *(pull.of(BLOBS, each.digest) for each in found.blobs[:_MOST_SURVEYED])]:
                if part.path not in (await self._catalog.record(pull.repository)).contents:
                    if not (answer := await self._online(part)):
                        return
                    if part.kind == MANIFESTS:
                        await self.manifest(part, answer)

    async def _from_site(self, answer: Answer) -> bytes | None:
        content = b""
        if file := await self._store.open_whole(answer.digest):
            with file, contextlib.suppress(OSError):
                while len(content) < answer.size and (piece := await file.read(len(content))):
                    content += piece
        if digest_of(content) == answer.digest:
            return content
        for node, offer in (await self._neighbours.offers(answer.digest)).items():
            if offer.stage is Stage.WHOLE:
                with contextlib.suppress(*PEER_ERRORS):
                    content = b"".join([it async for it in self._neighbours.read(node, answer.digest, 0, answer.size)])
                if digest_of(content) == answer.digest:
                    return content
        return None

    async def _online(self, pull: Pull) -> Answer | None:
        """Returns None if the registry is out of reach. Raises OciError."""
        self.forget_old()
        if pull in self._fresh:
            return self._fresh[pull][0]
        try:
            # A tag is not joined with an earlier question, which a push may have overtaken.
            return await self._questions.join(object() if pull.is_tag else pull, lambda: self._ask(pull))
        except (*REGISTRY_ERRORS, TimeoutError) as error:
            why = f"{pull.registry}: {describe(error)}"
            self._failures.note(why, goes_on=self._is_failing)
            self._is_failing = True
            # Without the cloud, what still answers may be a modem's or a proxy's page of excuses.
            is_silent = isinstance(error, LinkError) and not error.sent
            if is_cut_off(self._link) and not isinstance(error, ConfigError):
                return None
            if is_silent and not (pull.is_tag and await self._cloud_answers()):
                return None
            if isinstance(error, RefusedError) and error.status == 429 and not pull.credential:
                raise OciError(403, "TOOMANYREQUESTS", why) from None  # the pod's own account may have a higher limit
            raise cannot_serve(why) from None

    async def _cloud_answers(self) -> bool:
        """The link may have fallen a moment ago."""
        link, since = self._link, now()
        link.check()
        await link.changed.until(lambda: max(link.confirmed_at, link.failed_at) >= since, _HEARTBEAT_SECONDS)
        return link.confirmed_at >= since and not is_cut_off(link)

    async def _ask(self, pull: Pull) -> Answer:
        if pull.is_tag:  # hubs' clocks differ, so a new answer is dated after those that the site already has
            await self._site_record(pull.repository)
        try:
            async with asyncio.timeout(_ASK_SECONDS):
                answer = await self._registries.describe(pull)
        except RefusedError as error:
            if not (error.is_denial or error.status == 404):
                raise
            await self._note_refusal(pull, is_denial=error.is_denial)
            raise (OciError(403, "DENIED", str(error)) if error.is_denial else records.not_found(pull)) from None
        self._is_failing, caller = False, await self._caller(pull)

        def noted(record: Repository) -> Repository:
            known, decision = record.contents.get(pull.path), record.callers.get(caller)
            is_known = pull.kind == BLOBS and known and known.yes and decision and decision.yes
            return record if is_known else records.after_yes(record, caller, pull, answer)

        await self._catalog.update(pull.repository, noted)
        remember(self._fresh, pull.of(pull.kind, answer.digest), (answer, now()), _MOST_REMEMBERED)
        return answer

    async def _note_refusal(self, pull: Pull, *, is_denial: bool) -> None:
        """Records a no, and tells the neighbours of one that is news. Names that nobody has pulled leave no trace."""
        self._is_failing = False
        for each in [it for it in self._fresh if (it.repository, it.credential) == (pull.repository, pull.credential)]:
            del self._fresh[each]
        if not (before := await self._site_record(pull.repository)).callers:
            return
        caller, at = await self._caller(pull), CLOCK.now()

        def noted(record: Repository) -> Repository:
            if is_denial:
                return records.after_denial(record, caller, at)
            return records.after_not_found(record, caller, pull, at)

        after = await self._catalog.update(pull.repository, noted)
        if records.may_pull(before, caller) and after != before:
            if not is_denial and not records.may_pull(after, caller):
                await self._ask_for_others(pull, before)
            await self._neighbours.exchange(await self._catalog.record(pull.repository))

    async def _ask_for_others(self, gone: Pull, record: Repository) -> None:
        """A yes for another manifest shows that a 404 was about one tag, and restores the caller's right."""
        for digest in records.newest_manifests(record)[:_MOST_OTHERS]:
            with contextlib.suppress(OciError):
                if digest != gone.reference:
                    await self._online(gone.of(MANIFESTS, digest))
                    return

    async def _site_record(self, repository: str) -> Repository:
        others = await self._neighbours.exchange(await self._catalog.record(repository))
        return await self._catalog.update(repository, lambda own: reduce(records.merged, others, own))

    async def _caller(self, pull: Pull) -> str:
        if not pull.credential:
            return ANONYMOUS
        quick = hmac.digest(self._pepper, f"{pull.repository} {pull.credential.authorization}".encode(), "sha256")
        if quick not in self._keys:
            async with self._hashing:
                key = self._keys.get(quick)
                key = key or await in_thread(records.caller_key, pull.credential, self._pool, pull.repository)
                return remember(self._keys, quick, key, _MOST_REMEMBERED)
        return self._keys[quick]
