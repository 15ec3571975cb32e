"""Runs the mirror of one pool-scope resource."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import random
from functools import partial
from typing import TYPE_CHECKING, Any

from kubewire.api.resources import NODES, Resource
from kubewire.codec.objects import CachedObject
from kubewire.errors import PEER_ERRORS, ApiError, LinkError, WireError, unavailable
from kubewire.reflector.apiserver_source import REFUSALS, ApiserverSource
from kubewire.reflector.consistency import FreshnessProver, Proof, Span
from kubewire.reflector.listwatch import run_forever
from kubewire.reflector.reflector import Reflector
from kubewire.runtime.logs import FailureLog, log
from kubewire.runtime.tasks import Backoff, Signal, first_of, now
from kubewire.watchcache.cacher import Cacher
from poolapi.protocol import FeedState, copy_name
from poolapi.topology import Narrowing
from yurthub.authz.authorizer import DelegatingAuthorizer
from yurthub.config import Settings
from yurthub.diskcache.mirrors import SavedMirrors
from yurthub.diskcache.restores import RestoreDetector
from yurthub.mirrors.coordinator_source import CoordinatorSource
from yurthub.mirrors.routing import MirrorState
from yurthub.mirrors.source_choice import NEVER, SourceChoice, SourceChooser, SourceKind
from yurthub.pool.facts import Contact, PoolFacts
from yurthub.pool.membership import Membership
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link

if TYPE_CHECKING:
    from yurthub.mirrors.gateway import GatewayDialer
    from yurthub.mirrors.gateway_reader import GatewayReader


_COORDINATOR_ATTEMPTS = 5
_SHUN_SECONDS = 30.0
_BROKEN_SECONDS = 60.0
_STEADY_SECONDS = 1.0
_BRIDGE_SECONDS = 3.0


class _NotForThisNodeError(ApiError):
    """The apiserver's access review says that this node may not read the resource, from whichever source."""


class MirrorController:
    """Owns one resource's mirror, and keeps it fed from the cloud or the coordinator.

    It loads the saved copy, runs the reflector against the source that `SourceChooser` picks, and switches when that
    choice changes. Clients read the mirror through `cacher`.

    With a `narrowing`, the mirror may lack other sites' endpoints, and so answers only some reads: see `answers`.
    """

    def __init__(
        self,
        resource: Resource,
        settings: Settings,
        cloud: CloudClient,
        link: Link,
        authorizer: DelegatingAuthorizer,
        saved: SavedMirrors,
        restores: RestoreDetector,
        membership: Membership | None,
        gateway: GatewayDialer | None,
        narrowing: Narrowing | None = None,
    ) -> None:
        self.resource, self._cloud, self._link, self._authorizer = resource, cloud, link, authorizer
        self._saved, self._restores, self._membership = saved, restores, membership
        self.changed = Signal()
        """Notified when the controller's state changes, but not for each event."""
        self._wake = Signal(self.changed, link.changed, *([membership.changed] if membership else []))
        self.choice = SourceChoice(None, "it is starting")
        self.problem = ""
        self._failures, self._is_failing = FailureLog("the mirror is not being fed"), False
        self.declined = False
        """Whether the node may not read the resource, or the cluster does not have it."""
        self._chooser = SourceChooser(
            grace=settings.coordinator_grace_period * random.uniform(1, 1.2),
            election_time=3 * settings.leader_elect_retry_period,
        )
        self.cloud_source = ApiserverSource(cloud, resource, restores.restored)
        self.cloud_source.before_resuming = self._until_history_is_checked
        self._pool_source = membership and CoordinatorSource(
            membership.coordinators, resource, cloud.meters, self._check_pool_list
        )
        self._route: GatewayReader | None = None
        if gateway:
            from yurthub.mirrors import gateway_reader  # a hub with no gateway never needs the stream's code

            self._route = gateway_reader.GatewayReader(
                gateway,
                resource,
                self.cloud_source,
                cloud.meters,
                self.changed,
                lambda: self.prove(Span(), _BRIDGE_SECONDS),
            )
        self._shun_until = -NEVER
        self._pool_failures = self._served_earlier = 0
        self._restored_while_loading = False
        self.loaded = asyncio.Event()
        """Set once the mirror has what was on disk."""
        self._awaited: list[int] = []
        self._ahead_of_pool = 0
        self._empty()
        self.narrowing = narrowing
        self._tell_sources()

    @property
    def name(self) -> str:
        """What the pool calls this mirror."""
        return copy_name(self.resource, self.narrowing.id if self.narrowing else "")

    @property
    def has_its_narrowing(self) -> bool:
        """Whether the mirror's objects were listed under the present narrowing, or like it under none."""
        shape = self.cacher.mirror.shape
        return shape is not None and copy_name(self.resource, shape.type.narrowing) == self.name

    def answers(self, has_topology: bool) -> bool:
        """Whether the mirror has all that a reader is shown, with or without the `servicetopology` filter."""
        return has_topology or not self.narrowing

    def narrow(self, narrowing: Narrowing) -> None:
        """Has a narrowed mirror listed again under another rule. Until then it serves what it has."""
        if narrowing != self.narrowing:
            self.narrowing = narrowing
            self._tell_sources()
            self.reflector.list_again()
            self.reflector.set_live(False)
            self.changed.notify()

    def _tell_sources(self) -> None:
        self.cloud_source.narrowing = self.narrowing.id if self.narrowing else ""
        if self._pool_source:
            self._pool_source.narrowing = self.cloud_source.narrowing
        if self._route:
            self._route.narrowing = self.narrowing

    @property
    def awaited(self) -> int:
        """The version that this hub needs from the pool, and that the gateway may be holding back; 0 if none."""
        return max([self._ahead_of_pool, *self._awaited]) if self._is_held_back_from_pool else 0

    @property
    def _is_held_back_from_pool(self) -> bool:
        is_delayed = self._route and (self.narrowing or self.resource == NODES)
        return bool(is_delayed) and self.choice.origin is SourceKind.COORDINATOR

    def flush(self, version: int) -> None:
        """Asks the gateway, if that is the source, for what it is holding back up to the version."""
        if self._route:
            self._route.flush(version)

    def _empty(self) -> None:
        self.cacher = Cacher(local_readers=True)
        self.cacher.is_live = lambda: self.live
        self.reflector = Reflector(self.resource, self.cacher.mirror, self._feed_changed)
        self.reflector.on_fork = lambda: self.cloud_source.note_restore(self.cacher.mirror)
        self._prover = FreshnessProver(self._cloud, self.resource, self.cacher.mirror, self.cacher.changed)
        self.proven = False
        """Whether a source has confirmed the mirror's content, so that it is more than a copy from disk."""
        self._saved_at = 0
        self._broken_since = NEVER

    @property
    def live(self) -> bool:
        fed = self.choice.origin is SourceKind.CLOUD or self._pool_facts().feed is FeedState.LIVE
        return self.reflector.live and fed

    @property
    def bytes_served(self) -> int:
        return self._served_earlier + self.cacher.bytes_served

    def status(self) -> dict[str, Any]:
        mirror = self.cacher.mirror
        return {
            "source": "disk" if self.from_disk else self.source,
            "reason": self.reason,
            "synced": self.proven or self.from_disk,
            "live": self.live,
            "objects": len(mirror),
            "resourceVersion": str(mirror.version) if mirror.shape else "",
            "encoding": mirror.shape.encoding.name.lower() if mirror.shape else None,
            "watchers": self.cacher.watchers,
            "narrowed": bool(self.narrowing),
        }

    @property
    def from_disk(self) -> bool:
        """Whether the mirror holds the copy that was saved on disk, and no source has confirmed that yet."""
        mirror = self.cacher.mirror
        return not (self.proven or mirror.epoch_over) and mirror.shape is not None and mirror.version == self._saved_at

    async def prove(self, span: Span, patience: float) -> Proof | None:
        """Waits until the mirror has every write to the span that finished before this call.

        Returns None if the cloud gives no proof, or the mirror is still behind after `patience` seconds.
        """
        cacher, proof = self.cacher, await self._prover.prove(span)
        if not proof or proof.holds:
            return proof
        self._awaited.append(proof.last_write)
        try:
            self.flush(proof.last_write)
            self._report_awaited()
            return proof if await cacher.changed.until(lambda: proof.holds, patience) else None
        finally:
            self._awaited.remove(proof.last_write)
            self._report_awaited()

    def _report_awaited(self) -> None:
        if self._is_held_back_from_pool:
            self.changed.notify()

    def forget_history(self) -> None:
        """Ends the mirror's epoch after a restore or a rebuild. Nothing is served until it has been listed again."""
        if self.cacher.mirror.shape:
            self.cacher.mirror.end_epoch()
            self.proven, self._saved_at = False, -1
            self.reflector.list_again()
            self.cacher.changed.notify()
        elif not self.loaded.is_set():
            self._restored_while_loading = True

    def state(self) -> MirrorState:
        link = self._link
        # The pool may fill a mirror while this hub's link is down, but reads do not wait for that if a copy is saved.
        hopeless = link.down and self.choice.origin is SourceKind.CLOUD
        stands_in = self.from_disk and (link.down or link.unheard)
        return MirrorState(
            self.cacher.mirror,
            starting=not (self.proven or self.problem or hopeless or stands_in),
            proven=self.proven,
            watching=self.reflector.live and not self._restores.pending,
        )

    async def run(self) -> None:
        try:
            if not await self._saved.resume(self.resource, self.cacher.mirror, narrowed=bool(self.narrowing)):
                self.reflector.list_again()
            self._saved_at = self.cacher.mirror.version
            self.loaded.set()
            if self._restored_while_loading:
                self.forget_history()
            self.changed.notify()
            self.choice = self._choose()
            while True:
                log.info("choosing a source", resource=str(self.resource), source=self.source, why=self.choice.reason)
                await first_of(self._read(self.choice.origin), self._until_source_changes())
        finally:
            self.close()

    def close(self) -> None:
        """Saves the mirror and ends its watches. `run` must be cancelled too."""
        self._saved.stop(self.cacher.mirror)
        self.loaded.set()
        self._close_mirror()

    def _close_mirror(self) -> None:
        self._prover.cancel()
        self.cacher.close()

    @property
    def source(self) -> str:
        if self._route and self._route.in_use:
            return "gateway"
        return (self.choice.origin or SourceKind.COORDINATOR).value

    @property
    def reason(self) -> str:
        """Why the mirror reads from its current source, or why it cannot."""
        detour = self._route.why_not if self._route and self.choice.origin is SourceKind.CLOUD else ""
        notes = [f"the gateway is not used: {detour}"] if detour else []
        notes += ["it may lack other pools' endpoints"] if self.narrowing else []
        return self.problem or "; ".join([self.choice.reason, *notes])

    @property
    def gateway_problem(self) -> str:
        route = self._route
        return route.why_not if route and route.at_fault and self.choice.origin is SourceKind.CLOUD else ""

    @property
    def is_refused_by_gateway(self) -> bool:
        return bool(self._route and self._route.refused)

    def _pool_facts(self) -> PoolFacts:
        membership = self._membership
        if not membership:
            return PoolFacts(Contact.OFF)
        facts = dataclasses.replace(
            membership.facts(self.name),
            cloud_expired=self.reflector.expired_by is self.cloud_source,
            from_disk=self.from_disk or self.cacher.mirror.epoch_over,
        )
        if self.narrowing and facts.feed is FeedState.DECLINED:
            # The leader may be about to learn of the same change. If it does not, the registry turns to the whole.
            facts = dataclasses.replace(facts, feed=FeedState.STARTING)
        return dataclasses.replace(facts, contact=Contact.LOST) if now() < self._shun_until else facts

    def _choose(self) -> SourceChoice:
        return self._chooser.choose(now(), self._pool_facts(), self.cacher.mirror)

    async def _until_source_changes(self) -> None:
        origin, narrowing, seen = self.choice.origin, self.narrowing, None
        while True:
            self.choice = self._choose()
            if seen != (seen := (self.reflector.live, self.proven, self.problem)):
                self.cacher.changed.notify()  # wakes the requests that wait on this mirror
            if self.choice.origin is not origin or self.narrowing is not narrowing:
                return
            wait = self.choice.review_at - now()
            await self._wake.wait(None if wait == NEVER else wait)

    async def _read(self, origin: SourceKind | None) -> None:
        if origin is None:
            await asyncio.Future()

        async def until_fed() -> None:
            """Waits until the source is the cloud, or a copy that a leader keeps live.

            An open watch outlasts a leader, but no new list or watch is made of a copy that no leader vouches for.
            """
            await self._wake.until(lambda: origin is SourceKind.CLOUD or self._pool_facts().feed is FeedState.LIVE)

        self._pool_failures = 0
        attempt = partial(self._attempt, origin)
        await run_forever(attempt, Backoff(0.1, 30), went_well=self._is_well, link=self._link, until_ready=until_fed)

    async def _attempt(self, origin: SourceKind | None) -> None:
        began = now()
        try:
            await self._read_once(origin)
            self._pool_failures = 0
        except PEER_ERRORS as error:
            was_steady = self._is_well() and now() - began > _STEADY_SECONDS
            self._pool_failures = 1 if was_steady else self._pool_failures + 1
            if origin is SourceKind.COORDINATOR and self._pool_failures >= _COORDINATOR_ATTEMPTS:
                self._shun_until = now() + _SHUN_SECONDS
            self._failed(error, origin)
            raise

    def _is_well(self) -> bool:
        return self.proven and not self.problem

    async def _read_once(self, origin: SourceKind | None) -> None:
        allowed = await self._authorizer.node_may_mirror(self.resource)
        if allowed is False:
            raise _NotForThisNodeError(
                403, "Forbidden", f"this node may not list and watch {self.resource.qualified_name}"
            )
        if allowed is None and not self.proven:
            raise unavailable(f"the cloud has not said whether this node may read {self.resource.qualified_name}")
        if origin is SourceKind.COORDINATOR and self._pool_source:
            await self._read_pool(self._pool_source)
            return
        if self._pool_source and self._pool_has_more():
            # Resuming from the pool's copy, even an old one, may save a list on the link.
            with contextlib.suppress(*PEER_ERRORS):
                await self.reflector.fill(self._pool_source)
        await self._wake.until(lambda: not self._would_list_in_vain())
        await (self._route.feed(self.reflector, self._read_apiserver) if self._route else self._read_apiserver())

    def _would_list_in_vain(self) -> bool:
        """Whether a leader should delay its relist because its link is down.

        Until the link is up it may still step down, and its successor would list again.
        """
        pool = self._pool_facts()
        return pool.leading and pool.cloud_expired and not pool.cloud_healthy

    async def _until_history_is_checked(self) -> None:
        if self._restores.pending and not self._link.healthy:
            self._link.check()
        await self._restores.settled()

    async def _read_apiserver(self) -> None:
        await self.cloud_source.feed(self.reflector, self._cloud.until_ready if self.cacher.mirror.shape else None)

    def _pool_has_more(self) -> bool:
        membership, mirror = self._membership, self.cacher.mirror
        head = membership.head(self.name) if membership and membership.can_resume_from(self.name) else None
        if head is None or not mirror.shape:
            return head is not None
        return self.from_disk and mirror.continues(head.epoch) and head.version > mirror.version

    async def _read_pool(self, source: CoordinatorSource) -> None:
        try:
            await self.reflector.follow(source)
        except ApiError as error:
            if error.code != 504:
                raise
            self._ahead_of_pool = self.cacher.mirror.version
            self._report_awaited()
            # A mirror that is ahead of the pool has usually just read from the cloud. But it may have missed a restore.
            if self._link.healthy:
                with contextlib.suppress(*PEER_ERRORS):
                    await self.cloud_source.check_for_restore(self.cacher.mirror)

    async def _check_pool_list(self, entries: list[CachedObject], epoch: str) -> None:
        """Asks the cloud to confirm a list from the coordinator, which may hold objects from before a restore.

        A first list is accepted without that check if a leader keeps the copy live.
        """
        mirror, link = self.cacher.mirror, self._link
        if mirror.epoch_over:
            if not link.down:
                await self.cloud_source.require_present_history(entries)
        elif link.healthy and (
            epoch != mirror.epoch if mirror.shape else self._pool_facts().feed is not FeedState.LIVE
        ):
            with contextlib.suppress(LinkError, ApiError):
                await self.cloud_source.require_present_history(entries)

    def _failed(self, error: Exception, origin: SourceKind | None) -> None:
        if origin is SourceKind.CLOUD and isinstance(error, LinkError):
            self._link.check()
        refused = origin is SourceKind.CLOUD and isinstance(error, ApiError) and error.code in REFUSALS
        self.declined = refused or isinstance(error, _NotForThisNodeError)
        if origin is SourceKind.COORDINATOR and not self.proven and not self.declined and not self._link.down:
            log.debug("the coordinator did not fill the mirror", resource=str(self.resource), error=str(error))
            self.changed.notify()
            return  # clients go on waiting: this ends with the coordinator's answer, or at the cloud
        self._failures.note(str(error), goes_on=self._is_failing, resource=str(self.resource), source=self.source)
        self._is_failing = True
        self.problem = str(error)
        # A mirror that keeps failing to decode what the cloud sends would hide the cloud's changes, so it is emptied.
        hides_cloud = origin is SourceKind.CLOUD and isinstance(error, WireError)
        self._broken_since = min(self._broken_since, now()) if hides_cloud else NEVER
        if self.cacher.mirror.shape and (self.declined or now() - self._broken_since > _BROKEN_SECONDS):
            self._close_mirror()
            self._served_earlier += self.cacher.bytes_served
            emptied = self.cacher.mirror
            self._empty()
            self._saved.begin_again(emptied, self.cacher.mirror)
        self.changed.notify()

    def _feed_changed(self) -> None:
        if self.reflector.listing:
            self.problem = ""  # so that the pool waits for this list, however slow the link
        if self.reflector.live:
            if self.reflector.following is self.cloud_source and not self._link.healthy:
                self._link.check()
            self.proven = not self.cacher.mirror.epoch_over
            self.problem, self.declined, self._broken_since = "", False, NEVER
            self._is_failing, self._ahead_of_pool = False, 0
        self.changed.notify()
