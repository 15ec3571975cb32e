"""Valid objects, lists and events in both encodings, made from the schema."""

import random

from kubewire.api.negotiation import Encoding
from kubewire.api.resources import PROTOBUF_TYPES, SERVICES
from kubewire.codec import protobuf
from kubewire.codec.encoding import encode_event, encode_list, encode_object
from kubewire.codec.objects import Shape, item_bytes, parse_object

SHAPES = {each: Shape(PROTOBUF_TYPES[SERVICES], each, "ServiceList") for each in Encoding}


def _value(type_name, rng):
    scalars = {"string": ["", "a", '\u00e9"\n'], "bytes": [b"{}"], "int32": [0, 1, -7], "int64": [0, 1, 1_600_000_000]}
    choices = scalars | {"bool": [False, True], "map": [{"a": "b"}, {"k": "", "l": "m"}]}
    choices["Time"] = [{}, "1970-01-01T00:00:00Z", "2020-09-13T12:26:40Z"]
    return rng.choice(choices[type_name]) if type_name in choices else fields(type_name, rng)


def fields(message, rng):
    return {
        each.name: [_value(each.type, rng) for _ in range(rng.randint(1, 2))]
        if each.repeated
        else _value(each.type, rng)
        for each in protobuf.fields_of(message)
        if rng.random() < 0.6
    }


def item(kind, number):
    """In protobuf, named and versioned by the number."""
    made = fields(kind, random.Random(number))
    made["metadata"] = made.get("metadata", {}) | {
        "name": f"o{number}",
        "namespace": "n",
        "resourceVersion": str(number),
    }
    return protobuf.serialize(kind, made)


def entries(encoding, numbers=range(1, 5)):
    shape = SHAPES[Encoding.PROTOBUF]
    made = (parse_object(shape, item("Service", number)) for number in numbers)
    return [parse_object(SHAPES[encoding], item_bytes(shape, each, encoding)) for each in made]


def objects(encoding):
    return [b"".join(encode_object(SHAPES[encoding], each, encoding)) for each in entries(encoding)]


def listing(encoding):
    items = [each.raw for each in entries(encoding, [1, 2])]
    return b"".join(encode_list(SHAPES[encoding], {"resourceVersion": "9"}, items, encoding))


def events(encoding):
    """Each as it is in a watch, with its length or its newline."""
    kinds = ("ADDED", "MODIFIED", "DELETED", "BOOKMARK")
    return [b"".join(encode_event(kind, [body], encoding)) for kind, body in zip(kinds, objects(encoding), strict=True)]
