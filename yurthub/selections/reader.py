"""One client's watch of a shared watch. To the proxy it is the apiserver's reply."""

from __future__ import annotations

from collections import Counter, deque

import msgspec

from kubewire.api.negotiation import Encoding
from kubewire.client.messages import Response
from kubewire.codec import forms, protobuf
from kubewire.codec.decoding import open_envelope, split_event
from kubewire.codec.encoding import BATCH, Pieces, encode_event
from kubewire.codec.forms import Described
from kubewire.codec.framing import Framer
from kubewire.runtime.tasks import Pacer, now
from yurthub.diskcache.watch_recorder import InitialEvents
from yurthub.selections.initial_state import State
from yurthub.selections.selection import WatchRequest, watch_headers
from yurthub.selections.shared_watch import SharedWatch


class Reader(Response):
    """Gives the initial events if there are any, and then the history's, until the client's timeout.

    Its place is fixed when it is made. It must not be read before `allow`.
    """

    def __init__(self, watch: SharedWatch, request: WatchRequest, state: State | None = None) -> None:
        """`state` must be the objects at the history's version. Without it the watch resumes from its own version."""
        super().__init__(200, [])
        history, options = watch.history, request.options
        self.watch, self.request, self.allowed = watch, request, False
        self._after = history.version if state else options.version or 0
        self.offset = history.offset_after(self._after)
        self._state, self._state_size, self._pacer = state, state.size if state else 0, Pacer()
        self._initial: deque[Described] = deque()
        self._bookmark, self._finished = b"", False
        if state:
            state.hold()
            state.budget.unsent[watch.selection] += self._state_size
            self._initial = deque(state.objects[key] for key in sorted(state.objects))
            self._bookmark = state.last_frame(self._after) if options.bookmarks else b""
        watch.readers.add(self)
        watch.moved()

    def allow(self, reply: Response) -> None:
        """Call it with the apiserver's successful reply to this client's own watch of the selection."""
        self.allowed, self.watch.request = True, self.request
        self.headers = watch_headers(reply, self.watch.form.encoding)

    @property
    def lends_credential(self) -> bool:
        return self.allowed and self.request.selection == self.watch.selection

    async def initial_events(self) -> InitialEvents | None:
        """Returns what the first events will be. Call it before the first read."""
        return InitialEvents(self._state.layout, self._after, list(self._initial)) if self._state else None

    def close(self) -> None:
        self._release_state()
        if self in self.watch.readers:
            self.watch.leave(self)

    def _release_state(self) -> None:
        if state := self._state:
            self._state = None
            self._initial.clear()
            state.budget.unsent -= Counter({self.watch.selection: self._state_size})
            state.budget.changed.notify()
            state.release()

    async def _read(self) -> bytes:
        assert self.allowed
        await self._pacer.breathe()
        if self._state and (batch := self._next_initial(self._state)):
            return batch
        watch, history, deadline = self.watch, self.watch.history, self.request.deadline
        # A reader that has fallen behind the history is closed, which is the only way not to skip an event.
        while not self._finished and now() < deadline and self.offset >= history.start:
            if self.offset < history.end:
                if batch := self._next_events():
                    return batch
            elif watch.failure:
                raise watch.failure
            elif watch.ended:
                self._finished = True
                return watch.last_frame
            else:
                await watch.changed.wait(deadline - now())
        return b""

    def _next_initial(self, state: State) -> bytes:
        pieces: Pieces = []
        size = 0
        while self._initial and size < BATCH:
            entry = self._initial.popleft().entry
            pieces += encode_event("ADDED", forms.join_object(state.form, state.layout, entry), state.form.encoding)
            size += len(entry.raw)
        if not self._initial:
            pieces.append(self._bookmark)
            self._release_state()
        return b"".join(pieces)

    def _next_events(self) -> bytes:
        events, bookmarks = self.watch.history.read(self.offset, BATCH), self.request.options.bookmarks
        self.offset = events[-1].end
        self.watch.moved()
        return b"".join(e.frame for e in events if e.version > self._after and (bookmarks or not e.is_bookmark))


class MetadataReader(Reader):
    """Gives the hub's own informer the metadata, as JSON, of a watch of whole objects in protobuf."""

    def allow(self, reply: Response) -> None:
        self.allowed, self.headers = True, watch_headers(reply, Encoding.JSON)

    async def _read(self) -> bytes:
        """Raises an ERROR event as an ApiError, as the informer itself would."""
        pieces: Pieces = []
        for frame in Framer(Encoding.PROTOBUF).feed(await super()._read()):
            event_type, body = split_event(frame, Encoding.PROTOBUF)
            found = protobuf.converter("AnyObject")(protobuf.parse("AnyObject", open_envelope(body).raw))
            pieces += encode_event(event_type, [msgspec.json.encode(found)], Encoding.JSON)
        return b"".join(pieces)
