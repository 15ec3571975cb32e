"""Finds the settings and the cache key that systemd gives the installed hub, for commands run from a shell."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from yurthub import config
from yurthub.cli.install import layout


def settings_of(parsed: argparse.Namespace) -> dict[str, Any]:
    """Like `config.some_settings`, but defaults to the installed hub if no flag names another. Raises ConfigError."""
    if not (parsed.config or "root_dir" in parsed or "disk_cache_path" in parsed) and os.path.exists(layout.CONFIG):
        parsed.config, parsed.root_dir = layout.CONFIG, layout.STATE  # as the unit does
    return config.some_settings(parsed)


def cache_key(given: Path | None, root_dir: Path) -> Path | None:
    """Returns the path of the cache's key: the one `given`, or else the installed hub's systemd credential.

    That credential exists only while the hub runs.
    """
    is_units = root_dir == layout.STATE and os.path.exists(layout.CACHE_KEY_CREDENTIAL)
    return given or (layout.CACHE_KEY_CREDENTIAL if is_units else None)
