"""Server-side apply for a Lease, and the record of which manager owns which field.

A field is a path of keys as `fieldsV1` spells them, such as `("f:spec", "f:holderIdentity")`. Labels and annotations
are owned one by one, finalizers by their value, and ownerReferences by their uid.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from kubewire.errors import ApiError, bad_request
from yurthub.site.leases.documents import quoted
from yurthub.site.leases.lease import Lease, typed, with_metadata
from yurthub.site.leases.routing import LEASES

Path = tuple[str, ...]

EMPTY: Lease = {"metadata": {}, "spec": {}}
_MOST_UPDATERS = 10
_OWNED_METADATA = ("generateName", "deletionTimestamp", "deletionGracePeriodSeconds")
_COLLECTIONS = ("labels", "annotations", "finalizers", "ownerReferences")
_SPEC, _METADATA = "f:spec", "f:metadata"
_CONTAINER = object()


class Manager(NamedTuple):
    """What tells one entry of managedFields from another."""

    name: str
    operation: str
    subresource: str = ""

    def __str__(self) -> str:
        through = f" with subresource {quoted(self.subresource)}" if self.subresource else ""
        return quoted(self.name) + through + (f" using {LEASES.api_version}" if self.operation == "Update" else "")


class Owned(NamedTuple):
    """One manager's fields, and when it last changed one."""

    fields: frozenset[Path] = frozenset()
    time: str = ""


Owners = dict[Manager, Owned]


def updated(old: Lease | None, new: Lease, manager: str, time: str, *, resets: bool = False) -> Lease:
    """Returns `new` with the fields that it changes given to `manager`.

    A client may send its own managedFields. With `resets` it has asked for none, and none are kept from then on.
    """
    owners = {} if resets else _owners(new) or _owners(old or EMPTY)
    if owners or not old:
        owners = _after_update(owners, old or EMPTY, new, Manager(manager, "Update"), time)
    return _with_owners(new, owners)


def applied(old: Lease | None, given: dict[str, Any], manager: str, time: str, *, force: bool) -> Lease:
    """Returns the Lease after `manager` has applied `given`, which `typed` must have accepted. Raises ApiError."""
    live, applier = old or EMPTY, Manager(manager, "Apply")
    owners = _owners(live) or _after_update({}, EMPTY, live, Manager("before-first-apply", "Update"), time)
    wanted, earlier = _applied_fields(given), owners.pop(applier, Owned())
    kept = wanted.union(*(each.fields for each in owners.values()))
    new = _without(_overlaid(live, given), earlier.fields - kept - {path[:2] for path in kept})
    changed, removed = _difference(live, new)
    contested = changed | (removed & wanted)  # a field that is applied as null
    conflicts = {other: sorted(each.fields & contested) for other, each in sorted(owners.items())}
    if any(conflicts.values()) and not force:
        raise _conflict({other: paths for other, paths in conflicts.items() if paths})
    emptied = {(_METADATA, f"f:{name}") for name in _COLLECTIONS} - changed  # which stay their owners'
    owners = _released(owners, (changed | removed) - emptied)
    return _with_owners(new, owners | {applier: Owned(wanted, time if new != live else earlier.time)})


def same_but_for_times(one: Lease, other: Lease) -> bool:
    """Whether the two differ at most in when their managers wrote. Such a write changes nothing."""

    def timeless(lease: Lease) -> Lease:
        return _with_owners(lease, {manager: Owned(each.fields) for manager, each in _owners(lease).items()})

    return timeless(one) == timeless(other)


def _after_update(owners: Owners, old: Lease, new: Lease, manager: Manager, time: str) -> Owners:
    changed, removed = _difference(old, new)
    owners = _released(owners, changed | removed)
    if changed:
        owners[manager] = Owned(owners.get(manager, Owned()).fields | changed, time)
    ancient = Manager("ancient-changes", "Update")
    updaters = sorted(
        (each for each in owners if each.operation == "Update"), key=lambda each: (owners[each].time, each)
    )
    if len(updaters) > _MOST_UPDATERS:
        oldest = [owners.pop(each) for each in [each for each in updaters if each != ancient][: 1 - _MOST_UPDATERS]]
        fields = owners.get(ancient, Owned()).fields.union(*(each.fields for each in oldest))
        owners[ancient] = Owned(fields, oldest[-1].time)
    return owners


def _released(owners: Owners, fields: frozenset[Path]) -> Owners:
    return {manager: Owned(left, each.time) for manager, each in owners.items() if (left := each.fields - fields)}


def _item_key(collection: str, item: Any) -> str:
    if collection == "finalizers":
        return f"v:{msgspec.json.encode(item).decode()}"
    return f"k:{msgspec.json.encode({'uid': (item or {}).get('uid')}).decode()}"


def _items(collection: str, value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {f"f:{key}": each for key, each in value.items()}
    return {_item_key(collection, each): each for each in value or ()}


def _values(lease: dict[str, Any]) -> dict[Path, Any]:
    """Returns each field that can be owned, with its value."""
    metadata = lease.get("metadata") or {}
    values: dict[Path, Any] = {(_SPEC, f"f:{name}"): value for name, value in (lease.get("spec") or {}).items()}
    values |= {(_METADATA, f"f:{name}"): metadata[name] for name in _OWNED_METADATA if name in metadata}
    for name in filter(metadata.__contains__, _COLLECTIONS):
        values[_METADATA, f"f:{name}"] = _CONTAINER
        values |= {(_METADATA, f"f:{name}", key): each for key, each in _items(name, metadata[name]).items()}
    return values


def _difference(old: Lease, new: Lease) -> tuple[frozenset[Path], frozenset[Path]]:
    """Returns the fields that were added or changed, and those that were removed."""
    before, after = _values(old), _values(new)
    changed = frozenset(path for path, value in after.items() if path not in before or before[path] != value)
    return changed, frozenset(before.keys() - after.keys())


def _applied_fields(given: dict[str, Any]) -> frozenset[Path]:
    """An applier owns a map or a list as such only if it gives that as null, or a map as empty."""
    metadata = given.get("metadata") or {}
    for name in ("finalizers", "ownerReferences"):
        if len(_items(name, metadata.get(name))) < len(metadata.get(name) or ()):
            raise bad_request(f"failed to create typed patch object: .metadata.{name}: duplicate entries")
    fields = {path for path, value in _values(given).items() if value is not _CONTAINER}
    fields |= {(_METADATA, f"f:{name}") for name in _COLLECTIONS if metadata.get(name, []) in (None, {})}
    return frozenset(fields | ({(_SPEC,)} if given.get("spec", []) in (None, {}) else set()))


def _overlaid(live: Lease, given: dict[str, Any]) -> Lease:
    metadata = dict(live["metadata"])
    for name, value in (given.get("metadata") or {}).items():
        if name in ("labels", "annotations"):
            metadata[name] = metadata.get(name, {}) | (value or {})
        elif name in _COLLECTIONS:
            metadata[name] = _interleaved(_items(name, metadata.get(name)), _items(name, value))
        else:
            metadata[name] = value
    return typed({"metadata": metadata, "spec": live["spec"] | (given.get("spec") or {})}, [])


def _interleaved(live: dict[str, Any], given: dict[str, Any]) -> list[Any]:
    """The given items keep their order. The others keep theirs, and come as early as the shared ones let them."""
    waiting, shared, result = list(reversed(live)), [key for key in reversed(given) if key in live], []
    for key, item in given.items():
        while waiting and waiting[-1:] != shared[-1:]:
            if (other := waiting.pop()) not in given:
                result.append(live[other])
        if key in live:
            shared.pop()
        result.append(item)
    return result + [live[key] for key in reversed(waiting) if key not in given]


def _without(lease: Lease, fields: frozenset[Path]) -> Lease:
    spec = {name: value for name, value in lease["spec"].items() if (_SPEC, f"f:{name}") not in fields}
    metadata = {name: value for name, value in lease["metadata"].items() if (_METADATA, f"f:{name}") not in fields}
    for name in filter(metadata.__contains__, _COLLECTIONS):
        items = _items(name, metadata[name]).items()
        left = {key[2:]: each for key, each in items if (_METADATA, f"f:{name}", key) not in fields}
        metadata[name] = left if isinstance(metadata[name], dict) else list(left.values())
    return typed({"metadata": metadata, "spec": spec}, [])


def _owners(lease: Lease) -> Owners:
    """Reads a Lease's managedFields. If one entry is malformed, none counts."""
    owners = {}
    for entry in lease["metadata"].get("managedFields", ()):
        if entry.get("operation") not in ("Apply", "Update") or entry.get("fieldsType") != "FieldsV1":
            return {}
        try:
            fields = frozenset(_paths(entry.get("fieldsV1", {})))
        except ValueError:
            return {}
        if entry.get("apiVersion") == LEASES.api_version:
            manager = Manager(entry.get("manager", ""), entry["operation"], entry.get("subresource", ""))
            owners[manager] = Owned(fields, entry.get("time", ""))
    return owners


def _paths(tree: Any, above: Path = ()) -> Iterator[Path]:
    if not isinstance(tree, dict) or not all(key == "." or key[1:2] == ":" for key in tree) or len(above) > 8:
        raise ValueError("not a set of fields")
    if above and (not tree or "." in tree):
        yield above
    for key, below in tree.items():
        if key != ".":
            yield from _paths(below, (*above, key))


def _tree(paths: Iterable[Path]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for path in sorted(paths):  # a field comes before those in it
        node = root
        for key in path[:-1]:
            if node.get(key) == {}:
                node[key]["."] = {}
            node = node.setdefault(key, {})
        node[path[-1]] = {}
    return root


def _with_owners(lease: Lease, owners: Owners) -> Lease:
    entries = [
        {"manager": manager.name, "operation": manager.operation, "apiVersion": LEASES.api_version}
        | {
            "time": time or None,
            "fieldsType": "FieldsV1",
            "fieldsV1": _tree(fields),
            "subresource": manager.subresource,
        }
        for manager, (fields, time) in sorted(
            owners.items(), key=lambda each: (each[0].operation, each[1].time, each[0])
        )
        if fields
    ]
    return with_metadata(lease, managedFields=entries)


def _spelt(path: Path) -> str:
    def step(key: str) -> str:
        kind, text = key[0], key[2:]
        return f".{text}" if kind == "f" else f"[={text}]" if kind == "v" else f"[uid={text[7:-1]}]"

    return "".join(map(step, path))


def _conflict(conflicts: dict[Manager, list[Path]]) -> ApiError:
    causes = [
        {"reason": "FieldManagerConflict", "message": f"conflict with {manager}", "field": _spelt(path)}
        for manager, paths in conflicts.items()
        for path in paths
    ]
    if len(causes) == 1:
        summary = f"1 conflict: {causes[0]['message']}: {causes[0]['field']}"
    else:
        lines = ([f"conflicts with {each}:", *(f"- {_spelt(path)}" for path in conflicts[each])] for each in conflicts)
        summary = f"{len(causes)} conflicts: " + "\n".join(map("\n".join, lines))
    return ApiError(409, "Conflict", f"Apply failed with {summary}", {"causes": causes})
