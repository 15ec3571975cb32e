"""Reads the objects that a list or a watch selects from the store, a few at a time."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Sequence

import msgspec

from kubewire.api.selectors import required_value
from kubewire.codec import conversion, forms
from kubewire.codec.encoding import BATCH
from kubewire.codec.objects import CachedObject, key_of
from kubewire.errors import WireError
from kubewire.runtime.tasks import Pacer
from yurthub.diskcache import fields
from yurthub.diskcache.cache_request import CacheRequest
from yurthub.diskcache.keys import term
from yurthub.diskcache.object_index import Found
from yurthub.diskcache.store import CacheStore
from yurthub.diskcache.tables import Collection

_IN_METADATA = ("metadata.name", "metadata.namespace")


class SelectedObjects:
    """The objects of a stored list that one read selects, updated with its owner's newer writes and gets."""

    def __init__(self, store: CacheStore, read: CacheRequest, found: Found, newer: dict[str, Collection]) -> None:
        self._store, self._read, self._listed, self.form = store, read, found.collection, found.form
        layout = msgspec.json.decode(self._listed.about, type=forms.Layout)
        self._kind, self.layout = layout.kind, conversion.layout_as(layout, self.form)
        namespace, name = read.info.namespace, required_value(read.options.fields, "metadata.name")
        sources = dict.fromkeys(self._listed.held, self._listed) | newer
        self._members = {
            key: (source, source.held[key])
            for key, source in sources.items()
            if key in source.held
            and (not namespace or key.startswith(f"{namespace}/"))
            and name in (None, key.rpartition("/")[2])
        }
        self.keys = sorted(self._members)
        self.version = self._listed.version
        """The resourceVersion to report. It is the list's own, since other objects' later events are unknown."""
        if name and self.keys == [key_of(namespace, name)]:
            self.version = max(self.version, self._members[self.keys[0]][1].version)

    async def entries(self, keys: Sequence[str]) -> AsyncIterator[CachedObject]:
        """Yields the objects that match the selectors, in the reply's form.

        Raises WireError if one has changed meanwhile or cannot be read.
        """
        pacer = Pacer()
        for source, names in self._batches(keys):
            current = self._store.collections.get(source.key) is source
            unchanged = current and all(source.held.get(name) == self._members[name][1] for name in names)
            if not unchanged or (bodies := await self._store.read(source, names)) is None:
                raise WireError("an entry of the cache changed while it was being sent, or cannot be read")
            form = forms.Form.parse(source.key.form)
            for name in names:
                entry = forms.describe(form, bodies.pop(name)).entry
                if self._matches(entry, form, source):
                    raw = conversion.convert(entry.raw, form, self.form, self._kind)
                    yield entry if raw is entry.raw else forms.describe(self.form, raw).entry
            await pacer.breathe()

    def _batches(self, keys: Sequence[str]) -> Iterator[tuple[Collection, list[str]]]:
        batch, names, size = self._listed, list[str](), 0
        for key in keys:
            source, held = self._members[key]
            if names and (source is not batch or size >= BATCH):
                yield batch, names
                names, size = [], 0
            batch, size = source, size + held.size
            names.append(key)
        if names:
            yield batch, names

    def _matches(self, entry: CachedObject, form: forms.Form, source: Collection) -> bool:
        options, listed, values = self._read.options, self._listed, None
        for each in options.fields:
            if each.field in _IN_METADATA:
                value = entry.field(each.field)
            elif source is listed and term(each) in listed.key.selectors:
                continue  # the apiserver has applied it
            elif each.field in fields.paths(listed.key.resource, form):
                value = (values := values or fields.values(listed.key.resource, form, entry.raw))[each.field]
            elif entry.key in listed.held and term(each) in listed.key.selectors:
                continue  # only the apiserver can evaluate it, and it matched when listed
            else:
                return False
            if (value == each.value) != each.equal:
                return False
        if entry.key not in listed.held and any(each.startswith("selector ") for each in listed.key.selectors):
            return False
        return all(label.matches(entry.labels) for label in options.labels)
