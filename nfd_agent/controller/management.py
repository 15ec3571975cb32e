"""Serves nfd-agent's management port."""

from __future__ import annotations

from collections.abc import Iterator

from kubewire.runtime.metrics import Metric, counter, gauge
from kubewire.runtime.program import release
from kubewire.server import web
from kubewire.server.management import ManagementHandler
from nfd_agent.controller.runner import Runner


class Management(ManagementHandler):
    """Shows one job's health, status and metrics."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._job = runner, runner.job

    async def why_not_ready(self) -> str:
        return "" if self._job.live else "; ".join(self._runner.problems) or "the first lists have not come yet"

    def status(self) -> web.Response:
        election = self._runner.election
        common = {
            "release": release(),
            "live": self._job.live,
            "role": "standalone" if not election else "leader" if election.leading else "standby",
            "leader": election.holder if election else None,
            "problems": self._runner.problems,
        }
        return web.json_response(self._job.status() | common)  # which can encode a file name that is not UTF-8

    def metrics(self) -> Iterator[Metric]:
        job, informers = self._job, self._job.informers.items()
        live = [(name, each.live) for name, each in informers]
        yield gauge("nfd_agent_view_live", "Whether a view is whole and current", live, "view")
        sizes = [(name, len(each.items)) for name, each in informers]
        yield gauge("nfd_agent_view_objects", "Objects in a view", sizes, "view")
        yield counter("nfd_agent_lists", "Whole lists read", [(name, each.lists) for name, each in informers], "view")
        writes = [(result, job.writes[result]) for result in ("done", "stale", "failed")]
        yield counter("nfd_agent_writes", "Writes, without those of the lease", writes, "result")
        yield counter("nfd_agent_steps", "Times that it compared and acted", self._runner.steps)
        yield gauge("nfd_agent_items", "Labels or rules in each state", job.states().items(), "state")
        yield gauge("nfd_agent_problems", "Problems in the status", len(self._runner.problems))
        yield gauge("nfd_agent_leader", "Whether it may write", job.may_write())
