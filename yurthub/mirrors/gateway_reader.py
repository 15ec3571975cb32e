"""Reads one resource from the cloud: through the gateway while that works, and otherwise from the apiserver."""

from __future__ import annotations

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from kubewire.api.resources import Resource
from kubewire.errors import PEER_ERRORS, ApiError, LinkError, expired
from kubewire.reflector.apiserver_source import ApiserverSource
from kubewire.reflector.cluster_history import Witness
from kubewire.reflector.reflector import Reflector, SourcePosition
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Backoff, Signal, first_of, now
from poolapi.deltastream import protocol
from poolapi.deltastream.client import EndedError, SilenceError
from poolapi.deltastream.deltas import MismatchError
from poolapi.deltastream.receiver import Receiver
from poolapi.topology import Narrowing
from yurthub.mirrors.gateway import GatewayDialer
from yurthub.upstream.meters import LinkMeters

_STEADY_SECONDS = 5.0
_SETTLE_SECONDS = 1.0
_LONGEST_REST = 600.0  # a try that gets as far as a handshake costs kilobytes
_LONGEST_CHEAP_REST = 30.0


class GatewayReader:
    """Feeds one mirror from the gateway's delta stream, and falls back to a watch of the apiserver."""

    def __init__(
        self,
        gateway: GatewayDialer,
        resource: Resource,
        source: ApiserverSource,
        meters: LinkMeters,
        changed: Signal,
        is_current: Callable[[], Awaitable[object]],
    ) -> None:
        self._gateway, self._resource, self._source = gateway, resource, source
        self._meters, self._changed, self._is_current = meters, changed, is_current
        self._backoff, self._rest_until = Backoff(1, _LONGEST_REST), 0.0
        self._bridge, self._wary = 0, False
        self._accepted: Receiver | None = None
        self.in_use = False
        self.why_not = ""
        self.at_fault = False
        """Whether `why_not` is a problem that needs an operator's attention."""
        self.refused = False
        """Whether the gateway answered, and `why_not` is about this resource alone."""
        self.narrowing: Narrowing | None = None

    def flush(self, version: int) -> None:
        if self._accepted:
            self._accepted.flush(version)

    def _note_skipped(self, skipped: protocol.Skipped) -> None:
        namespace, _, name = skipped.last_key.rpartition("/")
        self._source.skipped = Witness(self._resource, namespace, name, skipped.last_version) if name else None

    async def feed(self, reflector: Reflector, direct: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Feeds the reflector like `Reflector.follow`, through the gateway when possible.

        `direct` is the fallback, which reads from the apiserver. Only the apiserver's failures are raised.
        """
        mirror = reflector.mirror
        saves_a_list = (
            not mirror.shape or mirror.epoch_over or reflector.must_list or reflector.expired_by is self._source
        )
        try:
            if saves_a_list or now() >= self._rest_until:
                with contextlib.suppress(ApiError):  # `direct` knows what to make of a refusal
                    await self._subscribe(reflector, await self._source.locate(mirror))
            while not (self._accepted and await self._follow(reflector, self._accepted)):
                # The apiserver's watch ends only once the gateway has accepted, so a failed try costs no event.
                await first_of(direct(), self._until_accepted(reflector))
                if not self._accepted:
                    return
        except LinkError:
            self._forgive()  # the link failed, not the gateway, which is the cheaper way to catch up later
            raise
        finally:
            self._drop()

    async def _subscribe(self, reflector: Reflector, position: SourcePosition, bridge: int = 0) -> None:
        meters, resource = self._meters, self._resource
        receiver = Receiver(
            reflector,
            position,
            lambda size: meters.rebuilt.update({str(resource): size}),
            self._source.require_present_history,
            self.narrowing,
        )
        receiver.on_skipped = self._note_skipped
        try:
            connection = await self._gateway.connection()
            if self.narrowing and not await connection.offers(protocol.NARROWING):
                raise connection.failure or expired("it is of a release that cannot narrow endpoints")
            count, too_old = meters.receiver(resource, "gateway"), reflector.expired_by is self._source
            await receiver.open(connection, count, bridge=bridge, may_compare=too_old, wary=self._wary)
            self._accepted = receiver
        except PEER_ERRORS as error:
            self._rest(error)
        finally:
            if self._accepted is not receiver:
                receiver.close()

    async def _until_accepted(self, reflector: Reflector) -> None:
        mirror = reflector.mirror
        while not self._accepted:
            await self._changed.until(lambda: reflector.watching)
            await asyncio.sleep(max(self._rest_until - now(), _SETTLE_SECONDS))
            assert mirror.shape
            # A quiet resource has no event that would advance the mirror to the start of the gateway's history. But a
            # mirror that is proved current after the gateway named that resourceVersion has every event before it.
            bridge = self._bridge if self._bridge > mirror.version and await self._is_current() else 0
            position = SourcePosition(mirror.shape.type, mirror.epoch, mirror.version, is_cloud=True)
            await self._subscribe(reflector, position, bridge)

    async def _follow(self, reflector: Reflector, receiver: Receiver) -> bool:
        """Reads the gateway's stream until it ends. Returns True to subscribe again, or False to use the apiserver."""
        began, was_wary, self._wary = now(), self._wary, False
        self.in_use, self.why_not, self.at_fault = True, "", False
        log.info("reading through the gateway", resource=str(self._resource))
        try:
            await reflector.follow_stream(self._source, receiver.run())
        except PEER_ERRORS as error:
            if isinstance(error, MismatchError) and not was_wary:
                log.warning("asking the gateway for whole objects", resource=str(self._resource), why=str(error))
                self._meters.mismatches += 1
                self._wary = True
                return True
            if steady := now() - began > _STEADY_SECONDS:
                self._backoff.reset()
            if not (steady and _is_passing(error)):
                self._rest(error)
                return False
        finally:
            self.in_use = False
            self._drop()
        return True

    def _rest(self, error: Exception) -> None:
        young = isinstance(error, EndedError) and error.reason == protocol.TOO_YOUNG
        self._bridge = error.floor if isinstance(error, EndedError) else 0
        if young and self.at_fault:
            self._backoff.reset()  # the gateway has come back
        delay = self._backoff.delay()
        if young or (isinstance(error, LinkError) and not (error.sent or error.untrusted)):
            delay = min(delay, _LONGEST_CHEAP_REST * random.uniform(0.75, 1))
        self._rest_until, self.at_fault = now() + delay, not (isinstance(error, ApiError) and error.code == 410)
        self.refused = isinstance(error, EndedError)
        if str(error) != self.why_not:
            say = log.warning if self.at_fault else log.info
            say("reading from the apiserver, not the gateway", resource=str(self._resource), why=str(error))
        self.why_not = str(error)

    def _forgive(self) -> None:
        self._backoff.reset()
        self._rest_until, self.why_not, self.at_fault = 0.0, "", False

    def _drop(self) -> None:
        if self._accepted:
            self._accepted.close()
        self._accepted = None


def _is_passing(error: Exception) -> bool:
    """Whether a retry is likely to work, as after a replica stopped, a certificate was renewed or the hub lagged."""
    if isinstance(error, ApiError):
        return error.code == 410
    return isinstance(error, LinkError) and not isinstance(error, SilenceError)
