"""Finds which bundle this hub runs from, and what became of the last upgrade that the cloud asked for."""

from __future__ import annotations

import os
import time
from pathlib import Path

from poolapi import releases
from poolapi.fleet import Installation, as_time

_STARTED_AT = as_time(time.time())


def installation() -> Installation | None:
    """Returns None unless `yurthub install` has set this hub up, since only then does a unit await an upgrade."""
    bundle = Path(os.environ.get("YURTHUB_BUNDLE", ""))
    if bundle.parent != (releases.FOLDER.parent / "releases").resolve():
        return None
    if not (outcome := releases.read_outcome()):
        return Installation(bundle.name, _STARTED_AT)
    return Installation(bundle.name, _STARTED_AT, outcome.images.get(bundle.name, ""), outcome.last)
