"""Builds each image for every architecture, as one OCI archive. It needs buildah, and no emulator."""

from __future__ import annotations

import re
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from kubewire.version import VERSION
from release.bundle import SOURCE, own_architecture
from yurthub.cli.install.bundle import MACHINES


def _buildah(*arguments: object, check: bool = True) -> str:
    done = subprocess.run(["buildah", *map(str, arguments)], check=check, stdout=subprocess.PIPE, text=True)
    return done.stdout.strip()


def build(out: Path, base: str = "") -> Path:
    """`base` is an image with Python 3.11 for each architecture, in place of the Containerfile's."""
    return _build(out / f"yurthub-{VERSION}-image.tar", SOURCE / "Containerfile", SOURCE, base)


def build_for_upgrades(out: Path, bundles: Mapping[str, Path], base: str = "") -> Path:
    """Builds the image that carries a bundle to a node. `bundles` are by architecture."""
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as context:
        shutil.copy(here / "hand-over.sh", context)
        Path(context, "hand-over.sh").chmod(0o755)
        for architecture, archive in bundles.items():
            shutil.copy(archive, Path(context, f"linux-{architecture}.tar.gz"))
        return _build(out / f"yurthub-{VERSION}-upgrade-image.tar", here / "Containerfile", Path(context), base)


def _build(archive: Path, recipe: Path, context: Path, base: str) -> Path:
    if not shutil.which("buildah"):
        raise SystemExit("the image is built with buildah, which is not installed")
    manifest, own = f"localhost/yurthub-build-{secrets.token_hex(4)}", own_architecture()
    base = base or re.findall(r"^ARG BASE=(.*)", recipe.read_text(), re.MULTILINE)[0]
    # By their ids: given one name for both stages, buildah 1.28 takes one architecture for both.
    bases = {each: _buildah("pull", "--quiet", f"--arch={each}", base) for each in MACHINES}
    flags = ["--manifest", manifest, f"--file={recipe}", f"--label=org.opencontainers.image.version={VERSION}"]
    if "$BUILDPLATFORM" in recipe.read_text():
        flags += ["--layers", f"--from={bases[own]}", f"--build-arg=BUILDPLATFORM=linux/{own}"]
    try:
        for architecture, image in bases.items():
            _buildah("build", f"--platform=linux/{architecture}", f"--build-arg=BASE={image}", *flags, context)
        _buildah("manifest", "push", "--quiet", "--all", manifest, f"oci-archive:{archive}")
    finally:
        _buildah("manifest", "rm", manifest, check=False)
    return archive
