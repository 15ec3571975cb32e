"""The hub's certificates on a disk that fails, and in kubeadm's places."""

import time
from datetime import timedelta

import pytest
from cryptography import x509

from kubewire.errors import ConfigError
from kubewire.pki.authority import Authority
from tests.yurthub.cli.test_start_up import settings_of
from yurthub.credentials import node
from yurthub.credentials.files import CertificateFile
from yurthub.credentials.kubelet import ensure_kubelet_credential

CLUSTER = Authority.create("cluster")


def issue(days=100):
    return CLUSTER.issue(x509.Name.from_rfc4514_string("CN=system:node:a"), [], timedelta(days=days), serves=False)


def test_a_certificate_that_cannot_be_saved_is_used_and_saved_later(tmp_path):
    (tmp_path / "pki").write_text("in the way")
    slot = CertificateFile(tmp_path / "pki" / "node.pem")
    held = slot.put(*issue(), time.time(), "purpose")
    assert (slot.held, "node.pem cannot be saved" in slot.file.problem) == (held, True)
    (tmp_path / "pki").unlink()
    slot.file.retry()
    assert (CertificateFile(slot.file.path).held, slot.file.problem) == (held, "")
    assert 39.9 < (held.due - time.time()) / 86400 < 50.1


def test_a_certificate_for_another_key_does_not_replace_a_good_one(tmp_path):
    slot = CertificateFile(tmp_path / "node.pem")
    held = slot.put(*issue(), time.time(), "purpose")
    with pytest.raises(ConfigError, match="is not the key"):
        slot.put(issue()[0], issue()[1], time.time(), "purpose")
    assert slot.held == CertificateFile(slot.file.path).held == held


def test_kubelets_credential_holds_from_1970_and_is_made_again_only_if_damaged(tmp_path):
    first = ensure_kubelet_credential(tmp_path)
    assert (first.client.not_valid_before_utc.year, first.client.not_valid_after_utc.year) == (1969, 9999)
    assert ensure_kubelet_credential(tmp_path) == first
    (first.folder / "tls.key").write_text("")
    assert ensure_kubelet_credential(tmp_path).client != first.client
    assert [each.name for each in first.folder.parent.iterdir()] == ["kubelet"]


def test_kubelets_own_certificate_is_found_where_kubeadm_keeps_it_even_expired(tmp_path, monkeypatch):
    for name, content in (("_KUBELET_CA", CLUSTER.pem), ("KUBELET_PEM", b"".join(issue(days=-0.5)))):
        (tmp_path / name).write_bytes(content)
        monkeypatch.setattr(node, name, tmp_path / name)
    flags = ("--bootstrap-mode=kubeletcertificate", "--server-addr=cloud", "--node-name=a", "--root-dir", tmp_path)
    found = node.NodeCredential(settings_of(*flags), has_run=False).load()
    assert (found.authority.content, found.key_pair.key.origin) == (CLUSTER.pem, str(tmp_path / "KUBELET_PEM"))
