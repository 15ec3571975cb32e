"""Counts what became of the Events that were written offline, since the hub started."""

from __future__ import annotations

import enum
from collections import Counter
from dataclasses import dataclass, field


class Loss(enum.StrEnum):
    """Why an Event does not reach the cloud. Each value is a metric's label and a status field."""

    UNKEPT = "unkept"
    """Its author got 503: the Event is too large, the author has filled its share, or the disk failed."""
    DISPLACED = "displaced"
    """It made room for a newer one."""
    REFUSED = "refused"
    """The cloud refused it."""
    EXPIRED = "expired"
    """It could not be delivered in a day with the link up, usually because its author has no token any more."""
    DAMAGED = "damaged"
    DISCARDED = "discarded"
    """An operator removed it, or the cluster was rebuilt."""


@dataclass(slots=True)
class Tally:
    """How many Events were delivered, and how many were lost for each reason."""

    delivered: int = 0
    dropped: Counter[Loss] = field(default_factory=Counter)
