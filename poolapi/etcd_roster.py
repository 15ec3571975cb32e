"""The manager's list of a pool's coordinator pods that run an etcd member for the site's Leases.

The manager puts it into an annotation of each of those pods, which the coordinator reads as a file. It is stored.
"""

from __future__ import annotations

from typing import Annotated
from urllib.parse import urlsplit

import msgspec

ANNOTATION = "yurthub.io/etcd-roster"


class RosterEntry(msgspec.Struct, frozen=True):
    """One pod that may be running."""

    pod: str
    """Its UID."""
    url: Annotated[str, msgspec.Meta(pattern=r"^https://([0-9.]+|\[[0-9a-f:.]+\]):[0-9]{1,5}\Z")]
    """Its coordinator."""
    leaving: bool = False
    """Whether it is being deleted. On a node that is cut off it runs on, so it stays listed until it is gone."""

    @property
    def host(self) -> str:
        return host_of(self.url)


class Roster(msgspec.Struct, frozen=True):
    """The pods in the order in which they were first listed.

    So a roster that has a pod also has every pod that came before it and may still run.
    """

    serial: Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
    """Of two rosters, the one with the higher serial is the later."""
    voters: Annotated[int, msgspec.Meta(ge=1)]
    """How many members should vote. The others are learners."""
    entries: tuple[RosterEntry, ...]
    own: str = ""
    """The UID of the pod that this copy was given to."""
    format: int = 1

    @classmethod
    def parse(cls, text: str | bytes) -> Roster | None:
        """Returns None for a text that is not a roster, such as the empty file of a pod that has been given none."""
        try:
            found = msgspec.json.decode(text, type=cls)
        except (msgspec.DecodeError, RecursionError):
            return None
        return found if found.format == 1 else None

    def entry(self, pod: str) -> RosterEntry | None:
        return next((each for each in self.entries if each.pod == pod), None)

    @property
    def wanted(self) -> list[RosterEntry]:
        """The pods that should be members. One that is leaving stays until another can take its place."""
        staying = [each for each in self.entries if not each.leaving]
        return staying + [each for each in self.entries if each.leaving][: max(0, self.voters - len(staying))]


def host_of(url: str) -> str:
    return urlsplit(url).hostname or ""
