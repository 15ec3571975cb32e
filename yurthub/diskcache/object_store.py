"""Keeps each caller's lists and objects consistent with each other as replies and events arrive.

A stored list is always a state that the apiserver had: it is replaced whole, and takes an event only from a watch that
has missed none before it. An object from a get or a write has an entry of its own (it is stored *alone*) only while no
list of its owner has as new a version. The same goes for the tombstone (an *absence*) that a 404 or a delete leaves.
Nothing is ever replaced by an older version.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

import msgspec

from kubewire.api.negotiation import Encoding
from kubewire.codec import conversion, forms
from kubewire.codec.decoding import decode_item
from kubewire.codec.forms import Form, Layout
from yurthub.diskcache.cache_request import CacheRequest
from yurthub.diskcache.keys import NODE, Key, Kind, rules_out
from yurthub.diskcache.object_index import ObjectIndex, unseen_writes
from yurthub.diskcache.own_node import OwnNode
from yurthub.diskcache.store import CacheStore, StoredObject
from yurthub.diskcache.tables import Collection

_LEASES = "coordination.k8s.io/v1/leases"
_MOST_LEASES = 20_000
_MOST_GONE = _MOST_UNSEEN_WRITES = 1000


class _LeaseSpec(msgspec.Struct, rename="camel"):
    holder_identity: str | None = None


class _Lease(msgspec.Struct):
    spec: _LeaseSpec = msgspec.field(default_factory=_LeaseSpec)


@dataclass(frozen=True)
class _AllBut:
    """The set of all UIDs except those in `kept`."""

    kept: Container[str]

    def __contains__(self, uid: object) -> bool:
        return uid not in self.kept


class ObjectStore(ObjectIndex):
    """Applies lists, watch events, single objects and deletions to each owner's collections."""

    def __init__(self, store: CacheStore, node_name: str) -> None:
        super().__init__(store, node_name)
        self._holders: dict[tuple[Key, str], tuple[str, str | None]] = {}
        self._own_node = OwnNode(node_name)
        self.on_pods_gone: list[Callable[[Container[str]], None]] = []
        """Callbacks that get the UIDs of this node's pods that have been deleted."""
        self.gone_pods: dict[str, None] = {}
        """The UIDs of the most recently deleted pods. The apiserver accepts their tokens for some seconds more."""

    def take_list(self, key: Key, layout: Layout, version: int, items: Mapping[str, StoredObject]) -> None:
        before = self._store.collections.get(key)
        if before and before.version > version:
            return
        gone = dict.fromkeys(before.held.keys() - items.keys()) if before else {}
        if self._is_pod_list(key) and self.pod_list() is None:  # deletions went unseen while there was none
            self._pods_gone(_AllBut({"", *(item.uid for item in items.values())}))
        due = self._prepare(key, version, {**gone, **items}) or before is None
        self._store.refused.pop(key, None)
        if before:
            layout = msgspec.structs.replace(layout, unseen_writes=unseen_writes(before, version))
        self._store.replace(key, msgspec.json.encode(layout), version, items, due=due)

    def take_event(self, collection: Collection, version: int, change: Mapping[str, StoredObject | None]) -> None:
        due = self._prepare(collection.key, version, change)
        self._store.update(collection, version, change, due=due)
        if due and not change:  # `update` lets every bookmark wait
            self._store.touch(collection, due=True)

    def take_object(
        self, read: CacheRequest, form: Form, layout: Layout, item: StoredObject, *, written: bool = False
    ) -> None:
        key, name = read.object_key(form), read.object_name
        if read.in_flight and item.version < read.in_flight.oldest_valid(read.owner, name):
            return
        copies, lists = self._single_entries(key), self._lists(read)
        if any(_outdates(each, key, item) for each in copies):
            return
        held = [each for each in (*copies, *lists) if name in each.held]
        if all(each.held[name].version < item.version for each in held):
            self.requests.note(read.owner, read.resource, name, item.version, exists=True)
        for alone in copies:
            if not alone.held:
                self._store.drop(alone.key)
        for listed in lists:
            if listed.key.form == key.form and name in listed.held and listed.held[name].version >= item.version:
                self._store.drop(key)
                self._store.touch(listed)
                return
        # A Lease renewal's reply can arrive before its watch event, and then gets a new entry of its own.
        renews = written and self.only_renews(read, form, item)
        beats = self._own_node.only_beats(key, name, item, held)
        due = not (self._is_renewal(key, name, item) or renews or beats)
        self._store.replace(key, msgspec.json.encode(layout), item.version, {name: item}, due=due)
        self._store.collections[key].written = written

    def only_renews(self, read: CacheRequest, form: Form, item: StoredObject) -> bool:
        """Whether the item is a Lease that the owner already has cached with the same holder."""
        if read.resource != _LEASES:
            return False
        holder, name = _holder(form, item), read.object_name
        return any(self._holders.get((each.key, name)) == holder for each in self._copies(read))

    def outdate(self, read: CacheRequest, version: int, form: Form | None, labels: Mapping[str, str] | None) -> None:
        """Stops the owner's older copies of a written object from answering, if the write's reply cannot update them.

        `form` is the form of that reply, or None if the reply is not the object.
        """
        resource, name = read.info.resource, read.object_name
        assert resource
        for each in (*self._single_entries(read.object_key(forms.ALL[0])), *self._lists(read)):
            own_form = Form.parse(each.key.form)
            # kubelet reads and writes protobuf, and must start whatever another program has written as the node.
            if read.owner == NODE and own_form == Form(Encoding.PROTOBUF):
                continue
            if each.version >= version or form in conversion.sources(own_form, resource):
                continue
            if each.key.kind is Kind.OBJECT:
                if each.held:
                    self._store.drop(each.key)
            elif name in each.held or not rules_out(each.key, read.info.name, labels):
                unseen = unseen_writes(each, each.version)
                unseen[name] = max(version, unseen.get(name, 0))
                if len(unseen) > _MOST_UNSEEN_WRITES:
                    self._store.drop(each.key)
                else:
                    layout = msgspec.structs.replace(msgspec.json.decode(each.about, type=Layout), unseen_writes=unseen)
                    self._store.set_about(each, msgspec.json.encode(layout))

    def take_404(self, read: CacheRequest) -> None:
        """Stores a tombstone for a get's 404.

        A 404 has no resourceVersion, so it is checked against what has happened since the get was sent.
        """
        if read.in_flight and read.in_flight.saw_created(read.owner, read.object_name):
            return
        copies = self._copies(read)
        if read.options.version is None:
            newest = max((each.held[read.object_name] for each in copies), default=None)
            self._take_absence(read, newest.uid if newest else "", read.in_flight.mirrored if read.in_flight else 0)
        # A get with a resourceVersion is served from the watch cache, which may lag behind a write or a watch.
        elif not any(each.written or each.key in self._store.watched for each in copies):
            self._take_absence(read, "", 0)

    def take_deletion(self, read: CacheRequest, uid: str, version: int) -> None:
        """Records that the cloud has deleted the object with that UID, which had at least that resourceVersion."""
        name = read.object_name
        held = [each.held[name] for each in self._copies(read)]
        newest = max(held, default=None)
        made_again = read.in_flight and read.in_flight.saw_created(read.owner, name)
        if not (made_again and uid and newest and newest.uid != uid):
            self._take_absence(read, uid or (newest.uid if newest else ""), version)

    def _take_absence(self, read: CacheRequest, uid: str, version: int) -> None:
        """Stores a tombstone.

        It holds the deleted object's UID, if that is known, and a resourceVersion up to which any copy is out of date.
        """
        key = read.object_key(forms.ALL[0])
        version = max([version, *(each.version for each in (*self._copies(read), *self._single_entries(key)))])
        about = uid.encode()
        for alone in self._single_entries(key):
            if alone.held:
                self._store.drop(alone.key)
            else:
                about = about or alone.about
        self._store.replace(key, about, version, {})

    def forget_object(self, read: CacheRequest) -> None:
        for alone in self._single_entries(read.object_key(forms.ALL[0])):
            self._store.drop(alone.key)

    def forbidden(self, read: CacheRequest) -> None:
        """Handles a 403: drops what would answer this request offline.

        A collection stays if an open watch shows that the caller may still read it.
        """
        # A node also gets 403 for a pod that has been deleted, which says nothing about the node's lists.
        keeps_lists = read.owner == NODE and read.info.verb == "get"
        for collection in self.covering(read):
            if collection.key not in self._store.watched and not (keeps_lists and collection.key.kind is Kind.LIST):
                self._store.drop(collection.key)

    def _alone_among(self, key: Key, names: Mapping[str, object]) -> list[tuple[str, Collection]]:
        """Returns those of a list's objects that also have an entry of their own. It iterates over the smaller side."""
        group = self._store.group(Kind.OBJECT, key.owner, key.resource)
        if len(group) <= len(names) * len(forms.ALL):
            return [(name, each) for each in group if (name := each.key.object_name) in names]
        return [
            (name, each)
            for name in names
            for each in self._single_entries(Key(Kind.OBJECT, key.owner, key.resource, *name.rpartition("/")[::2]))
        ]

    def _prepare(self, key: Key, version: int, change: Mapping[str, StoredObject | None]) -> bool:
        """Applies the side effects of a change to a list, and returns whether the change must be saved soon."""
        store = self._store
        held = store.collections[key].held if key in store.collections else {}
        if self._is_pod_list(key):
            for present in filter(None, change.values()):
                self.gone_pods.pop(present.uid, None)  # it was only missing from a lagging apiserver's list
            replaced = (
                name for name, item in change.items() if name in held and (not item or item.uid != held[name].uid)
            )
            if gone := {held[name].uid for name in replaced}:
                self._pods_gone(gone)
                self.gone_pods = dict.fromkeys([*self.gone_pods, *gone][-_MOST_GONE:])
        for name in self.requests.awaited(key.resource, change):
            if (item := change[name]) is None and name in held:
                self.requests.note(key.owner, key.resource, name, held[name].version + 1, exists=False)
            elif item and (name not in held or held[name].version < item.version):
                self.requests.note(key.owner, key.resource, name, item.version, exists=True)
        for name, alone in self._alone_among(key, change):
            if _supersedes(key, version, change[name], alone):
                store.drop(alone.key)
        if key.resource != _LEASES:
            can_wait = not change or self._only_beats(key, change)
        else:
            renewals = [item is not None and self._is_renewal(key, name, item) for name, item in change.items()]
            can_wait = all(renewals)
        return not can_wait or self._catches_up(key, version)

    def _catches_up(self, key: Key, version: int) -> bool:
        """Whether that version takes a list past a write that it could not apply. The saved list cannot answer yet."""
        before = self._store.collections.get(key)
        return bool(before and any(each <= version for each in unseen_writes(before, before.version).values()))

    def _only_beats(self, key: Key, change: Mapping[str, StoredObject | None]) -> bool:
        """Whether a change to a list is no more than a heartbeat of this node's Node."""
        (name, item), before = next(iter(change.items())), self._store.collections.get(key)
        return bool(len(change) == 1 and item and self._own_node.only_beats(key, name, item, filter(None, [before])))

    def _pods_gone(self, uids: Container[str]) -> None:
        for listener in self.on_pods_gone:
            listener(uids)

    def _is_renewal(self, key: Key, name: str, item: StoredObject) -> bool:
        """Whether the item only renews a Lease, with the same holder as before.

        A Lease changes every few seconds for ever, and only a change of holder is worth a write to flash memory.
        """
        if key.resource != _LEASES:
            return False
        if len(self._holders) > _MOST_LEASES:
            self._holders.clear()
        before, self._holders[key, name] = self._holders.get((key, name)), _holder(Form.parse(key.form), item)
        return before == self._holders[key, name]


def _holder(form: Form, lease: StoredObject) -> tuple[str, str | None]:
    """Returns the Lease's UID and its holderIdentity."""
    holder = None if form.view else decode_item(lease.body, form.encoding, "Lease", _Lease).spec.holder_identity
    return lease.uid, holder


def _was_deleted(absence: Collection, item: StoredObject) -> bool:
    return bool(absence.about) and (item.uid.encode() == absence.about or item.version <= absence.version)


def _outdates(alone: Collection, key: Key, item: StoredObject) -> bool:
    return alone.key == key and alone.version > item.version if alone.held else _was_deleted(alone, item)


def _supersedes(key: Key, version: int, item: StoredObject | None, alone: Collection) -> bool:
    if item is None:
        return bool(alone.held) and version > alone.version
    if not alone.held:
        return version > alone.version and not _was_deleted(alone, item)
    return item.version >= alone.version and key.form == alone.key.form
