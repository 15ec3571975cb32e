"""The parts of `yurthub install` that need no machine of their own."""

import platform
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from kubewire.errors import ConfigError
from yurthub.cli.install import configuration, environment, files, plan, record, units
from yurthub.cli.install.bundle import Bundle, write_manifest
from yurthub.cli.install.files import File
from yurthub.cli.install.kubelet import flag_value
from yurthub.cli.install.record import Record

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("arguments", "value"),
    [
        (["kubelet", "--kubeconfig=/a", "--kubeconfig", "/b"], "/b"),
        (["kubelet", "--bootstrap-kubeconfig=/a"], ""),
        (["kubelet", "--kubeconfig=/a", "--kubeconfig="], ""),
        (["kubelet", "--kubeconfig"], ""),
    ],
)
def test_the_last_of_kubelets_flags_counts(arguments, value):
    assert flag_value(arguments, "--kubeconfig") == value


def test_the_start_command_is_the_last_one_with_its_continued_lines():
    unit = "[Service]\nExecStart=/first\n"
    drop_in = (
        '[Service]\r\nExecStart=\r\n# old \\\r\nExecStart = /k $A \\\r\n  # why\r\n  "--b=c d" \\\r\n\r\nUser=x\r\n'
    )
    assert units.start_command([unit, drop_in, "[X-Other]\nExecStart=/no\n"]).split() == ["/k", "$A", '"--b=c', 'd"']
    assert units.start_command([unit, "[Service]\nEnvironment=A=b\n"]) == "/first"


@given(st.text(st.characters(codec="ascii", min_codepoint=32, max_codepoint=126), min_size=1))
def test_a_proxy_setting_is_read_back_as_it_was(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "environment"
    path.write_text(environment.render({"HTTPS_PROXY": value, "NO_PROXY": "a,b"}))
    assert environment.read(path) == {"HTTPS_PROXY": value, "NO_PROXY": "a,b"}


def test_a_changed_setting_leaves_the_operators_other_lines():
    text = "# ours\nnode-users:\n  - root\n  - 7\n# shop\nnodepool-name: shop\nlog-level: info # now\nnode-name: no"
    changed = configuration.edited(text, {"node-users": [], "log-level": "debug", "node-name": "no"})
    assert changed == "# ours\n# shop\nnodepool-name: shop\nnode-name: no\nnode-users: []\nlog-level: debug\n"


@pytest.mark.parametrize(
    "text",
    ["", "{}", '{"a": "1", "b": ["x"]}', "  a: 1\n  b:\n  - x\n", "a:\nb: |\n  x\nc: 2\n...\n", "a: &x 1\r\nc: *x\r\n"],
)
@pytest.mark.parametrize("changes", [{"a": "2"}, {"b": ["y: z", "#"]}, {"new": "true"}])
def test_a_setting_can_be_changed_in_any_style_of_file(text, changes):
    assert configuration.written_in(configuration.edited(text, changes)) == configuration.written_in(text) | changes


def test_the_daemons_flags_are_checked_and_kept_as_text():
    parser = configuration.SettingsParser()
    parser.add_settings("the file")
    arguments = ["--enable-coordinator", "--cache-max-idle=1h", "--node-users=", "--kubeconfig", "k"]
    arguments += ["--server-addr=a:1, b:2", "--server-addr=c:3"]
    assert parser.given(parser.parse(arguments)) == {
        "enable-coordinator": "true",
        "cache-max-idle": "1h",
        "node-users": [],
        "kubeconfig": str(Path.cwd() / "k"),
        "server-addr": ["a:1", "b:2", "c:3"],
    }
    with pytest.raises(ConfigError, match="--proxy-port: 'x' is not"):
        parser.parse(["--proxy-port=x"])


def test_the_socket_unit_has_the_configured_ports_and_is_shipped_with_the_defaults():
    shipped = (ROOT / "systemd" / "yurthub.socket").read_text()
    assert plan.socket_unit(shipped, configuration.settings_in("kubeconfig: k")) == shipped
    changed = {"kubeconfig": "k", "bind-address": "::", "bind-proxy-address": "0.0.0.0", "proxy-secure-port": 7}
    settings = configuration.settings_in(yaml.safe_dump(changed))
    lines = [line for line in plan.socket_unit(shipped, settings).splitlines() if line.startswith("Listen")]
    assert [line.partition("=")[2] for line in lines] == ["[::]:10267", "0.0.0.0:10261", "127.0.0.1:7", "[fd00::2:1]:7"]
    assert settings.kubeconfig == Path("/etc/yurthub/k")


def test_a_file_that_was_saved_comes_back_with_its_mode_or_as_a_link(tmp_path):
    (tmp_path / "file").write_bytes(b"\xff")
    (tmp_path / "file").chmod(0o640)
    (tmp_path / "link").symlink_to("nowhere")
    saved = {tmp_path / name: files.read(tmp_path / name) for name in ("file", "link", "absent")}
    for path in saved:
        files.put(path, File(link="elsewhere"))
    assert files.differing(saved) == saved
    for path, file in saved.items():
        files.put(path, file)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["file", "link"]
    assert ((tmp_path / "file").read_bytes(), (tmp_path / "file").stat().st_mode & 0o777) == (b"\xff", 0o640)
    assert (tmp_path / "link").readlink() == Path("nowhere")


def test_a_bundle_for_another_machine_or_with_a_missing_file_is_named(tmp_path):
    (tmp_path / "program").write_text("x")
    write_manifest(tmp_path, "1.0", "pdp11")
    with pytest.raises(ConfigError, match="is built for pdp11"):
        Bundle.read(tmp_path)
    write_manifest(tmp_path, "1.0", platform.machine())
    bundle = Bundle.read(tmp_path)
    assert bundle.damage(tmp_path) == ""
    (tmp_path / "program").unlink()
    assert bundle.damage(tmp_path) == f"{tmp_path / 'program'}: No such file or directory"


def test_an_install_record_of_format_1_opens_and_a_later_one_is_refused(tmp_path):
    installed = record.load(ROOT / "tests" / "formats" / "install-1.json", Record)
    assert (installed.release, installed.previous) == ("0.2.0-5d1f0c2a", "0.1.0-9be07a41")
    assert installed.original.files == {
        Path("/etc/yurthub/config.yaml"): File(b"kubeconfig: k\n", 0o640, (0, 4)),
        Path("/usr/local/bin/yurthub"): File(link="/srv/yurthub"),
        Path("/opt/yurthub/current"): None,
    }
    assert installed.original.absent_interfaces == ["hub-dummy0"]
    (tmp_path / "later.json").write_text('{"format": 2}')
    with pytest.raises(ConfigError, match="from a later release"):
        record.load(tmp_path / "later.json", Record)
