"""Reads the objects with which a watch begins as a list, which the apiserver compresses, and not as events."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import aclosing

import msgspec

from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.client.messages import Response
from kubewire.codec import forms, protobuf
from kubewire.codec.decoding import open_envelope, split_event
from kubewire.codec.encoding import encode_bookmark, encode_event, encode_typed
from kubewire.codec.forms import Described, Form, Layout
from kubewire.codec.objects import decode_json, parse_version
from kubewire.errors import WireError
from kubewire.reflector.listwatch import watch_frames
from kubewire.runtime.tasks import Pacer, Signal
from yurthub.selections.selection import Selection, WatchRequest

MOST_BYTES = min(64 * limits.MIB, limits.MEMORY // 16)
_OBJECT_OVERHEAD = 500
_NOTHING = "yurthub.io/none,!yurthub.io/none"
_BOOKMARK_SECONDS = 5


class NoRoomError(WireError):
    """A list does not fit into the memory that is allowed for all initial states together."""


class StateBudget:
    """Counts the memory of the initial states that are being listed, sent or kept."""

    def __init__(self, make_room: Callable[[], None]) -> None:
        """`make_room` should release the states that are only kept in case a client starts again."""
        self._make_room = make_room
        self.used = 0
        self.unsent: Counter[Selection] = Counter()
        """The bytes of the states that clients have yet to read."""
        self.changed = Signal()

    def take(self, size: int) -> None:
        """Raises NoRoomError, but counts the bytes even then."""
        self.used += size
        if self.used > MOST_BYTES:
            self._make_room()
        if self.used > MOST_BYTES:
            raise NoRoomError(f"the initial events of all watches may take at most {MOST_BYTES} bytes")


class State:
    """A selection's objects. It counts against the budget until each `hold`, and its maker, have called `release`."""

    def __init__(self, budget: StateBudget, form: Form, layout: Layout, end: bytes | None) -> None:
        """`end` is the apiserver's bookmark for the end of initial events: empty if it has none, None if unknown."""
        self.budget, self.form, self.layout, self._end = budget, form, layout, end
        self.objects: dict[str, Described] = {}
        self.size = 0
        self._holders = 1

    def serves(self, request: WatchRequest) -> bool:
        """Whether it is known how the apiserver would end that watch's initial events."""
        if "sendInitialEvents" in request.info.query:
            return bool(self._end)
        return self._end is not None or not request.options.bookmarks

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self.budget.used -= self.size
            self.objects = {}

    def apply(self, event_type: str, found: Described) -> None:
        """Raises NoRoomError, with the event applied."""
        growth = -_weight(self.objects.pop(found.entry.key, None))
        if event_type != "DELETED":
            self.objects[found.entry.key] = found
            growth += _weight(found)
        self.size += growth
        self.budget.take(growth)

    def last_frame(self, version: int) -> bytes:
        """Returns the bookmark that follows the initial events, whose own versions are in no order."""
        encoding = self.form.encoding
        if self._end:
            body = _restamped(self._end, encoding, version)
        elif self.objects:
            shape = self.layout.shape(self.form, namespaced=True)
            body = b"".join(encode_bookmark(shape, version, encoding, ends_initial_events=False))
        else:
            return b""  # an empty list does not show its objects' kind
        return b"".join(encode_event("BOOKMARK", [body], encoding))


def _weight(found: Described | None) -> int:
    return len(found.entry.raw) + _OBJECT_OVERHEAD if found else 0


def _restamped(bookmark: bytes, encoding: Encoding, version: int) -> bytes:
    if encoding is Encoding.JSON:
        members = decode_json(bookmark, dict)
        members["metadata"]["resourceVersion"] = str(version)
        return msgspec.json.encode(members)
    api_version, kind, raw = open_envelope(bookmark)
    parsed = protobuf.parse("AnyObject", raw)
    parsed.metadata.resourceVersion = b"%d" % version
    return b"".join(encode_typed(api_version, kind, parsed.SerializeToString(), encoding))


async def stream_nothing(request: WatchRequest) -> Response:
    """Asks for a streamed list that selects no object.

    The reply shows whether this apiserver streams lists at all, and has its own bookmark for the end of one.
    """
    streamed = {"sendInitialEvents": "true", "resourceVersionMatch": "NotOlderThan", "allowWatchBookmarks": "true"}
    labels = ",".join(filter(None, [request.selection.labels, _NOTHING]))
    return await request.watch(0, _BOOKMARK_SECONDS, streamed | {"labelSelector": labels})


async def end_bookmark(request: WatchRequest, reply: Response) -> bytes:
    """Reads the bookmark from the reply to `stream_nothing`. Raises one of PEER_ERRORS."""
    form = request.selection.form_of(reply)
    async with aclosing(watch_frames(reply, form.encoding)) as groups:  # type: ignore[type-var]
        async for frames in groups:
            for frame in frames:
                event_type, body = split_event(frame, form.encoding)
                item = forms.split_object(body, form.encoding, request.info).items[0]
                if event_type != "BOOKMARK" or not forms.describe(form, item).ends_initial_events:
                    raise WireError("a streamed list of nothing has brought something")
                return body
    raise WireError("a streamed list has ended without its bookmark")


async def list_state(request: WatchRequest, form: Form, end: bytes | None, budget: StateBudget) -> tuple[State, int]:
    """Lists a state as fresh as the watch asks for, and returns it with its version. Raises one of PEER_ERRORS."""
    version = request.options.version
    query: dict[str, object] = {} if version is None else {"resourceVersion": version}
    query |= {"resourceVersionMatch": "NotOlderThan"} if version else {}
    with await request.list(query, form.list_accept) as reply:
        contents = forms.split_list(await _read(reply, budget), reply.encoding, request.info)
    if contents.form != form or contents.continuation:
        raise WireError("a list is not in the form of its watch")
    state, pacer = State(budget, form, contents.layout, end), Pacer()
    try:
        for item in contents.items:
            state.apply("ADDED", forms.describe(form, item))
            await pacer.breathe()
        return state, parse_version(contents.version)
    except BaseException:
        state.release()
        raise


async def _read(reply: Response, budget: StateBudget) -> bytes:
    pieces: list[bytes] = []
    try:
        async for piece in reply.plain_chunks():
            pieces.append(piece)
            budget.take(len(piece))
        return b"".join(pieces)
    finally:
        budget.used -= sum(map(len, pieces))
