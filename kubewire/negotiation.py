"""Which representation a client's Accept header asks for."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from functools import lru_cache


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
_WILDCARDS = ("application/*", "*/*")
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


def media_ranges(accept: str) -> list[tuple[Encoding | None, dict[str, str]]]:
    """By preference, each with the parameters that change the reply. None is a type that we cannot read."""
    ranked = []
    for clause in (accept or "*/*").split(","):
        media_type, *written = (part.strip() for part in clause.split(";"))
        quality, parameters = 1.0, {}
        for parameter in written:
            name, _, value = parameter.partition("=")
            if name == "q" and value.isascii() and value.replace(".", "", 1).isdigit():
                quality = float(value)
            elif name != "charset":
                parameters[name] = value
        encoding = Encoding.JSON if media_type in _WILDCARDS else _BY_MEDIA_TYPE.get(media_type)
        ranked.append((-quality, media_type.count("*"), encoding, parameters))
    ranked.sort(key=lambda each: each[:2])
    return [(encoding, parameters) for _, _, encoding, parameters in ranked]


def accepts_gzip(accept_encoding: str) -> bool:
    return "gzip" in (coding.strip() for coding in accept_encoding.split(","))
