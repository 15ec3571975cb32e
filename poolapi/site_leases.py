"""The Leases that live in a site: which they are, and how hubs read and write them at a coordinator.

To a coordinator a Lease is text under a key, with a version. The hubs know what the text means.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Annotated

import msgspec

from kubewire import limits
from kubewire.api.resources import is_dns_label, is_dns_subdomain
from poolapi.protocol import Version

ROUTE = "/site-leases"
MOST_LEASES = 500
LEASE_BYTES = 32 * limits.KIB
POLL_SECONDS = 2.0
"""The longest that a read waits for a change."""
NODE_LEASES = "kube-node-lease"


def check_pattern(text: str) -> None:
    """Raises ValueError unless the text is an entry that `pools.siteLeases` may have."""
    namespace, _, name = text.partition("/")
    if not (is_dns_label(namespace) and (name == "*" or is_dns_subdomain(name))):
        raise ValueError(f"siteLeases: {text[:80]!r} is not NAMESPACE/NAME or NAMESPACE/*")
    if namespace == NODE_LEASES:
        raise ValueError(f"siteLeases: the cloud would take every node for dead without its Lease in {NODE_LEASES}")


def lives_in_site(patterns: Collection[str], namespace: str, name: str) -> bool:
    """Whether that Lease is the site's. With no name, whether all of the namespace's are."""
    return f"{namespace}/*" in patterns or f"{namespace}/{name}" in patterns


class LeaseRecord(msgspec.Struct, frozen=True):
    """One version of one Lease."""

    key: str
    """NAMESPACE/NAME."""
    version: Version
    body: str
    """Empty if the Lease was deleted at this version."""


class LeaseUpdate(msgspec.Struct, frozen=True):
    """The answer to a read. It has every write that had finished when the read began."""

    store: str
    """The id of this life of the store. One that has lost its data has a new id, and other versions."""
    version: Version
    records: tuple[LeaseRecord, ...]
    """The changes since the version that the hub gave, in order. If `whole`, every Lease instead."""
    whole: bool = False


class LeaseWrite(msgspec.Struct, frozen=True):
    """A compare-and-swap of one Lease. It gets 409 unless the store and the Lease's version are as given."""

    store: str
    key: Annotated[str, msgspec.Meta(min_length=3, max_length=317)]
    expected: Version
    """The Lease's present version, or 0 if it must not exist."""
    body: str
    """Empty to delete the Lease."""
    min_age: Annotated[float, msgspec.Meta(ge=0)] = 0
    """The write gets 503 while the store is younger than this many seconds.

    A write that gives the Lease a new holder must set it to the Lease's duration. The holder that a lost store had may
    act for that long.
    """


class LeaseWritten(msgspec.Struct, frozen=True):
    """The answer to a write that a quorum has on disk."""

    version: Version
