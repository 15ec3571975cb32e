"""What the hub reads on its own machine: files, its cache, and the container runtime's replies and logs."""

import base64
import contextlib
import json
import sqlite3
import tempfile
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import h2.config
import h2.connection
import yaml

from kubewire.api.negotiation import Encoding
from kubewire.api.request_info import parse_request
from kubewire.client.proxies import Proxy, proxy_from_environment
from kubewire.codec import forms, protobuf
from kubewire.errors import ConfigError, MachineError
from kubewire.runtime import documents
from tests.fuzz import samples
from tests.fuzz.target import Target, chunks, outcome, text_of
from tests.fuzz.wire import wire
from yurthub.cli.install import environment
from yurthub.cli.node import grpc, logfiles
from yurthub.cli.node.runtime import Runtime
from yurthub.diskcache import tables, tokens

_LIST = parse_request("GET", "/api/v1/services")
_ROW = {"cells": ["a"], "object": {"metadata": {"name": "a", "resourceVersion": "3"}}}
_TABLE = {"kind": "Table", "apiVersion": "meta.k8s.io/v1", "columnDefinitions": [{"name": "N"}], "rows": [_ROW]}
_CACHE = (Path(__file__).parent.parent / "formats" / "cache-1.sql").read_text()


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="yurthub-fuzz-")


def _file(data):
    (path := Path(_folder().name, "input")).write_bytes(data)
    return path


def _same_document(ours, theirs):
    if isinstance(ours, dict):
        return "<<" in theirs or (
            ours.keys() == theirs.keys() and all(_same_document(ours[k], theirs[k]) for k in ours)
        )
    if isinstance(ours, list):
        return len(ours) == len(theirs) and all(map(_same_document, ours, theirs))
    return ours is None or ours == theirs


def document(data):
    ours = outcome(documents.read_documents, _file(data), refusal=ConfigError)
    if ours and len(ours) == 1 and data.isascii() and not set(data) & set(b"\t*!"):
        theirs = [each for each in yaml.load_all(data.decode(), yaml.BaseLoader) if each or each in ours]
        assert len(theirs) != 1 or _same_document(ours[0], theirs[0])


def environment_file(data):
    if found := outcome(environment.read, _file(data), refusal=ConfigError):
        simple = {name: value for name, value in found.items() if name.isidentifier() and value.isprintable()}
        assert environment.read(_file(environment.render(simple).encode())) == simple


def proxy(data):
    text = text_of(data)
    if found := outcome(Proxy.parse, text):
        assert Proxy.parse(str(found)) == Proxy(found.scheme, found.host, found.port)
    chosen = proxy_from_environment("a.example", 443, {"HTTPS_PROXY": "p.example", "NO_PROXY": text})
    assert chosen or "example" in text.lower() or "*" in text


def claims(data):
    found = tokens.claims_of(f"a.{base64.urlsafe_b64encode(data).decode().rstrip('=')}.c")
    assert found == tokens.Claims() or data.strip().startswith(b"{")
    assert "." in text_of(data) or tokens.claims_of(text_of(data)) == tokens.Claims()


def cached_reply(encoding, data):
    """What has been taken apart must come back as the same objects."""
    for split in (forms.split_list, forms.split_object):
        if not (found := wire(split, data, encoding, _LIST)):
            continue
        assert forms.Form.parse(str(found.form)) == found.form
        if entries := wire(lambda found=found: [forms.describe(found.form, each).entry for each in found.items]):
            body = b"".join(
                forms.join_items(found.form, found.layout, {"resourceVersion": "9"}, [each.raw for each in entries])
            )
            if again := wire(forms.split_list, body, encoding, _LIST):
                assert list(again.items) == list(found.items) or again.form != found.form
            else:
                assert (
                    not found.layout.kind
                    or found.layout.kind == "Status"
                    or found.form.view
                    or not found.layout.list_kind
                )


@cache
def _cache_image():
    with contextlib.closing(sqlite3.connect(":memory:")) as sql:
        sql.executescript(_CACHE)
        return sql.serialize()


def _stored(sql):
    """The bodies of each collection that passes for sound."""
    found = {}
    for each in tables.read_index(sql).collections:
        with contextlib.suppress(tables.DamagedError):
            found[each.key] = (each.version, tables.read_bodies(sql, None, each.key, list(each.held)))
    return found


def cache_file(data):
    """The input says which column is damaged, and how. What still passes for sound must be what was written."""
    try:
        table, column, row, value = json.loads(data)
        with contextlib.closing(sqlite3.connect(":memory:")) as sql:
            sql.deserialize(_cache_image())
            written, table = _stored(sql), ("collections", "objects", "clock")[table % 3]
            names = [each[1] for each in sql.execute(f"PRAGMA table_info({table})")]
            sql.execute(f"UPDATE {table} SET {names[column % len(names)]} = ? WHERE rowid = ?", (value, row))
            damaged = sql.serialize()
    except (ValueError, TypeError, OverflowError, RecursionError, sqlite3.Error):
        return
    with contextlib.closing(sqlite3.connect(":memory:")) as sql, contextlib.suppress(sqlite3.DatabaseError):
        sql.deserialize(damaged)
        assert all(written.get(key) == each for key, each in _stored(sql).items())


def _grpc_reply():
    client, server = (h2.connection.H2Connection(h2.config.H2Configuration(each)) for each in (True, False))
    client.initiate_connection()
    client.send_headers(1, [(":method", "POST"), (":scheme", "http"), (":path", "/"), (":authority", "a")])
    server.initiate_connection()
    server.receive_data(client.data_to_send())
    server.send_headers(1, [(":status", "200")])
    server.send_data(1, b"\0\0\0\0\2hi")
    server.send_headers(1, [("grpc-status", "0")], end_stream=True)
    return server.data_to_send()


def grpc_reply(data):
    def call(pieces):
        nothing = dict.fromkeys(["settimeout", "connect", "sendall"], lambda _: None)
        channel = contextlib.nullcontext(SimpleNamespace(recv=lambda _: next(pieces, b""), **nothing))
        with mock.patch.object(grpc, "socket", SimpleNamespace(socket=lambda _: channel, AF_UNIX=0)):
            return outcome(grpc.call, Path("runtime"), "/m", b"", 1, refusal=MachineError)

    whole, cut = call(iter([data])), call(chunks(data))
    assert whole in (None, cut)  # read at once, damage after the reply's end is seen too
    # A reply that lost bytes would pass for a shorter list of pods.
    assert cut is None or len(cut).to_bytes(4) in data


def _runtime_seeds():
    sandbox = {"id": "s", "metadata": {"name": "p", "uid": "u", "namespace": "n"}}
    grace = {"io.kubernetes.pod.terminationGracePeriod": "30"}
    container = {"id": "c", "sandbox": "s", "metadata": {"name": "a"}, "state": 1, "annotations": grace}
    return [
        protobuf.serialize("CriContainers", {"items": [container]}),
        protobuf.serialize("CriSandboxes", {"items": [sandbox]}),
    ]


def runtime_reply(data):
    def answer(_, method, *__):
        return data if "Containers" in method or not len(data) % 2 else _runtime_seeds()[1]

    with mock.patch.object(grpc, "call", answer):
        pods = outcome(Runtime(Path("runtime")).pods, refusal=MachineError) or {}
    for key, pod in pods.items():
        assert key == (pod.namespace, pod.name)
        assert all(each.grace_seconds >= 0 and not (each.running and each.ended) for each in pod.containers.values())


def container_log(data):
    # As the content of a file, it is all passed on or taken apart, and nothing is made up.
    shown = b"".join(filter(None, logfiles.lines(logfiles.records(_file(data), follow=False), timestamps=True)))
    assert len(shown) <= len(data)
    # As a container's output, it comes back whole however the runtime has cut its lines.
    lines, records = [each.replace(b"\0", b"") for each in data.split(b"\n")], []
    for line in lines:
        records += [*(b"t stdout P %b\n" % each for each in chunks(line)), b"t stdout F \n"]
    assert list(logfiles.lines(records, timestamps=False)) == [each + b"\n" for each in lines]


def _replies(encoding):
    return [samples.listing(encoding), *samples.objects(encoding)[:2], *[_TABLE] * (encoding is Encoding.JSON)]


_DOCUMENTS = [
    'a: &x {b: [1, no, ~]}\nc:\n  <<: *x\n  d: |\n    e\n---\n- "\\u00e9\\x41"\n',
    '{\n\t"a": [1.10]\n}',
    "%YAML 1.1\n---\n? a\n: 'b'\n",
]
TARGETS = {
    "document": Target(
        document, lambda: _DOCUMENTS, "[ ] { } : - &x *x <<: \\U ! !!str %TAG FFFFFFFF ---", quick_runs=500
    ),
    "environment-file": Target(environment_file, lambda: ["A=b\n# c\nD='e f'\\\n\"g\"\n"], "= ' \" \\", quick_runs=300),
    "proxy": Target(
        proxy,
        lambda: ["http://u:p%40@h.example:3128", "socks5://[::1]", ".example:443,10.0.0.0/8"],
        "[ ] : @ / , *",
        500,
    ),
    "token-claims": Target(
        claims, lambda: [{"exp": 1, "kubernetes.io": {"pod": {"uid": "u"}}}, "a.e30.c"], quick_runs=300
    ),
    **{
        f"cached-{each.name.lower()}": Target(partial(cached_reply, each), partial(_replies, each), "Table Status", 500)
        for each in Encoding
    },
    "cache-file": Target(
        cache_file,
        lambda: [[table, column, 1, value] for table in range(3) for column in range(8) for value in (7, "a")],
        quick_runs=200,
    ),
    "grpc-reply": Target(grpc_reply, lambda: [_grpc_reply()], quick_runs=300),
    "runtime-reply": Target(runtime_reply, _runtime_seeds, quick_runs=500),
    "container-log": Target(
        container_log, lambda: ["t stdout P a\nt stderr F b\nt stdout F c\n\0\0x\n"], quick_runs=300
    ),
}
