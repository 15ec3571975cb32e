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
    for media_type, plain in _by_preference(accept or "*/*"):
        encoding = Encoding.JSON if media_type in _WILDCARDS else _BY_MEDIA_TYPE.get(media_type)
        if not plain or encoding is None:
            preferred = False
        elif protobuf or encoding is Encoding.JSON:
            return Choice(encoding, preferred)
    return Choice(None, False)


def _by_preference(accept: str) -> list[tuple[str, bool]]:
    """Each media range, and whether it is free of parameters that change the reply."""
    ranked = []
    for clause in accept.split(","):
        media_type, *parameters = (part.strip() for part in clause.split(";"))
        quality, plain = 1.0, True
        for parameter in parameters:
            name, _, value = parameter.partition("=")
            if name == "q" and value.isascii() and value.replace(".", "", 1).isdigit():
                quality = float(value)
            elif name != "charset":
                plain = False
        ranked.append((-quality, media_type.count("*"), media_type, plain))
    ranked.sort(key=lambda each: each[:2])
    return [(media_type, plain) for _, _, media_type, plain in ranked]


def accepts_gzip(accept_encoding: str) -> bool:
    return "gzip" in (coding.strip() for coding in accept_encoding.split(","))
