"""Takes up the pool's settings on this hub's turn, and undoes them unless the node still works.

    Applying -> restart with the new settings -> trial -> Applied
       |  ^                                        | fails
       |  '- fails too, so the link was at fault   v
       |          '------------------------- trial of the earlier settings -> Undone
       '-> Refused, if they are not valid

Settings reach the disk only after their trial, so a crash or a power cut during it undoes them too.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from kubewire.client.dial import Endpoint
from kubewire.errors import PEER_ERRORS, ConfigError, WireError, describe
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Backoff
from poolapi import contract
from poolapi.fleet import SettingsStatus
from poolapi.pool_settings import APPLIED, APPLYING, NO_SETTINGS, REFUSED, UNDONE, SettingsRollout
from yurthub.component import Component, Loops
from yurthub.config import Settings
from yurthub.credentials.node import NodeCredential
from yurthub.fleet.trial import why_not_working
from yurthub.identity.component import NodeIdentity
from yurthub.identity.stored_settings import StoredSettings, is_ignored, with_pool_settings
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link

MOST_TRIALS = 3
FALLBACK_SECONDS = 300.0


@dataclasses.dataclass(frozen=True)
class _Trial:
    """A revision that is being tried, and the hub's settings under it."""

    rollout: SettingsRollout
    settings: Settings


def _losing_nothing(new: Settings, earlier: Settings) -> Settings:
    """What a trial has removed from the disk could not be put back, so lower limits wait until it has passed."""
    kept = tuple(each for each in new.cache_exclude_resources if each in earlier.cache_exclude_resources)
    return dataclasses.replace(
        new,
        cache_exclude_resources=kept,
        cache_max_size=max(new.cache_max_size, earlier.cache_max_size),
        cache_max_idle=max(new.cache_max_idle, earlier.cache_max_idle),
        event_journal_size=max(new.event_journal_size, earlier.event_journal_size),
    )


def _own_servers(own: Settings) -> tuple[str, ...]:
    """A credential that is loaded for another `server-addr` leaves out its kubeconfig's server."""
    with contextlib.suppress(ConfigError):
        return own.server_addr or (NodeCredential(own, has_run=True).load().server,)
    return ()


class SettingsChange:
    """The state of a change of settings. It outlives the restarts of the components that a change causes."""

    def __init__(self, own: Settings) -> None:
        self.stored = StoredSettings(own)
        self.trial: _Trial | None = None
        self.fallback: tuple[str, ...] = ()
        """The node's own apiservers, once the pool's `server-addr` has failed for a while."""
        self.may_relay = True
        """Whether a neighbour's link counts in the last trial. It would hide a wrong `server-addr`."""
        self.failure = ""
        """Why the last trial failed, until the earlier settings have shown whether the new ones were the cause."""

    @property
    def settings(self) -> Settings:
        """The settings to start the components with."""
        in_force = self.stored.in_force
        if self.trial:
            return _losing_nothing(self.trial.settings, in_force)
        if self.fallback:
            servers = (*(in_force.server_addr or ()), *self.fallback)
            return dataclasses.replace(in_force, server_addr=servers, lb_mode="priority")
        return in_force

    @property
    def status(self) -> SettingsStatus | None:
        record, unusable = self.stored.record, self.stored.unusable
        if record.status and record.status.state == APPLIED:
            return SettingsStatus(record.revision, REFUSED, unusable) if unusable else self._applied()
        return record.status

    def _applied(self) -> SettingsStatus:
        record = self.stored.record
        kept = [name for name in record.settings if is_ignored(name, self.stored.own)]
        return SettingsStatus(record.revision, APPLIED, f"the node keeps its own {', '.join(kept)}" if kept else "")

    def note(self, revision: str, state: str, message: str = "") -> None:
        record = self.stored.record
        goes_on = state == APPLYING and record.status == SettingsStatus(revision, APPLYING)
        status = SettingsStatus(revision, state, message)
        self.stored.save(replace(record, status=status, trials=record.trials if goes_on else 0))
        if message:
            log.warning(f"the pool's settings were {state.lower()}", revision=revision, why=message)

    def begin(self, rollout: SettingsRollout, settings: Settings) -> str:
        """Returns why the trial cannot begin, or "". One that is not counted on disk could repeat a crash for ever."""
        if not (problem := self.stored.save(replace(self.stored.record, trials=self.stored.record.trials + 1))):
            self.trial = _Trial(rollout, settings)
            self.may_relay = settings.server_addr == self.stored.in_force.server_addr
        return problem

    def keep(self, rollout: SettingsRollout, settings: Settings) -> str:
        """Makes these the settings in force. Returns why they cannot be saved, or ""."""
        stored, earlier, status = self.stored, self.stored.record, SettingsStatus(rollout.revision, APPLIED)
        record = replace(earlier, revision=rollout.revision, settings=rollout.settings, status=status, trials=0)
        if problem := stored.save(record):
            stored.save(earlier)
        else:
            self.fallback = () if self.trial else self.fallback  # a trial has shown that the address works
            stored.in_force, stored.unusable, self.trial = settings, "", None
            log.info("the pool's settings are applied", revision=rollout.revision, settings=",".join(stored.names))
        return problem

    def undo(self, why: str) -> None:
        self.trial, self.failure = None, why


class PoolSettings(Component):
    """Follows the rollout in the pool's ConfigMap, and judges the trial that the components were started for."""

    def __init__(
        self,
        change: SettingsChange,
        cloud: CloudClient,
        link: Link,
        identity: NodeIdentity,
        report: Callable[[], Awaitable[None]],
        restart: Callable[[str], None],
    ) -> None:
        """`report` writes the Hub, and raises one of PEER_ERRORS. `restart` takes the reason."""
        self._change, self._cloud, self._link, self._identity = change, cloud, link, identity
        self._report, self._restart = report, restart
        self._running, self._node = change.settings, change.settings.node_name
        self._unreadable = ""

    def loops(self) -> Loops:
        return {"the pool's settings": self._run, "the fallback to the node's own apiservers": self._fall_back}

    def status(self) -> dict[str, Any]:
        stored = self._change.stored
        in_force = {name: stored.record.settings[name] for name in stored.names}
        shown = self._change.status and msgspec.structs.asdict(self._change.status)
        return {"poolSettings": shown and shown | {"inForce": in_force}}

    def problems(self) -> Iterable[str]:
        change = self._change
        yield self._unreadable
        yield change.stored.unusable and f"the pool's settings are not in force: {change.stored.unusable}"
        if change.fallback and not change.trial and self._link.healthy:
            in_use, pools = self._cloud.node_session.endpoint, change.stored.in_force.server_addr or ()
            if in_use.authority not in (Endpoint.parse(each).authority for each in pools):
                yield f"the pool's server-addr does not work, so the hub uses the node's own, {in_use}"

    async def _fall_back(self) -> None:
        """An address may be retired while a site is offline, and the correction can only come through another."""
        change, link, stored = self._change, self._link, self._change.stored
        while True:
            await link.changed.until(lambda: not (link.healthy or change.trial or change.failure or change.fallback))
            if await link.changed.until(lambda: link.healthy, FALLBACK_SECONDS):
                continue
            pools = stored.in_force.server_addr or ()
            if "server-addr" in stored.names and (own := [it for it in _own_servers(stored.own) if it not in pools]):
                change.fallback = tuple(own)
                await self._start_again("the pool's server-addr has not worked for five minutes")

    async def _run(self) -> None:
        def situation() -> object:
            return self._identity.pool_record, self._identity.is_in_no_pool

        change, backoff = self._change, Backoff(1, 120)
        if change.trial:
            await self._judge(change.trial)
        if change.failure:
            await self._find_cause()
        while True:
            await self._link.changed.until(lambda: self._link.healthy)
            seen = situation()
            try:
                await self._follow()
            except PEER_ERRORS as error:
                log.debug("the pool's settings have to wait", error=describe(error))
                await asyncio.sleep(backoff.delay())
            else:
                backoff.reset()
                await self._identity.changed.until(lambda: situation() != seen)  # noqa: B023

    async def _start_again(self, why: str) -> None:
        self._restart(why)
        await asyncio.Future()

    async def _why_not_working(self, renewals: int) -> str:
        return await why_not_working(self._node, self._cloud, self._link, renewals, may_relay=self._change.may_relay)

    async def _judge(self, trial: _Trial) -> None:
        failure = await self._why_not_working(renewals=2)
        if failure := failure or self._change.keep(trial.rollout, trial.settings):
            self._change.undo(failure)
            await self._start_again(f"the pool's settings failed their trial ({failure})")
        if self._change.settings != self._running:
            await self._start_again("the pool's settings have passed their trial, and lower the cache's limits")

    async def _find_cause(self) -> None:
        """A link that falls during a trial should not stop the rest of the site."""
        change, status = self._change, self._change.status
        assert status
        is_last = change.stored.record.trials >= MOST_TRIALS
        if is_last or not await self._why_not_working(renewals=1):
            change.note(status.revision, UNDONE, change.failure)
        change.failure = ""

    def _rollout(self) -> SettingsRollout | None:
        """Raises WireError."""
        if self._identity.is_in_no_pool and self._change.status:
            return SettingsRollout(NO_SETTINGS, {}, turn=self._node)
        return SettingsRollout.of(self._identity.pool_record)

    async def _follow(self) -> None:
        change, status = self._change, self._change.status
        try:
            rollout, self._unreadable = self._rollout(), ""
        except WireError as error:
            rollout, self._unreadable = None, f"cannot read the pool's settings: {error}"
        is_open = bool(status and status.state == APPLYING)
        if rollout and rollout.turn == self._node:
            if is_open or not status or status.revision != rollout.revision:
                await self._take_up(rollout)
        elif is_open and self._identity.pool_record:
            change.note(change.stored.record.revision, APPLIED)  # the turn has gone, and others wait for this

    async def _take_up(self, rollout: SettingsRollout) -> None:
        change, revision = self._change, rollout.revision
        try:
            settings = self._checked(rollout)
        except ValueError as error:
            return change.note(revision, REFUSED, str(error))
        if settings == change.stored.in_force:
            problem = change.keep(rollout, settings)
            return change.note(revision, REFUSED, problem) if problem else None
        change.note(revision, APPLYING)
        if change.stored.record.trials >= MOST_TRIALS:
            return change.note(revision, UNDONE, f"the hub restarted or lost the cloud in each of {MOST_TRIALS} trials")
        if self._identity.pool_record:
            await self._report()
            if await self._read_again() != rollout:
                return None
        if problem := change.begin(rollout, settings):
            return change.note(revision, REFUSED, problem)
        return await self._start_again(f"it is this node's turn to try revision {revision} of the pool's settings")

    def _checked(self, rollout: SettingsRollout) -> Settings:
        """Raises ValueError."""
        own = self._change.stored.own
        settings = with_pool_settings(own, rollout.settings)
        trusts_any = not self._cloud.credential.verify or own.discovery_token_unsafe_skip_ca_verification
        if trusts_any and settings.server_addr != own.server_addr:
            raise ValueError("server-addr cannot be set from the cloud on a node that does not pin the cluster's CA")
        return settings

    async def _read_again(self) -> SettingsRollout | None:
        """The watch may be behind, as after an outage. Nodes may list the ConfigMap, but not get it."""
        if not (record := self._identity.pool_record):
            return None
        named = {"fieldSelector": f"metadata.name={record['metadata']['name']}"}
        listed = await self._cloud.call("GET", contract.config_maps(record["metadata"]["namespace"]), query=named)
        return SettingsRollout.of(next(iter(listed["items"]), None))
