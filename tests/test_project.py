"""The files that ship beside the code stay true to it."""

import re
import sys
from pathlib import Path

from lab.processes import run
from tests.support.needs import need_program
from yurthub.cli import daemon_parser

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "docs" / "reference.md"


async def test_systemd_accepts_the_unit_and_the_hub_its_command_line(tmp_path):
    unit = (
        (ROOT / "systemd" / "yurthub.service").read_text().replace("/opt/yurthub/bin", str(Path(sys.executable).parent))
    )
    (tmp_path / "yurthub.service").write_text(unit)
    verified = await run(need_program("systemd-analyze"), "verify", tmp_path / "yurthub.service")
    assert (verified.code, [line for line in verified.err.splitlines() if "yurthub" in line]) == (0, [])
    (command,) = re.findall(r"^ExecStart=(.*)$", unit, re.MULTILINE)
    assert daemon_parser().parse(command.split()[1:]).config == Path("/etc/yurthub/config.yaml")


def test_the_reference_names_every_flag_of_the_daemon():
    flags = set(re.findall(r"^  (--[a-z-]+)", daemon_parser().format_help(), re.MULTILINE))
    assert len(flags) > 30
    assert flags - set(re.findall(r"`(--[a-z-]+)", REFERENCE.read_text())) == set()


def test_the_reference_names_exactly_the_metrics_that_there_are():
    source = (ROOT / "yurthub" / "management.py").read_text() + (ROOT / "coordinator" / "server.py").read_text()
    name = r"((?:yurthub|pool_coordinator)_[a-z_]+?)(?:_total)?"
    assert set(re.findall(f'"{name}"', source)) == set(re.findall(f"`{name}`", REFERENCE.read_text()))
