"""Stores what was counted for each contender, and scales it to a day."""

from __future__ import annotations

from pathlib import Path

import msgspec

from bench.shop.contenders import Contender
from bench.shop.workload import DAY_SECONDS, EVENTS_A_DAY, Part


class Sample(msgspec.Struct, frozen=True):
    """Holds the IP bytes on the link, both ways, while one part ran."""

    seconds: float
    events: int
    by_connection: dict[str, int]
    by_node: dict[str, int]
    requests: dict[str, int]
    """How many the apiserver got from the site, of each kind."""

    @property
    def total(self) -> int:
        return sum(self.by_connection.values())


class Measured(msgspec.Struct, frozen=True):
    """Holds a sample, and the commit and the conditions of the run that took it."""

    sample: Sample
    commit: str
    with_flannel: bool


Figures = dict[Contender, dict[Part, Measured]]


def path_of(folder: Path, contender: Contender, part: Part) -> Path:
    return folder / f"{contender}-{part}.json"


def save(folder: Path, contender: Contender, part: Part, measured: Measured) -> None:
    path_of(folder, contender, part).write_bytes(msgspec.json.encode(measured))


def load(folder: Path) -> Figures:
    """Returns all that the folder holds. Raises ValueError for a file that it cannot read."""
    figures: Figures = {}
    for contender in Contender:
        for part in Part:
            if (path := path_of(folder, contender, part)).exists():
                try:
                    figures.setdefault(contender, {})[part] = msgspec.json.decode(path.read_bytes(), type=Measured)
                except msgspec.DecodeError as error:
                    raise ValueError(f"{path} does not hold this benchmark's figures: {error}") from None
    return figures


def bytes_a_day(figures: Figures, contender: Contender, part: Part) -> float | None:
    """Returns the part's bytes in a day, without those that the idle site would have cost meanwhile.

    Returns None if the part or the idle rate was not measured. Noise could make a very cheap part negative, which
    counts as nothing.
    """
    measured = figures.get(contender, {})
    if part not in measured or Part.IDLE not in measured:
        return None
    idle, sample = measured[Part.IDLE].sample, measured[part].sample
    idle_rate = idle.total / idle.seconds
    if part is Part.IDLE:
        return idle_rate * DAY_SECONDS
    return max(0, sample.total - idle_rate * sample.seconds) / sample.events * EVENTS_A_DAY[part]


def total_a_day(figures: Figures, contender: Contender, with_release: bool) -> float | None:
    """Returns None unless each of the parts was measured."""
    parts = [bytes_a_day(figures, contender, each) for each in Part if with_release or each is not Part.RELEASE]
    return None if None in parts else sum(filter(None, parts))
