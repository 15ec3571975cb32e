"""The CAs that a hub no longer trusts."""

import shutil
from pathlib import Path

import pytest

from kubewire.pki.authority import Authority
from kubewire.pki.pem import Pem
from yurthub.cli.main import daemon_parser
from yurthub.config import load_settings
from yurthub.credentials.node import NodeCredential
from yurthub.credentials.retired import RetiredAuthorities

SAMPLES = Path(__file__).parent
OLD, NEW = (Pem(name, Authority.create(name).pem) for name in ("old", "new"))
BOTH = Pem("both", OLD.content + NEW.content)


def test_format_1():
    retired = RetiredAuthorities(SAMPLES / "retired-cas-1.json")
    assert retired.other_pins(["sha256:" + "7886" * 16, "sha256:other"]) == ["sha256:other"]


@pytest.mark.parametrize("content", [b"", b'{"form', b"\xff"])
def test_one_that_cannot_be_read_does_not_stop_the_hub(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    assert RetiredAuthorities(tmp_path / "file").without_them(OLD) == OLD


def test_a_bootstrap_files_ca_counts_no_longer_once_replaced_and_again_once_the_cluster_lists_it(tmp_path):
    root = shutil.copytree(SAMPLES / "hub-1", tmp_path / "hub")
    (root / "old.crt").write_bytes(OLD.content)
    (root / "kubelet.conf").write_text(
        "{current-context: c, contexts: [{name: c, context: {cluster: c, user: u}}],"
        " users: [{name: u, user: {token: t}}],"
        " clusters: [{name: c, cluster: {server: 'https://cloud', certificate-authority: old.crt}}]}"
    )

    def after_a_restart():
        flags = ["--root-dir", str(root), "--node-name", "pool1-a", "--bootstrap-file", str(root / "kubelet.conf")]
        node = NodeCredential(load_settings(daemon_parser(), flags), has_run=True)
        node.load()
        return node

    for earlier, present, trusted in ((OLD, BOTH, True), (BOTH, NEW, False), (NEW, BOTH, True)):
        after_a_restart().retired.note_change(earlier, present)
        assert bool(after_a_restart().given_authority()) == trusted
