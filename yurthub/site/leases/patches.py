"""Applies a JSON patch, a merge patch or a strategic merge patch to a Lease's JSON. Each raises ApiError."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import jsonpatch
import msgspec

from kubewire.errors import ApiError, bad_request, too_large
from yurthub.site.leases.lease import BODY_BYTES

MOST_OPERATIONS = 1000
_ORDER, _DELETE_FROM, _RETAIN = "$setElementOrder/", "$deleteFromPrimitiveList/", "$retainKeys"
_MERGED_LISTS = ("finalizers", "ownerReferences")


def json_patch(document: dict[str, Any], operations: Any) -> Any:
    """RFC 6902."""
    if not isinstance(operations, list) or not all(isinstance(each, dict) for each in operations):
        raise bad_request("a JSON patch must be a list of operations")
    if len(operations) > MOST_OPERATIONS:
        message = f"The allowed maximum operations in a JSON patch is {MOST_OPERATIONS}, got {len(operations)}"
        raise ApiError(413, "RequestEntityTooLarge", f"Request entity too large: {message}")
    result, copied = copy.deepcopy(document), 0
    try:
        for operation in copy.deepcopy(operations):
            if operation.get("op") == "copy":  # each can double the document
                copied += len(msgspec.json.encode(jsonpatch.JsonPointer(operation["from"]).resolve(result)))
            if copied > BODY_BYTES:
                raise too_large(BODY_BYTES)
            result = jsonpatch.apply_patch(result, _as_in_go(operation, result), in_place=True)
    except (
        jsonpatch.JsonPatchException,
        jsonpatch.JsonPointerException,
        *(TypeError, ValueError, LookupError, AttributeError, RecursionError),  # the library lets these through
    ):
        raise ApiError(422, "Invalid", "the server rejected our request due to an error in our request", {}) from None
    return result


def _as_in_go(operation: dict[str, Any], document: Any) -> list[dict[str, Any]]:
    """The apiserver takes a missing member for null, so it can be replaced or tested."""
    if operation.get("op") in ("replace", "test"):
        parent, key = jsonpatch.JsonPointer(operation["path"]).to_last(document)
        if isinstance(parent, dict) and key is not None and key not in parent:
            if operation["op"] == "replace":
                return [operation | {"op": "add"}]
            if operation.get("value") is None:
                return []
    return [operation]


def merge_patch(document: dict[str, Any], patch: Any) -> Any:
    """RFC 7386."""
    if not isinstance(patch, dict):
        raise bad_request("a merge patch must be an object")
    return _merged(document, patch)


def _merged(old: Any, patch: Any) -> Any:
    if not isinstance(patch, dict):
        return patch
    old = old if isinstance(old, dict) else {}
    kept = {key: value for key, value in old.items() if key not in patch}
    return kept | {key: _merged(old.get(key), value) for key, value in patch.items() if value is not None}


def strategic_merge_patch(document: dict[str, Any], patch: Any) -> Any:
    """A merge patch with directives, in which finalizers merge as a set and ownerReferences by their uid."""
    if not isinstance(patch, dict):
        raise bad_request("a strategic merge patch must be an object")
    return _strategic(document, patch)


def _strategic(old: dict[str, Any], patch: dict[str, Any]) -> dict[str, Any]:
    if "$patch" in patch:
        if patch["$patch"] not in ("replace", "delete"):
            raise bad_request("$patch must be replace or delete")
        return {key: value for key, value in patch.items() if key != "$patch" and patch["$patch"] == "replace"}
    members = {key: value for key, value in patch.items() if not key.startswith((_ORDER, _DELETE_FROM, _RETAIN))}
    result = dict(old)
    if _RETAIN in patch:
        retained = set(_strings(patch[_RETAIN], _RETAIN))
        if any(key not in retained and value is not None for key, value in members.items()):
            raise bad_request(f"{_RETAIN} must name each field that the patch sets")
        result = {key: value for key, value in old.items() if key in retained}
    for key, value in members.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict):
            result[key] = _strategic(result[key] if isinstance(result.get(key), dict) else {}, value)
        elif key in _MERGED_LISTS and isinstance(value, list) and isinstance(result.get(key), list):
            result[key] = _merged_list(key, result[key], value)
        else:
            result[key] = value
    for key in _MERGED_LISTS:
        if isinstance(result.get(key), list) and _ORDER + key in patch:
            result[key] = _ordered(key, result[key], old.get(key, []), patch[_ORDER + key])
    if isinstance(result.get("finalizers"), list) and (directive := f"{_DELETE_FROM}finalizers") in patch:
        deleted = set(_strings(patch[directive], directive))
        result["finalizers"] = [each for each in _strings(result["finalizers"], "finalizers") if each not in deleted]
    return result


def _strings(value: Any, what: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        raise bad_request(f"{what} must be a list of strings")
    return value


def _keys(field: str, items: Any) -> list[str]:
    """Returns what tells each item of a merged list from the others."""
    if field == "finalizers":
        return _strings(items, field)
    if not isinstance(items, list) or not all(isinstance(each, dict) for each in items):
        raise bad_request(f"{field} must be a list of objects")
    return _strings([each.get("uid") for each in items], f"the uids of {field}")


def _merged_list(field: str, old: list[Any], patch: list[Any]) -> list[Any]:
    if field != "finalizers" and {"$patch": "replace"} in patch:
        return [each for each in patch if each != {"$patch": "replace"}]
    items, given = dict(zip(_keys(field, old), old, strict=True)), []
    for key, item in zip(_keys(field, patch), patch, strict=True):
        if isinstance(item, dict) and item.get("$patch") == "delete":
            items.pop(key, None)
        else:
            items[key] = _strategic(items.get(key, {}), item) if isinstance(item, dict) else item
            given.append(item)
    return _ordered(field, list(items.values()), old, given)


def _ordered(field: str, items: list[Any], old: list[Any], order: Any) -> list[Any]:
    """Puts the items that `order` names in that order. Each other item stays before those that it was before."""
    by_key = dict(zip(_keys(field, items), items, strict=True))
    was_at = {key: place for place, key in enumerate(_keys(field, old))}
    named = dict.fromkeys(key for key in _keys(field, order) if key in by_key)
    others, result = [key for key in reversed(by_key) if key not in named], []
    for key in named:
        while others and was_at.get(others[-1], len(old)) < was_at.get(key, -1):
            result.append(others.pop())
        result.append(key)
    return [by_key[key] for key in (*result, *reversed(others))]


BY_MEDIA_TYPE: dict[str, Callable[[dict[str, Any], Any], Any]] = {
    "application/json-patch+json": json_patch,
    "application/merge-patch+json": merge_patch,
    "application/strategic-merge-patch+json": strategic_merge_patch,
}
