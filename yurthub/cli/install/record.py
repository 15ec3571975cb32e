"""The records that `install` keeps: the node's state before the first install, and before the change under way."""

from __future__ import annotations

import socket
from collections.abc import Collection
from pathlib import Path
from typing import TypeVar

import msgspec

from kubewire.errors import ConfigError, describe
from yurthub.cli.install import files, layout, units
from yurthub.cli.install.files import File, Files

FORMAT = 1
T = TypeVar("T")


class Snapshot(msgspec.Struct, kw_only=True):
    """The state of some files, folders, units and interfaces before a change, from which they can be restored."""

    format: int = FORMAT
    held: dict[str, File | None]
    absent_folders: list[str]
    active_units: list[str]
    absent_interfaces: list[str] = []
    restarted_units: list[str] = []
    """Other units that the change restarts, and that undoing it must restart too."""

    @classmethod
    def take(cls, paths: Collection[Path], *interfaces: str) -> Snapshot:
        return cls(
            held={str(path): files.read(path) for path in paths},
            absent_folders=sorted(map(str, files.absent_folders([*paths, layout.STATE / "any"]))),
            active_units=[
                unit for unit in (layout.SOCKET, layout.SERVICE, layout.RECONCILE_PATH) if units.is_active(unit)
            ],
            absent_interfaces=sorted(set(interfaces) - {name for _, name in socket.if_nameindex()}),
        )

    @property
    def files(self) -> Files:
        return {Path(path): file for path, file in self.held.items()}

    def with_the_rest_of(self, later: Snapshot) -> Snapshot:
        """Adds what only the `later` snapshot covers, since a later release may touch files that the first did not."""
        return Snapshot(
            held=later.held | self.held,
            absent_folders=sorted({*self.absent_folders, *later.absent_folders}),
            active_units=self.active_units,
            absent_interfaces=sorted({*self.absent_interfaces, *later.absent_interfaces}),
        )


class Record(msgspec.Struct, kw_only=True):
    """The content of `install.json`: the installed release, the one before it, and the node's original state."""

    format: int = FORMAT
    release: str
    previous: str = ""
    original: Snapshot
    kubelet_files: list[str] = []
    """As `Kubelet.credential_files` found them, for `reconcile`, which runs while kubelet does not."""


class _Versioned(msgspec.Struct):
    """Only the format number of a record, which is checked before the rest is decoded."""

    format: int


def as_file(value: Snapshot | Record) -> File:
    """Encodes a record as a file that only root can read: it holds earlier configurations, with their tokens."""
    return File(msgspec.json.encode(value), 0o600)


def load(path: Path, kind: type[T]) -> T | None:
    """Reads a record or a snapshot. Returns None if there is no such file. Raises ConfigError."""
    try:
        content = path.read_bytes()
        if (found := msgspec.json.decode(content, type=_Versioned).format) != FORMAT:
            raise ConfigError(f"{path}: has format {found}, from a later release; use that release's command")
        return msgspec.json.decode(content, type=kind)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError) as error:
        raise ConfigError(f"{path}: {describe(error)}") from None
