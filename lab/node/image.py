"""Builds the lab's one container image from this computer's busybox. It serves as sandbox and as workload."""

from __future__ import annotations

import hashlib
import io
import json
import platform
import tarfile
from pathlib import Path

from lab.node import product
from lab.processes import run

IMAGE = "lab.invalid/busybox:1"
BUSYBOX = Path("/bin/busybox")
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def _tar(files: dict[str, bytes], links: dict[str, str], folders: tuple[str, ...] = ()) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name in (*folders, *files, *links):
            entry, content = tarfile.TarInfo(name), files.get(name, b"")
            entry.type = tarfile.DIRTYPE if name in folders else tarfile.SYMTYPE if name in links else tarfile.REGTYPE
            entry.mode, entry.size, entry.linkname = 0o755, len(content), links.get(name, "")
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


async def image_archive() -> bytes:
    """Returns the image in the form that `ctr images import` reads."""
    commands = (await run(BUSYBOX, "--list")).checked().split()
    links = {f"bin/{name}": "busybox" for name in commands if name != "busybox"}
    programs = {"bin/busybox": BUSYBOX.read_bytes(), "bin/pool-coordinator": product.POOL_COORDINATOR.encode()}
    layer = _tar(programs, links | product.LIBRARY_LINKS, ("bin", "tmp", "www"))
    config = {
        "architecture": _ARCHITECTURES.get(platform.machine(), platform.machine()),
        "os": "linux",
        "config": {"Env": ["PATH=/bin"], "Cmd": ["sleep", "2147483647"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    described = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    return _tar({"layer.tar": layer, **described}, {})
