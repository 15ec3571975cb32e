"""A bundle that runs this checkout with this Python. It is made in a moment, where a real one takes a minute."""

from __future__ import annotations

import compileall
import platform
import sys
import sysconfig
from pathlib import Path

from release.bundle import SOURCE, add_commands_and_units
from yurthub.installing.bundle import COMMANDS, LOCATION_VARIABLE, write_manifest

FOLDERS = {
    "/opt/python": Path(sys.base_prefix),
    "/opt/packages": Path(sysconfig.get_path("purelib")),
    "/opt/source": SOURCE,
}
"""What the machine must be shown for such a bundle."""

_LAUNCHER = f"""#!/bin/sh
export {LOCATION_VARIABLE}="$(dirname "$(dirname "$(readlink -f "$0")")")"
export LD_LIBRARY_PATH=/opt/python/lib PYTHONHOME=/opt/python PYTHONPATH=/opt/source:/opt/packages
# PRELUDE
exec /opt/python/bin/python{sysconfig.get_python_version()} -P -B -m @PACKAGE@ "$@"
"""


def make_bundle(folder: Path, release: str, prelude: str = "") -> None:
    """`prelude` is shell that each command runs first, with which a release can be given a fault."""
    for package in ("kubewire", *COMMANDS.values()):
        compileall.compile_dir(SOURCE / package, quiet=1)  # the machine cannot write there
    add_commands_and_units(folder, _LAUNCHER.replace("# PRELUDE", prelude))
    write_manifest(folder, release, platform.machine())
