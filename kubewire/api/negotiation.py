"""Which representation a client's Accept header asks for."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple


class Encoding(enum.Enum):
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
    encoding: Encoding | None
    """The best plain encoding on offer that the client accepts."""
    preferred: bool
    """False if the client would rather have what a mirror cannot make: a Table, metadata only, YAML."""


@lru_cache(maxsize=64)
def negotiate(accept: str, *, protobuf: bool) -> Choice:
    """`protobuf` says whether that encoding is on offer; JSON always is."""
    preferred = True
    for encoding, parameters in media_ranges(accept):
        if parameters or encoding is None:
            preferred = False
        elif protobuf or encoding is Encoding.JSON:
            return Choice(encoding, preferred)
    return Choice(None, False)


class Clause(NamedTuple):
    """One media type of an Accept or Content-Type header."""

    media_type: str
    parameters: dict[str, str]
    """Those that change the reply. The apiserver ignores the rest."""

    def __str__(self) -> str:
        return ";".join([self.media_type, *map("=".join, self.parameters.items())])

    @property
    def encoding(self) -> Encoding | None:
        return Encoding.JSON if self.media_type == _ANY else _BY_MEDIA_TYPE.get(self.media_type)


def clauses(accept: str) -> list[Clause]:
    """By preference."""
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


def media_ranges(accept: str) -> list[tuple[Encoding | None, dict[str, str]]]:
    """By preference, each with the parameters that change the reply. None is a type that we cannot read."""
    return [(each.encoding, each.parameters) for each in clauses(accept)]


def accepts_gzip(accept_encoding: str) -> bool:
    return "gzip" in (coding.strip() for coding in accept_encoding.split(","))
