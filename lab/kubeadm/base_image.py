"""Makes a stand-in for the image that our Containerfile starts from: Debian's Python, for amd64 and arm64."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

from lab.processes import run
from lab.programs import cache_folder

BASE = "localhost/yurthub-lab-python:1"
_PACKAGES = "python3-venv,dash,coreutils,sed,base-files,libc-bin,libstdc++6"
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


def buildah_environment() -> dict[str, str]:
    """Returns the variables with which buildah keeps its images in the lab's cache, and needs no runtime."""
    folder = cache_folder() / "buildah"
    folder.mkdir(parents=True, exist_ok=True)
    settings = f'[storage]\ndriver = "overlay"\ngraphroot = "{folder}/images"\nrunroot = "{folder}/run"\n'
    (folder / "storage.conf").write_text(settings)
    return {"CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"), "BUILDAH_ISOLATION": "chroot"}


async def _buildah(*arguments: object) -> str:
    return (await run("buildah", *arguments, env=buildah_environment(), timeout=600)).checked().strip()


async def ensure_base_image() -> None:
    """Builds `BASE`, unless the cache has it. pip in it finds packages as it does on this computer."""
    if not (await run("buildah", "manifest", "inspect", BASE, env=buildah_environment())).code:
        return
    listed = await run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian")
    mirror, images = listed.checked().split()[0], []
    for architecture in ("amd64", "arm64"):
        with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
            root = Path(scratch, "root")
            flags = (
                "--variant=extract",
                f"--architectures={architecture}",
                f"--include={_PACKAGES}",
                "--skip=check/qemu",
            )
            as_root = '--aptopt=APT::Sandbox::User "root"'
            (await run("mmdebstrap", *flags, as_root, "bookworm", root, mirror, timeout=900)).checked()
            (root / _CERTIFICATES[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(_CERTIFICATES, root / _CERTIFICATES[1:])
            container = await _buildah("from", f"--arch={architecture}", "scratch")
            await _buildah("add", container, root, "/")
        variables = {"PATH": "/usr/bin:/bin", "PIP_CERT": _CERTIFICATES}
        variables |= {name: os.environ[name] for name in ["PIP_INDEX_URL"] if name in os.environ}
        await _buildah("config", f"--arch={architecture}", *(f"--env={k}={v}" for k, v in variables.items()), container)
        images.append(await _buildah("commit", "--quiet", "--rm", container, f"{BASE}-{architecture}"))
    await _buildah("manifest", "create", BASE, *images)
