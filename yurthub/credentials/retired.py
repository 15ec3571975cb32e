"""Remembers the CAs that the cluster has replaced. A CA is often replaced because its key was compromised."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import msgspec

from kubewire.pki.pem import Pem
from yurthub.credentials.files import StateFile

_FORMAT = 1


class _Record(msgspec.Struct):
    """The content of `retired-cas.json`. It is a stored format."""

    format: int
    hashes: list[str]


class RetiredAuthorities:
    """Keeps the hub from trusting a replaced CA again, even if its hash or certificate is still configured."""

    def __init__(self, path: Path) -> None:
        self.file = StateFile(path)
        record = self.file.decoded(_Record)
        self._pins = frozenset(record.hashes if record and record.format == _FORMAT else ())

    def note_change(self, earlier: Pem | None, present: Pem) -> None:
        """Retires the CAs that are in `earlier` but not in `present`. A CA that the cluster lists again is restored."""
        pins = (self._pins | (earlier.pins() if earlier else frozenset())) - present.pins()
        if pins != self._pins:
            self._pins = pins
            self.file.keep(msgspec.json.encode(_Record(_FORMAT, sorted(pins))))

    def other_pins(self, pins: Iterable[str]) -> list[str]:
        return [each for each in pins if each not in self._pins]

    def without_them(self, authority: Pem) -> Pem | None:
        pins = authority.pins()
        return authority if pins.isdisjoint(self._pins) else authority.pinned(pins - self._pins)

    @property
    def advice(self) -> str:
        """Text to append to the error of a hub that finds no CA to trust."""
        if not self._pins:
            return ""
        return (
            f"; a CA that has been replaced is trusted again only if {self.file.path} is removed and the hub restarts"
        )
