"""The two conditions by which OpenYurt offers a pod's new version to somebody at its node. No I/O."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from coordinator.manager.rollouts.model import Image, Pull
from kubewire.client.rest import Object
from kubewire.runtime.clock import rfc3339

_NEEDS_UPGRADE, _IMAGE_READY = "PodNeedUpgrade", "PodImageReady"


class Mark(NamedTuple):
    """One condition of a pod."""

    type: str
    status: str
    reason: str
    message: str


Marks = tuple[Mark, ...]


def marks_in(conditions: Mapping[str, Object]) -> Marks:
    found = (conditions[kind] for kind in (_NEEDS_UPGRADE, _IMAGE_READY) if kind in conditions)
    return tuple(Mark(each["type"], each["status"], each.get("reason", ""), each.get("message", "")) for each in found)


def offer(revision: str, pull: Pull) -> Marks:
    """The hub's route refuses an upgrade until both conditions are True for the same revision."""
    version = f"controllerrevision: {revision}"
    if pull.image is Image.THERE:
        image = Mark(_IMAGE_READY, "True", "PullImageSuccess", version)
    else:
        # The cause is left to the DaemonSet's status: it changes with each try, and each change would cross the link.
        image = Mark(_IMAGE_READY, "False", "PullImageFail" if pull.problem else "WaitPullImage", version)
    return Mark(_NEEDS_UPGRADE, "True", "", version), image


def patch(uid: str, marks: Marks, now: float) -> Object:
    """Builds the strategic merge patch that leaves the pod with these marks, or with none."""
    conditions = [each._asdict() | {"lastTransitionTime": rfc3339(now)} for each in marks]
    removal = [{"type": kind, "$patch": "delete"} for kind in (_NEEDS_UPGRADE, _IMAGE_READY)]
    return {"metadata": {"uid": uid}, "status": {"conditions": conditions or removal}}
