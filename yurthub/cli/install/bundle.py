"""Reads, verifies and copies a bundle: a folder with one release's programs, Python and units, and a manifest."""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kubewire.errors import ConfigError, blaming, describe

COMMANDS = {"yurthub": "yurthub", "pool-coordinator": "coordinator", "nfd-agent": "nfd_agent"}
"""The bundle's commands, each with the package that it runs."""
MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
LOCATION_VARIABLE = "YURTHUB_BUNDLE"
"""Set by the bundle's commands."""
_MANIFEST = "manifest.json"
_FORMAT = 1


class _Manifest(msgspec.Struct):
    """The content of a bundle's `manifest.json`."""

    format: int
    release: str
    machine: str
    files: dict[str, str]
    """Each file's fingerprint, by relative path."""


def _fingerprint(path: Path) -> str:
    if path.is_symlink():
        return f"link:{os.readlink(path)}"
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def write_manifest(folder: Path, release: str, machine: str) -> None:
    paths = [each for each in sorted(folder.rglob("*")) if each.is_symlink() or each.is_file()]
    files = {str(each.relative_to(folder)): _fingerprint(each) for each in paths if each != folder / _MANIFEST}
    (folder / _MANIFEST).write_bytes(msgspec.json.encode(_Manifest(_FORMAT, release, machine, files)))


@dataclass(frozen=True)
class Bundle:
    """An unpacked release, with the fingerprints of its files."""

    folder: Path
    name: str
    """The release and a digest, so that two builds of one release can lie side by side."""
    files: dict[str, str]

    @classmethod
    def read(cls, folder: Path) -> Bundle:
        """Raises ConfigError."""
        with blaming(folder / _MANIFEST, OSError, msgspec.DecodeError):
            content = (folder / _MANIFEST).read_bytes()
            manifest = msgspec.json.decode(content, type=_Manifest)
        if manifest.format != _FORMAT or not re.fullmatch(r"[0-9][-+.!\w]*", manifest.release):
            raise ConfigError(f"{folder / _MANIFEST}: is not a manifest that this release can read")
        if manifest.machine != platform.machine():
            raise ConfigError(f"{folder}: is built for {manifest.machine}, and this machine is {platform.machine()}")
        return cls(folder, f"{manifest.release}-{hashlib.sha256(content).hexdigest()[:8]}", manifest.files)

    def damage(self, folder: Path) -> str:
        """Returns what is wrong with the bundle, or a copy of it, in that folder. Empty if nothing is."""
        for name, expected in self.files.items():
            try:
                if _fingerprint(folder / name) != expected:
                    return f"{folder / name}: is not what the manifest says"
            except OSError as error:
                return f"{folder / name}: {describe(error)}"
        return ""

    def size(self) -> int:
        return sum((self.folder / name).lstat().st_size for name in self.files)

    def unit(self, name: str) -> str:
        return (self.folder / "systemd" / name).read_text()

    def copy_to(self, target: Path) -> None:
        """Copies the bundle atomically. The copy belongs to root, whoever unpacked the bundle. Raises OSError."""
        partial = target.with_name(f"{target.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        for name in (*self.files, _MANIFEST):
            source, copy = self.folder / name, partial / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy, follow_symlinks=False)
            if not copy.is_symlink():
                copy.chmod(0o755 if source.stat().st_mode & 0o100 else 0o644)
        os.sync()
        shutil.rmtree(target, ignore_errors=True)
        partial.rename(target)
