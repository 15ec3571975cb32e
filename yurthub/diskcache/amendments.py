"""Finds what a caller has written, or been given by the cloud, that a mirror does not have yet.

Offline, such a caller is answered from a copy of the mirror that is amended with those objects.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import msgspec

from kubewire.api.negotiation import Encoding
from kubewire.api.selectors import required_value
from kubewire.codec import conversion, forms
from kubewire.codec.forms import Form
from kubewire.codec.objects import CachedObject, Shape, item_bytes, parse_object
from kubewire.errors import WireError
from kubewire.mirror import Mirror
from kubewire.runtime.tasks import Pacer
from kubewire.watchcache.cacher import Cacher
from kubewire.watchcache.query import Query
from yurthub.diskcache.cache_request import CacheRequest
from yurthub.diskcache.keys import Kind
from yurthub.diskcache.object_store import ObjectStore
from yurthub.diskcache.store import CacheStore
from yurthub.diskcache.tables import Collection


@dataclass(slots=True)
class Amendments:
    """The differences between one caller's cached objects and a mirror, within what one query selects."""

    shape: Shape
    epoch: str
    version: int
    """The mirror's resourceVersion, or that of the caller's newer list. A watch can resume from it without a gap."""
    selected: dict[str, CachedObject]
    """The mirror's objects that the query selects."""
    newer: dict[str, Collection] = field(default_factory=dict)
    """By object key, the collection that holds a newer version than the mirror."""
    gone: set[str] = field(default_factory=set)
    """The keys of selected objects that the caller knows to be deleted."""

    def __bool__(self) -> bool:
        return bool(self.newer or self.gone)

    def shape_for(self, query: Query) -> Shape:
        """Returns the shape of the amended copy, which is JSON if an amendment is JSON and the client accepts that.

        Protobuf can be converted to JSON, but JSON cannot be converted to protobuf.
        """
        as_json = msgspec.structs.replace(self.shape, encoding=Encoding.JSON)
        has_json = any(each.key.form == str(Form(Encoding.JSON)) for each in self.newer.values())
        return as_json if has_json and query.choice(as_json).encoding else self.shape

    def unusable(self, query: Query) -> list[Collection]:
        """Returns the collections in `newer` whose form cannot be converted to the reply's."""
        usable = conversion.sources(Form(self.shape_for(query).encoding), self.shape.type.resource)
        return [each for each in self.newer.values() if Form.parse(each.key.form) not in usable]

    def may_lack_a_write(self, query: Query) -> bool:
        """Whether an `unusable` collection may be the reply to a write. Lists and Tables come from reads."""
        keys = (each.key for each in self.unusable(query))
        return any(key.kind is Kind.OBJECT and not Form.parse(key.form).is_table for key in keys)

    async def copy_of_mirror(self, store: CacheStore, query: Query) -> Cacher:
        """Builds a temporary mirror of the objects that the query selects, with the amendments applied.

        Raises WireError.
        """
        shape, unusable, pacer = self.shape_for(query), set(self.unusable(query)), Pacer()
        entries = {}
        for source in set(self.newer.values()) - unusable:
            names = [name for name, each in self.newer.items() if each is source and name in source.held]
            if (bodies := await store.read(source, names)) is None:
                raise WireError("an entry of the cache cannot be read")
            for name, body in bodies.items():
                item = conversion.convert(body, Form.parse(source.key.form), Form(shape.encoding), shape.type.kind)
                entries[name] = parse_object(shape, item)
                await pacer.breathe()
        for name in self.selected.keys() - self.gone - entries.keys():
            entry = self.selected[name]
            same = shape.encoding is self.shape.encoding
            entries[name] = entry if same else parse_object(shape, item_bytes(self.shape, entry, shape.encoding))
            await pacer.breathe()
        # A get involves only one object, so a later resourceVersion cannot skip another object's event.
        one = query.request.verb == "get"
        version = max([self.version, *(each.version for each in entries.values() if one)])
        copy = Cacher(local_readers=True)
        copy.mirror.replace(shape, self.epoch, version, entries.values())
        return copy


def find(
    store: CacheStore, object_store: ObjectStore, read: CacheRequest, query: Query, mirror: Mirror, reached: int
) -> Amendments | None:
    """Compares the caller's cached objects with the mirror, which must be filled, and has `reached` that version.

    Returns None if the caller has nothing of that resource that could be newer than the mirror.
    """
    assert mirror.shape
    lists, objects = (store.group(kind, read.owner, read.resource) for kind in (Kind.LIST, Kind.OBJECT))
    absences = [each for each in objects if not each.held]
    later = [each for each in (*lists, *objects) if each.version > reached]
    if not (later or absences):
        return None
    namespace = read.info.namespace
    only = read.info.name or required_value(query.options.fields, "metadata.name")

    def is_asked_for(name: str) -> bool:
        return (not namespace or name.startswith(f"{namespace}/")) and only in (None, name.rpartition("/")[2])

    objects_now = mirror.snapshot().objects
    selected = {name: each for name, each in objects_now.items() if is_asked_for(name) and query.matches(each)}
    found = Amendments(mirror.shape, mirror.epoch, mirror.version, selected)
    whole = max(set(object_store.covering(read)).intersection(later), key=lambda each: each.version, default=None)
    if whole:
        # A mirror of Nodes that comes from disk can have objects that are newer than its own version.
        found.gone = {name for name in selected.keys() - whole.held.keys() if selected[name].version <= whole.version}
        found.version = whole.version

    def rank(source: Collection, name: str) -> tuple[int, bool, bool]:
        form = Form.parse(source.key.form)
        return source.held[name].version, not form.view, form.encoding is found.shape.encoding

    for source in later:
        for name, held in source.held.items():
            known_up_to = reached if not whole or name in whole.held else whole.version
            if held.version > max(known_up_to, getattr(mirror.get(name), "version", 0)) and is_asked_for(name):
                best = found.newer.get(name)
                found.newer[name] = best if best and rank(best, name) >= rank(source, name) else source
                found.gone.discard(name)
    for absence in absences:
        name = absence.key.object_name
        was_newer, entry = found.newer.pop(name, None), selected.get(name)
        if entry and (was_newer or _is_deleted(absence, mirror.shape, entry)):
            found.gone.add(name)
    return found


def _is_deleted(absence: Collection, shape: Shape, entry: CachedObject) -> bool:
    if entry.version <= absence.version:
        return True
    return bool(absence.about) and forms.describe(Form(shape.encoding), entry.raw).uid.encode() == absence.about
