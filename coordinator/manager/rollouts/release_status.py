"""Says where one Pool stands with the release that it wants. No I/O."""

from __future__ import annotations

from collections.abc import Sequence

from coordinator.manager.fleet.objects import ReleaseOverview, SiteNode, names
from coordinator.manager.rollouts import model, releases
from coordinator.manager.rollouts.model import Reason
from coordinator.manager.rollouts.terms import Terms
from poolapi.contract import ClusterSettings
from poolapi.fleet import HEALTHY

INSTALLED, TURNED_OFF, NOT_FROM_BUNDLE, NOT_HEALTHY = "Installed", "TurnedOff", "NotFromBundle", "NotHealthy"


def overview(
    nodes: Sequence[SiteNode], terms: Terms, settings: ClusterSettings, planned: tuple[str, Reason] | None
) -> ReleaseOverview | None:
    """`planned` is the last plan's digest and reason for this pool. Only the Hubs say whether it is installed."""
    if not (image := releases.wanted_by(terms, settings)):
        return None
    running = [each for each in nodes if releases.runs(each, image) and not releases.is_installing(each)]
    unwell = [each for each in running if each.online and each.status.health != HEALTHY]
    others = [each for each in nodes if not each.status.installation]
    reason = planned[1] if planned and planned[0] == releases.digest(image) else None
    if nodes and len(running) == len(nodes) and not unwell:
        reason = Reason(INSTALLED)
    elif not settings.rollouts.hubs:
        reason = Reason(TURNED_OFF, "the manager may upgrade hubs only with the chart's upgrades.enabled=true")
    elif reason and reason.word != model.COMPLETE:
        pass
    elif others:
        why = "no hub that `yurthub install` has set up, or one too old to be upgraded from the cloud"
        reason = Reason(NOT_FROM_BUNDLE, f"install a bundle by hand on {names(others)}: {why}")
    elif unwell:
        reason = Reason(NOT_HEALTHY, f"{names(unwell)} has the release, and is not healthy")
    else:
        reason = Reason(model.FOR_NODES)
    is_problem = reason.word in (*model.NEED_ATTENTION, TURNED_OFF, NOT_FROM_BUNDLE)
    return ReleaseOverview(image, len(running), *reason, reason.word == INSTALLED, is_problem)
