"""The delta stream's messages. docs/gateway.md is their specification."""

from __future__ import annotations

from typing import Annotated, Generic, Literal, TypeVar

import msgspec

from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.api.resources import ResourceType
from kubewire.codec.framing import Framer
from kubewire.codec.objects import Shape
from kubewire.errors import WireError

T = TypeVar("T")

_NAME = b"yurthub-delta/"
PREFACE = _NAME + b"1\n"
FIRST_CREDIT = 16 * limits.KIB
MOST_SUBSCRIPTIONS = 256
MOST_DIGEST_BYTES = 8 * limits.MIB
"""Over all of a connection's open subscriptions."""
LARGEST_FRAME = limits.WATCH_EVENT + limits.MIB
LARGEST_FROM_HUB = MOST_DIGEST_BYTES + limits.KIB
LARGEST_SUBSCRIBE = 8 * limits.KIB
MOST_HELD_FOR_A_USER = 3 * MOST_DIGEST_BYTES
"""Digests and unfinished frames, over all of the user's connections."""

TOO_YOUNG = "TooYoung"
"""The gateway's history begins after the hub's version, and the apiserver's may not."""

Version = Annotated[int, msgspec.Meta(ge=0, lt=10**18)]
EventType = Literal["A", "M", "D"]
EVENT_TYPES: dict[EventType, str] = {"A": "ADDED", "M": "MODIFIED", "D": "DELETED"}


class Message(msgspec.Struct, array_like=True, frozen=True):
    """A later release may add fields at the end, which an earlier one skips."""


class OnChannel(Message, frozen=True):
    channel: int


class Hello(Message, frozen=True, tag=1):
    beat_seconds: Annotated[int, msgspec.Meta(ge=1, le=3600)]


class Credit(Message, frozen=True, tag=2):
    size: Annotated[int, msgspec.Meta(ge=1, le=16 * limits.MIB)]


class HeldState(Message, frozen=True):
    type: ResourceType
    encoding: Encoding
    version: Version
    fingerprint: bytes


class Subscribe(OnChannel, frozen=True, tag=3):
    resource: Annotated[str, msgspec.Meta(max_length=400)]
    cluster: str
    json_only: bool
    held: HeldState | None
    bridge: Version = 0
    """The apiserver's watch has shown no event between the held version and this one."""
    may_compare: bool = False
    """The apiserver cannot resume the hub either."""
    wary: bool = False
    """Each object comes whole the first time that it changes."""


class Digests(OnChannel, frozen=True, tag=4):
    digests: bytes


class Cancel(OnChannel, frozen=True, tag=5):
    pass


class Beat(Message, frozen=True, tag=16):
    pass


class Resume(OnChannel, frozen=True, tag=17):
    version: Version


class Compare(OnChannel, frozen=True, tag=18):
    diverged: bool
    """The hub's objects are not those that the cluster had at its version."""


class State(OnChannel, frozen=True, tag=19):
    shape: Shape
    version: Version
    kept: bytes
    """A byte for each of the hub's digests, 1 if that object stays; compressed."""
    added: Annotated[int, msgspec.Meta(ge=0)]
    """How many objects follow."""
    digest: bytes


class Objects(OnChannel, frozen=True, tag=20):
    packed: bytes


class Change(OnChannel, frozen=True, tag=21):
    event: EventType
    version: Version
    base: str
    digest: bytes
    packed: bytes


class Bookmark(OnChannel, frozen=True, tag=22):
    version: Version


class Live(OnChannel, frozen=True, tag=23):
    live: bool


class End(OnChannel, frozen=True, tag=24):
    code: int
    reason: str
    message: str
    floor: Version = 0


FromHub = Hello | Credit | Subscribe | Digests | Cancel
FromGateway = Beat | Resume | Compare | State | Objects | Change | Bookmark | Live | End


def encode(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(4) + body


class Decoder(Generic[T]):
    """One direction of a connection, from its first byte."""

    def __init__(self, messages: object, largest: int = LARGEST_FRAME) -> None:
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(messages)
        self._framer = Framer(Encoding.PROTOBUF, largest)
        self._preface = b""

    @property
    def buffered(self) -> int:
        return self._framer.buffered

    def feed(self, data: bytes) -> list[tuple[T, int]]:
        """The messages that `data` completes, each with its size on the wire. Raises WireError."""
        if missing := len(PREFACE) - len(self._preface):
            self._preface, data = self._preface + data[:missing], data[missing:]
            if not PREFACE.startswith(self._preface):
                other = self._preface.startswith(_NAME)
                raise WireError(
                    f"it speaks {'another version of' if other else 'something other than'} the delta stream"
                )
        try:
            return [(self._decoder.decode(frame), len(frame) + 4) for frame in self._framer.feed(data)]
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise WireError(f"a message of the delta stream makes no sense: {str(error)[:200]}") from None
