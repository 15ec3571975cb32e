"""Which nodes a coordinator still admits. A certificate alone would outlast the deletion of its Node."""

from __future__ import annotations

import re
from dataclasses import dataclass

_AS_OF = re.compile(r"^# as of (\d{1,12})\s*$", re.MULTILINE)
_CLOCKS_DIFFER = 5


@dataclass(frozen=True, slots=True)
class Members:
    """The content of a coordinator's --members-file: the names of the nodes that it admits."""

    nodes: frozenset[str]
    as_of: int | None = None
    """When the list was made, by the clock of the certificates' signer."""

    @classmethod
    def parse(cls, text: str) -> Members:
        """Parses names that are separated by spaces, commas or lines. `#` begins a comment."""
        text = "\n".join(text.splitlines())
        names, dated = re.sub(r"#.*", "", text).replace(",", " ").split(), _AS_OF.search(text)
        return cls(frozenset(names), int(dated[1]) if dated else None)

    def __str__(self) -> str:
        return "".join(f"{line}\n" for line in (f"# as of {self.as_of}", *sorted(self.nodes)))

    def admits(self, node: str, issued: float) -> bool:
        """Whether the node is listed, or its certificate was issued after the list was made.

        A new node therefore need not wait for the list to be updated.
        """
        return node in self.nodes or (self.as_of is not None and issued > self.as_of + _CLOCKS_DIFFER)
