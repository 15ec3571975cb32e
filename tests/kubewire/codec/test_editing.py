from kubewire.api.negotiation import Encoding
from kubewire.codec import protobuf
from kubewire.codec.editing import edited


def unknown(text):
    return b"\x9a\x06" + bytes([len(text)]) + text  # field 99


def endpoint(address, extra):
    body = protobuf.serialize("Endpoint", {"addresses": [address]}) + unknown(extra)
    return protobuf.field_header(2, len(body)) + body


SLICE = endpoint("10.0.0.1", b"first") + endpoint("10.0.0.2", b"second") + unknown(b"outer")


def test_fields_that_the_schema_lacks_stay_with_the_part_that_had_them():
    def change(body):
        del body["endpoints"][0]
        body["endpoints"][0]["nodeName"] = "a"
        body["endpoints"].append({"addresses": ["10.0.0.3"]})
        return True

    result = edited(SLICE, Encoding.PROTOBUF, "EndpointSlice", change)
    kept, added = protobuf.parse("EndpointSlice", result).endpoints
    assert (kept.addresses, kept.nodeName, added.addresses) == ([b"10.0.0.2"], b"a", [b"10.0.0.3"])
    assert (unknown(b"second") in kept.SerializeToString(), unknown(b"outer") in result, b"first" in result) == (
        True,
        True,
        False,
    )


def test_an_object_that_is_left_alone_keeps_its_very_bytes():
    for item, encoding in ((SLICE, Encoding.PROTOBUF), (b'{"a": "\\u003c"}', Encoding.JSON)):
        assert edited(item, encoding, "EndpointSlice", lambda _: True) is item
        assert edited(item, encoding, "EndpointSlice", lambda _: False) is None
