"""Makes a bundle that runs this checkout with this Python. That takes a moment, where a real bundle takes a minute.

The machine must mount the folders of `lab.node.product`.
"""

from __future__ import annotations

import compileall
import platform
import sysconfig
from pathlib import Path

from release.bundle import SOURCE, add_commands_and_units
from yurthub.cli.install.bundle import COMMANDS, LOCATION_VARIABLE, write_manifest

_LAUNCHER = f"""#!/bin/sh
export {LOCATION_VARIABLE}="$(dirname "$(dirname "$(readlink -f "$0")")")"
export LD_LIBRARY_PATH=/opt/python/lib PYTHONHOME=/opt/python PYTHONPATH=/opt/product:/opt/packages
# PRELUDE
exec /opt/python/bin/python{sysconfig.get_python_version()} -P -B -m @PACKAGE@ "$@"
"""


def make_bundle(folder: Path, release: str, prelude: str = "") -> None:
    """Writes the bundle. Each command first runs the shell code `prelude`, which can give the release a fault."""
    for package in ("kubewire", "poolapi", *COMMANDS.values()):
        compileall.compile_dir(SOURCE / package, quiet=1)  # the machine cannot write there
    add_commands_and_units(folder, _LAUNCHER.replace("# PRELUDE", prelude))
    write_manifest(folder, release, platform.machine())
