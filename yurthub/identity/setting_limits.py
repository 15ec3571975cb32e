"""Limits on what the cloud may set, beyond those of the flags.

A trial shows only that the node works while its link does. Past these limits a hub would pass that, and then fail at
the next outage or failover, where nobody could correct it from the cloud.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from kubewire.limits import MIB
from yurthub.config import Settings

_RANGES: dict[str, tuple[float, float, str]] = {
    "heartbeat-healthy-threshold": (1, 10, "at most 10"),
    "coordinator-grace-period": (0, 300, "at most 5m"),
    "leader-elect-lease-duration": (0, 300, "at most 5m"),
    "leader-elect-retry-period": (0.5, math.inf, "at least 500ms"),
    "mirror-idle-timeout": (60, math.inf, "at least 1m"),
    "max-open-watches": (1000, math.inf, "at least 1000"),
    "cache-max-size": (16 * MIB, math.inf, "at least 16Mi"),
    "cache-max-idle": (86400, math.inf, "at least 24h"),
}
_SILENCE = {"heartbeat-interval-seconds", "heartbeat-timeout-seconds", "heartbeat-failed-retry"}
_LONGEST_SILENCE = 120
_NEEDED_TO_BOOT = {"pods", "nodes", "services"}


def check_limits(settings: Settings, from_cloud: Collection[str]) -> None:
    """Raises ValueError. A value that is the node's own is its operator's affair."""
    for name, (least, most, words) in _RANGES.items():
        if name in from_cloud and not least <= getattr(settings, name.replace("-", "_")) <= most:
            raise ValueError(f"{name} must be {words} when it is set from the cloud")
    if not _SILENCE.isdisjoint(from_cloud) and settings.longest_silence > _LONGEST_SILENCE:
        took = f"{settings.longest_silence}s to notice an outage"
        raise ValueError(f"with these heartbeats the hub would take {took}, and the limit is {_LONGEST_SILENCE}s")
    excluded = _NEEDED_TO_BOOT.intersection(each.qualified_name for each in settings.cache_exclude_resources)
    if excluded and "cache-exclude-resources" in from_cloud:
        raise ValueError(f"cache-exclude-resources: kubelet cannot start offline without {', '.join(sorted(excluded))}")
