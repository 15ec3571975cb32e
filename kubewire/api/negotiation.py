"""Content negotiation: which representation a client's Accept header asks for."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple


class Encoding(enum.Enum):
    """The two wire encodings that kubewire reads and writes. Each value is the media type."""

    JSON = "application/json"
    PROTOBUF = "application/vnd.kubernetes.protobuf"

    @classmethod
    def of(cls, content_type: str) -> Encoding | None:
        return _BY_MEDIA_TYPE.get(content_type.partition(";")[0].strip().lower())

    @property
    def watch_content_type(self) -> str:
        return f"{self.value}{'' if self is Encoding.JSON else ';stream=watch'}"


_BY_MEDIA_TYPE = {encoding.value: encoding for encoding in Encoding}
_ANY = "*/*"  # the apiserver matches nothing to application/*
_SIGNIFICANT = ("as", "g", "v", "profile", "stream")
EITHER = f"{Encoding.PROTOBUF.value},{Encoding.JSON.value}"


@dataclass(frozen=True, slots=True)
class Choice:
    """The result of negotiating an Accept header against the encodings that a mirror can serve."""

    encoding: Encoding | None
    """The best encoding of whole objects that is on offer and that the client accepts; None if there is none."""
    preferred: bool
    """False if the client would rather have what a mirror cannot make: a Table, metadata only, YAML."""


@lru_cache(maxsize=64)
def negotiate(accept: str, *, protobuf: bool) -> Choice:
    """Chooses a reply's encoding. `protobuf` says whether that encoding is on offer; JSON always is."""
    preferred = True
    for clause in clauses(accept):
        if clause.parameters or clause.encoding is None:
            preferred = False
        elif protobuf or clause.encoding is Encoding.JSON:
            return Choice(clause.encoding, preferred)
    return Choice(None, False)


class Clause(NamedTuple):
    """One media type of an Accept or Content-Type header."""

    media_type: str
    parameters: dict[str, str]
    """Only the parameters that change the reply. The apiserver ignores the rest."""

    def __str__(self) -> str:
        return ";".join([self.media_type, *map("=".join, self.parameters.items())])

    @property
    def encoding(self) -> Encoding | None:
        return Encoding.JSON if self.media_type == _ANY else _BY_MEDIA_TYPE.get(self.media_type)


def clauses(accept: str) -> list[Clause]:
    """Parses an Accept header into its media types, the most preferred first."""
    ranked = []
    for clause in (accept or "*/*").split(","):
        media_type, *written = (part.strip() for part in clause.split(";"))
        quality, parameters = 1.0, {}
        for parameter in written:
            name, _, value = (part.strip() for part in parameter.partition("="))
            if name == "q" and value.isascii() and value.replace(".", "", 1).isdigit():
                quality = float(value)
            elif name in _SIGNIFICANT and (name, value) != ("stream", "watch"):
                parameters[name] = value
        ranked.append((-quality, media_type.count("*"), Clause(media_type, parameters)))
    ranked.sort(key=lambda each: each[:2])
    return [clause for _, _, clause in ranked]


def accepts_gzip(accept_encoding: str) -> bool:
    return "gzip" in (coding.strip() for coding in accept_encoding.split(","))
