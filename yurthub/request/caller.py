"""Identifies the sender of a request, as far as the hub can without asking the apiserver."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field

import msgspec

from kubewire.client.messages import Headers


def digest(value: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(value)).digest()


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
