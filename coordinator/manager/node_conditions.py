"""Reads from a Node what `verdicts` needs, and builds the condition and the Event that record a verdict. No I/O."""

from __future__ import annotations

from collections.abc import Sequence

from coordinator.manager.policy import timestamp
from coordinator.manager.tolerations import NodeTerms
from coordinator.manager.verdicts import Member, Reason, Recorded, Verdict, quorum
from kubewire.client.rest import Object
from kubewire.runtime.clock import rfc3339
from poolapi.absences import MOST_ADDRESSES, may_be_probed

CONDITION = "SilentInPool"
RETURNED = "HeardByCloud"
EVENTS = "/api/v1/namespaces/default/events"
STRATEGIC_MERGE = "application/strategic-merge-patch+json"
REMOVAL = {"status": {"conditions": [{"type": CONDITION, "$patch": "delete"}]}}
_MOST_NAMES = 10
_REASONS = {each.value: each for each in Reason}


def member(node: Object, pool: str, pool_duration: str) -> Member:
    terms = NodeTerms.of(node, pool_duration if pool else "")
    status = node.get("status") or {}
    conditions = {each.get("type"): each for each in status.get("conditions") or ()}
    recorded = None
    if ours := conditions.get(CONDITION):
        recorded = Recorded(_REASONS.get(ours.get("reason")), _time(ours.get("lastTransitionTime")))
    # Kubernetes adds taints at a limited rate, so a node that it does not hear may have none yet.
    heard = conditions["Ready"].get("status") != "Unknown" if "Ready" in conditions else terms.absent_since is None
    if heard:
        return Member(terms, pool, recorded=recorded)
    listed = [each for each in status.get("addresses") or () if may_be_probed(each.get("address", ""))]
    internal, external = (
        [it["address"] for it in listed if it["type"] == kind] for kind in ("InternalIP", "ExternalIP")
    )
    port = ((status.get("daemonEndpoints") or {}).get("kubeletEndpoint") or {}).get("Port", 0)
    addresses = tuple((internal or external)[:MOST_ADDRESSES])
    return Member(terms, pool, False, addresses, port if 0 < port < 65536 else 0, recorded)


def _time(text: str | None) -> float:
    """A node can write its own conditions, with a year that Python does not have."""
    try:
        return timestamp(text or "")
    except ValueError:
        return 0


def condition_patch(verdict: Verdict, node: Member, now: float) -> Object:
    # It counts only if it is no older than the taint, which another machine's clock has dated.
    at, reason = rfc3339(max(now, node.terms.absent_since or 0)), verdict.reason
    status = "True" if reason.is_silent else "False" if reason is Reason.HEARD else "Unknown"
    condition = {"type": CONDITION, "status": status, "reason": reason.value, "message": message(verdict, node.pool)}
    return {"status": {"conditions": [condition | {"lastTransitionTime": at, "lastHeartbeatTime": at}]}}


def message(verdict: Verdict, pool: str) -> str:
    size, silent, heard = verdict.pool_size, _names(verdict.silent_to), _names(verdict.heard_by)
    word = f"Silent on the LAN to {silent} ({len(verdict.silent_to)} of {size} nodes in pool {pool})"
    kept, ours = "Its pods are kept.", "Only yurthub's own pods get their own tolerations back"
    booting = f" It may be booting, according to {_names(verdict.awaited_by)}." if verdict.awaited_by else ""
    return {
        Reason.SILENT: f"{word}. Its pods get their own tolerations back.",
        Reason.ANNOTATED: f"{word}. {ours}, because the node is annotated for autonomy.",
        Reason.NO_COORDINATOR: f"{word}. {ours}, because fewer than half of the pool reach one coordinator.",
        Reason.HEARD: f"Heard on the LAN by {heard}. {kept}",
        Reason.DIVIDED: f"Heard on the LAN by {heard}, but silent to {silent}. {kept}",
        Reason.TOO_FEW: f"{word}, and {quorum(size)} are needed.{booting} {kept}",
        Reason.POOL_UNREACHABLE: f"The cloud hears {verdict.present} of {size} nodes in pool {pool}. {kept}",
        Reason.NO_ADDRESS: f"The Node has no IP address and kubelet port at which its pool could probe it. {kept}",
    }[verdict.reason]


def _names(nodes: Sequence[str]) -> str:
    more = f" and {len(nodes) - _MOST_NAMES} more" if len(nodes) > _MOST_NAMES else ""
    return (", ".join(nodes[:_MOST_NAMES]) or "no node") + more


def event(node: Object, verdict: Verdict | None, pool: str, now: float) -> Object:
    """Builds the Event for a verdict on this Node, or with None for its return."""
    name, at = node["metadata"]["name"], rfc3339(now)
    return {
        "metadata": {"generateName": f"{name[:200].rstrip('.-')}-"},
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node["metadata"]["uid"]},
        "type": "Warning" if verdict and verdict.reason.is_silent else "Normal",
        "reason": verdict.reason.value if verdict else RETURNED,
        "message": message(verdict, pool) if verdict else "The cloud hears the node again.",
        "source": {"component": "yurthub-manager"},
        "firstTimestamp": at,
        "lastTimestamp": at,
        "count": 1,
    }
