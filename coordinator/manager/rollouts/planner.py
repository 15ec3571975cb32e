"""Decides the next step of a rollout: its waves, its windows and each site's turn. No I/O.

    one node of a canary -> soak -> the other canaries -> soak -> wave 1 -> soak -> ... -> the sites with no label

| A node begins only if | So that |
|---|---|
| its image is there | no pod is stopped to wait for a download |
| no node of its site has a turn, even an offline one | a site never loses two nodes to a rollout |
| every earlier wave has soaked, and its window is open | a version is tested before it spreads |
| no node has failed, and few have gone silent with the version | one that breaks or cuts off nodes goes no further |

A wave waits for all of its online nodes, and for no offline one. But the canary wave needs one that runs the version.
A node that is unwell both before and after its change stops nothing.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from coordinator.manager.rollouts import model, progress
from coordinator.manager.rollouts.model import Image, Plan, Reason, Rules, Site, Target, listed
from coordinator.manager.rollouts.record import NO_WAVE, Record, Soak, Turn
from coordinator.manager.rollouts.terms import CANARY, LAST, wave_in_words
from poolapi.fleet import duration_in_words

MOST_AT_ONCE = 250
"""The limit for turns and for pulls. It bounds the record's size, and the load on a registry."""
MOST_RELAPSES = 3
MOST_SILENT = 2
_MOST_TURNS = 2 * MOST_AT_ONCE
_LIT_FOR_EACH_DARK = 5
"""Beyond the first few, one site in six may be offline after its change. Links do fail."""


def plan(revision: str, retry: str, before: Record | None, sites: Sequence[Site], rules: Rules, now: float) -> Plan:
    """Returns the next step towards `revision`. A new value of `retry` lifts a stop."""
    return Planner(revision, retry, before, sites, rules, now).plan()


class Planner:
    """Makes one plan. Each step changes `_record`, which is a copy."""

    def __init__(
        self, revision: str, retry: str, before: Record | None, sites: Sequence[Site], rules: Rules, now: float
    ) -> None:
        self._all, self._rules, self._now, self._due = sites, rules, int(now), math.inf
        ailing = set(before.ailing if before and before.revision == revision else ())
        self._sites = [
            dataclasses.replace(site, nodes=[it for it in site.nodes if not (it.updated and it.name in ailing)])
            for site in sorted(sites, key=lambda each: each.name)
            if site.terms.wave is not None
        ]
        self._nodes = {node.name: node for site in self._sites for node in site.nodes}
        self._site_of = {node.name: site for site in self._sites for node in site.nodes}
        self._is_spreading = not all(each.updated for each in self._nodes.values())
        self._begun = [site for site in self._sites if any(each.updated for each in site.nodes)]
        self._dark = [site.name for site in self._begun if not any(it.updated and it.online for it in site.nodes)]
        self._record = self._carried_over(revision, retry, before)
        self._canary = self._chosen_canary()
        self._wave = LAST

    def plan(self) -> Plan:
        record = self._record
        self._reopen_waves()
        self._follow_turns()
        self._find_failures()
        halt = self._halt()
        self._pass_waves(halted=bool(halt))
        offered = frozenset(() if halt else (each.name for each in self._nodes.values() if self._is_reached(each)))
        replacing = self._give_turns(offered)
        pulls = list(self._pulls(offered))
        reasons = {each.name: self._reason(each, halt) for each in self._all}
        shown = progress.summed_up(self._all, reasons, halt or self._own_reason(), self._wave)
        pulling = any(self._nodes[it].online and self._nodes[it].pull.image is Image.PULLING for it in offered)
        is_active = bool(pulls or pulling or (not halt and (record.soak or self._online_turns())))
        return Plan(record, shown, pulls, replacing, offered, is_active, self._due)

    def _carried_over(self, revision: str, retry: str, before: Record | None) -> Record:
        dark = len(self._dark)
        if before and (before.revision, before.retry) == (revision, retry):
            return replace(before, turns=dict(before.turns), dark_before=min(before.dark_before, dark))
        if before and before.revision == revision:
            turns = {name: Turn(was_ailing=turn.was_ailing) for name, turn in before.turns.items()}
            return replace(before, retry=retry, turns=turns, stop="", failed=[], soak=None, dark_before=dark)
        new = replace(Record.new(revision), retry=retry, dark_before=dark)
        if self._nodes and not self._is_spreading and not before:
            return replace(new, passed=LAST)
        # After a rollback most nodes have the revision already, and some have long been unwell.
        found = [name for name, node in self._nodes.items() if node.updated and not node.ready][:MOST_AT_ONCE]
        new.turns = dict.fromkeys(before.turns if before else (), Turn()) | dict.fromkeys(found, Turn(was_ailing=True))
        return replace(new, previous=before.revision, mend=self._broken_by(before, revision)) if before else new

    def _broken_by(self, abandoned: Record, revision: str) -> list[str]:
        is_suspect = abandoned.passed < LAST or revision == abandoned.previous
        changed = {name for name, turn in abandoned.turns.items() if turn.given}
        changed |= {name for name, node in self._nodes.items() if is_suspect and node.revision == abandoned.revision}
        unready = [name for name, node in self._nodes.items() if name in changed and not node.ready]
        return [*abandoned.mend, *abandoned.failed, *unready][:_MOST_TURNS]

    def _chosen_canary(self) -> str:
        """With no label, it is a site of the earliest wave that can begin.

        Once a node has begun, the choice stands unless the site goes offline between turns.
        """
        record = self._record
        if self._rules.on_request or any(each.terms.wave == CANARY for each in self._sites):
            return ""
        its = [node for site in self._sites if site.name == record.canary for node in site.nodes]
        if record.passed >= CANARY or any(it.online or record.turns.get(it.name, Turn()).given for it in its):
            return record.canary

        def fitness(site: Site) -> tuple[object, ...]:
            old = [each for each in site.nodes if each.online and each.is_old]
            cannot = not old or self._is_skipped(site)
            has_none = all(each.pull.image is Image.ABSENT for each in old)
            is_ailing = any(each.is_ailing for each in old)
            return cannot, site.terms.wave, not site.is_pool, not self._is_open(site), is_ailing, has_none

        return min(self._sites, key=fitness).name if self._sites else ""

    def _wave_of(self, site: Site) -> int:
        return CANARY if site.name == self._canary else site.terms.wave or CANARY

    def _is_open(self, site: Site) -> bool:
        return not site.terms.window or site.terms.window.is_open(self._now)

    def _holders(self, site: Site) -> list[Target]:
        return [each for each in site.nodes if each.name in self._record.turns]

    def _is_skipped(self, site: Site) -> bool:
        """Whether it cannot go on for a reason that may last, so that its wave does not wait for it."""
        return bool(site.terms.problem) or site.away or not all(each.online for each in self._holders(site))

    def _online_turns(self) -> list[str]:
        return [name for name in self._record.turns if self._nodes[name].online]

    def _has_elapsed(self, since: int, seconds: float) -> bool:
        if self._now < since + seconds:
            self._due = min(self._due, since + math.ceil(seconds))
        return self._now >= since + seconds

    def _reopen_waves(self) -> None:
        """Sites that join or return after their wave catch up at once, unless they outnumber those with the version."""
        record, begun = self._record, {each.name for each in self._begun}
        offered = {self._wave_of(each) for each in self._begun if self._rules.on_request}
        waiting = (it for it in self._sites if it.name not in begun and not self._is_skipped(it))
        waves = (self._wave_of(site) for site in waiting if any(each.online for each in site.nodes))
        if len(late := [it for it in waves if it <= record.passed and it not in offered]) > max(len(begun), 1):
            record.passed, record.soak = min(late) - 1, None

    def _follow_turns(self) -> None:
        record = self._record
        for site in self._sites:
            if record.passed < LAST or any(each.is_old for each in site.nodes):
                for node in site.nodes:
                    is_unsettled = node.changing or (node.online and node.updated and not node.ready)
                    if is_unsettled and len(record.turns) < _MOST_TURNS:
                        record.turns.setdefault(node.name, Turn())
        followed = {
            name: self._followed(self._nodes[name], it) for name, it in record.turns.items() if name in self._nodes
        }
        record.turns = {name: turn for name, turn in followed.items() if turn}
        # One that is ready and has never crashed was only slow, and waits for its wave like any other.
        caught = (self._nodes[name] for name in record.mend if name in self._nodes)
        record.mend = sorted({each.name for each in caught if not each.updated and (each.restarts or not each.ready)})

    def _followed(self, node: Target, turn: Turn) -> Turn | None:
        """Returns the turn as it stands now, or None if it is over."""
        if not node.online:
            return replace(turn, since=0, ready_at=0) if node.changing or (turn.given and node.updated) else None
        turn = replace(turn, since=turn.since or self._now)
        if node.is_old:
            return turn if turn.given else None
        if turn.ready_at and (not node.ready or node.restarts != turn.restarts):
            turn = replace(turn, since=self._now, ready_at=0, relapses=turn.relapses + 1)
        if not node.ready or turn.relapses >= MOST_RELAPSES:
            return turn
        turn = replace(turn, ready_at=turn.ready_at or self._now, restarts=node.restarts)
        if not self._has_elapsed(turn.ready_at, max(self._rules.settle, self._rules.soak if turn.first else 0)):
            return turn
        self._record.tried |= turn.first
        return None

    def _failure(self, node: Target) -> str:
        turn = self._record.turns.get(node.name)
        # Once every wave has passed, a pod that crashes is no longer the rollout's matter.
        if node.failure and (turn or self._record.passed < LAST or not node.updated):
            return node.failure
        if turn and turn.relapses >= MOST_RELAPSES:
            return f"it was ready, and then restarted or ceased to be ready {MOST_RELAPSES} times"
        if turn and turn.since and not turn.ready_at and self._has_elapsed(turn.since, self._rules.deadline):
            late = f"the new version was not ready within {duration_in_words(int(self._rules.deadline))}"
            return f"{late}: {node.detail}" if node.detail else late
        return ""

    def _is_excused(self, name: str) -> bool:
        """Whether it was unwell before, and the version is judged by other nodes."""
        record = self._record
        canaries = (node for site in self._sites if self._wave_of(site) == CANARY for node in site.nodes)
        has_judge = record.tried or self._rules.on_request or not all(each.is_ailing for each in canaries)
        was_ailing = self._nodes[name].updated and record.turns.get(name, Turn()).was_ailing
        return was_ailing and has_judge and len(record.ailing) < MOST_AT_ONCE

    def _find_failures(self) -> None:
        """A stop outlasts its evidence: the node may go offline, and a pod that crashes is ready now and then."""
        record = self._record
        failures = {name: why for name, node in self._nodes.items() if (why := self._failure(node))}
        for name in filter(self._is_excused, list(failures)):
            record.ailing, self._due = [*record.ailing, name], self._now + 1
            del failures[name]
        if failures:
            name, why = next(iter(failures.items()))
            site = self._site_of[name]
            where = f"{name} of {site.name}" if site.is_pool else name
            record.stop = record.stop or f"{where}, in {wave_in_words(self._wave_of(site))}, has failed: {why}"
            record.failed = sorted({*record.failed, *failures})[:MOST_AT_ONCE]

    def _halt(self) -> Reason | None:
        if self._record.stop:
            return Reason(model.STOPPED, self._record.stop)
        silent = sorted(
            name for name, turn in self._record.turns.items() if turn.given and not self._nodes[name].online
        )
        well = [site for site in self._sites if any(it.online and it.updated and it.ready for it in site.nodes)]
        if len(silent) > (min(len(well), MOST_SILENT) if self._record.tried else 0):
            why = "went offline while changing, which may be the cause; no other node begins"
            return Reason(model.SILENT, f"{listed(silent)} {why}")
        usual = max(1, min(len(well), MOST_SILENT + len(well) // _LIT_FOR_EACH_DARK))
        if self._record.passed < LAST and len(self._dark) - self._record.dark_before > usual:
            why = "went offline with the new version, which may be the cause; no other node begins"
            return Reason(model.SILENT, f"{listed(self._dark)} {why}")
        return None

    def _pass_waves(self, *, halted: bool) -> None:
        record = self._record
        waves = {self._wave_of(each) for each in self._sites} if self._is_spreading else set()
        for wave in sorted(each for each in {*waves, LAST} if each > record.passed):
            self._wave = wave
            if halted or not self._has_soaked([it for it in self._sites if record.passed < self._wave_of(it) <= wave]):
                record.soak = None if halted else record.soak
                return
            record.passed, record.soak, record.tried = wave, None, True

    def _has_soaked(self, sites: Sequence[Site]) -> bool:
        record, is_first = self._record, self._record.passed == NO_WAVE
        online = [node for site in sites for node in site.nodes if node.online]
        running = [each for each in online if each.updated and each.ready]
        awaited = [node for site in sites if not self._is_skipped(site) for node in site.nodes if node.online]
        is_whole = all(each.updated and each.ready for each in awaited)
        if not running:
            record.soak = None
            return is_whole and not is_first
        restarts = sum(node.restarts for site in sites for node in site.nodes if node.updated)
        falters = is_first and any(each.updated and not each.ready for each in online)
        if record.soak and (falters or (record.soak.wave, record.soak.restarts) != (self._wave, restarts)):
            record.soak = None
        # Where people choose the time, one who never does must not hold up the later waves.
        if not record.soak and not falters and (is_whole or (self._rules.on_request and self._wave < LAST)):
            record.soak = Soak(self._wave, self._now, restarts)
        if not (record.soak and self._has_elapsed(record.soak.since, self._rules.soak)):
            return False
        return not any(each.name in record.turns for each in online)

    def _is_reached(self, node: Target) -> bool:
        site = self._site_of[node.name]
        in_wave = self._wave_of(site) <= self._wave and not site.terms.problem
        return node.is_old and (in_wave or node.name in self._record.mend)

    def _may_begin(self, node: Target) -> bool:
        site = self._site_of[node.name]
        if not (node.online and node.pull.image is Image.THERE) or site.busy or self._rules.on_request:
            return False
        return node.name in self._record.mend or self._is_open(site)

    def _next_in(self, site: Site, offered: frozenset[str]) -> Target | None:
        """A node that is down already goes first, and the others wait for its image."""
        old = [each for each in site.nodes if each.online and each.name in offered]
        down = [each for each in old if each.name in self._record.mend] or [each for each in old if not each.ready]
        return min(filter(self._may_begin, down or old), key=lambda each: (each.goes_last, each.name), default=None)

    def _give_turns(self, offered: frozenset[str]) -> list[str]:
        record, replacing = self._record, []
        free = [site for site in self._sites if not self._holders(site)]
        # A turn that has not begun is taken up again, or back. Its site gets no other in the same plan.
        for name in [name for name in record.turns if self._nodes[name].is_old]:
            if name in offered and self._may_begin(self._nodes[name]):
                replacing.append(name)
            else:
                del record.turns[name]
                self._due = min(self._due, self._now + 1)
        room = min(self._rules.most_at_once, MOST_AT_ONCE) - len(self._online_turns())
        is_trying = any(each.first for each in record.turns.values())
        for site in sorted(free, key=self._wave_of):
            if len(record.turns) >= _MOST_TURNS or not (node := self._next_in(site, offered)):
                continue
            mends = node.name in record.mend
            first = not (record.tried or mends)
            if mends or (room > 0 and not (first and is_trying)):
                record.turns[node.name] = Turn(self._now, given=True, first=first, was_ailing=node.is_ailing)
                record.canary = site.name if site.name == self._canary and not mends else record.canary
                room, is_trying = room - 1, is_trying or first
                replacing.append(node.name)
        return replacing

    def _pulls(self, offered: frozenset[str]) -> Iterator[str]:
        """A site's first pull has the link to itself. The others may then find the image in the site."""
        room = MOST_AT_ONCE - sum(it.online and it.pull.image is Image.PULLING for it in self._nodes.values())
        for site in self._sites:
            online = [each for each in site.nodes if each.online]
            lacking = [each for each in online if each.name in offered and each.pull.image is Image.ABSENT]
            lacking.sort(key=lambda each: (each.name not in self._record.mend, each.ready, each.goes_last, each.name))
            if not any(each.updated or each.pull.image is Image.THERE for each in online):
                lacking = [] if any(each.pull.image is Image.PULLING for each in online) else lacking[:1]
            yield from (each.name for each in lacking[: max(room, 0)])
            room -= len(lacking)

    def _own_reason(self) -> Reason | None:
        """Returns what holds up the rollout as a whole, if no site does."""
        if self._record.soak:
            return progress.soaking(wave_in_words(self._wave), self._record.soak.since + self._rules.soak)
        canaries = [each for each in self._sites if self._wave_of(each) == CANARY]
        if self._wave == CANARY and all(self._is_skipped(it) or not any(n.online for n in it.nodes) for it in canaries):
            why = "no canary can try the version, so no other site gets it"
            return Reason(model.FOR_CANARY, f"{why}: waiting for {listed([each.name for each in canaries])}")
        return None

    def _reason(self, site: Site, halt: Reason | None) -> Reason:
        if site.terms.wave is None:
            return progress.left_out(site)
        window, turns = site.terms.window, self._record.turns
        is_reached = any(self._is_reached(each) for each in site.nodes if each.is_old)
        if is_closed := bool(window and is_reached and not self._rules.on_request and not self._is_open(site)):
            assert window
            self._due = min(self._due, window.opens_at(self._now))
        ahead = "" if is_reached else wave_in_words(self._wave)
        return progress.of_site(site, turns, self._rules, halt, ahead=ahead, is_closed=is_closed)
