"""Changing an object as JSON, whichever encoding it is in. Protobuf keeps the fields that `schema` lacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgspec

from kubewire.api.negotiation import Encoding
from kubewire.codec import protobuf
from kubewire.codec.objects import decode_json

Json = dict[str, Any]
_Places = dict[int, tuple[int, Json]]


def edited(item: bytes, encoding: Encoding, message: str, change: Callable[[Json], bool]) -> bytes | None:
    """Applies `change` to a list item's JSON form, and returns the item in its original encoding.

    `change` edits in place, and returns False to drop the object; the result is then None. If nothing has changed, the
    result is `item` itself. `message` is the object's type in `schema.MESSAGES`. Raises WireError.
    """
    if encoding is Encoding.JSON:
        before, after = decode_json(item, Json), decode_json(item, Json)
        return None if not change(after) else item if after == before else msgspec.json.encode(after)
    parsed, convert = protobuf.parse(message, item), protobuf.converter(message)
    after = convert(parsed)
    untouched = msgspec.json.encode(after)  # far quicker than a second conversion, which few objects need
    places: _Places = {}
    _note_places(after, places)
    if not change(after):
        return None
    if msgspec.json.encode(after) == untouched or after == (before := convert(parsed)):
        return item
    _patch(parsed, message, before, after, places)
    return bytes(parsed.SerializeToString())


def _note_places(value: Json, places: _Places) -> None:
    """Records the index of each dict in a list, by its `id`. The dict is kept too, so that its id is not reused."""
    for member in value.values():
        if type(member) is dict:
            _note_places(member, places)
        elif type(member) is list:
            for place, each in enumerate(member):
                if type(each) is dict:
                    places[id(each)] = (place, each)
                    _note_places(each, places)


def _patch(parsed: Any, message: str, before: Json, after: Json, places: _Places) -> None:
    for field in protobuf.fields_of(message):
        old, new, held = before.get(field.name), after.get(field.name), getattr(parsed, field.name)
        if old == new:
            continue
        if not (old and new and field.is_message):
            parsed.ClearField(field.name)
            if new is not None:
                protobuf.merge_field(parsed, field, new)
        elif not field.repeated:
            _patch(held, field.type, old, new, places)
        else:
            originals = [each.SerializeToString() for each in held]
            del held[:]
            for each in new:
                if id(each) in places:
                    place, added = places[id(each)][0], held.add()
                    added.MergeFromString(originals[place])
                    if old[place] != each:
                        _patch(added, field.type, old[place], each, places)
                else:
                    held.add().MergeFromString(protobuf.serialize(field.type, each))
