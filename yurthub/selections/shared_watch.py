"""One long watch of a selection at the apiserver, which outlives its clients' watches."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kubewire import limits
from kubewire.client.messages import Response
from kubewire.codec import forms
from kubewire.codec.decoding import METADATA_ONLY, split_event
from kubewire.codec.encoding import encode_event, error_event
from kubewire.codec.framing import framed
from kubewire.codec.objects import parse_version
from kubewire.errors import ApiError, LinkError, WireError
from kubewire.reflector.listwatch import watch_frames, watch_timeout
from kubewire.reflector.metadata import parse_metadata_list
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Backoff, Signal, TaskOwner, now
from yurthub.selections.history import History
from yurthub.selections.initial_state import NoRoomError, State
from yurthub.selections.selection import Selection, WatchRequest

if TYPE_CHECKING:
    from yurthub.selections.fetcher import DeltaFetcher
    from yurthub.selections.reader import Reader

LINGER_SECONDS = 10.0
"""How long a quiet watch outlives its last client. A client that renews its watch is back within milliseconds."""
STATE_SECONDS = 60.0
"""How long the objects are kept after a client has started from version 0, in case it does so again."""
_LIFE_SECONDS = (12 * 3600, 24 * 3600)
_TIDY_SECONDS = 5.0
_WORTH_CONFIRMING = 8 * limits.KIB
_LARGEST_BASE_IN_MEMORY = 32 * limits.KIB
ROWS = "application/json;as=Table;g=meta.k8s.io;v=v1"


@dataclass(frozen=True, slots=True)
class WatchOwner:
    """What a shared watch needs of the registry."""

    tasks: TaskOwner
    fetcher: DeltaFetcher | None
    history_checked: Callable[[], Awaitable[None]]
    """Waits while the cluster may have been restored. If it was, the registry ends every watch."""
    on_event: Callable[[int], None]
    """Is told of the bytes that each event adds to a history."""
    on_expired: Callable[[Selection], None]
    on_ended: Callable[[SharedWatch], None]


class SharedWatch:
    """Reads a selection's events from the apiserver into a history, for as long as it has readers.

    For one large object it can watch *rows* instead: Table rows, which only name each new version. The object is then
    fetched from the gateway as a delta. So the order of events, and the right to see them, stay the apiserver's.
    """

    def __init__(self, owner: WatchOwner, request: WatchRequest, version: int, *, bookmarks: bool) -> None:
        self._owner, self._bookmarks = owner, bookmarks
        self.request = request
        """One that the apiserver has allowed. Further requests are made with its credential."""
        self.selection, self.history = request.selection, History(version)
        self.form = self.selection.forms[0]
        self.readers: set[Reader] = set()
        self.changed, self._taken = Signal(), Signal()
        self.ended = False
        self.last_frame = b""
        """The ERROR event with which the watch has ended, if any."""
        self.failure: LinkError | WireError | None = None
        self.state: State | None = None
        """The objects at `history.version`, while they are kept."""
        self._reply: Response | None = None
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._state_until = self._wanted_until = self.event_at = self._fetch_after = self._ends_at = 0.0
        self._fetch_backoff = Backoff(5, 3600)
        self._base = b""
        self.object_size = request.cached_size if self.selection.name else 0
        """The size of the last event's object. Until then, of the one that is selected by name, or 0 if unknown."""
        self._as_rows = self._worth_fetching(self.object_size)

    async def open(self) -> Response:
        """Asks the apiserver for the events after `history.version`, and returns its reply. Raises LinkError."""
        bookmarks = self._bookmarks and not self._as_rows
        seconds = watch_timeout() if bookmarks else random.randint(*_LIFE_SECONDS)
        query = {"includeObject": "None"} if self._as_rows else {"allowWatchBookmarks": "true"} if bookmarks else {}
        self._ends_at = now() + seconds
        return await self.request.watch(self.history.version, seconds, query, ROWS if self._as_rows else "")

    @property
    def asks_as_client(self) -> bool:
        """Whether a refusal of `open` is in the encoding that the client asked for."""
        return not self._as_rows

    def start(self, reply: Response) -> None:
        """Begins to read the successful reply to `open`, and owns it from now on. Raises WireError."""
        self._reply = reply
        self.form = self.form if self._as_rows else self.selection.form_of(reply)
        self._task = self._owner.tasks.spawn(self._run(reply))

    def end(self) -> None:
        """Ends the watch. Readers get the events that it has, and then their clients resume."""
        if not self.ended:
            self.ended = True
            if self._task and self._task is not asyncio.current_task():
                self._task.cancel()
            if self._reply:
                self._reply.close()
            if self._timer:
                self._timer.cancel()
            self.forget_state()
            self._owner.on_ended(self)
            self.changed.notify()

    @property
    def takes_readers(self) -> bool:
        # A connection that is closing would be kept open for a day, with its pings.
        is_open = self._reply and not (self.ended or self._reply.retiring) and now() < self._ends_at
        return bool(is_open and self._is_wanted)

    @property
    def _is_wanted(self) -> bool:
        """A reader that is not yet allowed does not count, so that asking in vain keeps no watch open."""
        return now() < self._wanted_until or any(each.allowed for each in self.readers)

    def keep_state(self, state: State) -> None:
        state.hold()
        self.forget_state()
        self.state, self._state_until = state, now() + STATE_SECONDS
        self._tidy_soon()

    def forget_state(self) -> None:
        if self.state:
            self.state.release()
        self.state = None

    def drop_events(self) -> None:
        """Frees the history. A reader that has yet to take some of it is closed, and its client resumes."""
        self.history.trim([self.history.end], kept=0)
        self._taken.notify()
        self.changed.notify()

    def moved(self) -> None:
        """Call it when a reader has come, or has taken events."""
        self.history.trim(self._offsets())
        self._taken.notify()

    def leave(self, reader: Reader) -> None:
        self.readers.discard(reader)
        if reader.allowed:
            self._wanted_until = now() + LINGER_SECONDS
        self._taken.notify()
        if reader.request is self.request:
            self.request = next((each.request for each in self.readers if each.lends_credential), self.request)
        self._tidy_soon()

    def _offsets(self) -> list[int]:
        return [each.offset for each in self.readers if each.offset >= self.history.start]

    def _tidy_soon(self) -> None:
        if not (self._timer or self.ended):
            self._timer = asyncio.get_running_loop().call_later(_TIDY_SECONDS, self._tidy)

    def _tidy(self) -> None:
        """Frees what is no longer needed. A quiet watch ends up with no events, no objects and no timer."""
        self._timer = None
        if not (self.readers or self._is_wanted):
            self.end()
            return
        if now() >= self._state_until:
            self.forget_state()
        if quiet := now() >= self.event_at + LINGER_SECONDS:
            self.history.trim(self._offsets(), kept=0)
            self._base = self._base if len(self._base) <= _LARGEST_BASE_IN_MEMORY else b""
        if self.state or not (quiet and self.readers):
            self._tidy_soon()

    async def _run(self, reply: Response) -> None:
        try:
            while await self._follow(reply):
                reply.close()
                reply = self._reply = await self.open()
                await reply.successful()
                await self._owner.history_checked()
        except (LinkError, WireError) as error:
            self.failure = error
        except ApiError as error:  # its clients resume, and get the apiserver's answer to their own requests
            log.debug("a shared watch cannot go on", resource=str(self.selection.resource), error=str(error))
        finally:
            self.end()

    async def _follow(self, reply: Response) -> bool:
        """Reads one reply. Returns True if the watch is to be opened again."""
        encoding, as_rows = reply.encoding, self._as_rows
        if not as_rows and encoding is not self.form.encoding:
            raise WireError("a watch has changed its encoding")
        async for frames in watch_frames(reply, encoding):
            for frame in frames:
                await self._taken.until(lambda: self.history.has_room(self._offsets()) or not self.readers)
                if not (self.readers or (self.state and self.history.has_room(()))):
                    return False  # its clients may never return, and events would cost the link more than their lists
                try:
                    event_type, body = split_event(frame, encoding)
                except ApiError as error:
                    return await self._survives(error, b"" if as_rows else framed(frame, encoding))
                if as_rows:
                    self._as_rows = await self._take_row(event_type, body)
                else:
                    self._take(event_type, body, framed(frame, encoding))
                if self._as_rows != as_rows:
                    return True  # just after an event, the apiserver is sure to have the history for that
        return False

    def _take(self, event_type: str, body: bytes, frame: bytes) -> None:
        item = forms.split_object(body, self.form.encoding, self.request.info).items[0]
        found = forms.describe(self.form, item)
        self.history.add(found.entry.version, frame, is_bookmark=event_type == "BOOKMARK")
        if event_type != "BOOKMARK":
            try:
                if self.state:
                    self.state.apply(event_type, found)
            except NoRoomError:
                self.forget_state()
            self.object_size = len(item)
            self._as_rows = event_type != "DELETED" and self._worth_fetching(len(item))
            self._base = item if self._as_rows else b""
        self.event_at = now()
        self._owner.on_event(len(frame))
        self._tidy_soon()
        self.changed.notify()

    def _worth_fetching(self, size: int) -> bool:
        fetcher = self._owner.fetcher
        return bool(fetcher and now() >= self._fetch_after and fetcher.is_worth(self.selection, size))

    async def _take_row(self, event_type: str, table: bytes) -> bool:
        """Fetches the version that a row names. Returns False if the apiserver has to send that event whole."""
        version = parse_version(forms.table_version(table))
        body = await self._fetch(version) if event_type == "MODIFIED" else None
        if body is None:
            self.history.version = max(self.history.version, version - 1)
            return False
        self._take(event_type, body, b"".join(encode_event(event_type, [body], self.form.encoding)))
        return self._as_rows

    async def _fetch(self, version: int) -> bytes | None:
        assert self._owner.fetcher
        cached = None if self._base else self.request.cached()
        base = await cached.only_object() if cached else self._base
        try:
            body = await self._owner.fetcher.fetch(self.selection, version, base)
        except (ApiError, WireError) as error:
            log.info("the gateway gives no delta", resource=str(self.selection.resource), why=str(error))
            self._fetch_after = now() + self._fetch_backoff.delay()
            return None
        self._fetch_backoff.reset()
        return body

    async def _survives(self, error: ApiError, frame: bytes) -> bool:
        """Returns True if the watch can go on after an ERROR event. Otherwise that becomes its last event."""
        if error.code == 410:
            if await self._confirm_unchanged():
                return True
            self._owner.on_expired(self.selection)
        self.last_frame = frame or error_event(error, self.form.encoding)
        return False

    async def _confirm_unchanged(self) -> bool:
        """Moves the watch of one large object up to the present, if that object has not changed since.

        With no bookmarks a client's version grows old, and each break of the link would cost it a list. More objects
        cannot be confirmed like this, since one may have come and gone.
        """
        history, cached = self.history, self.request.cached() if self.selection.name else None
        held = cached.only_row if cached else None
        if not held or held.size < _WORTH_CONFIRMING or not held.version <= history.version == history.floor:
            return False
        try:
            with await self.request.list({}, METADATA_ONLY) as reply:
                listed = parse_metadata_list(await reply.read())
        except ApiError:
            return False
        if [(each.version, each.uid) for each in listed.items] != [(held.version, held.uid)]:
            return False
        history.version = max(history.version, listed.version)
        return history.version > history.floor
