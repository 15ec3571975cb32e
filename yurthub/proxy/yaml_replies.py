"""Writes a JSON reply as YAML, in the apiserver's style."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator
from typing import Any

import yaml
from msgspec import Raw

from kubewire.codec.objects import decode_json
from kubewire.runtime.tasks import Pacer

_STRING = "tag:yaml.org,2002:str"
# Go reads these as booleans or numbers, and PyYAML would leave them unquoted.
_NOT_A_STRING_IN_GO = re.compile(
    r"[yYnN]|[-+]?(?:0[xX][0-9a-fA-F_]+|0[oO][0-7_]+|0[bB][01_]+|(?:\.[0-9]+|[0-9][0-9_]*(?:\.[0-9_]*)?)(?:[eE][-+]?[0-9]+)?)"
)
_Base: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


class _Dumper(_Base):  # type: ignore[misc]
    """A YAML dumper that quotes strings as the apiserver does."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        ambiguous = self.resolve(yaml.ScalarNode, text, (True, False)) != _STRING or _NOT_A_STRING_IN_GO.fullmatch(text)
        return yaml.ScalarNode(_STRING, text, style="|" if "\n" in text else '"' if ambiguous else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def _dump(value: object) -> bytes:
    # A document that ends in a block with blank lines gets an end marker, which must not fall between two pieces.
    text: bytes = yaml.dump(value, Dumper=_Dumper, allow_unicode=True, encoding="utf-8")
    return text[:-4] if text.endswith(b"\n...\n") else text


async def as_yaml(body: bytes) -> AsyncIterator[bytes]:
    """Yields a JSON body as YAML. A list is converted one item at a time. Raises WireError."""
    pacer = Pacer()
    for name, value in sorted(decode_json(body, dict[str, Raw]).items()):
        is_list = name in ("items", "rows") and bytes(memoryview(value)[:1]) == b"["
        if is_list and (items := decode_json(value, list[Raw])):
            yield f"{name}:\n".encode()
            for item in items:
                yield _dump([decode_json(item, Any)])
                await pacer.breathe()
        else:
            yield _dump({name: decode_json(value, Any)})
