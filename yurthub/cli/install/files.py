"""Represents files as values, so that their earlier state can be saved, compared and restored."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

import msgspec

from kubewire.errors import ConfigError
from kubewire.runtime.documents import read_file


class File(msgspec.Struct, frozen=True, omit_defaults=True):
    """The content, mode and owner of a file, or the target of a symbolic link."""

    content: bytes = b""
    mode: int = 0o644
    owner: tuple[int, int] = (0, 0)
    link: str = ""
    """If set, the file is a symbolic link to this target, and the other fields are ignored."""


Files = dict[Path, File | None]
"""The state of some paths. None stands for a file that is absent."""


def read(path: Path) -> File | None:
    """Raises ConfigError or OSError."""
    try:
        found = path.lstat()
    except FileNotFoundError:
        return None
    if stat.S_ISLNK(found.st_mode):
        return File(link=os.readlink(path))
    if not stat.S_ISREG(found.st_mode):
        raise ConfigError(f"{path}: is in the way, and is not a file")
    return File(read_file(path), stat.S_IMODE(found.st_mode), (found.st_uid, found.st_gid))


def differing(files: Files) -> Files:
    return {path: file for path, file in files.items() if read(path) != file}


def put(path: Path, file: File | None) -> None:
    """Writes the file atomically, or removes it if `file` is None, and syncs that to disk. Raises OSError."""
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    if file is None:
        path.unlink(missing_ok=True)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _make(draft, file)
            draft.replace(path)
        except OSError as error:
            draft.unlink(missing_ok=True)
            raise OSError(error.errno, error.strerror, str(path)) from None
    with contextlib.suppress(FileNotFoundError):
        folder = os.open(path.parent, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)


def _make(path: Path, file: File) -> None:
    if file.link:
        path.symlink_to(file.link)
        return
    with open(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "wb") as opened:
        opened.write(file.content)
        opened.flush()
        os.fchown(opened.fileno(), *file.owner)
        os.fchmod(opened.fileno(), file.mode)
        os.fsync(opened.fileno())


def absent_folders(paths: Iterable[Path]) -> set[Path]:
    return {folder for path in paths for folder in path.parents if not folder.exists()}


def remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            folder.rmdir()


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))
