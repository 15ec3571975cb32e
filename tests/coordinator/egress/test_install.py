"""The installer's parts that need no machine. tests/kubeadm/test_reach.py runs all of it."""

import pytest

from coordinator.egress.install import credential, layout
from coordinator.egress.install.kubeadm import SELECTOR_FLAG, as_yaml, edit_configuration, edit_manifest, flags_of
from kubewire.errors import ConfigError
from kubewire.pki.authority import Authority
from kubewire.pki.pem import key_pem

TYPES = "kubelet-preferred-address-types"


def manifest(*flags, mounts=({"name": "certs", "mountPath": "/etc/ssl"},), **spec):
    container = {"name": "kube-apiserver", "command": ["kube-apiserver", *flags], "volumeMounts": list(mounts)}
    return {"spec": {"containers": [container], "volumes": [{"name": "certs"}], **spec}}


@pytest.mark.parametrize("types", ["InternalIP,ExternalIP,Hostname", "Hostname,InternalIP", None])
def test_the_manifest_is_changed_once_and_changed_back(types):
    before = manifest("--secure-port=6443", *([f"--{TYPES}={types}"] if types else []))
    after = edit_manifest(before, on=True)
    assert flags_of(after)[SELECTOR_FLAG] == str(layout.SELECTOR)
    assert flags_of(after).get(TYPES) == (types and f"Hostname,{types}")
    after["spec"]["volumes"].reverse()  # kubeadm sorts them
    assert edit_manifest(after, on=True) == after
    assert edit_manifest(after, on=False) == edit_manifest(before, on=False) == before


@pytest.mark.parametrize(
    ("version", "apiserver"),
    [
        ("v1beta4", {}),
        ("v1beta4", {"extraArgs": [{"name": "a", "value": "1"}, {"name": "a", "value": "2"}], "certSANs": ["x"]}),
        ("v1beta4", {"extraArgs": [{"name": TYPES, "value": "ExternalIP"}], "extraVolumes": [{"name": "audit"}]}),
        ("v1beta3", {"extraArgs": {"a": "1"}}),
    ],
)
def test_kubeadms_configuration_is_changed_once_and_changed_back(version, apiserver):
    before = {"apiVersion": f"kubeadm.k8s.io/{version}", "apiServer": apiserver}
    after = edit_configuration(before, on=True)
    arguments = after["apiServer"]["extraArgs"]
    named = arguments if version == "v1beta3" else {each["name"]: each["value"] for each in arguments}
    assert (named[SELECTOR_FLAG], named[TYPES].split(",")[0]) == (str(layout.SELECTOR), "Hostname")
    assert edit_configuration(after, on=True) == after
    assert edit_configuration(after, on=False) == before


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (manifest(f"--{SELECTOR_FLAG}=/etc/konnectivity.yaml"), "already has an egress selector, /etc/konn"),
        (manifest(mounts=[{"name": "own", "mountPath": "/etc/hosts"}]), "already mounts a file as /etc/hosts"),
        (manifest(hostAliases=[{}]), "has hostAliases"),
        ({"spec": {"containers": []}}, "is not the manifest that kubeadm writes"),
    ],
)
def test_a_manifest_that_would_break_is_refused(given, said):
    with pytest.raises(ConfigError, match=said):
        edit_manifest(given, on=True)


def test_without_the_cas_key_it_takes_the_operators_certificate_or_says_what_to_sign(tmp_path, monkeypatch):
    authority, file, user = Authority.create("cluster"), tmp_path / "ca.crt", credential.user_of("cp")
    monkeypatch.setattr(layout, "CERTIFICATE", tmp_path / "client.crt")
    monkeypatch.setattr(layout, "KEY", tmp_path / "client.key")
    file.write_bytes(authority.pem)
    (tmp_path / "ca.key").write_bytes(key_pem(authority.key))
    pair = credential.issue(user, file)
    assert pair.check().not_valid_after_utc == authority.certificate.not_valid_after_utc

    (tmp_path / "ca.key").unlink()
    with pytest.raises(ConfigError, match="O=yurthub:egress, CN=yurthub:egress:cp"):
        credential.issue(user, file)
    layout.CERTIFICATE.write_bytes(pair.certificate.content)
    layout.KEY.write_bytes(pair.key.content)
    assert credential.issue(user, file) == pair
    with pytest.raises(ConfigError, match="CN=yurthub:egress:other"):
        credential.issue(credential.user_of("other"), file)


def test_a_string_that_kubernetes_would_read_as_something_else_is_quoted():
    texts = ["y", "N", "1e9", "08", "0o17", "-.5", "on"]
    assert as_yaml([*texts, "--v=2", 8, 0.5, True]).split()[1::2] == [*map(repr, texts), "--v=2", "8", "0.5", "true"]
