"""Identifies the sender of a request, as far as the hub can without asking the apiserver."""

from __future__ import annotations

import base64
import hashlib
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from kubewire.client.messages import Headers
from kubewire.codec.objects import decode_json
from kubewire.errors import WireError

T = TypeVar("T")


def digest(value: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(value)).digest()


def unverified_claims(token: str, model: type[T]) -> T:
    """Reads a JWT's payload as `model`, all of whose fields have defaults. Any other token has only those."""
    try:
        found: T = decode_json(base64.urlsafe_b64decode(token.split(".")[1] + "=="), model)
    except (IndexError, ValueError, WireError):
        return model()
    return found


@dataclass(frozen=True, slots=True)
class Caller:
    """The sender of a request: either the node, or a client known only by the credential headers that it sent."""

    is_node: bool
    """Whether the caller counts as the node. Only then are its requests sent with the node's credential."""
    authorization: Headers = field(default_factory=list, repr=False)
    impersonation: Headers = field(default_factory=list)

    @property
    def credential(self) -> bytes:
        """A hash of the Authorization headers, which stands in for the token in memory and on disk."""
        return digest(self.authorization)


NODE = Caller(is_node=True)
