"""OpenYurt's flags do what the manual's table says."""

import re
from pathlib import Path

import pytest

from kubewire.errors import ConfigError
from yurthub.cli.main import daemon_parser
from yurthub.config import load_settings
from yurthub.config.openyurt_flags import REFUSED, UNNEEDED

ROOT = Path(__file__).parents[3]
MANUAL = (ROOT / "docs" / "migrating.md").read_text()


def listed(treatment):
    rows = re.findall(rf"^\| (`--.*?) \| [\w.]+ \| {treatment} \|", MANUAL, re.MULTILINE)
    return [name for row in rows for name in re.findall(r"`--([a-z-]+)`", row)]


def settings_of(*arguments):
    return load_settings(daemon_parser(), list(arguments))


def test_the_table_and_the_code_agree(capsys):
    with pytest.raises(SystemExit):
        settings_of("--help")
    in_help = set(re.findall(r"^  (?:-h, )?--([a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    assert len(listed("honoured")) == 39
    assert set(listed("honoured")) - in_help == set()
    assert (sorted(listed("unneeded")), listed("refused")) == (sorted(UNNEEDED), list(REFUSED))
    assert in_help.isdisjoint([*UNNEEDED, *REFUSED])
    for why in [each.why for each in UNNEEDED.values()]:
        assert set(re.findall(r"--([a-z-]+)", why)) <= in_help


def test_the_manuals_metrics_exist():
    named = set(re.findall(r"`(yurthub_[a-z_]+?)(?:_total)?`", MANUAL))
    assert len(named) > 8
    assert named <= set(re.findall(r'"(yurthub_[a-z_]+)"', "".join(map(Path.read_text, ROOT.glob("yurthub/**/*.py")))))


@pytest.mark.parametrize("name", UNNEEDED)
def test_an_unneeded_flag_changes_nothing_and_is_noted(name):
    flag = UNNEEDED[name]
    given = settings_of(f"--{name}={str(not flag.silent_at).lower() if flag.switch else 5}")
    assert vars(given) == vars(settings_of()) | {"unneeded_flags": (name,), "arguments": given.arguments}
    if flag.switch:
        assert settings_of(f"--{name}={flag.silent_at}") == settings_of()


def test_klogs_spellings_and_empty_values_are_taken():
    given = settings_of("--log_dir", "/var/log", "--logtostderr", "--skip_headers", "--nodepool-name=", "--vmodule=")
    assert (given.unneeded_flags, given.nodepool_name) == (("log-dir", "skip-headers", "vmodule"), None)


@pytest.mark.parametrize(
    ("line", "level"),
    [("--v=2", "info"), ("--v 4", "debug"), ("-v=5", "debug"), ("-v9", "debug"), ("--log-level=error -v 9", "error")],
)
def test_verbosity_sets_the_level(line, level):
    assert settings_of(*line.split()).log_level == level


def test_pods_can_be_kept_from_the_hub():
    given = settings_of("--access-server-through-hub=false", "--disabled-resource-filters=servicetopology")
    assert {"servicetopology", "masterservice", "serviceenvupdater"} < set(given.disabled_resource_filters)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--working-mode=local", "put a load balancer"),
        ("--host-control-plane-address=cloud:6443", "put a load balancer"),
        ("--lb-mode=random", "not one of sticky, rr, priority"),
        ("--profiling=maybe", "neither true nor false"),
        ("--v=loud", "not a whole number"),
        ("--hub-cert-organizations=openyurt:tenant:../a", "does not end in a namespace's name"),
        ("--hub-cert-organizations=openyurt:tenant:", "does not end in a namespace's name"),
    ],
)
def test_a_refusal_names_the_flag_and_the_cause(flag, cause):
    with pytest.raises(ConfigError, match=f"^{flag.partition('=')[0]}.*{cause}"):
        settings_of(flag)


def test_a_configuration_file_is_told_why_a_flag_is_no_setting(tmp_path):
    (tmp_path / "config.yaml").write_text("gc-frequency: 120\n")
    with pytest.raises(ConfigError, match="gc-frequency is not a setting: the cache follows"):
        settings_of("--config", str(tmp_path / "config.yaml"))
