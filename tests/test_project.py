"""The files that ship beside the code stay true to it."""

import re
import sys
from pathlib import Path

import pytest

from lab.fleet import nfd_agent
from lab.machines import make_machine
from lab.processes import run
from nfd_agent.arguments import COMMANDS, build_parser
from nfd_agent.features import machine
from nfd_agent.template.functions import FUNCTIONS
from tests.support.needs import need_program
from yurthub.cli import daemon_parser

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "docs" / "reference.md"
NFD_REFERENCE = ROOT / "docs" / "nfd-reference.md"


async def verified_arguments(name, folder):
    """Those of a unit's command, once systemd has accepted the unit."""
    unit = (
        (ROOT / "systemd" / f"{name}.service").read_text().replace("/opt/yurthub/bin", str(Path(sys.executable).parent))
    )
    (folder / f"{name}.service").write_text(unit)
    verified = await run(need_program("systemd-analyze"), "verify", folder / f"{name}.service")
    assert (verified.code, [line for line in verified.err.splitlines() if name in line]) == (0, [])
    (command,) = re.findall(r"^ExecStart=(.*)$", unit, re.MULTILINE)
    return command.split()[1:]


async def test_systemd_accepts_the_unit_and_the_hub_its_command_line(tmp_path):
    assert daemon_parser().parse(await verified_arguments("yurthub", tmp_path)).config == Path(
        "/etc/yurthub/config.yaml"
    )


@pytest.mark.parametrize("command", ["aggregate", "discover", "sync-rules"])
async def test_systemd_accepts_nfd_agents_units_and_the_agent_their_command_lines(tmp_path, command):
    *arguments, more = await verified_arguments(f"nfd-agent-{command}", tmp_path)
    assert (build_parser().parse(arguments).command, more) == (command, "$OPTIONS")


def test_the_reference_names_every_flag_of_the_daemon():
    flags = set(re.findall(r"^  (--[a-z-]+)", daemon_parser().format_help(), re.MULTILINE))
    assert len(flags) > 30
    assert flags - set(re.findall(r"`(--[a-z-]+)", REFERENCE.read_text())) == set()


def test_the_reference_names_exactly_the_metrics_that_there_are():
    source = (ROOT / "yurthub" / "management.py").read_text() + (ROOT / "coordinator" / "server.py").read_text()
    name = r"((?:yurthub|pool_coordinator)_[a-z_]+?)(?:_total)?"
    assert set(re.findall(f'"{name}"', source)) == set(re.findall(f"`{name}`", REFERENCE.read_text()))


def test_nfd_agents_reference_names_every_flag_feature_function_and_metric(capsys):
    for command in COMMANDS:
        with pytest.raises(SystemExit):
            build_parser().parse([command, "--help"])
    flags = set(re.findall(r"--[a-z][a-z-]+(?= [A-Z[])", capsys.readouterr().out))
    metrics = set(re.findall(r'"(nfd_agent_[a-z_]+)"', (ROOT / "nfd_agent" / "management.py").read_text()))
    assert len(flags) > 30
    assert len(metrics) > 5
    named = {word.removesuffix("_total") for word in re.findall(r"`([\w.-]+)", NFD_REFERENCE.read_text())}
    assert {*flags, *metrics, *FUNCTIONS, *machine.FLAGS, *machine.ATTRIBUTES, *machine.INSTANCES} - named == set()


async def test_the_rule_in_nfd_agents_manual_gives_what_the_manual_shows(tmp_path):
    manual = (ROOT / "docs" / "nfd-agent.md").read_text()
    (tmp_path / "ha.yaml").write_text(manual.split("```yaml\n")[1].partition("```")[0])
    root = make_machine(tmp_path / "machine", modules=["dummy"])
    output = (await nfd_agent("discover", "--dry-run", "--rules", tmp_path / "ha.yaml", "--host-root", root)).checked()
    assert "--rules ha.yaml\n" + "".join(f"   {line}\n" for line in output.splitlines()) + "   ```" in manual
