"""The settings that a pool's hubs get from the cloud, one hub at a time. The ConfigMap's key is a stored format.

    Pool `spec.settings`, over the chart's -> the manager -> `SettingsRollout`, in the pool's ConfigMap -> each hub
    -> `status.settings` of its Hub -> the manager, which then gives the next hub its turn

A hub acts only on its turn. It reports APPLYING, reads the ConfigMap again, and changes nothing unless the turn is
still its own. So the manager may take the turn from an offline hub that has not reported APPLYING, and from no other.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import msgspec

from poolapi.contract import read_pool_key

KEY = "settings"
"""The key in the pool's ConfigMap. While it is absent, hubs keep what they have."""
RETRY = "yurthub.io/retry"
"""An annotation of a Pool. A new value makes a new revision of the same settings, which every hub tries."""
MOST_BYTES = 16 * 1024
APPLYING, APPLIED, REFUSED, UNDONE = "Applying", "Applied", "Refused", "Undone"
NO_SETTINGS = "none"
"""The revision of no settings. A hub that reports no revision has this one."""

ALLOWED = frozenset(
    [
        "cache-exclude-resources",
        "cache-max-idle",
        "cache-max-size",
        "consistent-reads",
        "coordinator-grace-period",
        "disabled-resource-filters",
        "enable-relay",
        "enable-resource-filter",
        "event-journal-size",
        "gateway-addr",
        "heartbeat-failed-retry",
        "heartbeat-healthy-threshold",
        "heartbeat-interval-seconds",
        "heartbeat-timeout-seconds",
        "lb-mode",
        "leader-elect-lease-duration",
        "leader-elect-renew-deadline",
        "leader-elect-retry-period",
        "log-format",
        "log-level",
        "max-open-watches",
        "mirror-idle-timeout",
        "pool-scope-resources",
        "selective-reads",
        "server-addr",
    ]
)
"""The keys of the hub's configuration file that the cloud may set.

None names a credential, a path, a program, a port to listen on, or who counts as the node.
"""

_FORMAT = 1


class SettingsRollout(msgspec.Struct, frozen=True):
    """The settings that a pool's hubs should have, and the one hub that may change to them now."""

    revision: str
    settings: dict[str, Any]
    turn: str = ""
    """A node's name. Empty while no hub may change."""
    format: int = _FORMAT

    @classmethod
    def wanting(cls, settings: Mapping[str, Any], retry: str = "") -> SettingsRollout:
        """Makes a rollout in which no hub has the turn yet.

        A key that is not ALLOWED loses its value, which may be a secret: every node can read every pool's ConfigMap.
        Hubs refuse it by its name.
        """
        shown = {name: value if name in ALLOWED else None for name, value in sorted(settings.items())}
        digest = hashlib.sha256(msgspec.json.encode([shown, retry], order="sorted")).hexdigest()[:10]
        return cls(digest if shown or retry else NO_SETTINGS, shown)

    @classmethod
    def of(cls, config_map: dict[str, Any] | None) -> SettingsRollout | None:
        """Parses the rollout in a pool's ConfigMap, if it has one. Raises WireError."""
        return read_pool_key(config_map, KEY, cls, _FORMAT)

    def __str__(self) -> str:
        return msgspec.json.encode(self).decode()
