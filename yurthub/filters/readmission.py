"""The `readmission` filter, which gives a pod that kubelet has rejected during an outage another try.

After a reboot kubelet admits its pods before any device plugin has registered, and rejects those that need a device.
With the cloud, a controller replaces them. Without it, the hub hides such a pod from kubelet for a moment, so that
kubelet forgets the rejection and admits the pod anew. A pod that kubelet has admitted is never hidden.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Container

import msgspec

from kubewire.api.resources import PODS
from kubewire.codec.decoding import decode_item
from kubewire.codec.objects import CachedObject, decode_json
from kubewire.errors import WireError
from kubewire.runtime.logs import log
from kubewire.runtime.recent import remember
from kubewire.runtime.tasks import Signal
from yurthub.component import Component, Loops
from yurthub.diskcache.writes.handlers import WriteHandler
from yurthub.filters.interface import Filter, FilterInputs, ObjectKind
from yurthub.request.context import RequestContext

_REJECTIONS = ("UnexpectedAdmissionError", "OutOf")
"""How the reasons begin that kubelet gives for a missing device, or for too little of a resource."""
_FIRST_SECONDS, _LONGEST_SECONDS = 6.0, 300.0  # kubelet forgets removed pods every 2 s
_RELIST_SECONDS = 90.0
_MOST_REMEMBERED = 1000


class Readmission(Filter[bool]):
    """Hides from kubelet the pods that `RejectedPods` withholds."""

    name = "readmission"
    components = ("kubelet",)
    resources = (PODS,)
    verbs = ("list", "watch")

    def depends_on(self, inputs: FilterInputs) -> frozenset[str] | None:
        return inputs.withheld_pods or None

    def setting(
        self, kind: ObjectKind, entry: CachedObject, inputs: FilterInputs, services: Container[str]
    ) -> bool | None:
        return True if inputs.withheld_pods and _uid_of(kind, entry) in inputs.withheld_pods else None

    def edit(self, kind: ObjectKind, entry: CachedObject, setting: bool) -> bytes | None:
        return None


class _Metadata(msgspec.Struct):
    uid: str = ""


class _Status(msgspec.Struct):
    phase: str | None = None
    reason: str | None = None


class _Pod(msgspec.Struct):
    """The fields that matter here of a pod, or of a patch to its status."""

    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    status: _Status = msgspec.field(default_factory=_Status)


def _uid_of(kind: ObjectKind, entry: CachedObject) -> str:
    return decode_item(entry.raw, kind.encoding, "AnyObject", _Pod).metadata.uid


class RejectedPods(Component, WriteHandler):
    """Learns of rejections from the statuses that kubelet cannot write, and withholds those pods for a while."""

    def __init__(self) -> None:
        self.withhold: Callable[[frozenset[str]], None] = lambda uids: None
        """Called with the UIDs of the pods to hide."""
        self._changed = Signal()
        self._rejected: set[str] = set()
        self._tries: dict[str, int] = {}
        self._lists = 0

    def loops(self) -> Loops:
        return {"the readmission of pods": self._run}

    def notice(self, context: RequestContext) -> None:
        info = context.info
        lists = info.verb == "list" or (info.verb == "watch" and info.flag("sendInitialEvents"))
        if lists and info.resource == PODS and context.is_from_kubelet:
            self._lists += 1
            self._changed.notify()

    def reads_body(self, context: RequestContext) -> bool:
        info = context.info
        return (info.method, info.resource, info.subresource) == ("PATCH", PODS, "status") and context.is_from_kubelet

    async def replay(self, context: RequestContext) -> None:
        if self.reads_body(context) and context.body:
            with contextlib.suppress(WireError):
                patch: _Pod = decode_json(context.body, _Pod)
                uid, status = patch.metadata.uid, patch.status
                if (
                    uid not in self._rejected
                    and status.phase == "Failed"
                    and (status.reason or "").startswith(_REJECTIONS)
                ):
                    if uid not in self._tries:
                        pod = f"{context.info.namespace}/{context.info.name}"
                        log.info("kubelet has rejected a pod, and will be offered it again", pod=pod, why=status.reason)
                    self._rejected.add(uid)
                    self._changed.notify()

    async def _run(self) -> None:
        while True:
            await self._changed.until(lambda: self._rejected)
            await asyncio.sleep(1)  # a boot's rejections come together
            pods, lists = frozenset(self._rejected), self._lists
            tries = min(self._tries.get(uid, 0) for uid in pods)
            self.withhold(pods)
            try:
                await self._changed.until(lambda: self._lists > lists, _RELIST_SECONDS)  # noqa: B023
                await asyncio.sleep(min(_FIRST_SECONDS * 2 ** min(tries, 10), _LONGEST_SECONDS))
            finally:
                self.withhold(frozenset())
            self._rejected -= pods
            for uid in pods:
                remember(self._tries, uid, self._tries.get(uid, 0) + 1, _MOST_REMEMBERED)
