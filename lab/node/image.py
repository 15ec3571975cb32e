"""Builds the lab's one container image from this computer's busybox. It serves as sandbox and as workload."""

from __future__ import annotations

import hashlib
import io
import json
import platform
import re
import tarfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from lab.node import product
from lab.processes import run

IMAGE = "lab.invalid/busybox:1"
BUSYBOX = Path("/bin/busybox")
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def layer(files: dict[str, bytes], links: dict[str, str], folders: tuple[str, ...] = ()) -> bytes:
    """Returns a tar archive of executable files, symbolic links and folders."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name in (*folders, *files, *links):
            entry, content = tarfile.TarInfo(name), files.get(name, b"")
            entry.type = tarfile.DIRTYPE if name in folders else tarfile.SYMTYPE if name in links else tarfile.REGTYPE
            entry.mode, entry.size, entry.linkname = 0o755, len(content), links.get(name, "")
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def docker_archive(name: str, layers: Sequence[bytes], config: Mapping[str, object]) -> bytes:
    """Returns an image in the form that `ctr images import` and skopeo read."""
    named = {f"{hashlib.sha256(each).hexdigest()}.tar": each for each in layers}
    about = {
        "architecture": _ARCHITECTURES.get(platform.machine(), platform.machine()),
        "os": "linux",
        "config": config,
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{each.removesuffix('.tar')}" for each in named]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": list(named)}]
    return layer(
        named | {"config.json": json.dumps(about).encode(), "manifest.json": json.dumps(manifest).encode()}, {}
    )


async def libraries(programs: Iterable[Path]) -> dict[str, bytes]:
    """Returns the shared libraries that the programs need, by their paths in an image."""
    listed = (await run("ldd", *programs)).out
    paths = set(re.findall(r"(/\S+) \(0x", listed))
    return {f"{'lib64' if 'ld-linux' in each else 'lib'}/{Path(each).name}": Path(each).read_bytes() for each in paths}


async def image_of(name: str, program: Path) -> bytes:
    """Returns an image that has only that program."""
    files = {f"bin/{program.name}": program.read_bytes()} | await libraries([program])
    return docker_archive(name, [layer(files, {})], {"Env": ["PATH=/bin"]})


async def image_archive() -> bytes:
    commands = (await run(BUSYBOX, "--list")).checked().split()
    links = {f"bin/{name}": "busybox" for name in commands if name != "busybox"}
    programs = {"bin/busybox": BUSYBOX.read_bytes(), "bin/pool-coordinator": product.POOL_COORDINATOR.encode()}
    only = layer(programs, links | product.LIBRARY_LINKS, ("bin", "tmp", "www"))
    return docker_archive(IMAGE, [only], {"Env": ["PATH=/bin"], "Cmd": ["sleep", "2147483647"]})
