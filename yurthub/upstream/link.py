"""Tracks whether the cloud is reachable and working, over the route in use: the hub's own link, or a neighbour's."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import Any

from kubewire.client.messages import Response
from kubewire.errors import ApiError, LinkError, WireError, describe
from kubewire.runtime.logs import FailureLog, log
from kubewire.runtime.metrics import Metric, gauge
from kubewire.runtime.tasks import Signal, do_nothing, first_of, now
from yurthub.component import Component, Loops
from yurthub.config import Settings
from yurthub.upstream.client import CloudClient
from yurthub.upstream.health_check import ANSWER_SECONDS, BrokenCloudError, require_working

_SOONEST_SECONDS = 1.0
_LONGEST_PROBE = 120.0


class Link(Component):
    """Sends heartbeats to the cloud, and tells the rest of the hub whether the link is healthy or down."""

    essential = True

    def __init__(self, cloud: CloudClient, settings: Settings) -> None:
        self._cloud, self._settings = cloud, settings
        self.changed = Signal(cloud.changed)
        """Notified after each heartbeat, and when the credential or the route to the cloud changes."""
        self._wake, self._check_asked = Signal(), False
        self.confirmed_at = self.failed_at = self._down_since = float("-inf")
        self._began, self._stopping = now(), False
        self.beats_after_failure = 0
        """Counts the successful heartbeats that follow a failure. Watches that are backing off retry when it rises."""
        self.down = False
        """Whether no apiserver answers. At start-up the link is neither down nor healthy."""
        self.healthy = False
        """Whether an apiserver answers, and accepts the node's credential."""
        self.problem = "the cloud has not answered yet"
        self._doubted_at = self._checked_at = float("-inf")
        """When a reply or a wait last suggested a broken cloud, and when the last check began that found it working."""
        self._failure = ""
        self._failures = FailureLog("the link is not healthy")
        self.on_failure: Callable[[], None] = lambda: None
        self.confirm_cluster: Callable[[], Coroutine[Any, Any, None]] = do_nothing
        """Awaited before the link counts as up. `RestoreDetector` sets it to its check."""
        cloud.on_doubt = self._doubt

    def loops(self) -> Loops:
        return {"the link's heartbeat": self.monitor}

    def status(self) -> dict[str, Any]:
        session = self._cloud.node_session
        protocol = "HTTP/2" if session.http2_offered else "HTTP/1.1"
        return {"cloud": {"healthy": self.healthy, "server": str(session.endpoint), "protocol": protocol}}

    def problems(self) -> Iterable[str]:
        return [self.problem]

    def metrics(self) -> Iterator[Metric]:
        yield gauge("yurthub_cloud_healthy", "1 while the cloud answers the node.", self.healthy)

    def _doubt(self, *, at_once: bool = False) -> None:
        """Schedules a health check, at most once per heartbeat interval unless `at_once`.

        An aggregated API that fails all day must not cost a check for each of its errors.
        """
        if not self.down and (at_once or now() - self._checked_at > self._settings.heartbeat_interval_seconds):
            self._doubted_at = now()
            self.check()

    async def require_working(self, reply: Response) -> None:
        """Waits for a health check after a reply that `casts_doubt`. Raises LinkError if the cloud is broken."""
        self._doubt(at_once=not reply.header("audit-id"))
        since = self._doubted_at
        await self.changed.until(
            lambda: self._stopping or self.down or max(self._checked_at, self.failed_at) >= since,
            self._settings.longest_silence,
        )
        if self.down or self.failed_at >= since > self._checked_at:
            raise LinkError(self._failure)

    def check(self) -> None:
        """Asks for the next heartbeat to be sent soon, without waiting for the interval."""
        self._check_asked = True
        self._wake.notify()

    @property
    def is_confirmed(self) -> bool:
        """Whether the link is healthy, and no heartbeat has failed since the last that succeeded."""
        return self.healthy and self.failed_at <= self.confirmed_at

    @property
    def relayed(self) -> bool:
        return self._cloud.hop is not None

    @property
    def unheard(self) -> bool:
        """Whether the cloud has sent nothing since this hub started. The link may be dead, or only slow."""
        return self._cloud.traffic.last_received_at < self._began

    async def first_heartbeat(self) -> None:
        """Gives the cloud a moment to answer, so that what is on disk is not served while it can be reached."""
        left = self._began + self._settings.heartbeat_timeout_seconds - now()
        await self.changed.until(lambda: not self.unheard or self.failed_at >= self._began, left)

    async def until_confirmed(self, timeout: float) -> None:
        """Waits until a heartbeat that is sent from now on shows the link to be up."""
        since = now()
        self.check()
        await self.changed.until(lambda: self._stopping or (self.confirmed_at >= since and not self.down), timeout)

    def end_waits(self) -> None:
        self._stopping = True
        self.changed.notify()

    async def monitor(self) -> None:
        settings, traffic = self._settings, self._cloud.traffic
        failures = successes = 0
        while True:
            began, self._check_asked, hop = now(), False, self._cloud.hop
            try:
                refusal = await self._heartbeat()
            except (LinkError, WireError, TimeoutError) as error:
                if hop is not self._cloud.hop:
                    failures = 0
                    continue  # a failure of the old route says nothing about the new one
                # On a slow link the answer waits behind other data, and any byte is a sign of life.
                if isinstance(error, TimeoutError) and traffic.last_received_at > began:
                    failures = 0
                else:
                    failures, successes, self.failed_at = failures + 1, 0, now()
                    self._failure = describe(error)
                    self.on_failure()
                if failures >= settings.heartbeat_failed_retry or (failures and not self._patience()):
                    self._cloud.give_up()
                    state = "is not working" if isinstance(error, BrokenCloudError) else "cannot be reached"
                    self._set(down=True, problem=f"the cloud {state}: {describe(error)}")
            else:
                self.beats_after_failure += bool(failures or self.down)
                failures, successes = 0, successes + 1
                self.confirmed_at = began
                if not self.down or successes >= settings.heartbeat_healthy_threshold:
                    self._set(down=False, problem=refusal)
            self.changed.notify()
            await self._pause(in_doubt=(successes > 0) if self.down else (failures > 0), since=began)

    async def _pause(self, *, in_doubt: bool, since: float) -> None:
        settings, traffic = self._settings, self._cloud.traffic
        await asyncio.sleep(max(0, since + _SOONEST_SECONDS - now()))
        while not (in_doubt or self._check_asked):
            last_sign = max(since, traffic.last_received_at) if self.is_confirmed else since
            # Most outages are short, so a link that has just fallen is tried more often.
            eagerness = (since - self._down_since) / 4 if self.down else float("inf")
            due = last_sign + min(settings.heartbeat_interval_seconds, eagerness)
            if self.is_confirmed:
                due = max(due, traffic.vouched_until(settings.heartbeat_interval_seconds))
            if (left := due - now()) <= 0:
                return
            await self._wake.wait(min(left, ANSWER_SECONDS))
            if self._cloud.longest_wait > ANSWER_SECONDS:
                self._doubt()

    def _patience(self) -> float:
        """Returns how much longer the link may stay silent before it counts as down.

        Counting failures is not enough, because heartbeats that have to dial fail too slowly.
        """
        traffic = self._cloud.traffic
        last_sign = max(self._began, traffic.last_received_at, traffic.vouched_at)
        return max(0, last_sign + self._settings.longest_silence - now())

    async def _time_out(self, seconds: float) -> None:
        """Raises TimeoutError after `seconds`, or later if an unhealthy link is still receiving bytes.

        A link that is recovering needs the heartbeat's own answer, which may be queued behind a backlog.
        """
        began = now()
        await asyncio.sleep(seconds)
        while not self.healthy and self._cloud.traffic.last_received_at > began and (left := self._patience()):
            if now() - began > _LONGEST_PROBE:
                break
            await asyncio.sleep(left)
        raise TimeoutError

    async def _heartbeat(self) -> str:
        """Sends one heartbeat. Returns why the node cannot use a cloud that does answer, or "" if it can."""
        session, timeout = self._cloud.node_session, self._settings.heartbeat_timeout_seconds
        answered = await session.ping(timeout) if self.healthy else None
        if answered is False:
            raise TimeoutError
        # A ping is answered by a balancer too, and by an apiserver that has no etcd.
        in_doubt = not self.healthy or self._doubted_at > self._checked_at
        if answered and not in_doubt:
            return ""
        # With no connection open, the handshakes alone can take longer than a ping may.
        allowed = timeout + (0 if session.connected else session.dial_seconds)
        if session.connected and in_doubt:
            allowed = self._settings.longest_silence  # or a slow but working link could never recover
        allowed = allowed if self.down else min(allowed, max(self._patience(), timeout))
        began = self._doubted_at = now()
        try:
            await first_of(require_working(self._cloud, session), self._time_out(allowed))
        except ApiError:
            self._checked_at = began
            return "the apiserver refuses the node's credential"
        if not self.healthy:
            await first_of(self.confirm_cluster(), self._time_out(self._settings.longest_silence))
        self._checked_at = began
        return ""

    def _set(self, *, down: bool, problem: str) -> None:
        if problem:
            self._failures.note(problem, goes_on=not self.healthy and down == self.down)
        elif not self.healthy:
            log.info("the link is healthy", server=str(self._cloud.node_session.endpoint))
        self._down_since = self._down_since if self.down else now()
        self.down, self.healthy, self.problem = down, not problem, problem
