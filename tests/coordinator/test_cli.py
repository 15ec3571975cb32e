import shutil

import pytest

from coordinator.cli import main
from kubewire.pki.pem import alternative_names
from poolapi.identity import PoolCredential


@pytest.fixture
def init(tmp_path):
    return lambda *flags, pool="shop": main(["certs", "init", "--out", str(tmp_path), "--pool", pool, *flags])


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("**/*.*") if path.is_file()}


def test_init_adds_what_is_missing_and_keeps_the_rest(init, tmp_path):
    long_name = ".".join(["n" * 60] * 4)
    assert init("--host", "192.0.2.1", "--node", "a", "b", "--node", long_name) == 0
    before = files(tmp_path)
    assert {
        f"{folder}/{name}" for folder in ("coordinator", "nodes/b") for name in ("ca.crt", "tls.crt", "tls.key")
    } < set(before)
    assert PoolCredential.load(tmp_path / "nodes" / long_name).identity.node == long_name
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("**/*.key")} == {0o600}

    assert init("--node", "a,c") == 0
    assert before.items() < files(tmp_path).items()
    assert init("--host", "hub.example.com") == 0
    names = {
        str(each.value) for each in alternative_names(PoolCredential.load(tmp_path / "coordinator").key_pair.check())
    }
    assert {"192.0.2.1", "hub.example.com"} < names
    assert {name for name, content in before.items() if files(tmp_path)[name] != content} == {
        "coordinator/tls.crt",
        "coordinator/tls.key",
    }


def test_init_renews_a_certificate_near_its_end(init, tmp_path):
    init("--node", "a", "--validity", "1h")
    before = files(tmp_path)
    init("--node", "a")
    after = files(tmp_path)
    assert (after["nodes/a/tls.crt"] != before["nodes/a/tls.crt"], after["nodes/a/ca.crt"]) == (
        True,
        before["nodes/a/ca.crt"],
    )


def test_init_never_replaces_a_pools_authority(init, tmp_path, capsys):
    init("--node", "a")
    assert init(pool="other") == 2
    shutil.rmtree(tmp_path / "ca")
    before = files(tmp_path)
    assert init("--node", "b") == 2
    assert files(tmp_path) == before
    first, second = capsys.readouterr().err.splitlines()
    assert "holds the certificates of pool shop" in first
    assert f"{tmp_path}/ca/ca.crt: No such file" in second


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required: COMMAND"),
        ("certs init --out {0} --pool shop --node ../escape", "--node: '../escape' is not a name"),
        ("certs init --out {0} --pool shop --host a_b", "--host: 'a_b' is neither"),
        ("certs init --out {0}/ca/ca.crt --pool shop", "Not a directory"),
        (
            "serve --pool other --pki-dir {0}/coordinator --data-dir {0}/d",
            "coordinator/tls.crt: is for the coordinator of pool shop",
        ),
        ("serve --pool shop --pki-dir {0}/nodes/a --data-dir {0}/d", "a/tls.crt: is for node a of pool shop"),
        ("serve --pool shop --pki-dir {0} --data-dir {0}/d", "ca.crt: No such file"),
        ("serve --pool shop --pki-dir {0} --data-dir d --prot 1", "unknown flag --prot (did you mean --port?)"),
        ("status --server http://a --pki-dir {0}", "--server: 'http://a' is not a URL"),
    ],
)
def test_a_mistake_is_named_in_one_line(init, tmp_path, capsys, line, cause):
    init("--node", "a")
    assert main(line.format(tmp_path).split()) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
