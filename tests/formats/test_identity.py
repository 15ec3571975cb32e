"""What a hub remembers of its Node, and how that fills in its settings."""

import shutil
import socket
from pathlib import Path

import pytest

from yurthub.cli.main import daemon_parser
from yurthub.config import load_settings
from yurthub.identity.defaults import completed


@pytest.fixture
def settings(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("identity-1.json"), tmp_path / "identity.json")

    def load(flags="", host="a.shop.example"):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        given = f"--root-dir {tmp_path} --bootstrap-file {tmp_path}/gone {flags}".split()
        found = completed(load_settings(daemon_parser(), given))
        return found.node_name, found.nodepool_name, found.enable_coordinator, found.pods_address

    return load


def test_format_1_stands_in_for_the_cluster(settings):
    assert settings() == ("pool1-a", "pool1", True, "fd00::2:1")


def test_flags_win(settings):
    flags = "--nodepool-name other --enable-coordinator=false --dummy-if-ip 169.254.9.9"
    assert settings(flags) == ("pool1-a", "other", False, "169.254.9.9")


def test_a_cloned_disk_or_another_name_brings_nothing_along(settings):
    assert settings(host="b") == ("b", None, False, "169.254.2.1")
    assert settings("--node-name c") == ("c", None, False, "169.254.2.1")


@pytest.mark.parametrize("content", [b"", b'{"form', b'{"format": 2, "node": "a", "pool": "p"}', b"\xff"])
def test_one_that_cannot_be_read_does_not_stop_the_hub(settings, tmp_path, content):
    (tmp_path / "identity.json").write_bytes(content)
    assert settings(host="a") == ("a", None, False, "169.254.2.1")
