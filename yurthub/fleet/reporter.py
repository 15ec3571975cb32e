"""Writes this node's Hub object."""

from __future__ import annotations

import asyncio
import contextlib
import random
from dataclasses import dataclass, field
from typing import Any

import msgspec

from kubewire.client.rest import OBJECT_METADATA, Object
from kubewire.errors import PEER_ERRORS, ApiError, LinkError, WireError, describe
from kubewire.runtime.logs import FailureLog, log
from kubewire.runtime.program import release
from kubewire.runtime.tasks import Backoff, now
from poolapi.fleet import APPLY, FIELD_MANAGER, HUBS, REFRESH_SECONDS, HubStatus, as_time, hub_object
from poolapi.pool_settings import SettingsRollout
from yurthub.certificates.component import Certificates
from yurthub.component import Component, Components, Loops
from yurthub.fleet import report
from yurthub.fleet.installation import installation
from yurthub.fleet.pace import ReportPace
from yurthub.fleet.pool_settings import SettingsChange
from yurthub.fleet.readiness import Readiness, Verdict
from yurthub.fleet.usage import Usage
from yurthub.identity.component import NodeIdentity
from yurthub.pool.membership import Membership
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link
from yurthub.upstream.published import NO_CHART, PublishedSettings

_LOOK_SECONDS = 2.0
_WRITE_SECONDS = 30.0
_FAREWELL_SECONDS = 2.0
_RETRY_SECONDS = 300.0


@dataclass
class ReportMemory:
    """What the reports keep when the hub restarts its components."""

    pace: ReportPace = field(default_factory=lambda: ReportPace(random.random()))
    written: HubStatus = field(default_factory=HubStatus)
    verdict: Verdict = field(default_factory=Verdict)
    occasion: tuple[str, bool, str] = ("", False, "")
    restarting: bool = False
    """Whether the components are closing only to start again, which the cloud need not hear of."""


class Reporter(Component):
    """Applies the hub's status to its Hub when `ReportPace` says so, and a last time when the hub stops.

    A cluster without the chart has no Hubs. That is no problem of the hub's, so `status` alone shows a failure.
    """

    def __init__(
        self,
        hub: Components,
        memory: ReportMemory,
        cloud: CloudClient,
        link: Link,
        published: PublishedSettings,
        identity: NodeIdentity,
        certificates: Certificates,
        membership: Membership | None,
        usage: Usage,
        readiness: Readiness,
        change: SettingsChange,
    ) -> None:
        self._hub, self._memory, self._cloud, self._link, self._published = hub, memory, cloud, link, published
        self._identity, self._certificates, self._membership = identity, certificates, membership
        self._usage, self._readiness, self._change = usage, readiness, change
        self._writing = asyncio.Lock()
        self._failure, self._failures = "", FailureLog("the Hub object cannot be written")
        self._backoff, self._retry_at = Backoff(_LOOK_SECONDS, _RETRY_SECONDS), 0.0
        readiness.is_wanted = lambda: link.healthy and bool(memory.written.reported_at) and not self._failure

    def loops(self) -> Loops:
        return {"the reports to the cloud": self._run}

    def status(self) -> dict[str, Any]:
        reason = self._failure or ("" if self._identity.node.only else "the hub has not read its Node")
        return {"report": {"writtenAt": msgspec.to_builtins(self._memory.written.reported_at), "reason": reason}}

    async def close(self) -> None:
        """kubelet's Lease does not show a hub that has stopped unless kubelet goes through it, and then only late."""
        if self._memory.written.reported_at and self._link.healthy and not self._memory.restarting:
            with contextlib.suppress(*PEER_ERRORS):
                await self._write(self._status(running=False), _FAREWELL_SECONDS)

    async def write_now(self) -> None:
        """Returns once the Hub has the present status. Raises one of PEER_ERRORS."""
        async with self._writing:
            await self._write(self._status(), _WRITE_SECONDS)

    def _status(self, *, running: bool = True) -> HubStatus:
        usage, verdict = self._usage.current(), self._memory.verdict
        facts = HubStatus(
            pool=self._identity.pool or "",
            release=release(),
            role=self._membership.role if self._membership and running else "standalone",
            problems=tuple(self._hub.problems()) if running else (),
            offline_ready=verdict.ready,
            failed_checks=verdict.failed,
            certificates={kind: as_time(end) for kind, end in self._certificates.expiries().items()},
            last_outage=next(iter(usage.outages), None),
            link_bytes=usage.link_bytes,
            settings=self._change.status,
            installation=installation(),
        )
        return report.completed(facts, verdict.why_unknown, self._memory.written, self._cloud.time, running=running)

    def _occasion(self, node: Object) -> tuple[str, bool, str]:
        """The Hub goes with its Node and with the chart. Should anyone have deleted it, a rollout would miss it."""
        revision = self._memory.occasion[2]
        with contextlib.suppress(WireError):
            revision = found.revision if (found := SettingsRollout.of(self._identity.pool_record)) else revision
        return node["metadata"]["uid"], self._published.problem == NO_CHART, revision

    async def _run(self) -> None:
        memory, pace = self._memory, self._memory.pace
        while True:
            await self._link.changed.until(lambda: self._link.healthy)
            node = self._identity.node.only
            if node and memory.occasion != (occasion := self._occasion(node)):
                memory.occasion = occasion
                pace.forget()
                self._backoff.reset()
                self._retry_at = 0
            if node and now() >= self._retry_at and pace.is_due(self._status(), now()):
                try:
                    await self.write_now()
                except PEER_ERRORS as error:
                    self._failed(error)
            await asyncio.sleep(_LOOK_SECONDS)

    async def _write(self, status: HubStatus, seconds: float) -> None:
        if not (node := self._identity.node.only):
            raise LinkError("the hub has not read its Node", sent=False)
        name, query = node["metadata"]["name"], {"fieldManager": FIELD_MANAGER, "force": "true"}
        body = hub_object(name, node["metadata"]["uid"], status)
        self._memory.pace.forget()  # a write that fails may have been stored
        await self._cloud.call(
            "PATCH", f"{HUBS}/{name}", body, query=query, content_type=APPLY, accept=OBJECT_METADATA, seconds=seconds
        )
        self._memory.pace.wrote(status, now())
        self._memory.written, self._failure, self._retry_at = status, "", 0
        self._backoff.reset()

    def _failed(self, error: Exception) -> None:
        is_refusal = isinstance(error, ApiError) and error.code != 429 and error.code <= 500
        # Each try costs the link, and most refusals last until somebody installs or upgrades the chart.
        self._backoff.ceiling = REFRESH_SECONDS / 4 if is_refusal else _RETRY_SECONDS
        self._retry_at = now() + self._backoff.delay()
        if self._published.settings:
            self._failures.note(describe(error), goes_on=bool(self._failure))
        else:
            log.debug("the Hub object cannot be written", error=describe(error))
        self._failure = describe(error)
