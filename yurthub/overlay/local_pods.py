"""Tracks the live addresses and readiness of this node's pods, where the cloud may not know them.

They come from the status that kubelet keeps trying to write, so the hub needs no access to the container runtime.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container
from functools import partial
from pathlib import Path

import msgspec

from kubewire.api.negotiation import Encoding
from kubewire.api.request_info import RequestInfo
from kubewire.codec.decoding import decode_item, decode_object
from kubewire.codec.forms import Form
from kubewire.codec.objects import decode_json, key_of
from kubewire.errors import WireError
from kubewire.runtime.tasks import Signal, now
from yurthub.diskcache.cache import DiskCache
from yurthub.diskcache.keys import HUB, Key, Kind
from yurthub.diskcache.store import StoredObject
from yurthub.diskcache.writes.handlers import TakeBody, WriteHandler
from yurthub.overlay.endpoints import LivePod
from yurthub.overlay.kubelet import KubeletActivity, Pod, is_status_patch, live_pod
from yurthub.request.context import RequestContext

STRATEGIC_PATCH = "application/strategic-merge-patch+json"
_KEY = Key(Kind.STATE, HUB, name="pods")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class _About(msgspec.Struct):
    """The metadata that is saved with the live pods. It is part of the stored format."""

    boot: str = ""
    ever_used: bool = False


class LivePods(WriteHandler):
    """Learns the live state of this node's pods from kubelet's status patches, even if the cloud never gets them."""

    def __init__(self, cache: DiskCache, node_name: str) -> None:
        self._store, self._object_store = cache.store, cache.object_store
        self.kubelet = KubeletActivity(cache.store, cache.object_store, node_name)
        cache.object_store.on_pods_gone.append(self.forget)
        cache.maintenance.flushers.append(self.keep)
        self.by_uid: dict[str, LivePod] = {}
        self.noted_at: dict[str, float] = {}
        """When kubelet last sent a status for each pod, in this run of the hub."""
        self.changed = Signal()
        self.revision = 0
        self._about = _About()

    @property
    def ever_used(self) -> bool:
        """Whether a client might hold endpoints that this hub has changed, in this run or an earlier one."""
        return self._about.ever_used

    @property
    def all(self) -> dict[str, LivePod]:
        """Every pod of this node by UID, including those whose status the cloud already has."""
        return self.kubelet.listed | self.by_uid

    def mark_used(self) -> None:
        if not self._about.ever_used:
            self._about.ever_used = True
            self._save()

    async def load(self) -> None:
        """Loads the saved state. After a reboot, no pod has a live address until kubelet reports one."""
        boot = ""
        with contextlib.suppress(OSError):
            boot = _BOOT_ID.read_text().strip()
        if collection := self._store.collections.get(_KEY):
            self._about = msgspec.json.decode(collection.about, type=_About)
            bodies = await self._store.read(collection) or {}
            self.by_uid = {uid: msgspec.json.decode(body, type=LivePod) for uid, body in bodies.items()}
        if self._about.boot not in ("", boot):
            pods = self._object_store.pod_list()
            held = pods.held if pods else {}
            self.by_uid = {each.uid: LivePod(name.partition("/")[0]) for name, each in held.items()}
        self._about.boot = boot
        self._save()

    def notice(self, context: RequestContext) -> None:
        if context.caller.is_node:
            self.kubelet.notice(context.info)

    def reads_body(self, context: RequestContext) -> bool:
        return context.caller.is_node and is_status_patch(context.info)

    async def record(self, context: RequestContext, status: int) -> TakeBody | None:
        wanted = status < 300 and self.by_uid and self.reads_body(context)
        return partial(self.accepted, context.info) if wanted else None

    async def replay(self, context: RequestContext) -> None:
        """Learns from the patch, but gives no answer: the patch has not reached the cloud, so it must still fail."""
        if self.reads_body(context) and context.body and context.request.content_type == STRATEGIC_PATCH:
            with contextlib.suppress(WireError):
                await self.refused(context.info, context.body)

    async def refused(self, info: RequestInfo, patch: bytes) -> None:
        """Applies a patch that could not be sent to the cached pod, against which kubelet computed it.

        Raises WireError.
        """
        change: Pod = decode_json(patch, Pod)
        pods, name = self._object_store.pod_list(), key_of(info.namespace, info.name)
        if pods is None or name not in pods.held or pods.held[name].uid != change.metadata.uid:
            return
        source = self._object_store.newest_copy(pods, name)
        if bodies := await self._store.read(source, [name]):
            pod = decode_item(bodies[name], Form.parse(source.key.form).encoding, "Pod", Pod)
            self._note(change.metadata.uid, live_pod(info.namespace, pod.status, change.status))

    async def accepted(self, info: RequestInfo, body: bytes, encoding: Encoding) -> None:
        """Notes a status that the cloud has accepted, and that its endpoints will soon show. Raises WireError."""
        pod = decode_object(body, encoding, "Pod", Pod)
        if pod.metadata.uid in self.by_uid:
            self._note(pod.metadata.uid, live_pod(info.namespace, pod.status))

    def forget(self, uids: Container[str]) -> None:
        if known := [uid for uid in self.by_uid if uid in uids]:
            for uid in known:
                del self.by_uid[uid]
                self.noted_at.pop(uid, None)
            self._save()

    def keep(self) -> None:
        if _KEY not in self._store.collections:
            self._save()

    def _note(self, uid: str, pod: LivePod) -> None:
        self.noted_at[uid] = now()
        if self.by_uid.get(uid) != pod:
            self.by_uid[uid] = pod
            self._save()

    def _save(self) -> None:
        self._about.ever_used |= bool(self.by_uid)
        items = {uid: StoredObject(0, uid, msgspec.json.encode(pod)) for uid, pod in self.by_uid.items()}
        self._store.replace(_KEY, msgspec.json.encode(self._about), 0, items)
        self.revision += 1
        self.changed.notify()
