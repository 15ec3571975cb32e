"""Publishes a leader's mirror to the coordinator."""

from __future__ import annotations

import asyncio
from itertools import chain
from urllib.parse import urlencode

from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.errors import PEER_ERRORS, ApiError, suppress_codes, unavailable
from kubewire.mirror import Mirror
from kubewire.reflector.consistency import Span
from kubewire.reflector.metadata import NOTHING
from kubewire.runtime.logs import FailureLog, log
from kubewire.runtime.tasks import Backoff
from poolapi.protocol import BATCH_EVENTS, SNAPSHOT, FeedState, Fence, ResourceHead, WriteHeader, encode_record
from yurthub.mirrors.controller import MirrorController
from yurthub.mirrors.publishing import PublishStep, next_step
from yurthub.pool.coordinators import Coordinators

_RECHECK_SECONDS = 2.0
_CATCH_UP_SECONDS = 3.0
_BATCH_BYTES = 512 * limits.KIB


class Publisher:
    """Keeps the coordinator's copy of one resource equal to this hub's mirror, for one term as leader."""

    def __init__(self, controller: MirrorController, coordinators: Coordinators, fence: Fence) -> None:
        self.controller, self.fence, self.name = controller, fence, controller.name
        self._coordinators = coordinators
        self._in_step = False
        self.problem = ""
        self._failures = FailureLog("could not write to the coordinator")

    @property
    def state(self) -> FeedState:
        if self.controller.declined:
            return FeedState.DECLINED
        if self._reads_cloud() and self._in_step:
            return FeedState.LIVE
        return FeedState.STALLED if self.problem or self.controller.problem else FeedState.STARTING

    def _reads_cloud(self) -> bool:
        return self._follows_cloud() and self.controller.reflector.live

    def _may_write(self) -> bool:
        """Whether the mirror is live, or the cloud has resumed it and it can add to the pool's copy.

        On a quiet resource it takes seconds to show that a mirror is live, and events need not wait for that.
        """
        view, mirror = self._coordinators.view, self.controller.cacher.mirror
        head = view.heads.get(self.name) if view else None
        adds = head and mirror.continues(head.epoch) and head.version >= mirror.floor
        return self._reads_cloud() or bool(adds and self._follows_cloud() and self.controller.reflector.watching)

    def _follows_cloud(self) -> bool:
        return (
            self.controller.reflector.following is self.controller.cloud_source
            and self.controller.proven
            and self.controller.has_its_narrowing
        )

    async def run(self) -> None:
        backoff = Backoff(0.1, 5)
        while True:
            # Only what the cloud has confirmed since this hub began to lead is published.
            await self.controller.changed.until(self._may_write)
            try:
                await self._publish(backoff)
            except PEER_ERRORS as error:
                if isinstance(error, ApiError) and error.code == 415:
                    self.controller.reflector.hold_as_json(
                        "the coordinator is of an older release, which lacks a field"
                    )
                self._failures.note(str(error), goes_on=self.problem, resource=str(self.controller.resource))
                self.problem = str(error)
            self._set_in_step(False)
            await asyncio.sleep(backoff.delay())

    async def _publish(self, backoff: Backoff) -> None:
        """Writes the mirror's changes to the coordinator. Returns if either side drops its copy, or the epoch ends."""
        cacher = self.controller.cacher
        mirror, name = cacher.mirror, self.name
        head = (await self._coordinators.client.view()).heads.get(name)
        if head and head.epoch == mirror.epoch and head.version >= mirror.floor:
            await self._check_for_restore(head, mirror)
        checked = None
        while not (cacher.closed or mirror.epoch_over):
            move = next_step(head, mirror)
            if move is PublishStep.REPLACE or not head:
                self._set_in_step(False)
                head = await self._replace(head, mirror)
            elif move is PublishStep.APPEND:
                head = await self._append(head, mirror)
            else:
                self._set_in_step(True)
                await cacher.changed.wait(_RECHECK_SECONDS)
                view = self._coordinators.view
                if view and view.feed(name) is FeedState.STALLED and name not in view.heads:
                    return
                # A coordinator that has crashed lacks the last bookmarks. But the view may also just be old.
                if view and view is not checked and view.heads.get(name, head).version < head.version == mirror.version:
                    checked, head = view, (await self._coordinators.client.view()).heads.get(name)
                continue
            backoff.reset()
            if mirror.version >= head.version and len(mirror.events_after(head.version, _BATCH_BYTES)) < BATCH_EVENTS:
                self._set_in_step(True)

    async def _check_for_restore(self, head: ResourceHead, mirror: Mirror) -> None:
        """Starts a new epoch if the coordinator's copy is from before a restore.

        A leader that listed after the restore knows nothing of it, and would otherwise append to the old history.
        """
        same = await self._has_same_state(head, mirror)
        if head.version > mirror.version:
            if not await self.controller.cloud_source.has_reached(head.version):
                same = False
            elif not same:  # the events between may still be on their way
                if not await self.controller.prove(Span(), _CATCH_UP_SECONDS):
                    raise unavailable("the cloud has not shown that this hub's mirror is as new as the pool's")
                same = await self._has_same_state(head, mirror)
        if mirror.shape and not same:
            if not self.controller.narrowing:  # two narrowed mirrors also differ if they were listed at other times
                log.warning("the pool's copy is from before the cluster was restored", resource=self.name)
            mirror.end_epoch()
            mirror.replace(mirror.shape, mirror.epoch_for_list(), mirror.version, list(mirror.snapshot().entries()))

    async def _has_same_state(self, head: ResourceHead, mirror: Mirror) -> bool:
        if head.version < mirror.floor:
            return True  # it will be replaced
        query = urlencode(NOTHING | {"resourceVersion": head.version, "resourceVersionMatch": "Exact"})
        target, fingerprint = f"{self.controller.resource.path}?{query}", mirror.fingerprint(head.version)
        with suppress_codes(ApiError, 410):
            client, narrowing = self._coordinators.client, head.shape.type.narrowing
            with await client.read(target, Encoding.JSON.value, head.epoch, fingerprint, narrowing) as reply:
                await reply.read()
            return True
        return False

    async def _append(self, head: ResourceHead, mirror: Mirror) -> ResourceHead:
        events = mirror.events_after(head.version, _BATCH_BYTES)[:BATCH_EVENTS]
        if len(events) > 1 and events[-1].size > _BATCH_BYTES:
            events.pop()  # it goes alone, to stay within what etcd takes in one request
        through = events[-1].entry.version if events else mirror.version
        write = WriteHeader(self.fence, head.generation, head.version, through, head.shape, head.epoch)
        return await self._coordinators.client.append(
            write, [encode_record(each.type, each.entry.raw) for each in events]
        )

    async def _replace(self, head: ResourceHead | None, mirror: Mirror) -> ResourceHead:
        # Upload the history too, so that a follower which is a little behind can resume and need not list.
        assert mirror.shape
        base, history = list(mirror.snapshot(mirror.floor).entries()), mirror.events_after(mirror.floor)
        records = chain(
            (encode_record(SNAPSHOT, entry.raw) for entry in base),
            (encode_record(event.type, event.entry.raw) for event in history),
        )
        write = WriteHeader(
            self.fence, head.generation if head else "", mirror.floor, mirror.version, mirror.shape, mirror.epoch
        )
        return await self._coordinators.client.replace(write, records)

    def _set_in_step(self, in_step: bool) -> None:
        if in_step != self._in_step:
            self._in_step = in_step
            self.problem = "" if in_step else self.problem
            self.controller.changed.notify()
