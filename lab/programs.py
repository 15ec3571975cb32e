"""Installs programs from conda-forge once, and keeps them in a cache.

`python -m lab.programs [PACKAGE ...]` installs them and prints the folder of their commands.
"""

from __future__ import annotations

import asyncio
import fcntl
import hashlib
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

_KUBERNETES = f"={chosen}" if (chosen := os.environ.get("YURTHUB_LAB_KUBERNETES")) else "==1.34.3"
PACKAGES = ("etcd ==3.4.16", f"kubernetes-server {_KUBERNETES}", f"kubernetes-client {_KUBERNETES}")
HELM_PACKAGES = ("kubernetes-helm",)
DNS_PACKAGES = ("coredns ==1.8.4",)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "yurthub-lab"
    return Path(os.environ.get("YURTHUB_LAB_CACHE") or default).absolute()


def _prefix(packages: Sequence[str]) -> Path:
    return cache_folder() / hashlib.sha256(" ".join(packages).encode()).hexdigest()[:12]


async def program(name: str, packages: Sequence[str] = PACKAGES) -> Path:
    if not (_prefix(packages) / "installed").exists():
        # In a process of its own, which takes py-rattler's threads with it when it ends.
        command = (sys.executable, "-m", "lab.programs", *packages)
        installer = await asyncio.create_subprocess_exec(
            *command, cwd=Path(__file__).parent.parent, stdout=asyncio.subprocess.DEVNULL
        )
        if await installer.wait():
            raise RuntimeError(f"could not install {', '.join(packages)} from conda-forge")
    return _prefix(packages) / "bin" / name


async def _install(packages: Sequence[str]) -> Path:
    import rattler

    prefix = _prefix(packages)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "installed").exists():
            print(f"Installing {', '.join(packages)} from conda-forge into {prefix} ...", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
            await rattler.install(records, prefix, show_progress=sys.stderr.isatty())
            (prefix / "installed").touch()
    return prefix / "bin"


if __name__ == "__main__":
    print(asyncio.run(_install(sys.argv[1:] or PACKAGES)), flush=True)
    # py-rattler's threads can abort an interpreter that is shutting down.
    os._exit(0)
