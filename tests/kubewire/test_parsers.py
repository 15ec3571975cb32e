"""Parsers of what clients and servers send. tests/cluster/test_differential.py holds them to the apiserver."""

import contextlib
import gzip
from itertools import pairwise

import hpack
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from kubewire.api.durations import parse_duration
from kubewire.api.negotiation import Choice, Encoding, negotiate
from kubewire.api.options import parse_options
from kubewire.api.paging import Continuation
from kubewire.api.request_info import parse_request
from kubewire.api.resources import PROTOBUF_TYPES, SERVICES
from kubewire.api.selectors import parse_fields, parse_labels
from kubewire.client.header_table import HeaderEncoder
from kubewire.client.http2 import ReceiveWindow
from kubewire.codec.decoding import decode_event, decode_list, object_stamp
from kubewire.codec.framing import Framer, gunzip
from kubewire.codec.objects import Shape, parse_object
from kubewire.errors import ApiError, ConfigError, UnknownFieldError, WireError
from kubewire.runtime.documents import read_documents

JSON, PROTOBUF = Encoding.JSON, Encoding.PROTOBUF


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("GET /api/v1/services", ("list", "/v1/services", "", "", "")),
        ("GET /api/v1/services?watch", ("watch", "/v1/services", "", "", "")),
        ("GET /api/v1/services?watch=FALSE&watch=1", ("list", "/v1/services", "", "", "")),
        ("GET /api/v1/namespaces/a/services/b?watch=1", ("get", "/v1/services", "a", "b", "")),
        ("GET /api/v1/watch/namespaces/a/services/b", ("watch", "/v1/services", "a", "b", "")),
        ("PUT /api/v1/namespaces/a/finalize", ("update", "/v1/namespaces", "a", "a", "finalize")),
        ("DELETE /apis/g/v/namespaces/a/things", ("deletecollection", "g/v/things", "a", "", "")),
        ("POST /api/v1/namespaces/a/pods/b/proxy/c/d", ("create", "/v1/pods", "a", "b", "proxy")),
        ("PATCH /api/v1/namespaces/a/%73ervices/b", ("patch", "/v1/services", "a", "b", "")),
        ("GET /apis/g/v", ("get", "None", "", "", "")),
    ],
)
def test_a_url_is_read_as_the_apiserver_reads_it(line, expected):
    found = parse_request(*line.split())
    assert (found.verb, str(found.resource), found.namespace, found.name, found.subresource) == expected


@pytest.mark.parametrize("odd", ["/a%25b", "/..", "/%2e/a", "//a", "/a;b", "/a%ff", "?a=%ff", "?a=%00"])
def test_an_oddly_spelt_url_is_not_plain(odd):
    assert parse_request("GET", "/api/v1/services").plain
    assert not parse_request("GET", f"/api/v1/services{odd}").plain


@given(
    st.dictionaries(
        st.sampled_from(["watch", "limit", "continue", "labelSelector", "fieldSelector", "resourceVersion", "timeout"]),
        st.text("a1 =!,()<>\\/-.%\u0663\n", max_size=12) | st.text(max_size=12),
    )
)
def test_any_query_is_either_understood_or_a_client_error(parameters):
    request = parse_request("GET", "/api/v1/services?" + "&".join(map("=".join, parameters.items())))
    try:
        outcome = parse_options(request).limit >= 0
    except ApiError as error:
        outcome = error.code in (400, 422)
    assert outcome


@pytest.mark.parametrize(
    ("selector", "matches"),
    [
        ("", True),
        ("app=web, n>6", True),
        ("n<7", False),
        ("app>1", False),
        ("missing!=x,missing notin (x),!missing", True),
        ("empty=,empty in (),empty in (a,)", True),
        ("missing=", False),
        ("in in (in)", True),
    ],
)
def test_label_selectors(selector, matches):
    labels = {"app": "web", "n": "007", "empty": "", "in": "in"}
    assert all(each.matches(labels) for each in parse_labels(selector)) is matches


def test_a_field_selectors_value_can_hold_escaped_punctuation():
    (found,) = parse_fields(r",a!=b\,c\=\\,")
    assert (found.field, found.equal, found.value) == ("a", False, "b,c=\\")


@given(st.integers(1, 2**62), st.from_regex(r"[a-z]+(/[a-z]+)?\x00", fullmatch=True))
def test_a_continue_token_reads_back(version, start):
    assert Continuation.decode(Continuation(version, start).encode()) == Continuation(version, start)


@pytest.mark.parametrize(
    ("accept", "protobuf", "expected"),
    [
        ("", True, Choice(JSON, True)),
        (f"{PROTOBUF.value}, */*", True, Choice(PROTOBUF, True)),
        (f"{PROTOBUF.value}, */*", False, Choice(JSON, True)),
        (f"*/*, {PROTOBUF.value}", True, Choice(PROTOBUF, True)),
        (f"{PROTOBUF.value};q=0.5,{JSON.value}", True, Choice(JSON, True)),
        (f"{JSON.value};as=Table;v=v1;g=meta.k8s.io,{JSON.value}", True, Choice(JSON, False)),
        ("application/yaml", True, Choice(None, False)),
        (PROTOBUF.value, False, Choice(None, False)),
    ],
)
def test_negotiation(accept, protobuf, expected):
    assert negotiate(accept, protobuf=protobuf) == expected


def test_durations():
    assert [parse_duration(each) for each in ("0", "500ms", "1m30s", "1.5h", ".5s")] == [0, 0.5, 90, 5400, 0.5]
    for wrong in ("", "30", "-1s", "1d", "1 s", "s", "9999999h"):
        with pytest.raises(ValueError, match="not a duration"):
            parse_duration(wrong)


def cut(data, places):
    edges = [0, *sorted(place % (len(data) + 1) for place in places), len(data)]
    return [data[start:end] for start, end in pairwise(edges)]


@given(st.lists(st.binary(min_size=1).map(lambda each: each.replace(b"\n", b"n"))), st.lists(st.integers(0)))
def test_frames_come_out_whole_however_the_stream_is_cut(frames, places):
    for encoding, wrap in ((JSON, lambda each: each + b"\n"), (PROTOBUF, lambda each: len(each).to_bytes(4) + each)):
        framer = Framer(encoding)
        assert [frame for piece in cut(b"".join(map(wrap, frames)), places) for frame in framer.feed(piece)] == frames
        assert not framer.mid_frame


@pytest.mark.parametrize(("encoding", "start"), [(JSON, b"x" * 101), (PROTOBUF, (101).to_bytes(4))])
def test_a_frame_past_the_limit_is_refused_before_its_end(encoding, start):
    with pytest.raises(WireError, match="limit of 100"):
        Framer(encoding, 100).feed(start)


async def inflated(pieces):
    async def chunks():
        for piece in pieces:
            yield piece

    return [piece async for piece in gunzip(chunks())]


async def test_gzip_of_several_members_is_inflated_in_bounded_pieces():
    members = [b"a" * 2**22, b"", b"tail"]
    data = b"".join(map(gzip.compress, members))
    for places in ([], [1, 100, len(data) - 30], range(len(data))):
        pieces = await inflated(cut(data, places))
        assert b"".join(pieces) == b"".join(members)
        assert max(map(len, pieces)) <= 2**18
    with pytest.raises(WireError, match="ends early"):
        await inflated([data[:-1]])


@given(st.binary(max_size=60) | st.text('{}[]":,0 tymeadobjc', max_size=40).map(str.encode), st.sampled_from(Encoding))
def test_a_servers_nonsense_is_a_wire_error(data, encoding):
    shape = Shape(PROTOBUF_TYPES[SERVICES], encoding, "ServiceList")
    for read in (decode_list, object_stamp):
        with pytest.raises(WireError):
            read(b"k8s\0" + data if encoding is PROTOBUF else data, encoding)
    with pytest.raises(WireError):
        parse_object(shape, data)
    with contextlib.suppress(WireError):
        assert decode_event(data, encoding, shape.type)[0] in ("ADDED", "MODIFIED", "DELETED", "BOOKMARK")


def test_a_nested_protobuf_field_that_the_schema_lacks_is_noticed():
    shape = Shape(PROTOBUF_TYPES[SERVICES], PROTOBUF, "ServiceList")
    metadata = b"\x0a\x06\x0a\x01a\x32\x017"
    assert parse_object(shape, metadata + b"\x12\x04\x0a\x02\x18\x50").version == 7
    with pytest.raises(UnknownFieldError):
        parse_object(shape, metadata + b"\x12\x04\x0a\x02\x78\x50")


def test_the_http2_window_follows_the_links_rate():
    window, at = ReceiveWindow(0), 0.0

    def carry(bytes_per_second, round_trip):
        nonlocal at
        for _ in range(200):
            at += round_trip
            window.record(min(window.size, int(bytes_per_second * round_trip)), at)
        return window.size

    assert carry(100e6, 0.3) == 4 * 2**20
    assert carry(256_000 / 8, 0.3) == 64 * 2**10


ANCHORS = "a: &a {p: a, q: a}\nb: &b {q: b, r: b}\nc: &c {<<: [*b, *a], s: c}\nlist: &list [*a, *b]\n"


@pytest.mark.parametrize(
    "mapping",
    [
        "{<<: *a, q: own}",
        "{<<: [*a, *b]}",
        "{<<: [*b, *a]}",
        "{q: own, <<: [*a, *b], r: own}",
        "{<<: [*c, {t: inline}]}",
        "{<<: *list}",
        "{<<: []}",
        '{"<<": *a}',
    ],
)
def test_merges_are_read_as_pyyaml_reads_them(tmp_path, mapping):
    (path := tmp_path / "merges.yaml").write_text(f"{ANCHORS}x: {mapping}")
    assert read_documents(path) == [yaml.safe_load(path.read_text())]


def test_two_merges_in_one_mapping_both_count_and_the_later_wins(tmp_path):
    (path := tmp_path / "merges.yaml").write_text(f"{ANCHORS}x: {{<<: *a, <<: *b}}")
    assert read_documents(path)[0]["x"] == {"p": "a", "q": "b", "r": "b"}


@pytest.mark.parametrize("merged", ["a", "", "[*a, b]", "[[*a]]", "*x"])
def test_a_merge_of_something_else_than_mappings_is_refused(tmp_path, merged):
    (path := tmp_path / "merges.yaml").write_text(f"{ANCHORS}x: &x {{<<: {merged}}}")
    with pytest.raises(ConfigError, match="line 5: << takes a mapping or a list of mappings"):
        read_documents(path)


@pytest.mark.parametrize("merges", ["{<<: *a}," * 501, f"{{<<: [{'*a,' * 501}]}}"], ids=["many", "a list"])
def test_merges_cannot_multiply_a_document(tmp_path, merges):
    keys = ",".join(f"k{number}: " for number in range(500))
    (path := tmp_path / "merges.yaml").write_text(f"a: &a {{{keys}}}\nb: [{merges}]")
    with pytest.raises(ConfigError, match="line 2: merges with << copy more than the limit"):
        read_documents(path)


def test_a_long_header_is_not_huffman_coded():
    headers = [(b":path", b"/" + b"a" * 60_000), (b"accept", b"application/json")]
    encoded = HeaderEncoder().encode(headers)
    assert headers[0][1] in encoded
    assert headers[1][1] not in encoded
    assert hpack.Decoder(100_000).decode(encoded, raw=True) == headers
