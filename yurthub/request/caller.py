"""Who a request is from, as far as the hub can tell without the apiserver."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field

import msgspec

from kubewire.client.messages import Headers


def digest(value: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(value)).digest()


@dataclass(frozen=True, slots=True)
class Caller:
    is_node: bool
    """Only such a caller's requests go to the cloud under the node's credential."""
    authorization: Headers = field(default_factory=list, repr=False)
    impersonation: Headers = field(default_factory=list)

    @property
    def credential(self) -> bytes:
        """What stands for its token, in memory and on disk."""
        return digest(self.authorization)


NODE = Caller(is_node=True)
