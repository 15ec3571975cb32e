"""The facts about the pool from which a mirror's source is chosen."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from poolapi.protocol import FeedState, ResourceHead


class Contact(enum.Enum):
    """The state of this hub's contact with the coordinator."""

    OFF = enum.auto()
    PENDING = enum.auto()
    LOST = enum.auto()
    MADE = enum.auto()


@dataclass(frozen=True, slots=True)
class PoolFacts:
    """A snapshot of the pool, the link and one mirror, which is the input of `mirrors.source_choice`."""

    contact: Contact
    leading: bool = False
    feed: FeedState = FeedState.UNLED
    head: ResourceHead | None = None
    cloud_healthy: bool = True
    cloud_expired: bool = False
    """Whether the cloud has answered 410 to a watch from this mirror's resourceVersion."""
    from_disk: bool = False
    """Whether the mirror holds only an unconfirmed copy, which is not served while the cloud can be reached."""
