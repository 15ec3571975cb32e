"""What the manager and a node agree on to upgrade its hub from the cloud. `Claim` and `Outcome` are stored formats.

    the manager -> a `Claim`, in the pool's ConfigMap and in a pod -> `REQUEST` and `BUNDLE` on the node -> systemd
    -> `yurthub upgrade` -> `OUTCOME` -> whichever hub then runs -> `status.installation` of its Hub -> the manager

Each step leaves its result in an object or on the disk, so neither a cut link nor a power cut loses it.
"""

from __future__ import annotations

from pathlib import Path

import msgspec

from poolapi.fleet import UpgradeStatus

KEY = "upgrade"
"""The key in the pool's ConfigMap. While it is there, no other hub of the pool is upgraded or applies settings."""
PULL_FOR = "yurthub.io/pull-for"
"""The label of a pod that only brings images to its node, for a release or a DaemonSet."""
INSTALLING, INSTALLED, ROLLED_BACK, REFUSED = "Installing", "Installed", "RolledBack", "Refused"
INTERRUPTED = "Interrupted"
"""The link or the power may have been at fault, and the node is as it was. The manager may ask again."""

FOLDER = Path("/opt/yurthub/upgrade")
"""The hub's own unit cannot write here."""
REQUEST, BUNDLE, OUTCOME = FOLDER / "request.json", FOLDER / "bundle", FOLDER / "outcome.json"
FORMAT = 1


class Claim(msgspec.Struct, frozen=True):
    """One attempt to install one release on one node."""

    node: str
    image: str
    attempt: str
    retry: str
    """Stands for the Pool's annotation. A release that has failed is tried again only under another."""
    at: int
    format: int = FORMAT

    def __str__(self) -> str:
        return msgspec.json.encode(self).decode()


class Outcome(msgspec.Struct, frozen=True):
    """What a node keeps of its upgrades from the cloud."""

    last: UpgradeStatus
    bundle: str = ""
    """The name of the bundle in that attempt's image."""
    tries: int = 0
    images: dict[str, str] = {}
    """By a bundle's name, the image from which it was installed and found to work."""
    format: int = FORMAT


def read_outcome(path: Path = OUTCOME) -> Outcome | None:
    """Returns None if there is none that this release can read. The next attempt then writes one."""
    try:
        found = msgspec.json.decode(path.read_bytes(), type=Outcome)
    except (OSError, msgspec.DecodeError):
        return None
    return found if found.format == FORMAT else None
