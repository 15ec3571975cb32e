"""The rollouts' part of the leading manager's metrics."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from coordinator.manager.rollouts.model import Progress
from kubewire.runtime.metrics import Metric, gauge


def rollout_metrics(daemon_sets: Mapping[str, Progress], releases: Mapping[str, Progress]) -> Iterator[Metric]:
    """The name is not split into `namespace` and `name`: the usual scrape configurations set the first themselves."""
    rows = [("DaemonSet", *each) for each in daemon_sets.items()] + [("Release", *each) for each in releases.items()]
    reasons = [(kind, name, each.reason.word, 1) for kind, name, each in rows]
    yield gauge("yurthub_rollout_info", "Always 1, with where a rollout stands.", reasons, "kind", "rollout", "reason")
    nodes = [(kind, name, each.nodes) for kind, name, each in rows]
    yield gauge("yurthub_rollout_nodes", "The nodes that a rollout is for.", nodes, "kind", "rollout")
    updated = [(kind, name, each.updated) for kind, name, each in rows]
    yield gauge("yurthub_rollout_nodes_updated", "Those that have its version.", updated, "kind", "rollout")
