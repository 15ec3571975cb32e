"""Keeps this coordinator's etcd a member of its pool's, by carrying out the steps that `membership` decides."""

from __future__ import annotations

import asyncio
import contextlib
import random
from collections.abc import Callable
from typing import Protocol

import msgspec

from coordinator.server.leases.local_etcd import Admission, LocalEtcd
from coordinator.server.leases.membership import Action, MemberState, Step, decide
from coordinator.server.leases.table import LeaseTable
from coordinator.server.store import StoreError
from kubewire.errors import PEER_ERRORS, ConfigError, describe, unavailable
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Signal, TaskOwner, now
from poolapi.etcd_roster import Roster, RosterEntry, host_of

_SETTLED_SECONDS, _UNSETTLED_SECONDS = 5.0, 0.5
_HANDOVER_SECONDS = 10.0  # etcd takes a member out only when the other has been connected for 5 s


class Greeting(msgspec.Struct, frozen=True):
    """A coordinator's answer to another's roster. Both go on with the later of the two."""

    state: MemberState
    roster: Roster | None


class Application(msgspec.Struct, frozen=True):
    """A pod's request to be made a member."""

    pod: str
    peer_url: str


class Peers(Protocol):
    """The way to the other coordinators' `EtcdMember`. Calls raise one of PEER_ERRORS."""

    async def greet(self, url: str, roster: Roster) -> Greeting: ...

    async def apply(self, url: str, application: Application) -> Admission: ...


class EtcdMember:
    """Runs the rounds of one coordinator, answers those of the others, and holds the table while its etcd votes."""

    def __init__(self, etcd: LocalEtcd, peers: Peers, read_roster: Callable[[], Roster | None]) -> None:
        self._etcd, self._peers, self._read_roster = etcd, peers, read_roster
        self._roster = etcd.roster
        self._pod = ""
        self._ran_at = now()
        self._changing, self._wake, self._following = asyncio.Lock(), Signal(), TaskOwner()
        self._table: LeaseTable | None = None
        self._logged = [""]
        self.step = Step(Action.WAIT, "the manager has not listed this pod yet")

    @property
    def may_start(self) -> bool:
        """Whether etcd has the files with which to start."""
        return self._etcd.admission is not None

    def table(self) -> LeaseTable:
        """Raises a 503 unless this coordinator's etcd has voted."""
        if self._table is None:
            raise unavailable(self.step.reason)
        return self._table

    async def run(self) -> None:
        try:
            while True:
                await self._wake.wait(_SETTLED_SECONDS if self.step.action is Action.READY else 0)
                try:
                    await self._round()
                except (*PEER_ERRORS, StoreError, ConfigError, OSError) as error:
                    self._note(Step(Action.WAIT, f"etcd's members cannot be changed yet: {describe(error)}"))
                await asyncio.sleep(_UNSETTLED_SECONDS)
        finally:
            await self._following.close()

    async def greet(self, roster: Roster) -> Greeting:
        self._take(roster)
        return Greeting(await self._state(), self._roster)

    async def admit(self, application: Application) -> Admission:
        """Makes a pod a learner, in place of any member that its node had. Raises ApiError or StoreError."""
        async with self._changing:
            own, host = await self._state(), host_of(application.peer_url)
            wanted = [(each.pod, each.host) for each in self._roster.wanted] if self._roster else []
            if not (own.serving and (admission := self._etcd.admission)):
                raise unavailable("etcd has no quorum")
            given = self._read_roster()
            if (application.pod, host) not in wanted or not (given and given.entry(application.pod)):
                raise unavailable("the manager has not told this coordinator of that pod")
            await self._etcd.keep_roster(given)
            for earlier in (each for each in own.members if each.host == host):
                await self._etcd.remove(earlier)
            await self._etcd.add_learner(application.peer_url)
            self._wake.notify()
            members = await self._etcd.members()
            if len(members) < 2:  # with these the pod would found a cluster
                raise unavailable("etcd has stopped")
            return msgspec.structs.replace(admission, members=members)

    async def hand_over(self) -> None:
        """Gives a lone voter's vote to the learner, before this pod ends. A pool of two then keeps its store."""
        host, deadline = host_of(self._etcd.peer_url), now() + _HANDOVER_SECONDS
        async with self._changing:
            while self._roster and self._roster.voters == 1:
                own = await self._state()
                if not (own.serving and len(own.members) == 2):
                    return
                mine, other = sorted(own.members, key=lambda each: each.host != host)
                try:
                    if other.learner:
                        await self._etcd.promote(other)
                    await self._etcd.remove(mine)
                    return
                except StoreError as error:
                    if now() > deadline:
                        log.warning("etcd's vote was not handed over", error=str(error))
                        return
                await asyncio.sleep(_UNSETTLED_SECONDS)

    async def _round(self) -> None:
        if given := self._read_roster():
            self._pod = given.own
            self._take(given)
        if fault := await self._etcd.check_files():
            return await self._act(Step(Action.DISCARD, fault))
        # Before the greetings: whoever admitted one of these members then has a roster that lists it.
        own = await self._state()
        if own.serving and self._table is None:
            self._following.spawn(self._follow())
        if own.serving:
            await self._etcd.make_room()
        if not (self._pod and (roster := self._roster)):
            return None
        entries = [each for each in roster.entries if each.pod != self._pod]
        answers = await asyncio.gather(*(self._greet(each, roster) for each in entries))
        if roster is self._roster:
            await self._act(decide(roster, own, dict(zip(entries, answers, strict=True)), now() - self._ran_at))
        return None

    async def _act(self, step: Step) -> None:
        self._note(step)
        etcd = self._etcd
        if step.action is Action.FOUND:
            await etcd.create(Admission.to_a_new_cluster(etcd.peer_url))
        elif step.through:
            through = random.choice(step.through)  # one may not have heard of this pod yet
            await etcd.create(await self._peers.apply(through.url, Application(self._pod, etcd.peer_url)))
        elif step.member:
            async with self._changing:
                await (etcd.promote if step.action is Action.PROMOTE else etcd.remove)(step.member)
        elif step.action is Action.DISCARD:
            await self._following.close()
            await etcd.discard()

    async def _state(self) -> MemberState:
        etcd = self._etcd
        if not (admission := etcd.admission):
            self._ran_at = now()
            # Another pod must not take one that is about to found a cluster for one that has none.
            return MemberState(self._pod, "pending" if self.step.action is Action.FOUND else "")
        sealed = etcd.sealed
        serving = sealed and await etcd.has_quorum()
        if members := await etcd.members():
            self._ran_at = now()
        known = members or (() if sealed else admission.members)
        return MemberState(self._pod, admission.cluster, known, sealed and bool(members), serving and bool(members))

    async def _greet(self, entry: RosterEntry, roster: Roster) -> MemberState | None:
        with contextlib.suppress(*PEER_ERRORS):
            greeting = await self._peers.greet(entry.url, roster)
            if greeting.roster:
                self._take(greeting.roster)
            if greeting.state.pod == entry.pod:
                return greeting.state
        return None

    def _take(self, roster: Roster) -> None:
        if not self._roster or roster.serial > self._roster.serial:
            self._roster = roster
            self._wake.notify()

    def _note(self, step: Step) -> None:
        if step.reason not in self._logged or (step.action is Action.READY and step != self.step):
            self._logged = [self._logged[-1], step.reason]  # a step that fails takes turns with its error
            say = log.warning if step.action is Action.DISCARD else log.info
            say("the etcd of the site's Leases", step=step.action.name.lower(), why=step.reason)
        self.step = step

    async def _follow(self) -> None:
        store = self._etcd.open_store()
        table = self._table = LeaseTable(store)
        try:
            await table.follow()
        finally:
            self._table = None
            table.close()
            await store.close()
