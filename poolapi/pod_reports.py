"""What each hub says of its node's pods, for the rest of the pool. It is part of the pool's protocol."""

from __future__ import annotations

from typing import Annotated

import msgspec

from kubewire import limits
from kubewire.api.resources import parse_ip

MOST_PODS = 2048
POD_REPORT_BYTES = 2 * limits.MIB
POLL_SECONDS = 2.0
"""The longest that a hub waits for an update. Its polls, or its stream's beats, keep its own report from expiring."""
_UPDATES_A_SECOND = 500  # to all the pool's hubs together
_SHORTEST_PAUSE = 0.05

_Name = Annotated[str, msgspec.Meta(max_length=253)]


def is_endpoint_address(text: str) -> bool:
    """Whether the text is an address that the apiserver would accept for an endpoint.

    Any other could send a node's traffic to the node itself, or to its metadata service.
    """
    if not (address := parse_ip(text)):
        return False
    special = address.is_unspecified or address.is_loopback or address.is_link_local or address.is_multicast
    return not (special or "%" in text or getattr(address, "ipv4_mapped", None))


class PodState(msgspec.Struct, frozen=True):
    """One pod's addresses and readiness, as its own node's hub knows them."""

    uid: Annotated[str, msgspec.Meta(min_length=1, max_length=64)]
    namespace: _Name
    name: _Name
    addresses: Annotated[tuple[str, ...], msgspec.Meta(max_length=2)] = ()
    """Empty while the pod has no sandbox."""
    ready: bool = False

    def __post_init__(self) -> None:
        for each in self.addresses:
            if not is_endpoint_address(each):
                raise ValueError(f"{each[:60]!r} cannot be a pod's address")


class PodReport(msgspec.Struct, frozen=True):
    """One hub's report of its node's pods. It does not name the node: the sender's certificate does."""

    pods: Annotated[tuple[PodState, ...], msgspec.Meta(max_length=MOST_PODS)] = ()
    cut_off: bool = False
    """Whether the cloud may be wrong about these pods, so that even a hub that reaches it should use this report."""
    kubelet_silent: bool = False


class PodReportUpdate(msgspec.Struct, frozen=True):
    """The coordinator's message to a hub: the new pod reports, and which nodes are present."""

    tag: str
    members: tuple[str, ...]
    """The hubs that are alive."""
    stated: tuple[str, ...]
    """The nodes for which the coordinator holds a report."""
    statements: dict[str, PodReport]
    """By node, the reports made since the tag that the caller gave."""
    brief_tag: str = ""
    """A tag to send in place of `tag`, so that the next update omits `members` and `stated` if they are unchanged."""
    same_names: bool = False

    def following(self, earlier: PodReportUpdate) -> PodReportUpdate:
        """Returns this update with any omitted names copied from `earlier`, the update whose `brief_tag` was sent."""
        if not self.same_names:
            return self
        return msgspec.structs.replace(self, members=earlier.members, stated=earlier.stated, same_names=False)


def pause_between_updates(members: int) -> float:
    """Each report goes to every hub, so in a large pool they wait longer and get more at a time."""
    return min(max(members / _UPDATES_A_SECOND, _SHORTEST_PAUSE), POLL_SECONDS)


NO_UPDATE = PodReportUpdate("", (), (), {})
