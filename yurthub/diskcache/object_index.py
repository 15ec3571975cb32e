"""Finds, among a caller's stored lists and objects, the one that answers a request. It changes nothing."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import msgspec

from kubewire.api.resources import PODS, Resource
from kubewire.codec import conversion, forms
from kubewire.codec.objects import key_of
from yurthub.diskcache import fields
from yurthub.diskcache.cache_request import CacheRequest, InFlightRequests
from yurthub.diskcache.keys import NODE, Key, Kind, name_term
from yurthub.diskcache.store import CacheStore
from yurthub.diskcache.tables import Collection

_SELECTABLE = ("label ", "field metadata.name=", "field metadata.name!=", "field metadata.namespace", "parameter ")
_FORMS = tuple(map(str, forms.ALL))


class Found(NamedTuple):
    """A collection that can answer a read, and the form to answer in."""

    collection: Collection
    form: forms.Form
    """The form of the reply, to which the collection's own form can be converted."""


class ObjectIndex:
    """Looks up stored lists and objects. `ObjectStore` adds the methods that change them."""

    def __init__(self, store: CacheStore, node_name: str) -> None:
        self._store = store
        self.requests = InFlightRequests()
        self._own_pods = (f"field spec.nodeName={node_name}",)

    def pod_list(self) -> Collection | None:
        """Returns kubelet's cached list of this node's pods."""
        lists = [each for each in self._store.group(Kind.LIST, NODE, str(PODS)) if self._is_pod_list(each.key)]
        return max(lists, key=lambda each: each.version, default=None)

    def pod_uids(self) -> set[str]:
        pods = self.pod_list()
        return {each.uid for each in pods.held.values()} if pods else set()

    def newest_copy(self, listed: Collection, name: str) -> Collection:
        """Returns the collection with the newest copy of a list's object: its own entry in that form, or the list."""
        key = listed.key
        if not self._store.group(Kind.OBJECT, key.owner, key.resource):
            return listed
        namespace, _, short_name = name.rpartition("/")
        alone = self._store.collections.get(
            Key(Kind.OBJECT, key.owner, key.resource, namespace, short_name, (), key.form)
        )
        return alone if alone and alone.held and alone.version >= listed.version else listed

    def is_read(self, read: CacheRequest) -> bool:
        """Whether the owner has read, or is reading, something that a write to this object could change."""
        watched = (key for key in self._store.watched if (key.owner, key.resource) == (read.owner, read.resource))
        keys = chain((each.key for each in self._lists(read)), watched)
        own = name_term(read.info.name)
        return (
            bool(self._single_entries(read.object_key(forms.ALL[0])))
            or any(key.namespace in ("", read.info.namespace) and _only_name(key) in (None, own) for key in keys)
            or self.requests.reads(read.resource, read.info.namespace, read.info.name)
        )

    def has_any(self, owner: str, resource: str) -> bool:
        """A cheap pre-check for `is_read`: if this is false, that is false for every object of the resource."""
        return (
            any(self._store.group(kind, owner, resource) for kind in (Kind.LIST, Kind.OBJECT, Kind.DOCUMENT))
            or any((key.owner, key.resource) == (owner, resource) for key in self._store.watched)
            or self.requests.reads(resource)
        )

    def find(self, read: CacheRequest) -> Found | None:
        """Returns the newest collection that can answer the read, in the view that the caller prefers.

        For a get, the collection may lack the object, which means a 404.
        """
        resource = read.info.resource
        assert resource

        def rank(found: Found) -> tuple[bool, int, bool, bool]:
            collection = found.collection
            alone = collection.key.kind is Kind.OBJECT
            return alone and not collection.held, collection.version, collection.key.form == str(found.form), alone

        for view in dict.fromkeys(form.view for form in read.forms):
            candidates = [
                Found(each, form)
                for form in read.forms
                if form.view == view
                for each in self._answering(read, conversion.sources(form, resource))
                if not _lacks_a_write(each, read)
            ]
            if candidates:
                return max(candidates, key=rank)
        return None

    def newer_than(self, listed: Collection, form: forms.Form) -> dict[str, Collection]:
        """Maps object keys to the owner's collections that have a newer state of the object than this list has.

        That state may come from a write, a get, another list or a tombstone.
        """
        key, newer = listed.key, dict[str, Collection]()
        usable = set(map(str, conversion.sources(form, Resource(*key.resource.split("/")))))
        alone = self._store.group(Kind.OBJECT, key.owner, key.resource)
        for other in (*self._store.group(Kind.LIST, key.owner, key.resource), *alone):
            if other.version > listed.version and other.key.form in usable:
                for name, held in other.held.items():
                    if held.version > (newer[name].held[name].version if name in newer else listed.version):
                        newer[name] = other
        return newer | {each.key.object_name: each for each in alone if not each.held}

    def covering(self, read: CacheRequest) -> list[Collection]:
        """Returns the collections, in any form, that have everything that the read selects."""
        return self._answering(read, forms.ALL)

    def _answering(self, read: CacheRequest, wanted: Iterable[forms.Form]) -> list[Collection]:
        names, lists = {str(form) for form in wanted}, self._lists(read)
        if read.info.verb in ("list", "watch"):
            return [each for each in lists if each.key.form in names and _covers(each.key, read)]
        name, by_name = read.object_name, {name_term(read.info.name)}
        # A collection in any form can show that an object is missing, unless its selectors might have left it out.
        return [
            each
            for each in (*self._single_entries(read.object_key(forms.ALL[0])), *lists)
            if (each.key.form in names if name in each.held else by_name.issuperset(each.key.selectors))
        ]

    def _copies(self, read: CacheRequest) -> list[Collection]:
        """Returns the owner's collections that hold the object."""
        candidates = (*self._single_entries(read.object_key(forms.ALL[0])), *self._lists(read))
        return [each for each in candidates if read.object_name in each.held]

    def _lists(self, read: CacheRequest) -> list[Collection]:
        lists = self._store.group(Kind.LIST, read.owner, read.resource)
        return [each for each in lists if each.key.namespace in ("", read.info.namespace)]

    def _single_entries(self, key: Key) -> list[Collection]:
        """Returns the object's own entries (Kind.OBJECT), one for each form that is cached."""
        found = (self._store.collections.get(msgspec.structs.replace(key, form=form)) for form in _FORMS)
        return [each for each in found if each]

    def _is_pod_list(self, key: Key) -> bool:
        mine = (key.owner, key.resource, key.namespace, key.selectors) == (NODE, str(PODS), "", self._own_pods)
        return mine and not forms.Form.parse(key.form).view


def _covers(key: Key, read: CacheRequest) -> bool:
    """Whether the list has everything that the read selects, and any further selectors can be evaluated locally."""
    known = _SELECTABLE + fields.term_prefixes(key.resource, forms.Form.parse(key.form))
    rest = set(read.selectors).difference(key.selectors)
    return set(read.selectors).issuperset(key.selectors) and all(term.startswith(known) for term in rest)


def unseen_writes(listed: Collection, after: int) -> dict[str, int]:
    """Returns the owner's writes after that resourceVersion that the list could not apply, by object key."""
    unseen = msgspec.json.decode(listed.about, type=forms.Layout).unseen_writes
    return {name: version for name, version in unseen.items() if version > after}


def _lacks_a_write(collection: Collection, read: CacheRequest) -> bool:
    if collection.key.kind is not Kind.LIST or (read.options.exact and not read.options.continuation):
        return False
    if read.info.verb == "watch" and not read.options.initial_events:
        return False  # a resumed watch is sent no objects
    unseen, prefix = unseen_writes(collection, collection.version), key_of(read.info.namespace, "")
    return read.object_name in unseen if read.info.name else any(name.startswith(prefix) for name in unseen)


def _only_name(key: Key) -> str | None:
    return next((term for term in key.selectors if term.startswith(name_term(""))), None)
