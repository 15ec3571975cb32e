"""Reads a container's output from the files that the runtime writes and kubelet rotates."""

from __future__ import annotations

import contextlib
import gzip
import os
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from kubewire import limits

_LONGEST_LINE = limits.MIB
_LOOK_SECONDS = 0.2


def attempts(folder: Path) -> list[Path]:
    """Returns the current log file of each run of the container, the latest last."""
    numbered = [each for each in folder.glob("*.log") if each.stem.isdecimal()]
    return sorted(numbered, key=lambda each: int(each.stem))


def rotated(file: Path) -> Iterator[bytes]:
    """Yields the records in the rotated files that precede that log file."""
    names = {each.name for each in file.parent.glob(f"{file.name}.*") if each.suffix != ".tmp"}
    for name in sorted(name for name in names if f"{name}.gz" not in names):
        # kubelet may be compressing or removing it just now, and a power cut may have torn it.
        with (
            contextlib.suppress(FileNotFoundError, EOFError, gzip.BadGzipFile, zlib.error),
            (gzip.open if name.endswith(".gz") else open)(file.with_name(name), "rb") as old,
        ):
            yield from iter(lambda: old.readline(_LONGEST_LINE), b"")


def records(file: Path, *, follow: bool) -> Iterator[bytes | None]:
    """Yields the file's records, and None once, on first reaching its end.

    With `follow`, it then goes on through rotations and restarts of the container.
    """
    caught_up = False
    while True:
        with file.open("rb") as opened:
            begun, following = b"", None
            while True:
                begun += opened.readline(_LONGEST_LINE)
                if begun.endswith(b"\n") or len(begun) >= _LONGEST_LINE:
                    yield begun
                    begun = b""
                    continue
                if not caught_up:
                    caught_up = True
                    yield None
                if not follow:
                    return
                if following:
                    break
                following = _successor(file, os.fstat(opened.fileno()))
                time.sleep(_LOOK_SECONDS)  # and then this file is read to its end once more
        file = following


def _successor(file: Path, opened: os.stat_result) -> Path | None:
    with contextlib.suppress(FileNotFoundError):
        if not os.path.samestat(file.stat(), opened):
            return file
    file.parent.stat()  # raises once the pod has gone
    return next((each for each in attempts(file.parent) if int(each.stem) > int(file.stem)), None)


def lines(found: Iterable[bytes | None], *, timestamps: bool) -> Iterator[bytes | None]:
    """Joins CRI log records into lines.

    A record is `TIME STREAM TAG TEXT`, and the tag P says that the line goes on in that stream's next record.
    """
    begun: dict[bytes, bytes] = {}
    for record in found:
        if record is None:
            yield from (each + b"\n" for each in begun.values())
            begun.clear()
            yield None
            continue
        parts = record.strip(b"\0").removesuffix(b"\n").split(b" ", 3)  # a power cut can leave zeros
        if len(parts) < 3 or parts[1] not in (b"stdout", b"stderr"):
            yield record.strip(b"\0")
            continue
        at, stream, tag, text = [*parts, b""][:4]
        line = begun.pop(stream, at + b" " if timestamps else b"") + text
        if tag.startswith(b"P") and len(line) < _LONGEST_LINE:
            begun[stream] = line
        else:
            yield line + b"\n"
