"""The delta stream's messages. docs/delta-stream.md is their specification."""

from __future__ import annotations

from typing import Annotated, Generic, Literal, TypeVar

import msgspec

from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.api.resources import CONFIG_MAPS, NODES, ResourceType
from kubewire.codec.framing import Framer
from kubewire.codec.objects import Shape
from kubewire.errors import WireError

T = TypeVar("T")

_NAME = b"yurthub-delta/"
PREFACE = _NAME + b"1\n"
FIRST_CREDIT = 16 * limits.KIB
MOST_SUBSCRIPTIONS = 256
MOST_DIGEST_BYTES = 8 * limits.MIB
"""The limit on digests, over all of a connection's open subscriptions."""
LARGEST_FRAME = limits.WATCH_EVENT + limits.MIB
LARGEST_FROM_HUB = MOST_DIGEST_BYTES + limits.KIB
LARGEST_SUBSCRIBE = 8 * limits.KIB
MOST_HELD_FOR_A_USER = 3 * MOST_DIGEST_BYTES
"""The limit on the bytes of digests and unfinished frames, over all of one user's connections."""

TOO_YOUNG = "TooYoung"
"""The reason in End when the gateway's history begins after the hub's version. The apiserver's may reach back to it."""

BATCHES, NARROWING = "batches", "narrowing"
"""Features. A gateway that offers either also takes Flush."""
REPORT_DELAY = 5.0
"""For how many seconds a Node's status report may wait for others to share its packet."""
NARROWED_BOOKMARK_SECONDS = 60.0
FETCH = "fetch"
"""The feature of the messages Fetch and Fetched."""
FETCHABLE = (CONFIG_MAPS, NODES)
MOST_FETCHES = 16
"""The limit on a connection's unanswered Fetches. A Cancel does not end one."""
LEASES = "leases"
"""The feature of the messages HoldLease, Renew, Lease and Renewed."""
RENEWAL_SECONDS = 3.0
"""How long after kubelet has asked the gateway may still write, and the hub waits for it. kubelet waits for 10 s."""
LATEST_TIME = 2**62
LONGEST_BEAT = 3600

Version = Annotated[int, msgspec.Meta(ge=0, lt=10**18)]
EventType = Literal["A", "M", "D"]
EVENT_TYPES: dict[EventType, str] = {"A": "ADDED", "M": "MODIFIED", "D": "DELETED"}


class Message(msgspec.Struct, array_like=True, frozen=True):
    """A message, sent as a MessagePack array. A later release may add fields at the end, which an earlier one skips."""


class OnChannel(Message, frozen=True):
    """A message that belongs to one subscription, which its channel number names."""

    channel: int


class Hello(Message, frozen=True, tag=1):
    """The hub's first message. It says after how many seconds of silence the gateway must send a Beat."""

    beat_seconds: Annotated[int, msgspec.Meta(ge=1, le=LONGEST_BEAT)]
    takes_welcome: bool = False


class Credit(Message, frozen=True, tag=2):
    """From the hub: the gateway may send this many more bytes."""

    size: Annotated[int, msgspec.Meta(ge=1, le=16 * limits.MIB)]


class HeldState(Message, frozen=True):
    """The part of Subscribe that says what the hub's mirror holds, so that the gateway can resume from there."""

    type: ResourceType
    encoding: Encoding
    version: Version
    fingerprint: bytes


class Subscribe(OnChannel, frozen=True, tag=3):
    """From the hub: opens a subscription to one resource. The gateway answers with Resume, Compare or End."""

    resource: Annotated[str, msgspec.Meta(max_length=400)]
    cluster: str
    json_only: bool
    held: HeldState | None
    bridge: Version = 0
    """A version up to which the apiserver has shown the hub that no event follows the held version."""
    may_compare: bool = False
    """Asks for Compare in place of a TOO_YOUNG refusal, because the apiserver cannot resume the hub either."""
    wary: bool = False
    """Asks for each object to be sent whole the first time that it changes. A hub sets it after a wrong digest."""
    takes_batches: bool = False
    narrowing: str = ""
    """The id of the connection's last Narrow, if that is to be applied."""


class Digests(OnChannel, frozen=True, tag=4):
    """From the hub, in answer to Compare: the digests of its objects, joined."""

    digests: bytes


class Cancel(OnChannel, frozen=True, tag=5):
    # From the hub: closes a subscription.
    pass


class Narrow(Message, frozen=True, tag=6):
    """From the hub: the text of a `Narrowing`, compressed, for the subscriptions that follow."""

    packed: bytes


class Flush(OnChannel, frozen=True, tag=7):
    """From the hub: a read is waiting, so nothing up to this version is to be held back."""

    version: Version


class Fetch(OnChannel, frozen=True, tag=9):
    """From the hub: asks for one version of one object. The gateway answers with Fetched or End."""

    resource: Annotated[str, msgspec.Meta(max_length=400)]
    namespace: Annotated[str, msgspec.Meta(max_length=63)]
    name: Annotated[str, msgspec.Meta(max_length=253)]
    version: Version
    encoding: Encoding
    metadata_only: bool
    base: Annotated[bytes, msgspec.Meta(max_length=8)]
    """The digest of the version that the hub holds, or empty."""


class HoldLease(OnChannel, frozen=True, tag=10):
    """From the hub: opens the channel for its node's Lease. The gateway answers with Lease or End."""

    node: Annotated[str, msgspec.Meta(max_length=253)]


class Renew(OnChannel, frozen=True, tag=11):
    """From the hub: kubelet has just asked to renew the Lease. The gateway answers with Renewed, Lease or End."""

    waited_ms: Version
    """The time since the hub got the last answer on this channel. By it the gateway tells a Renew that was delayed."""
    renew_time: Annotated[int, msgspec.Meta(ge=0, le=LATEST_TIME)]
    """`spec.renewTime`, in microseconds."""


class Beat(Message, frozen=True, tag=16):
    # From the gateway: a heartbeat on a quiet connection. It is not answered.
    pass


class Resume(OnChannel, frozen=True, tag=17):
    """From the gateway: the hub's objects are right, and changes follow from this version."""

    version: Version


class Compare(OnChannel, frozen=True, tag=18):
    """From the gateway: it cannot resume the hub, and asks for Digests to find out which objects to send."""

    diverged: bool
    """Whether the hub's objects differ from those that the cluster had at the hub's version, as after a restore."""


class State(OnChannel, frozen=True, tag=19):
    """From the gateway, in answer to Digests: the header of a new list, which says which of the hub's objects stay."""

    shape: Shape
    version: Version
    kept: bytes
    """A byte for each of the hub's digests, 1 if that object stays; compressed."""
    added: Annotated[int, msgspec.Meta(ge=0)]
    """How many objects follow, in Objects messages."""
    digest: bytes


class Objects(OnChannel, frozen=True, tag=20):
    """From the gateway, after State: some of the objects that the hub lacks, whole and compressed together."""

    packed: bytes


class Change(OnChannel, frozen=True, tag=21):
    """From the gateway: one watch event. Its object is compressed against the one that the hub holds under `base`."""

    event: EventType
    version: Version
    base: str
    digest: bytes
    packed: bytes


class Bookmark(OnChannel, frozen=True, tag=22):
    """From the gateway: nothing changed up to this version."""

    version: Version


class Live(OnChannel, frozen=True, tag=23):
    """From the gateway: whether its own watch is live and the hub has caught up with it."""

    live: bool


class End(OnChannel, frozen=True, tag=24):
    """From the gateway: refuses or ends a subscription, with the fields of a Kubernetes Status."""

    code: int
    reason: str
    message: str
    floor: Version = 0


class Welcome(Message, frozen=True, tag=25):
    """The gateway's first message, for a hub that takes it. A hub uses a feature only if it is named here."""

    features: tuple[str, ...]


class Batch(OnChannel, frozen=True, tag=26):
    """From the gateway: several MODIFIED events, compressed together against the objects that they replace."""

    bases: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    """The places of those objects among the hub's keys."""
    digest: bytes
    packed: bytes


class Fetched(OnChannel, frozen=True, tag=30):
    """From the gateway: the object of a Fetch, compressed against the hub's if `based`. The channel is closed."""

    api_version: str
    kind: str
    based: bool
    digest: bytes
    packed: bytes


class Skipped(OnChannel, frozen=True, tag=27):
    """From the gateway: nothing that the narrowing keeps has changed up to this version."""

    version: Version
    last_key: str
    last_version: Version
    """With `last_key`, the resource's last event. By it the hub can ask the apiserver whether there was a restore."""


class Lease(OnChannel, frozen=True, tag=28):
    """From the gateway: the apiserver's whole reply in protobuf, to its read of the Lease or to a renewal."""

    body: bytes
    warnings: tuple[str, ...] = ()


class Renewed(OnChannel, frozen=True, tag=29):
    """From the gateway: the apiserver has stored the renewal, and its reply differs from it only in these fields."""

    version: Version
    written_at: Version
    """The time of kubelet's managed fields, in seconds."""


FromHub = Hello | Credit | Subscribe | Digests | Cancel | Narrow | Flush | Fetch | HoldLease | Renew
FromGateway = (
    Welcome
    | Beat
    | Resume
    | Compare
    | State
    | Objects
    | Change
    | Bookmark
    | Live
    | End
    | Batch
    | Skipped
    | Fetched
    | Lease
    | Renewed
)


def encode(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(4) + body


class Decoder(Generic[T]):
    """Decodes one direction of a connection into messages. It must be fed from the first byte, to check the preface."""

    def __init__(self, messages: object, largest: int = LARGEST_FRAME) -> None:
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(messages)
        self._framer = Framer(Encoding.PROTOBUF, largest)
        self._preface = b""

    @property
    def buffered(self) -> int:
        return self._framer.buffered

    def feed(self, data: bytes) -> list[tuple[T, int]]:
        """Returns the messages that `data` completes, each with its size on the wire. Raises WireError."""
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
