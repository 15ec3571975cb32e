"""Builds the test clients in tests/clientgo, which use the real client-go."""

from __future__ import annotations

import asyncio
import os
import shutil
from pathlib import Path

from lab.programs import program

_SOURCE = Path(__file__).parent.parent / "tests" / "clientgo"


async def build_client(name: str, folder: Path) -> Path:
    """Returns the program, which needs no libraries. It bypasses `run`, as Go may need this computer's proxy."""
    go = shutil.which("go") or await program("go", ["go-nocgo >=1.24"])
    command = (go, "build", "-buildvcs=false", "-o", folder / name, f"./{name}")
    build = await asyncio.create_subprocess_exec(*command, cwd=_SOURCE, env=os.environ | {"CGO_ENABLED": "0"})
    if await build.wait():
        raise RuntimeError(f"could not build {_SOURCE / name}")
    return folder / name
