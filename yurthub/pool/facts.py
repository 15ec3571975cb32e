"""What a hub knows of its pool at one moment, as the choice of a mirror's source needs it."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from poolapi.protocol import FeedState, ResourceHead


class Contact(enum.Enum):
    """With the coordinator."""

    OFF = enum.auto()
    PENDING = enum.auto()
    LOST = enum.auto()
    MADE = enum.auto()


@dataclass(frozen=True, slots=True)
class PoolFacts:
    contact: Contact
    leading: bool = False
    feed: FeedState = FeedState.UNLED
    head: ResourceHead | None = None
    cloud_healthy: bool = True
    cloud_expired: bool = False
    """The cloud no longer has the history after this mirror's version."""
    from_disk: bool = False
    """The mirror is only what was saved, which is not served while the cloud can be reached."""
