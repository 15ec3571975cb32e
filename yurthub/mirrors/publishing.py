"""Decides what a leader must write next so that the coordinator's copy follows its mirror. Pure."""

from __future__ import annotations

import enum

from kubewire.mirror import Mirror
from poolapi.protocol import ResourceHead


class PublishStep(enum.Enum):
    """The leader's next write: none, the new events, or a whole new copy."""

    WAIT = enum.auto()
    APPEND = enum.auto()
    REPLACE = enum.auto()


def next_step(head: ResourceHead | None, mirror: Mirror) -> PublishStep:
    """Compares the coordinator's copy (`head`) with the mirror, which must be filled, and returns the next step."""
    shape = mirror.shape
    assert shape
    if head is None or head.epoch != mirror.epoch:
        return PublishStep.REPLACE
    if head.version > mirror.version:
        return PublishStep.WAIT  # this hub was lagging when it took over, and its watch will catch up
    if (head.shape.type, head.shape.encoding) != (shape.type, shape.encoding) or head.version < mirror.floor:
        return PublishStep.REPLACE
    return PublishStep.APPEND if head.version < mirror.version else PublishStep.WAIT
