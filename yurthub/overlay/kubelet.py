"""Reads pods' addresses and readiness from the statuses that kubelet writes, and tracks whether it is still running."""

from __future__ import annotations

import contextlib

import msgspec
from msgspec import UNSET, UnsetType

from kubewire.api.request_info import RequestInfo
from kubewire.api.resources import PODS, Resource
from kubewire.codec.decoding import decode_item
from kubewire.codec.forms import Form
from kubewire.errors import WireError
from kubewire.runtime.tasks import now
from yurthub.diskcache.keys import NODE, Kind
from yurthub.diskcache.object_store import ObjectStore
from yurthub.diskcache.store import CacheStore
from yurthub.overlay.endpoints import LivePod

_LEASES = Resource("coordination.k8s.io", "v1", "leases")
_LEASE_NAMESPACE = "kube-node-lease"
_LEASE_SECONDS = 40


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


class _LeaseSpec(msgspec.Struct, rename="camel"):
    lease_duration_seconds: int = 0


class _Lease(msgspec.Struct):
    spec: _LeaseSpec = msgspec.field(default_factory=_LeaseSpec)


class KubeletActivity:
    """Reads this node's pod statuses from the cache, and detects a silent kubelet by its missing Lease renewals."""

    def __init__(self, store: CacheStore, object_store: ObjectStore, node_name: str) -> None:
        self._store, self._object_store, self._node_name = store, object_store, node_name
        self._heard_at, self._patience = now(), _LEASE_SECONDS
        self._was_silent = False
        self._read: dict[str, tuple[tuple[str, int], LivePod]] = {}
        self.listed: dict[str, LivePod] = {}
        """This node's pods by UID, according to the statuses that the cloud has accepted."""
        self.names: dict[str, str] = {}

    @property
    def silent(self) -> bool:
        """Whether kubelet has sent no Lease renewal or pod status for longer than its Lease lasts.

        It is never true for a kubelet that does not use this hub, of which nothing is known.
        """
        return bool(self.listed) and (self._was_silent or now() - self._heard_at > self._patience)

    def recall_silence(self) -> None:
        """Marks kubelet as still silent after a restart of the hub, which is no sign that kubelet is alive."""
        self._was_silent = True

    def notice(self, info: RequestInfo) -> None:
        """Called for each of the node's requests. kubelet goes on trying to renew its Lease even while offline."""
        renews = (info.resource, info.namespace) == (_LEASES, _LEASE_NAMESPACE) and (
            info.name == self._node_name or info.method == "POST"
        )
        if renews or is_status_patch(info):
            self._heard_at, self._was_silent = now(), False

    async def refresh(self) -> None:
        """Updates `listed` from the cached pods. It decodes only those that have changed."""
        pods, read, names = self._object_store.pod_list(), {}, {}
        for key in list(pods.held) if pods else ():
            assert pods
            source = self._object_store.newest_copy(pods, key)
            if not (held := source.held.get(key)):
                continue
            namespace, _, names[held.uid] = key.partition("/")
            stamp, found = (held.uid, held.version), self._read.get(key)
            if not (found and found[0] == stamp) and (bodies := await self._store.read(source, [key])):
                with contextlib.suppress(WireError):
                    pod = decode_item(bodies[key], Form.parse(source.key.form).encoding, "Pod", Pod)
                    found = stamp, live_pod(namespace, pod.status)
            if found and found[0][0] == held.uid:
                read[key] = found
        self._read, self.names = read, names
        self.listed = {uid: pod for (uid, _), pod in read.values()}
        if now() - self._heard_at > _LEASE_SECONDS / 2:
            await self._read_patience()

    async def _read_patience(self) -> None:
        """Reads the duration of kubelet's Lease. To save traffic, kubelet can have a long one that it seldom renews."""
        key = f"{_LEASE_NAMESPACE}/{self._node_name}"
        for each in list(self._store.group(Kind.OBJECT, NODE, str(_LEASES))):
            if key in each.held and (bodies := await self._store.read(each, [key])):
                with contextlib.suppress(WireError):
                    lease = decode_item(bodies[key], Form.parse(each.key.form).encoding, "Lease", _Lease)
                    self._patience = lease.spec.lease_duration_seconds or _LEASE_SECONDS
