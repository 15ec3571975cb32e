"""How a command that is run from a shell finds what the unit gives the hub."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from yurthub import config
from yurthub.cli.install import layout


def settings_of(parsed: argparse.Namespace) -> dict[str, Any]:
    """As `config.some_settings`. If no flag says where the hub is, it is the installed one. Raises ConfigError."""
    if not (parsed.config or "root_dir" in parsed or "disk_cache_path" in parsed) and os.path.exists(layout.CONFIG):
        parsed.config, parsed.root_dir = layout.CONFIG, layout.STATE  # as the unit does
    return config.some_settings(parsed)


def cache_key(given: Path | None, root_dir: Path) -> Path | None:
    """The unit's credential, which is there while the hub runs, unless a key is `given` or the hub is another."""
    is_units = root_dir == layout.STATE and os.path.exists(layout.CACHE_KEY_CREDENTIAL)
    return given or (layout.CACHE_KEY_CREDENTIAL if is_units else None)
