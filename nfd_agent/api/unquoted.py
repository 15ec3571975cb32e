"""Tells which scalars of a file kubectl would not send as the text that nfd-agent reads.

kubectl reads YAML 1.1, in which an unquoted `y`, `010` or `1.10` is a boolean or a number.
"""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import yaml

from kubewire.runtime.documents import read_documents, read_text

_TAGS = "tag:yaml.org,2002:"
_BOOLEANS = "y yes true on n no false off"
_WORDS = {spelt for word in _BOOLEANS.split() for spelt in (word, word.title(), word.upper())}
_NUMBER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+|(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?)")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_LEFT_AS_THEY_ARE = re.compile(r"true|false|0|-?[1-9][0-9]{0,17}")


class Unquoted(str):
    """A scalar, as it was written, that kubectl reads as something other than text."""

    __slots__ = ()

    @property
    def is_null(self) -> bool:
        return self in ("", "~", "null", "Null", "NULL")

    @property
    def changes_as_key(self) -> bool:
        """Whether kubectl, which turns each key back into text, may spell it otherwise."""
        return not _LEFT_AS_THEY_ARE.fullmatch(self)


def read_marked(path: Path) -> list[Any]:
    """Returns the file's documents, with such scalars as `Unquoted`. Raises ConfigError."""
    documents = read_documents(path, _marked)
    with contextlib.suppress(ValueError, RecursionError):  # JSON has its own types, and may be indented with tabs
        return [json.loads(read_text(path), parse_int=Unquoted, parse_float=Unquoted)]
    return documents


def is_text(value: object) -> bool:
    return isinstance(value, str) and not isinstance(value, Unquoted)


def with_quotes(value: object) -> str:
    """Returns how to write a number or a boolean so that it is text. Empty for any other value."""
    if isinstance(value, bool):
        return f'"{str(value).lower()}"'
    return f'"{value[:40]}"' if isinstance(value, Unquoted) else ""


def _marked(node: yaml.ScalarNode) -> str:
    text, tag = str(node.value), node.tag.removeprefix(_TAGS)
    written = (node.start_mark.buffer or "")[node.start_mark.pointer : node.end_mark.pointer]
    if re.match(r"(&\S+\s+)?!", written):
        return text if tag == "str" else Unquoted(text)
    return Unquoted(text) if node.style is None and (tag == "null" or _is_typed(text)) else text


def _is_typed(text: str) -> bool:
    if text in _WORDS or _NOT_FINITE.fullmatch(text):
        return True
    return not text.startswith("_") and bool(_NUMBER.fullmatch(text.replace("_", "")))
