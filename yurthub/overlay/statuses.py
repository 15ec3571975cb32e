"""Reads a pod's addresses and readiness from its status, and from kubelet's patches to that. Pure."""

from __future__ import annotations

import msgspec
from msgspec import UNSET, UnsetType

from kubewire.api.request_info import RequestInfo
from kubewire.api.resources import PODS
from yurthub.overlay.endpoints import LivePod


class _Condition(msgspec.Struct):
    type: str
    status: str = ""
    reason: str | UnsetType | None = UNSET
    directive: str = msgspec.field(default="", name="$patch")


class _Address(msgspec.Struct):
    ip: str = ""
    directive: str = msgspec.field(default="", name="$patch")


class Status(msgspec.Struct):
    """The fields of a pod's status that the overlay needs."""

    conditions: list[_Condition] | None = None
    addresses: list[_Address] | UnsetType | None = msgspec.field(default=UNSET, name="podIPs")


class _Metadata(msgspec.Struct):
    uid: str = ""


class Pod(msgspec.Struct):
    """The fields that the overlay needs of a pod, or of a strategic merge patch to one."""

    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    status: Status = msgspec.field(default_factory=Status)


def is_status_patch(info: RequestInfo) -> bool:
    return (info.method, info.resource, info.subresource) == ("PATCH", PODS, "status") and not info.query.get("dryRun")


def live_pod(namespace: str, *statuses: Status) -> LivePod:
    """Returns a pod's live state, given its status followed by any strategic merge patches to it."""
    conditions: dict[str, str] = {}
    reasons: dict[str, str | None] = {}
    addresses: dict[str, None] = {}
    for status in statuses:
        conditions |= {each.type: each.status for each in status.conditions or () if each.status or each.directive}
        reasons |= {each.type: each.reason for each in status.conditions or () if each.reason is not UNSET}
        if status.addresses is None:
            addresses.clear()
        for each in status.addresses or ():
            if each.directive:
                addresses.pop(each.ip, None)
            else:
                addresses[each.ip] = None
    # kubelet goes on reporting the address of a sandbox that has died.
    has_sandbox = conditions.get("PodReadyToStartContainers") != "False"
    # This is how the cloud marks the pods of a lost node. kubelet itself always gives a reason.
    marked = conditions.get("Ready") == "False" and conditions.get("ContainersReady") == "True"
    ready = conditions.get("Ready") == "True" or (marked and not reasons.get("Ready"))
    return LivePod(namespace, tuple(addresses) if has_sandbox else (), ready)
