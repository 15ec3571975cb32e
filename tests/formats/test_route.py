"""The way to the apiserver that a hub keeps from its bootstrap file."""

import shutil
from pathlib import Path

import pytest

from kubewire.client.proxies import Proxy
from yurthub.cli.main import daemon_parser
from yurthub.config import load_settings
from yurthub.credentials.node import NodeCredential


@pytest.fixture
def root(tmp_path):
    return shutil.copytree(Path(__file__).parent / "hub-1", tmp_path / "hub")


def route_of(root, *more):
    flags = ["--root-dir", str(root), "--node-name", "pool1-a", "--server-addr", "cloud", *more]
    credential = NodeCredential(load_settings(daemon_parser(), flags), has_run=True).load()
    return credential.server_name, credential.proxy


def test_format_1_stands_in_for_a_bootstrap_file_that_is_gone(root):
    proxy = Proxy("http", "192.168.1.1", 3128, "edge", "sample")
    assert route_of(root, f"--bootstrap-file={root}/gone") == ("cloud.example.com", proxy)


def test_it_does_not_count_without_the_flag(root):
    assert route_of(root) == ("", None)


@pytest.mark.parametrize("content", [b"", b'{"form', b'{"format": 2, "serverName": "x", "proxy": null}', b"\xff"])
def test_one_that_cannot_be_read_does_not_stop_the_hub(root, content):
    (root / "pki" / "route.json").write_bytes(content)
    assert route_of(root, f"--bootstrap-file={root}/gone") == ("", None)
