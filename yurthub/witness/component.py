"""Answers the manager's questions about the pool's absent nodes."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable

from kubewire.client.rest import Object
from kubewire.errors import PEER_ERRORS, ApiError, WireError, describe
from kubewire.runtime.logs import FailureLog, log
from kubewire.runtime.tasks import Backoff, Signal, now
from poolapi.absences import FIELD_MANAGER, Question, Questions, Report, hub_object
from poolapi.fleet import APPLY, HUBS
from poolapi.pod_reports import PodReportUpdate
from yurthub.component import Component, Loops
from yurthub.identity.component import NodeIdentity
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link
from yurthub.witness.hearing import DEAF_SECONDS, Hearing
from yurthub.witness.probe import PROBE_SECONDS, accepts
from yurthub.witness.reports import Reports

_WRITE_SECONDS = 15.0


class Witness(Component):
    """Probes the nodes that the manager asks about, and reports on them in this node's Hub object."""

    def __init__(self, node_name: str, cloud: CloudClient, link: Link, identity: NodeIdentity) -> None:
        self._name, self._cloud, self._link, self._identity = node_name, cloud, link, identity
        self._hearing = Hearing()
        self._reports = Reports(node_name, self._hearing)
        self._changed = Signal(link.changed)
        self._unreadable = self._refused = self._cannot_probe = ""
        self._backoff, self._retry_at = Backoff(PROBE_SECONDS, 300), 0.0
        self._failures = FailureLog("the reports on absent nodes cannot be written")
        self._logged: dict[str, str] = {}
        identity.on_record.append((self._take_record, lambda why: None))

    def note_pool(self, news: PodReportUpdate | None) -> None:
        self._hearing.note_pool(news, now())

    def loops(self) -> Loops:
        return {"the reports on absent nodes": self._run}

    def problems(self) -> Iterable[str]:
        return [self._unreadable, *((self._refused, self._cannot_probe) if self._reports.asked else ())]

    async def _take_record(self, record: Object | None) -> None:
        try:
            questions, self._unreadable = Questions.of(record), ""
        except WireError as error:
            questions, self._unreadable = Questions(), f"cannot read which nodes the manager asks about: {error}"
        self._reports.ask(questions)
        self._changed.notify()

    async def _run(self) -> None:
        def has_work() -> bool:
            return self._link.healthy and not self._reports.idle

        while True:
            if self._link.healthy:
                self._hearing.note_cloud(now())
            if not has_work():
                await self._changed.until(has_work, DEAF_SECONDS / 4)
                continue
            began, self._cannot_probe = now(), ""
            await asyncio.gather(*map(self._probe, self._reports.asked))
            await self._write()
            await asyncio.sleep(began + PROBE_SECONDS - now())

    async def _probe(self, question: Question) -> None:
        if self._hearing.needs_probe(question.node, began := now()):
            try:
                accepted = await accepts(question.addresses, question.port)
            except OSError as error:
                self._cannot_probe = f"cannot probe the absent node {question.node}: {describe(error)}"
            else:
                self._hearing.note_probe(question.node, accepted=accepted, began=began, now=now())

    async def _write(self) -> None:
        cloud, node = self._cloud, self._identity.node.only
        if not (node and cloud.time_last_heard) or now() < self._retry_at:
            return
        if (reports := self._reports.begin_write(now(), cloud.time)) is None:
            return
        body = hub_object(self._name, node["metadata"]["uid"], reports)
        query = {"fieldManager": FIELD_MANAGER, "force": "true"}
        try:
            await cloud.call(
                "PATCH", f"{HUBS}/{self._name}", body, query=query, content_type=APPLY, seconds=_WRITE_SECONDS
            )
        except PEER_ERRORS as error:
            self._failures.note(describe(error), goes_on=bool(self._refused))
            # Any other failure is the link's, and the report may be a retraction that cannot wait.
            if isinstance(error, ApiError) and error.code < 500:
                self._refused = f"cannot report on the pool's absent nodes: {describe(error)}"
                self._retry_at = now() + self._backoff.delay()
                if not reports:  # what is left there is about no open question, and counts for nothing
                    self._reports.written()
        else:
            self._reports.written()
            self._refused = ""
            self._backoff.reset()
            self._log(reports)

    def _log(self, reports: list[Report]) -> None:
        findings = {each.node: each.finding.value for each in reports}
        for node, finding in findings.items() - self._logged.items():
            log.info("reported on a node that the cloud does not hear", node=node, finding=finding)
        self._logged = findings
