"""Filters one reply that comes from the cloud or the offline cache."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable

from kubewire.api.negotiation import Encoding
from kubewire.api.request_info import RequestInfo
from kubewire.codec import forms
from kubewire.codec.decoding import split_event
from kubewire.codec.encoding import encode_event, encode_status
from kubewire.codec.framing import Framer
from kubewire.codec.objects import CachedObject, parse_version
from kubewire.errors import ApiError, WireError, expired, not_found
from kubewire.runtime.tasks import Pacer
from yurthub.filters.chain import FilterChain
from yurthub.request.replies import joined


class ResponseFilter:
    """Applies a `FilterChain` to the objects in one reply or watch stream.

    What cannot be decoded raises WireError, and is never passed on unfiltered.
    """

    def __init__(
        self,
        info: RequestInfo,
        chain: FilterChain,
        on_altered: Callable[[CachedObject], None],
        on_listed: Callable[[int], None],
    ) -> None:
        self._info, self._chain, self._on_altered, self._on_listed = info, chain, on_altered, on_listed
        self.stale = False
        """Whether this is a watch whose client listed under other filter inputs, and so must get a 410."""

    async def whole(self, chunks: AsyncIterator[bytes], encoding: Encoding) -> bytes:
        """Filters the body of any reply but a watch. Raises a 404 if the one object in it is hidden."""
        body, pacer = await joined(chunks), Pacer()
        await pacer.breathe()
        if not forms.has_objects(body, encoding):
            return body
        await pacer.breathe()
        return await self._list(body, encoding, pacer) if self._info.verb == "list" else self._object(body, encoding)

    async def events(self, chunks: AsyncIterator[bytes], encoding: Encoding) -> AsyncIterator[bytes]:
        if self.stale:
            error = expired("the hub's filters have changed since this version was listed")
            yield b"".join(encode_event("ERROR", encode_status(error, encoding), encoding))
            return
        framer = Framer(encoding)
        async for chunk in chunks:
            if passing := b"".join(self._event(frame, encoding) for frame in framer.feed(chunk)):
                yield passing
        if framer.mid_frame:
            raise WireError("a watch ended within an event")

    def _show(self, contents: forms.Contents, item: bytes) -> tuple[CachedObject, CachedObject | None]:
        entry = forms.describe(contents.form, item).entry
        shown = self._chain.show(entry, contents.form.encoding)
        if shown is not entry:
            self._on_altered(entry)
        return entry, shown

    async def _list(self, body: bytes, encoding: Encoding, pacer: Pacer) -> bytes:
        contents, kept, altered = forms.split_list(body, encoding, self._info), [], False
        for item in contents.items:
            entry, shown = self._show(contents, item)
            kept += [shown.raw] if shown else []
            altered |= shown is not entry
            await pacer.breathe()
        if not self._info.query.get("continue"):
            self._on_listed(parse_version(contents.version))
        if not altered:
            return body
        return b"".join(forms.join_items(contents.form, contents.layout, contents.list_metadata, kept))

    def _object(self, body: bytes, encoding: Encoding) -> bytes:
        contents = forms.split_object(body, encoding, self._info)
        entry, shown = self._show(contents, contents.items[0])
        if shown is None:
            raise not_found(self._chain.resource.group, self._chain.resource.name, self._info.name)
        return body if shown is entry else b"".join(forms.join_object(contents.form, contents.layout, shown))

    def _event(self, frame: bytes, encoding: Encoding) -> bytes:
        unchanged = frame + b"\n" if encoding is Encoding.JSON else len(frame).to_bytes(4) + frame
        try:
            event_type, body = split_event(frame, encoding)
        except ApiError:
            return unchanged
        if event_type == "BOOKMARK" or not forms.has_objects(body, encoding):
            return unchanged
        contents = forms.split_object(body, encoding, self._info)
        entry, shown = self._show(contents, contents.items[0])
        if shown is entry:
            return unchanged
        if shown is None and event_type == "ADDED":
            return b""
        # A hidden object becomes a DELETED event: its earlier state is not known here, so the client may have it.
        body_shown = forms.join_object(contents.form, contents.layout, shown or entry)
        return b"".join(encode_event(event_type if shown else "DELETED", body_shown, encoding))
