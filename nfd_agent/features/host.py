"""Reads a machine's files from under a root folder, such as a container's mount of the host."""

from __future__ import annotations

import errno
import os
import stat
from pathlib import Path

from nfd_agent import limits

_MOST_LINKS = 40
_PIECE = 32 * 1024  # /proc/sys refuses a large read
# sysfs answers with the last three for an attribute that does not apply, such as the speed of a link that is down.
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EINVAL, errno.ENODEV, errno.EOPNOTSUPP)


class Host:
    """Reads files by their path on the machine. A missing one gives None or nothing; other failures raise OSError."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def locate(self, path: str) -> Path:
        """Resolves symlinks as the machine itself would: a link to /usr/lib leads to /usr/lib under the root."""
        if self.root == Path("/"):
            return self.root / path
        ahead, links = path.split("/")[::-1], 0
        behind: list[str] = []
        while ahead:
            part = ahead.pop()
            if part == "..":
                del behind[-1:]
            elif os.path.islink(here := os.path.join(self.root, *behind, part)) and part not in ("", "."):
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), here)
                target = os.readlink(here)
                behind = [] if target.startswith("/") else behind
                ahead += target.split("/")[::-1]
            elif part not in ("", "."):
                behind.append(part)
        return self.root.joinpath(*behind)

    def exists(self, path: str) -> bool:
        return self.locate(path).exists()

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(self.locate(folder)))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def content(self, path: str, most: int = limits.HOST_FILE) -> bytes | None:
        located = self.locate(path)
        try:
            if not stat.S_ISREG(located.stat().st_mode):
                return None  # a pipe would never end
            content = bytearray()
            with located.open("rb", buffering=0) as file:
                while len(content) <= most and (piece := file.read(_PIECE)):
                    content += piece
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise OSError(error.errno, error.strerror, str(located)) from None
        if len(content) > most:
            raise OSError(errno.EFBIG, f"larger than the limit of {most} bytes", str(located))
        return bytes(content)

    def text(self, path: str) -> str | None:
        content = self.content(path)
        return None if content is None else content.decode(errors="replace").strip()

    def values(self, folder: str, *files: str) -> dict[str, str]:
        """Returns the text of each of the files that exists, by its name."""
        return {file: value for file in files if (value := self.text(f"{folder}/{file}")) is not None}


def truth(value: object) -> str:
    return "true" if value else "false"
