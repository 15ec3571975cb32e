"""A running manager: the election, the controllers' loops, and a port for health and metrics."""

from __future__ import annotations

import asyncio
import math
import secrets
import socket
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager

from coordinator.manager.admission import PoolLabeler
from coordinator.manager.approver import Approver
from coordinator.manager.authority import AuthorityKeeper, pool_authority
from coordinator.manager.autonomy import Autonomy
from coordinator.manager.controller import Controller, DeposedError
from coordinator.manager.fleet.hub_marker import HubMarker
from coordinator.manager.fleet.pool_keeper import PoolKeeper
from coordinator.manager.fleet.scrape import scrape_fleet
from coordinator.manager.fleet.settings_publisher import SettingsPublisher
from coordinator.manager.keyed_controller import KeyedController
from coordinator.manager.pools import Pools
from coordinator.manager.rollouts.daemon_set_controller import DaemonSetRollouts
from coordinator.manager.rollouts.metrics import rollout_metrics
from coordinator.manager.rollouts.release_controller import ReleaseRollouts
from coordinator.manager.state import SETTINGS, ClusterState
from kubewire.client.apiclient import ApiClient
from kubewire.client.leader_election import LeaderElection, LeaseTimings
from kubewire.errors import PEER_ERRORS, blaming, describe
from kubewire.runtime.logs import log
from kubewire.runtime.metrics import Metric, counter, gauge
from kubewire.runtime.program import EssentialTasks, release
from kubewire.runtime.tasks import Backoff
from kubewire.server import web
from kubewire.server.listener import json_reply, listen
from kubewire.server.management import ManagementHandler, metrics_reply
from poolapi import contract

LEASE = "yurthub-manager"
_RESYNC_SECONDS = 15.0  # some work falls due by the clock alone
_GATHER_SECONDS = 0.05


class _Manager(ManagementHandler):
    """Holds the controllers, runs their loops, and serves the manager's health, status and metrics."""

    def __init__(self, state: ClusterState, election: LeaderElection) -> None:
        self._state, self._election = state, election
        self._approver = Approver(state, self._may_act)
        self.autonomy = Autonomy(state, self._may_act)
        self.controllers: list[Controller] = [
            self._approver,
            self.autonomy,
            *(kind(state, self._may_act) for kind in (AuthorityKeeper, PoolLabeler)),
        ]
        self.daemon_sets = DaemonSetRollouts(state, lambda: self._may_act() and state.pools.live)
        self._releases = ReleaseRollouts(state, self._leads_fleet)
        self.keyed_controllers: list[KeyedController] = [
            Pools(state, self._may_act),
            HubMarker(state, lambda: self._may_act() and state.hubs.live),
            *(kind(state, self._leads_fleet) for kind in (PoolKeeper, SettingsPublisher)),
            self.daemon_sets,
            self._releases,
        ]
        self._failures: dict[str, list[str]] = {}

    def _may_act(self) -> bool:
        return self._election.leading and self._state.live

    def _leads_fleet(self) -> bool:
        return self._may_act() and self._state.hubs.live and self._state.pools.live

    async def drive(self, controller: Controller) -> None:
        state, backoff = self._state, Backoff(0.5, _RESYNC_SECONDS)
        while True:
            seen, controller.failures, controller.due = state.changes, [], math.inf
            try:
                if self._may_act():
                    await controller.reconcile()
            except DeposedError:
                pass
            except PEER_ERRORS as error:
                controller.failures.append(describe(error))
            for failure in set(controller.failures).difference(self._failures.get(controller.name, ())):
                log.warning("a controller has failed", controller=controller.name, error=failure)
            self._failures[controller.name] = controller.failures
            if not controller.failures:
                backoff.reset()
            pause = backoff.delay() if controller.failures else _RESYNC_SECONDS
            pause = min(pause, controller.due - time.time())
            await state.changed.until(lambda: state.changes != seen, pause)  # noqa: B023
            await asyncio.sleep(_GATHER_SECONDS)

    def _problems(self) -> list[str]:
        failures = [each for found in self._failures.values() for each in found[:10]]
        failures += [each for controller in self.keyed_controllers for each in controller.problems]
        return list(filter(None, [*self._state.problems, self._election.problem, *self.autonomy.problems, *failures]))

    async def why_not_ready(self) -> str:
        return "" if self._state.live else "; ".join(self._state.problems) or "the manager is reading the cluster"

    def status(self) -> web.Response:
        about = {"leading": self._election.leading, "leader": self._election.holder, "release": release()}
        return json_reply(about | {"problems": self._problems(), "pools": len(self._state.members)})

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Only the leader adds the fleet to its metrics, so that a sum over the replicas counts each hub once."""
        if (request.method, request.path) == ("GET", "/metrics") and self._leads_fleet():
            rollouts = rollout_metrics(self.daemon_sets.progress, self._releases.progress)
            return metrics_reply([*self.metrics(), *rollouts], await scrape_fleet(self._state))
        return await super().handle(request)

    def metrics(self) -> Iterator[Metric]:
        yield gauge("yurthub_manager_leader", "1 while this replica leads.", self._election.leading)
        yield gauge("yurthub_manager_healthy", "1 while it has no problem.", not self._problems())
        sizes = [(pool, len(nodes)) for pool, nodes in self._state.members.items()]
        yield gauge("yurthub_manager_pool_nodes", "Nodes in a pool.", sizes, "pool")
        yield gauge(
            "yurthub_manager_autonomous_nodes", "Nodes whose pods are kept.", self.autonomy.node_counts, "state"
        )
        verdicts = self.autonomy.verdict_counts
        yield gauge("yurthub_manager_absent_nodes", "Absent nodes of pools, by what was decided.", verdicts, "reason")
        answers = [(*labels, count) for labels, count in self._approver.answers.items()]
        yield counter("yurthub_manager_requests", "CSRs answered.", answers, "signer", "answer")
        if authority := pool_authority(self._state):
            end = authority.certificate.not_valid_after_utc.timestamp()
            yield gauge("yurthub_manager_ca_expiry_timestamp_seconds", "When the pool CA ends.", end)


@asynccontextmanager
async def run_manager(client: ApiClient, host: str, port: int, essentials: EssentialTasks) -> AsyncIterator[None]:
    """Runs the manager while the block runs. Raises ConfigError."""
    async with AsyncExitStack() as stack:
        stack.push_async_callback(client.close)
        with blaming("cannot read the settings that the yurthub chart installs", *PEER_ERRORS):
            settings = contract.ClusterSettings.of(await client.call("GET", SETTINGS))
        state, identity = ClusterState(client, settings), f"{socket.gethostname()}_{secrets.token_hex(4)}"
        election = LeaderElection(client, settings.namespace, LEASE, identity, LeaseTimings())
        election.on_change = state.note_change
        manager = _Manager(state, election)
        if port:
            await stack.enter_async_context(listen(manager.handle, host, port, flag="--port"))
        stack.push_async_callback(election.release)
        stack.push_async_callback(essentials.close)
        essentials.start(election.run(), *(each.run() for each in state.informers))
        essentials.start(
            manager.autonomy.follow(), manager.daemon_sets.follow(), *map(manager.drive, manager.controllers)
        )
        essentials.start(*(each.run() for each in manager.keyed_controllers))
        log.info("the manager is running", namespace=settings.namespace, release=release())
        yield
