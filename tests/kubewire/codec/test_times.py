import pytest

from kubewire.codec import protobuf


def as_text(type_name, **parts):
    return protobuf.converter(type_name)(protobuf.message_class(type_name)(**parts))


@pytest.mark.parametrize(
    ("text", "seconds", "nanos"),
    [
        ("1970-01-01T00:00:00.000000Z", 0, 0),
        ("1969-12-31T23:59:59.000001Z", -1, 1000),
        ("2020-09-13T12:26:40.123456Z", 1_600_000_000, 123_456_000),
    ],
)
def test_a_micro_time_is_text_in_json(text, seconds, nanos):
    found = protobuf.parse("LeaseSpec", protobuf.serialize("LeaseSpec", {"renewTime": text})).renewTime
    assert (found.seconds, found.nanos) == (seconds, nanos)
    assert as_text("MicroTime", seconds=seconds, nanos=nanos) == text


def test_a_time_of_no_bytes_is_null_and_whole_seconds_of_nanos_carry():
    assert (as_text("Time"), as_text("MicroTime")) == (None, None)
    assert as_text("MicroTime", nanos=1_500_000_000) == "1970-01-01T00:00:01.500000Z"
