"""What `install` makes of containerd's files, and that `uninstall` gives them back."""

import tomllib
from pathlib import Path

import pytest

from kubewire.errors import ConfigError
from yurthub.cli.install import containerd_files
from yurthub.images.hosts import Tls, hosts_of

HUB, OWN = "https://127.0.0.1:10280/v2", "https://own.invalid"
CRI = 'plugins."io.containerd.grpc.v1.cri"'
AS_DEFAULT = f"""version = 2
[plugins]
  [{CRI}]
    [{CRI}.registry]
      config_path = ""
      [{CRI}.registry.auths]
      [{CRI}.registry.configs]
      [{CRI}.registry.mirrors]
    [{CRI}.x509_key_pair_streaming]
      tls_cert_file = ""
"""
OLD_STYLE = f"""version = 2
[{CRI}.registry.mirrors."docker.io"]
  endpoint = [
    "https://near.invalid/cache", # in the site
    "far.invalid:5000",
  ]
[{CRI}.registry.mirrors."*"]
  endpoint = ["http://any.invalid"]
[{CRI}.registry.configs."near.invalid".tls]
  ca_file = "/etc/near.crt"
[{CRI}.registry.configs."own.invalid".tls]
  insecure_skip_verify = true
[{CRI}.registry.configs."own.invalid".auth]
  username = "shop"
"""


def write(files):
    for path, file in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file.content) if file else path.unlink(missing_ok=True)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def install(folder, files, version=(1, 7)):
    """Checks that a second install changes nothing and that all can be undone. Returns a function for the hosts."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.replace("HERE", str(folder)).encode())
    before, plan = contents(folder), containerd_files.plan(folder / "config.toml", 10280, "a CA", version)
    write(plan.files)
    after = contents(folder)
    write(containerd_files.plan(folder / "config.toml", 10280, "a CA", version).files)
    assert contents(folder) == after
    write(containerd_files.undone(folder / "config.toml", plan.config_path))
    assert contents(folder) == before
    write(plan.files)
    return lambda registry: hosts_of(registry, OWN, plan.config_path)


def urls(hosts):
    return [each.url for each in hosts]


@pytest.mark.parametrize(
    ("text", "plugin"),
    [
        (None, "io.containerd.grpc.v1.cri"),
        ("", "io.containerd.grpc.v1.cri"),
        (AS_DEFAULT, "io.containerd.grpc.v1.cri"),
        (AS_DEFAULT.replace("\n", "\r\n").rstrip(), "io.containerd.grpc.v1.cri"),
        ("disabled_plugins = []", "cri"),
        (
            "version = 3\n[plugins.'io.containerd.cri.v1.images'.registry]\nconfig_path = ''\n",
            "io.containerd.cri.v1.images",
        ),
    ],
)
def test_a_missing_config_path_is_added_where_that_version_reads_it(tmp_path, text, plugin):
    hosts = install(tmp_path, {} if text is None else {"config.toml": text})
    found = tomllib.loads((tmp_path / "config.toml").read_text())["plugins"][plugin]["registry"]["config_path"]
    assert found.startswith(str(tmp_path / "certs.d"))
    assert urls(hosts("ghcr.io")) == [HUB, f"{OWN}/v2"]


def test_mirrors_and_tls_in_the_old_style_mean_the_same_afterwards(tmp_path):
    hosts = install(tmp_path, {"config.toml": OLD_STYLE})
    assert urls(hosts("docker.io")) == [HUB, "https://near.invalid/cache", "https://far.invalid:5000/v2", f"{OWN}/v2"]
    assert hosts("docker.io")[1].tls == Tls((Path("/etc/near.crt"),))
    assert urls(hosts("ghcr.io")) == urls(hosts("own.invalid")) == [HUB, "http://any.invalid/v2", f"{OWN}/v2"]
    assert not hosts("own.invalid")[-1].tls.verify
    registry = tomllib.loads((tmp_path / "config.toml").read_text())["plugins"]["io.containerd.grpc.v1.cri"]["registry"]
    assert registry == {
        "config_path": str(tmp_path / "certs.d"),
        "configs": {"own.invalid": {"auth": {"username": "shop"}}},
    }


def test_the_operators_hosts_and_certificates_stay_behind_the_hub(tmp_path):
    config = f'version = 2\n[{CRI}]\nregistry = {{ config_path = "HERE/a:HERE/b" }}\n'
    mirror = 'server = "https://far.invalid"\n\n[host."near.invalid"]\n  capabilities = ["pull"]'
    hosts = install(tmp_path, {"config.toml": config, "a/host_5000_/hosts.toml": mirror, "b/quay.io/ca.crt": ""})
    assert (tmp_path / "config.toml").read_text() == config.replace("HERE", str(tmp_path))
    assert urls(hosts("host:5000")) == [HUB, "https://near.invalid/v2", "https://far.invalid/v2"]
    assert [each.resolves for each in hosts("host:5000")] == [True, False, True]
    assert [each.tls for each in hosts("quay.io")] == [
        Tls((tmp_path / it,)) for it in ("a/yurthub.crt", "b/quay.io/ca.crt")
    ]


def test_an_imported_config_path_is_used(tmp_path):
    imported = f'[{CRI}.registry]\nconfig_path = "HERE/other"\n'
    install(tmp_path, {"config.toml": 'version = 2\nimports = ["conf.d/*.toml"]\n', "conf.d/a.toml": imported})
    assert (tmp_path / "other/_default/hosts.toml").exists()


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"config.toml": "version = "}, "config.toml: Invalid value"),
        ({"config.toml": f"version = 2\n[{CRI}]\nregistry = {{ headers = {{}} }}\n"}, "cannot be edited safely"),
        (
            {"config.toml": 'version = 2\nimports = ["a.toml"]\n', "a.toml": f"[{CRI}]\nsandbox_image = 'a'\n"},
            "imports",
        ),
        ({"config.toml": OLD_STYLE, "certs.d/quay.io/hosts.toml": "server = 'a'"}, "would replace them"),
        ({"certs.d/quay.io/hosts.toml": "capabilities = ['pul']"}, "hosts.toml: unknown capability"),
        ({"config.toml": f"[{CRI}]\nsandbox_image = 'a'\n"}, "lacks the line `version = 2`"),
    ],
)
def test_what_cannot_be_edited_safely_is_left_alone_with_the_reason(tmp_path, files, said):
    with pytest.raises(ConfigError, match=said):
        install(tmp_path, files)


TWO_FOLDERS = "version = 3\n[plugins.'io.containerd.cri.v1.images'.registry]\nconfig_path = 'HERE/a:HERE/b'\n"


@pytest.mark.parametrize(("files", "folder"), [({}, "a"), ({"b/quay.io/ca.crt": ""}, "b")])
def test_a_containerd_that_reads_only_one_folder_gets_the_one_that_is_used(tmp_path, files, folder):
    install(tmp_path, {"config.toml": TWO_FOLDERS} | files, (2, 1))
    plugin = tomllib.loads((tmp_path / "config.toml").read_text())["plugins"]["io.containerd.cri.v1.images"]
    assert plugin["registry"]["config_path"] == str(tmp_path / folder)
    assert (tmp_path / folder / "_default/hosts.toml").exists()


def test_that_containerd_is_left_alone_if_both_folders_are_used(tmp_path):
    with pytest.raises(ConfigError, match="reads only one config_path"):
        install(tmp_path, {"config.toml": TWO_FOLDERS, "a/ghcr.io/ca.crt": "", "b/quay.io/ca.crt": ""}, (2, 2))


def test_a_folder_that_is_added_after_the_mirrors_were_converted_gets_the_hub(tmp_path):
    hosts = install(tmp_path, {"config.toml": OLD_STYLE})
    (folder := tmp_path / "certs.d" / "new.invalid").mkdir()
    (folder / "hosts.toml").write_text('[host."http://near.invalid"]\n')
    write(containerd_files.plan(tmp_path / "config.toml", 10280, "a CA", (1, 7)).files)
    assert urls(hosts("new.invalid")) == [HUB, "http://near.invalid/v2", f"{OWN}/v2"]
