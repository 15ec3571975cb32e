"""What each hub says of its node's pods, for the rest of the pool. It is part of the pool's protocol."""

from __future__ import annotations

from ipaddress import ip_address
from typing import Annotated

import msgspec

from kubewire import limits

MOST_PODS = 2048
POD_REPORT_BYTES = 2 * limits.MIB
POLL_SECONDS = 2.0
"""The longest that a hub waits for news. Asking also keeps its own statement on the board."""
_POLLS_A_SECOND = 500  # of all the pool's hubs together
_SHORTEST_PAUSE = 0.05

_Name = Annotated[str, msgspec.Meta(max_length=253)]


def is_endpoint_address(text: str) -> bool:
    """As the apiserver judges it. One of the others would send a node's traffic to itself, or to its metadata."""
    try:
        address = ip_address(text)
    except ValueError:
        return False
    special = address.is_unspecified or address.is_loopback or address.is_link_local or address.is_multicast
    return not (special or "%" in text or getattr(address, "ipv4_mapped", None))


class PodState(msgspec.Struct, frozen=True):
    uid: Annotated[str, msgspec.Meta(min_length=1, max_length=64)]
    namespace: _Name
    name: _Name
    addresses: Annotated[tuple[str, ...], msgspec.Meta(max_length=2)] = ()
    """None of them while the pod has no sandbox."""
    ready: bool = False

    def __post_init__(self) -> None:
        for each in self.addresses:
            if not is_endpoint_address(each):
                raise ValueError(f"{each[:60]!r} cannot be a pod's address")


class PodReport(msgspec.Struct, frozen=True):
    """It does not name its node: the certificate does."""

    pods: Annotated[tuple[PodState, ...], msgspec.Meta(max_length=MOST_PODS)] = ()
    cut_off: bool = False
    """The cloud may be wrong about these pods, so a hub that reaches the cloud should believe this too."""
    kubelet_silent: bool = False


class PodReportUpdate(msgspec.Struct, frozen=True):
    tag: str
    members: tuple[str, ...]
    """The hubs that are alive."""
    stated: tuple[str, ...]
    """Those whose statement is on the board."""
    statements: dict[str, PodReport]
    """Those made since the tag that the caller gave."""
    brief_tag: str = ""
    """Given in place of `tag`, it has the names left out while they stay the same."""
    same_names: bool = False

    def following(self, earlier: PodReportUpdate) -> PodReportUpdate:
        """With the names filled in from the news whose `brief_tag` was given."""
        if not self.same_names:
            return self
        return msgspec.structs.replace(self, members=earlier.members, stated=earlier.stated, same_names=False)

    @property
    def pause(self) -> float:
        """Before asking again. Each statement wakes every hub, so in a large pool they gather more at a time."""
        return min(max(len(self.members) / _POLLS_A_SECOND, _SHORTEST_PAUSE), POLL_SECONDS)


NO_UPDATE = PodReportUpdate("", (), (), {})
