"""Unpacks the commands of the last release, to run beside this checkout's."""

from __future__ import annotations

import sys
from pathlib import Path

from lab.processes import run

COMMIT = "c0a73d5"
_CHECKOUT = Path(__file__).parent.parent
_PACKAGES = {"yurthub": "yurthub", "pool-coordinator": "coordinator"}


async def has_release() -> bool:
    """Returns whether git has the release's commit. A shallow clone or a plain copy does not."""
    return (await run("git", "-C", _CHECKOUT, "cat-file", "-e", COMMIT)).code == 0


async def unpack_release(folder: Path, commit: str = COMMIT) -> Path:
    """Unpacks the release or another commit, and returns the folder of its commands. They use our libraries."""
    archive, commands = folder / "release.tar", folder / "bin"
    commands.mkdir(parents=True)
    (await run("git", "-C", _CHECKOUT, "archive", "-o", archive, commit)).checked()
    (await run("tar", "-C", folder, "-xf", archive)).checked()
    for command, package in _PACKAGES.items():
        start = f"import runpy, sys; sys.path[0] = {str(folder)!r}; runpy.run_module({package!r}, run_name='__main__')"
        (commands / command).write_text(f"#!{sys.executable}\n{start}\n")
        (commands / command).chmod(0o755)
    return commands
