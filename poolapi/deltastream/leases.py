"""What a renewal changes in a node's Lease. Both ends hold the Lease, so only those few numbers cross the link.

A Lease is here the body of the apiserver's protobuf reply. Every function raises WireError for anything else.
"""

from __future__ import annotations

from typing import Any

from kubewire.api.negotiation import Encoding
from kubewire.api.resources import Resource
from kubewire.codec import protobuf
from kubewire.codec.decoding import open_envelope
from kubewire.codec.encoding import encode_typed
from kubewire.codec.objects import parse_version
from kubewire.errors import WireError
from poolapi.site_leases import NODE_LEASES

LEASES = Resource("coordination.k8s.io", "v1", "leases")
MANAGER = "kubelet"
"""The field manager that the apiserver makes of kubelet's User-Agent."""
_MILLION = 1_000_000


def lease_path(node: str) -> str:
    return f"/apis/{LEASES.api_version}/namespaces/{NODE_LEASES}/leases/{node}"


def _parse(lease: bytes) -> Any:
    api_version, kind, raw = open_envelope(lease)
    if (api_version, kind) != (LEASES.api_version, "Lease"):
        raise WireError("it is not a Lease")
    return protobuf.parse("Lease", raw)


def _encode(parsed: Any) -> bytes:
    return b"".join(encode_typed(LEASES.api_version, "Lease", parsed.SerializeToString(), Encoding.PROTOBUF))


def renew_time(lease: bytes) -> int:
    """Returns `spec.renewTime` in microseconds."""
    time = _parse(lease).spec.renewTime
    return int(time.seconds * _MILLION + time.nanos // 1000)


def with_renew_time(lease: bytes, microseconds: int) -> bytes:
    """Returns the body with which kubelet would renew the Lease."""
    parsed = _parse(lease)
    parsed.spec.renewTime.seconds, parsed.spec.renewTime.nanos = (
        microseconds // _MILLION,
        microseconds % _MILLION * 1000,
    )
    return _encode(parsed)


def stamps(lease: bytes) -> tuple[int, int]:
    """Returns what the apiserver sets at a renewal: the resourceVersion, and the time of kubelet's managed fields."""
    metadata = _parse(lease).metadata
    times = [each.time.seconds for each in metadata.managedFields if each.manager == MANAGER.encode()]
    return parse_version(protobuf.text(metadata.resourceVersion)), max([0, *times])


def with_stamps(lease: bytes, version: int, written_at: int) -> bytes:
    parsed = _parse(lease)
    parsed.metadata.resourceVersion = b"%d" % version
    for each in parsed.metadata.managedFields:
        if each.manager == MANAGER.encode():
            each.time.seconds = written_at
    return _encode(parsed)


def same_spec(one: bytes, other: bytes) -> bool:
    """Whether both are the same Lease, with the same holder and times."""
    first, second = _parse(one), _parse(other)
    return bool(first.metadata.uid == second.metadata.uid and first.spec == second.spec)
