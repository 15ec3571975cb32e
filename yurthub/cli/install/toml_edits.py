"""Edits an operator's TOML file so that the edits can be found and taken out again, whatever else changes in it."""

from __future__ import annotations

import contextlib
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

Path = tuple[str, ...]
"""The keys that lead to a table."""

_BEGIN, _END = "# yurthub: begin. `yurthub uninstall` removes these lines.", "# yurthub: end"
_OFF = "# yurthub: off # "
_NO_NEWLINE = "# yurthub: the file had no final newline"
WAS_EMPTY = "# yurthub: the file was empty\n"


def quoted(value: object) -> str:
    """Writes a string, a boolean or a list of them, which TOML and JSON spell alike."""
    return msgspec.json.encode(value).decode()


def assignments(values: Mapping[str, object]) -> list[str]:
    return [f"{name} = {quoted(value)}" for name, value in values.items()]


def without_edits(text: str) -> str:
    text = re.sub(rf"(?ms)^{re.escape(_BEGIN)}\r?$.*?^{_END}\r?$\n?", "", text.removeprefix(WAS_EMPTY))
    return re.sub(rf"\r?\n{_NO_NEWLINE}\r?\n\Z", "", re.sub(rf"(?m)^{_OFF}", "", text))


def table_at(document: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Returns an empty table for one that is absent."""
    for key in path:
        found = document.get(key)
        document = found if isinstance(found, dict) else {}
    return dict(document)


def _header(line: str) -> Path | None:
    if line.lstrip().startswith("["):
        with contextlib.suppress(tomllib.TOMLDecodeError):
            path, table = [], tomllib.loads(line)
            while isinstance(table, dict) and table:
                key, table = next(iter(table.items()))
                path.append(key)
            return tuple(path)
    return None


class Editor:
    """Works line by line, which an unusual style can defeat. So the caller must parse the result and check it."""

    def __init__(self, text: str) -> None:
        self._newline = "\r\n" if "\r\n" in text else "\n"
        if text and not text.endswith("\n"):
            text += f"{self._newline}{_NO_NEWLINE}{self._newline}"
        self._lines = re.findall(r"[^\n]*\n", text)

    @property
    def text(self) -> str:
        return "".join(self._lines)

    def _tables(self) -> Iterator[tuple[int, Path, bool]]:
        """Yields each line's number, the table that it is in, and whether it is that table's header."""
        table: Path = ()
        for number, line in enumerate(self._lines):
            table = (header := _header(line)) or table
            yield number, table, bool(header)

    def _insert(self, at: int, lines: list[str]) -> None:
        self._lines[at:at] = [f"{each}{self._newline}" for each in (_BEGIN, *lines, _END)]

    def turn_off(self, chosen: Callable[[Path, str], object]) -> None:
        """Comments out the lines that `chosen` picks by their table and text."""
        for number, table, _ in list(self._tables()):
            if (
                self._lines[number].strip()
                and _NO_NEWLINE not in self._lines[number]
                and chosen(table, self._lines[number])
            ):
                self._lines[number] = _OFF + self._lines[number]

    def add_before_tables(self, lines: list[str]) -> None:
        self._insert(next((number for number, _, is_header in self._tables() if is_header), len(self._lines)), lines)

    def add_to_table(self, path: Path, lines: list[str]) -> None:
        if found := [number for number, table, is_header in self._tables() if is_header and table == path]:
            self._insert(found[0] + 1, lines)
        else:
            self._insert(len(self._lines), [f"[{'.'.join(map(quoted, path))}]", *lines])
