"""The live addresses and readiness of this node's pods, where the cloud may not know them.

They come from the status that kubelet keeps trying to write, so the hub needs no access to the container runtime.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container
from pathlib import Path

import msgspec
from msgspec import UNSET, UnsetType

from kubewire.decoding import decode_item, decode_object
from kubewire.entries import decode_json, key_of
from kubewire.negotiation import Encoding
from kubewire.requests import ApiRequest
from kubewire.resources import PODS
from kubewire.tasks import Signal, now
from yurthub.offline.endpoints import LivePod
from yurthub.offline.forms import Form
from yurthub.offline.holdings import Holdings
from yurthub.offline.keys import HUB, Key, Kind
from yurthub.offline.store import Item, Store

STRATEGIC_PATCH = "application/strategic-merge-patch+json"
_KEY = Key(Kind.STATE, HUB, name="pods")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class _About(msgspec.Struct):
    """It is part of the stored format."""

    boot: str = ""
    ever_used: bool = False


class _Condition(msgspec.Struct):
    type: str
    status: str = ""
    directive: str = msgspec.field(default="", name="$patch")


class _Address(msgspec.Struct):
    ip: str = ""
    directive: str = msgspec.field(default="", name="$patch")


class _Status(msgspec.Struct):
    conditions: list[_Condition] | None = None
    addresses: list[_Address] | UnsetType | None = msgspec.field(default=UNSET, name="podIPs")


class _Metadata(msgspec.Struct):
    uid: str = ""


class _Pod(msgspec.Struct):
    """Also the shape of a patch to one."""

    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    status: _Status = msgspec.field(default_factory=_Status)


def is_status_patch(api: ApiRequest) -> bool:
    return (api.method, api.resource, api.subresource) == ("PATCH", PODS, "status") and not api.query.get("dryRun")


def _live(namespace: str, *statuses: _Status) -> LivePod:
    """From a status and the strategic merge patches to it."""
    conditions: dict[str, str] = {}
    addresses: dict[str, None] = {}
    for status in statuses:
        conditions |= {each.type: each.status for each in status.conditions or () if each.status or each.directive}
        if status.addresses is None:
            addresses.clear()
        for each in status.addresses or ():
            if each.directive:
                addresses.pop(each.ip, None)
            else:
                addresses[each.ip] = None
    # kubelet goes on reporting the address of a sandbox that has died.
    has_sandbox = conditions.get("PodReadyToStartContainers") != "False"
    return LivePod(namespace, tuple(addresses) if has_sandbox else (), conditions.get("Ready") == "True")


class LivePods:
    def __init__(self, store: Store, holdings: Holdings) -> None:
        self._store, self._holdings = store, holdings
        self.by_uid: dict[str, LivePod] = {}
        self.noted_at: dict[str, float] = {}
        """When kubelet last spoke of each, in this run of the hub."""
        self.changed = Signal()
        self.revision = 0
        self._about = _About()

    @property
    def ever_used(self) -> bool:
        """Whether a client might hold endpoints that this hub has changed, in this run or an earlier one."""
        return self._about.ever_used

    async def load(self) -> None:
        """After a reboot no pod has a live address until kubelet gives one."""
        boot = ""
        with contextlib.suppress(OSError):
            boot = _BOOT_ID.read_text().strip()
        if collection := self._store.collections.get(_KEY):
            self._about = msgspec.json.decode(collection.about, type=_About)
            bodies = await self._store.read(collection) or {}
            self.by_uid = {uid: msgspec.json.decode(body, type=LivePod) for uid, body in bodies.items()}
        if self._about.boot not in ("", boot):
            pods = self._holdings.pod_list()
            held = pods.held if pods else {}
            self.by_uid = {each.uid: LivePod(name.partition("/")[0]) for name, each in held.items()}
        self._about.boot = boot
        self._save()

    async def refused(self, api: ApiRequest, patch: bytes) -> None:
        """kubelet made this patch against the pod that it had just got from the cache. Raises WireError."""
        change: _Pod = decode_json(patch, _Pod)
        pods, name = self._holdings.pod_list(), key_of(api.namespace, api.name)
        if pods is None or name not in pods.held or pods.held[name].uid != change.metadata.uid:
            return
        source = self._holdings.newest_copy(pods, name)
        if bodies := await self._store.read(source, [name]):
            pod = decode_item(bodies[name], Form.parse(source.key.form).encoding, "Pod", _Pod)
            self._note(change.metadata.uid, _live(api.namespace, pod.status, change.status))

    def accepted(self, api: ApiRequest, body: bytes, encoding: Encoding) -> None:
        """The cloud has taken a status, and its endpoints will follow. Raises WireError."""
        pod = decode_object(body, encoding, "Pod", _Pod)
        if pod.metadata.uid in self.by_uid:
            self._note(pod.metadata.uid, _live(api.namespace, pod.status))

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
        items = {uid: Item(0, uid, msgspec.json.encode(pod)) for uid, pod in self.by_uid.items()}
        self._store.replace(_KEY, msgspec.json.encode(self._about), 0, items)
        self.revision += 1
        self.changed.notify()
