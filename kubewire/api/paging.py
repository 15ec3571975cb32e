"""Continue tokens, in the apiserver's own format.

A mirror keeps the cloud's versions and key order, so a paged list that began at a mirror can continue at the
apiserver, and the other way round.
"""

from __future__ import annotations

import base64
import posixpath
from dataclasses import dataclass

import msgspec

_FORMAT = "meta.k8s.io/v1"


class _Token(msgspec.Struct):
    v: str
    rv: int
    start: str


@dataclass(frozen=True, slots=True)
class Continuation:
    """A decoded continue token: where the next page of a list starts."""

    version: int
    """The first page's version; negative means whichever is the latest."""
    start: str
    """The least key of the next page, without the namespace if the list is of one namespace."""

    def encode(self) -> str:
        token = msgspec.json.encode(_Token(_FORMAT, self.version, "/" + self.start))
        return base64.urlsafe_b64encode(token).rstrip(b"=").decode()

    @classmethod
    def decode(cls, text: str) -> Continuation:
        """Parses a continue token. Raises ValueError."""
        if set(text) & set("=+/"):
            raise ValueError("it is not unpadded URL-safe base64")
        raw = base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
        token = msgspec.json.decode(raw, type=_Token)
        start = token.start.removeprefix("/")
        clean = posixpath.normpath("/" + start) == "/" + start and not start.startswith("/")
        if token.v != _FORMAT or not 0 < abs(token.rv) < 2**63 or not token.start or not clean:
            raise ValueError("continue key is not valid")
        return cls(token.rv, start)
