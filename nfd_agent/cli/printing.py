"""Prints what commands have to say.

Text from a file or a cluster is escaped, so that it cannot control the terminal.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence

from kubewire.runtime.program import print_table, printable


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_rows(rows: Iterable[Sequence[object]]) -> None:
    print_table([[_encodable(printable(str(cell))) for cell in row] for row in rows])


def _encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def complain(message: str) -> None:
    print(f"nfd-agent: {printable(message)}", file=sys.stderr)
