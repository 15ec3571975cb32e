"""Says in words where each site of a rollout stands, and the rollout as a whole. No I/O."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from coordinator.manager.rollouts import model
from coordinator.manager.rollouts.model import Image, Progress, Reason, Rules, Site, listed
from coordinator.manager.rollouts.record import Turn
from coordinator.manager.rollouts.terms import WAVE
from kubewire.runtime.clock import rfc3339

_MOST_TELLING_FIRST = (
    model.STOPPED,
    model.SILENT,
    model.NOT_PULLED,
    model.PROGRESSING,
    model.SOAKING,
    model.PULLING,
    model.FOR_WINDOW,
    model.FOR_REQUESTS,
    model.INVALID,
    model.FOR_CANARY,
    model.FOR_NODES,
    model.FOR_WAVE,
    model.HELD,
    model.COMPLETE,
)
_DONE = Reason(model.COMPLETE)


def soaking(what: str, until: float) -> Reason:
    return Reason(model.SOAKING, f"{what} runs the version, and is watched until {rfc3339(until)}")


def left_out(site: Site) -> Reason:
    if all(each.updated for each in site.nodes):
        return _DONE
    if site.terms.problem:
        return Reason(model.INVALID, f"Pool {site.name}: {site.terms.problem}")
    return Reason(model.HELD, f"Pool {site.name} has the label {WAVE}=hold")


def of_site(
    site: Site, turns: Mapping[str, Turn], rules: Rules, halt: Reason | None, *, ahead: str, is_closed: bool
) -> Reason:
    """`ahead` names the earlier wave that the site waits for, if it does."""
    holder = next((each for each in site.nodes if each.name in turns), None)
    old = [each for each in site.nodes if not each.updated]
    if not (holder or old):
        return _DONE
    if halt:
        return halt
    if holder and not holder.online:
        return Reason(model.FOR_NODES, f"{holder.name} went offline in its turn, and its site waits for it")
    if holder:
        if (turn := turns[holder.name]).first and turn.ready_at:
            return soaking(holder.name, turn.ready_at + rules.soak)
        return Reason(model.PROGRESSING, f"it is the turn of {holder.name}")
    if site.terms.problem:
        return left_out(site)
    if not (online := [each for each in old if each.online]):
        return Reason(model.FOR_NODES, f"offline: {listed([each.name for each in old])}")
    if ahead:
        return Reason(model.FOR_WAVE, f"{site.name} waits for {ahead}")
    if stuck := next((each for each in online if each.pull.problem), None):
        return Reason(model.NOT_PULLED, f"{stuck.name} cannot get the image: {stuck.pull.problem}")
    if lacking := [each.name for each in online if each.pull.image is not Image.THERE]:
        return Reason(model.PULLING, f"the image is on its way to {listed(lacking)}")
    if rules.on_request:
        return Reason(model.FOR_REQUESTS, f"the version is offered to {listed([each.name for each in online])}")
    if is_closed:
        return Reason(model.FOR_WINDOW, f"{site.name} waits for its window, {site.terms.window}")
    return Reason(model.FOR_NODES, site.busy or f"{site.name} waits for nodes of other sites to finish")


def summed_up(sites: Sequence[Site], reasons: dict[str, Reason], own: Reason | None, wave: int) -> Progress:
    """`own` is the reason that the rollout has apart from its sites."""
    first = min(
        filter(None, [own, *reasons.values()]), key=lambda it: _MOST_TELLING_FIRST.index(it.word), default=_DONE
    )
    if others := sum(each.word == first.word and each != first for each in reasons.values()) * (first != own):
        first = Reason(first.word, f"{first.message} (and {others} more {'site' if others == 1 else 'sites'})")
    nodes = [node for site in sites for node in site.nodes]
    return Progress(first, len(nodes), sum(each.updated for each in nodes), wave, reasons)
