"""Notices that the cluster was restored or rebuilt while the hub was not connected to it.

After each interruption the hub asks the cloud about the newest objects in its cache (the witnesses), as
`kubewire.reflector.cluster_history` describes. On a real node the newest is kubelet's Lease, which nobody else writes
and which is renewed every 10 s. Mirrors make a check of their own when they resume, and report here.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

import msgspec

from kubewire.api.resources import BUILT_IN_GROUPS, Resource
from kubewire.errors import PEER_ERRORS, ApiError, WireError, suppress_codes
from kubewire.mirror import cluster_of
from kubewire.reflector import cluster_history
from kubewire.reflector.cluster_history import Finding, Witness
from kubewire.reflector.metadata import collection_path
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Backoff, Signal
from yurthub.component import Component, Loops
from yurthub.diskcache.cache import DiskCache
from yurthub.diskcache.keys import HUB, NODE, Key, Kind
from yurthub.diskcache.mirrors import is_of_ended_epoch, saved_epoch
from yurthub.diskcache.purging import LostHistory
from yurthub.diskcache.tables import Collection
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link

_KEY = Key(Kind.STATE, HUB, name="cluster")
_MOST_WITNESSES = 3
_RESUME_SECONDS = 3600.0
_SETTLE_SECONDS = 30.0


class ClusterRecord(msgspec.Struct, frozen=True):
    """Records which cluster the cache is from, and what a restore has put in doubt. It is a stored format."""

    format: int = 1
    uid: str = ""
    """The UID of the `kubernetes` Service."""
    floor: int | None = None
    """`cluster_history.watch_cache_floor` at the last check, on a hub that has no Lease to use as a witness."""
    stale_up_to: int = 0
    """After a restore, any resourceVersion up to this one that a client holds may be from the old history."""
    stale_until: float = 0
    """The time, on `CacheStore.clock`, by which all such clients will have tried to resume."""


@dataclass(frozen=True, slots=True)
class _Survey:
    """A snapshot of the cache when the connection broke. Later replies may already be from a new history."""

    cached: list[Witness]
    mirrored: list[Witness]
    furthest: tuple[int, str]
    """The highest resourceVersion of a list that the node may read, and that list's path."""
    reached: int
    """The highest resourceVersion of any collection."""
    newest_object: int
    """The highest resourceVersion of an object outside the mirrors, which make their own check."""


class RestoreDetector(Component):
    """Checks the cluster's history against the cache's after each interruption, and purges what a restore undid."""

    def __init__(
        self, cloud: CloudClient, link: Link, cache: DiskCache, forget_decisions: Callable[[], Awaitable[None]]
    ) -> None:
        self._cloud, self._link, self._cache, self._store = cloud, link, cache, cache.store
        self._forget_decisions = forget_decisions
        cloud.node_session.on_interrupted = link.on_failure = self.interrupted
        link.confirm_cluster = self.check
        self.on_restore: list[Callable[[], None]] = []
        """Callbacks that run as soon as a restore or rebuild is known: all state in memory is from the old history."""
        self.on_stale_versions: list[Callable[[], None]] = []
        """Callbacks that run when open watches may have resumed from a resourceVersion of the old history."""
        saved = self._store.collections.get(_KEY)
        self._record = msgspec.json.decode(saved.about, type=ClusterRecord) if saved else self._first_record()
        self._survey: _Survey | None = None
        self._loss: LostHistory | None = None
        self._purged: LostHistory | None = None
        self._interruptions = 0
        self._changed, self._turn = Signal(), asyncio.Lock()
        self.interrupted()

    @property
    def pending(self) -> bool:
        return bool(self._survey or self._loss)

    @property
    def stale_up_to(self) -> int:
        """A watch from this resourceVersion or a lower one may be resuming across a restore. 0 if none is in doubt."""
        return self._record.stale_up_to if self._store.clock < self._record.stale_until else 0

    async def settled(self, patience: float = _SETTLE_SECONDS) -> None:
        """Waits for a pending check to finish, but at most `patience` seconds."""
        await self._changed.until(lambda: not self.pending, patience)

    def interrupted(self) -> None:
        self._interruptions += 1
        if not self._survey:
            self._cache.maintenance.gather()
            self._survey = _survey(self._store.collections.values())
            self._changed.notify()

    def restored(self) -> None:
        """Reports a restore that a mirror has detected by itself."""
        self.interrupted()
        if not self._loss or self._loss.shared_up_to:
            self._lose(LostHistory(), 0)

    def loops(self) -> Loops:
        return {"the check for a restore": self._run}

    async def _run(self) -> None:
        """Runs the checks that the link's heartbeat does not: after an interruption that it missed, and as retries."""
        backoff, either = Backoff(0.5, 60), Signal(self._changed, self._link.changed)
        while True:
            await self._changed.until(lambda: self.pending)
            # Purge what is known to be invalid even if the link is down again.
            await either.until(lambda: self._link.healthy or self._loss is not self._purged)
            try:
                await self.check()
            except PEER_ERRORS as error:
                log.debug("the cluster's history cannot be checked", error=str(error))
            if self.pending:
                await self._changed.until(lambda: not self.pending, backoff.delay())
            else:
                backoff.reset()

    async def check(self) -> None:
        """Runs the pending check and purge. Raises LinkError. If the apiserver refuses, the check stays pending."""
        async with self._turn:
            try:
                await self._purge_loss()
                if self._survey:
                    await self._check(self._survey)
            except (ApiError, WireError) as error:
                log.debug("the cluster's history cannot be checked", error=str(error))
            finally:
                await self._purge_loss()
                if not self._survey and self._loss is self._purged:
                    self._loss = self._purged = None
                self._keep()
                self._changed.notify()

    async def _purge_loss(self) -> None:
        if (loss := self._loss) and loss is not self._purged:
            if not loss.shared_up_to:
                await self._forget_decisions()
            await self._cache.purger.purge(loss)
            self._purged = loss

    async def _check(self, survey: _Survey) -> None:
        interruptions, record = self._interruptions, self._record
        uid, version = "", 0
        with suppress_codes(ApiError, 403):
            uid, version = await cluster_history.identify_cluster(self._cloud)
        floor = None
        if uid and record.uid and uid != record.uid and not await self._is_same_cluster(survey):
            self._lose(LostHistory(rebuilt=True), version)
        elif self._loss:
            self._mark_stale(version)
        elif (agreed := await self._agreeing(survey, version)) is None:
            if not self._loss:
                self._lose(LostHistory(), version)
        else:
            floor = await self._check_newest(survey, agreed, version)
        self._record = msgspec.structs.replace(self._record, uid=uid or record.uid, floor=floor)
        if self._loss or interruptions == self._interruptions:
            self._survey = None

    async def _check_newest(self, survey: _Survey, agreed: list[Witness], version: int) -> int | None:
        """Checks the objects that are newer than every confirmed witness. Returns the watch cache floor to record.

        Those objects are in doubt if the apiserver has restarted, and either claims to have been running when they were
        written or cannot tell any more.
        """
        shared = max((each.version for each in agreed), default=0)
        floor, in_doubt = None, False
        if not any(map(_is_lease, survey.cached)):
            floor, before = await cluster_history.watch_cache_floor(self._cloud), self._record.floor
            in_doubt = floor is not None and before not in (None, floor) and max(shared, floor) < survey.newest_object
        elif shared < survey.newest_object and any(map(_is_lease, agreed)):
            started = await cluster_history.watch_cache_floor(self._cloud) or 0
            forgotten = any(each.version > shared for each in survey.cached)
            in_doubt = shared <= started and (started < survey.newest_object or forgotten)
        if in_doubt:
            self._lose(LostHistory(shared_up_to=max(shared, 1)), version)
        return floor

    async def _is_same_cluster(self, survey: _Survey) -> bool:
        """Whether a witness still exists under its UID.

        A new UID of the `kubernetes` Service is no proof of a rebuild, since somebody may just have deleted that
        Service.
        """
        for witness in survey.cached:
            if witness.uid and await cluster_history.still_exists(self._cloud, witness):
                return True
        return False

    async def _examine(self, witness: Witness) -> Finding:
        try:
            return await cluster_history.examine(self._cloud, witness)
        except ApiError:
            if witness.resource.group in BUILT_IN_GROUPS:
                raise
            return Finding.UNKNOWN  # its webhook or its server may stay broken

    async def _agreeing(self, survey: _Survey, version: int) -> list[Witness] | None:
        """Returns the witnesses that the cluster confirms, or None if the cluster has lost a write."""
        # A resource can be stored in a separate etcd, with its own resourceVersions.
        reached, path = survey.furthest
        if 0 < version < reached:
            with suppress_codes(ApiError, 403):
                if await cluster_history.present_version(self._cloud, path) < reached:
                    return None
        agreed: list[Witness] = []
        # Checked separately: the pool may have fed the mirrors from a new history while this hub's link was down.
        for witnesses in (survey.cached, survey.mirrored):
            confirmed = False
            for witness in witnesses:
                # Another history can give a busy object the same version by chance. Only this node writes its Lease.
                if confirmed and not _is_lease(witness):
                    continue
                finding = await self._examine(witness)
                if finding is Finding.LOST:
                    return None
                if finding is Finding.SHARED:
                    agreed.append(witness)
                    confirmed = True
        return agreed

    def _lose(self, loss: LostHistory, version: int) -> None:
        known, self._loss = self._loss and not self._loss.shared_up_to, loss
        if loss.shared_up_to:
            log.warning("the cluster may have been restored, so the newest entries of the cache are dropped")
        else:
            log.warning(f"the cluster was {'rebuilt' if loss.rebuilt else 'restored'}, so its old history is dropped")
        for listener in () if known or loss.shared_up_to else self.on_restore:
            listener()
        self._mark_stale(version)
        self._changed.notify()

    def _mark_stale(self, version: int) -> None:
        reached = max(version, self.stale_up_to, self._survey.reached if self._survey else 0)
        until = self._store.clock + _RESUME_SECONDS
        self._record = msgspec.structs.replace(self._record, stale_up_to=reached, stale_until=until)
        for listener in self.on_stale_versions:
            listener()

    def _keep(self) -> None:
        saved, about = self._store.collections.get(_KEY), msgspec.json.encode(self._record)
        if self._record != ClusterRecord() and not (saved and saved.about == about):
            self._store.replace(_KEY, about, 0, {})

    def _first_record(self) -> ClusterRecord:
        """Makes the record for a cache that has none, taking the cluster's UID from a saved mirror's epoch."""
        mirrors = (each for each in self._store.collections.values() if each.key.kind is Kind.MIRROR)
        newest = max(mirrors, key=lambda each: each.used, default=None)
        return ClusterRecord(uid=cluster_of(saved_epoch(newest)) if newest else "")


def _survey(collections: Iterable[Collection]) -> _Survey:
    cached: dict[Resource, Witness] = {}
    mirrored: dict[Resource, Witness] = {}
    furthest, reached, newest_object = (0, ""), 0, 0
    for collection in collections:
        key = collection.key
        if key.kind not in (Kind.LIST, Kind.OBJECT, Kind.MIRROR):
            continue
        resource = Resource(*key.resource.split("/"))
        name, held = max(collection.held.items(), key=lambda each: each[1].version, default=("", None))
        reached = max(reached, collection.version)
        if held and key.kind is not Kind.MIRROR:
            newest_object = max(newest_object, held.version)
        # An aggregated API keeps versions of its own, which say nothing of the cluster.
        if key.owner not in (NODE, HUB) or not (key.kind is Kind.MIRROR or resource.group in BUILT_IN_GROUPS):
            continue
        if key.kind is Kind.MIRROR and is_of_ended_epoch(collection):
            continue  # its restore has been dealt with
        if resource.group in BUILT_IN_GROUPS and key.kind is not Kind.OBJECT and not key.selectors:
            furthest = max(furthest, (collection.version, collection_path(resource, key.namespace)))
        witnesses = mirrored if key.kind is Kind.MIRROR else cached
        if held and (resource not in witnesses or witnesses[resource].version < held.version):
            namespace, _, name = name.rpartition("/")
            witnesses[resource] = Witness(resource, namespace, name, held.version, held.uid)
    return _Survey(_best(cached.values()), _best(mirrored.values()), furthest, reached, newest_object)


def _best(witnesses: Iterable[Witness]) -> list[Witness]:
    """Returns the newest few witnesses, newest first.

    The Lease is always among them, since no other writer can have changed it meanwhile.
    """
    ranked = sorted(witnesses, key=lambda each: -each.version)
    return [each for place, each in enumerate(ranked) if place < _MOST_WITNESSES or _is_lease(each)]


def _is_lease(witness: Witness) -> bool:
    return witness.resource.name == "leases"
