"""What needs no node: log files, manifests, redaction, and sockets that are no runtime."""

import gzip
import itertools
import os
import pty
import socket
import sys
import threading
from pathlib import Path

import pytest

from kubewire.errors import MachineError
from lab.processes import run, spawn
from yurthub.cli.doctor.bundle import redacted
from yurthub.cli.node import logfiles
from yurthub.cli.node.manifests import Manifest
from yurthub.cli.node.runtime import Runtime

YURTHUB = Path(sys.executable).parent / "yurthub"


def record(text, tag="F", stream="stdout"):
    return f"2026-01-01T00:00:00Z {stream} {tag} {text}\n".encode()


def container_folder(root, pod="shop_till_1", name="web"):
    (folder := root / pod / name).mkdir(parents=True)
    return folder


def test_lines_are_joined_by_stream_and_a_torn_file_loses_nothing():
    records = [record("a", "P"), record("x", stream="stderr"), record("b c"), record(""), b"\0\0" + record("d")]
    records += [b"not a record\n", record("unfinished", "P"), None]
    expected = [b"x\n", b"ab c\n", b"\n", b"d\n", b"not a record\n", b"unfinished\n", None]
    assert list(logfiles.lines(records, timestamps=False)) == expected
    assert next(logfiles.lines(records[:1] + records[2:], timestamps=True)) == b"2026-01-01T00:00:00Z ab c\n"


def test_following_goes_through_a_rotation_and_a_restart_and_ends_with_the_pod(tmp_path):
    (file := container_folder(tmp_path) / "9.log").write_bytes(record(1) + record(2)[:9])
    found = logfiles.records(file, follow=True)
    assert list(itertools.islice(found, 2)) == [record(1), None]
    with file.open("ab") as log:
        log.write(record(2)[9:])
    file.rename(file.with_name("9.log.20260101-000000"))
    file.write_bytes(record(3))
    file.with_name("10.log").write_bytes(record(4))
    assert list(itertools.islice(found, 3)) == [record(2), record(3), record(4)]
    file.parent.rename(tmp_path / "gone")
    with pytest.raises(FileNotFoundError):
        next(found)


async def test_logs_reads_rotated_files_asks_when_in_doubt_and_spares_a_terminal(tmp_path):
    folder, command = container_folder(tmp_path), (YURTHUB, "logs", "--root-dir", tmp_path, "--pod-logs-dir", tmp_path)
    (folder / "0.log.20260101-000000.gz").write_bytes(gzip.compress(record("oldest")))
    (folder / "0.log.20260102-000000").write_bytes(record("older"))
    (folder / "0.log").write_bytes(record("\x1b[2Jnew\t."))
    container_folder(tmp_path, "other_till_2")
    assert (await run(*command, "-n", "shop", "till")).checked() == "oldest\nolder\n\x1b[2Jnew\t.\n"
    for words, said in (
        (["till"], "several pods have that name: other/till, shop/till"),
        (["../shop_till_1"], "this node has no pod"),
        (["shop/till", "-c", "db"], "no container 'db' that has run; it has web"),
    ):
        outcome = await run(*command, *words)
        assert (outcome.code, said in outcome.err) == (2, True)
    terminal, its_end = pty.openpty()
    try:
        assert await (await spawn(*command, "shop/till", "--tail=1", stdout=its_end)).wait() == 0
        assert os.read(terminal, 100) == b"\\x1b[2Jnew\t.\r\n"
    finally:
        os.close(terminal)
        os.close(its_end)


def test_all_that_a_manifest_in_json_needs():
    sources = [{"secret": {"name": "c", "optional": True}}, {"serviceAccountToken": {"audience": "vault"}}]
    volumes = [{"secret": {"secretName": "a"}}, {"configMap": {"name": "b"}}, {"projected": {"sources": sources}}]
    volumes += [{"name": "d", "ephemeral": {}}, {"emptyDir": {}}]
    container = {
        "env": [{"valueFrom": {"configMapKeyRef": {"name": "e"}}}, {}],
        "envFrom": [{"secretRef": {"name": "f"}}],
    }
    pod = Manifest.of({"metadata": {"name": "p"}, "spec": {"volumes": volumes, "initContainers": [container]}})
    assert [(each.resource[0], each.name, each.optional) for each in pod.references()] == [
        *(("c", name, False) for name in "be"),
        ("p", "p-d", False),
        *(("s", name, name == "c") for name in "acf"),
    ]
    assert pod.tokens() == {("vault", 3600)}


@pytest.mark.parametrize(
    "text",
    [
        "--token abcdef.hunter2hunter2xx",
        "Authorization: Bearer hunter2hunter2",
        "proxy http://me:hunter2@proxy:3128",
        "proxy http://me:x@hunter2@proxy:3128",
        "got eyJhbGciOi.hunter2.hunter2 from",
        'DB_PASSWORD="hunter2"',
        '{"token": "hunter2"}',
        "password: hunter2",
        "db --password hunter2",
        "container &Container{Name:web,Env:[]EnvVar{EnvVar{Name:DSN,Value:a\nhunter2,},},} start failed in pod till",
        "container &Container{Name:web,Args:[-p hunter2],Env:[]EnvV",
        "client-key-data: LS0tLS1CRUdJTiBhunter2==",
        "-----BEGIN EC PRIVATE KEY-----\nhunter2\n",
    ],
)
def test_redaction(text):
    assert "hunter2" not in redacted(text)


def test_redaction_leaves_what_support_needs():
    text = (
        '{"join-token-file": "/run/x", "join-token": null, "server": "https://10.0.0.1:6443", "id": "pod.example.com"}'
    )
    assert redacted(text) == text


@pytest.mark.parametrize("answer", [b"", b"HTTP/1.1 400 Bad Request\r\n\r\n"])
def test_a_socket_that_is_no_runtime_is_named(tmp_path, monkeypatch, answer):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    with pytest.raises(MachineError, match=r"the container runtime at own\.sock: No such file"):
        Runtime(Path("own.sock")).pods()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("own.sock")
        listener.listen()

        def serve():
            with listener.accept()[0] as connection:
                connection.recv(65536)
                connection.sendall(answer)

        (thread := threading.Thread(target=serve)).start()
        with pytest.raises(MachineError, match=r"the container runtime at own\.sock: "):
            Runtime(Path("own.sock")).pods()
        thread.join()
