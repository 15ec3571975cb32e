"""The management port: health, status and metrics."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric

from kubewire import web
from kubewire.errors import ApiError, no_such_path, unavailable
from kubewire.exposition import Exposition, family
from kubewire.program import release
from nfd_agent.runner import Runner


class Management:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._job = runner, runner.job
        self._exposition = Exposition(self._metrics)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.method not in ("GET", "HEAD"):
            raise ApiError(405, "MethodNotAllowed", "the management port is read-only")
        match request.path:
            case "/v1/readyz" if not self._job.live:
                raise unavailable("; ".join(self._runner.problems) or "the first lists have not come yet")
            case "/v1/healthz" | "/v1/readyz":
                return web.Response(text="OK")
            case "/v1/status":
                return web.json_response(self._status())  # which can encode a file name that is not UTF-8
            case "/metrics":
                return self._exposition.reply()
        raise no_such_path()

    def _status(self) -> dict[str, Any]:
        election = self._runner.election
        return self._job.status() | {
            "release": release(),
            "live": self._job.live,
            "role": "standalone" if not election else "leader" if election.leading else "standby",
            "leader": election.holder if election else None,
            "problems": self._runner.problems,
        }

    def _metrics(self) -> Iterator[Metric]:
        job, views = self._job, self._job.views.items()
        live = [(name, each.live) for name, each in views]
        yield family(Gauge, "nfd_agent_view_live", "Whether a view is whole and current", ["view"], live)
        sizes = [(name, len(each.items)) for name, each in views]
        yield family(Gauge, "nfd_agent_view_objects", "Objects in a view", ["view"], sizes)
        lists = [(name, each.lists) for name, each in views]
        yield family(Counter, "nfd_agent_lists", "Whole lists read", ["view"], lists)
        writes = [(result, job.writes[result]) for result in ("done", "stale", "failed")]
        yield family(Counter, "nfd_agent_writes", "Writes, without those of the lease", ["result"], writes)
        yield family(Counter, "nfd_agent_steps", "Times that it compared and acted", [], [[self._runner.steps]])
        yield family(Gauge, "nfd_agent_items", "Labels or rules in each state", ["state"], job.states().items())
        yield family(Gauge, "nfd_agent_problems", "Problems in the status", [], [[len(self._runner.problems)]])
        yield family(Gauge, "nfd_agent_leader", "Whether it may write", [], [[job.may_write()]])
