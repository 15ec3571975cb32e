"""Kubernetes and etcd from conda-forge, installed once and kept in a cache."""

from __future__ import annotations

import asyncio
import fcntl
import hashlib
import os
import shutil
import sys
from pathlib import Path

PACKAGES = ("etcd ==3.4.16", "kubernetes-server ==1.34.3", "kubernetes-client ==1.34.3")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "yurthub-lab"
    return Path(os.environ.get("YURTHUB_LAB_CACHE") or default)


def _prefix() -> Path:
    return cache_folder() / hashlib.sha256(" ".join(PACKAGES).encode()).hexdigest()[:12]


async def program(name: str) -> Path:
    if not (_prefix() / "installed").exists():
        # In a process of its own, which takes py-rattler's threads with it when it ends.
        installer = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "lab.programs", cwd=Path(__file__).parent.parent
        )
        if await installer.wait():
            raise RuntimeError(f"could not install {', '.join(PACKAGES)} from conda-forge")
    return _prefix() / "bin" / name


async def _install() -> None:
    import rattler

    prefix = _prefix()
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (prefix / "installed").exists():
            return
        print(f"Installing {', '.join(PACKAGES)} from conda-forge into {prefix} ...", flush=True)
        shutil.rmtree(prefix, ignore_errors=True)
        records = await rattler.solve(["conda-forge"], PACKAGES, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, show_progress=sys.stderr.isatty())
        (prefix / "installed").touch()


if __name__ == "__main__":
    asyncio.run(_install())
