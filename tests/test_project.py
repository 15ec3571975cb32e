"""The files that ship beside the code stay true to it."""

import contextlib
import io
import platform
import re
import sys
from pathlib import Path

import pytest

from kubewire.version import VERSION
from lab.fleet import nfd_agent
from lab.machines import make_machine
from lab.processes import run
from nfd_agent.cli.arguments import build_parser
from nfd_agent.features import machine
from nfd_agent.template.functions import FUNCTIONS, LEFT_OUT
from poolapi.pool_settings import ALLOWED
from release import bundle, reference
from tests.support.manual import blocks
from tests.support.needs import need_program
from yurthub.cli.doctor.command import CHECKS, OFFLINE_CHECKS
from yurthub.cli.main import daemon_parser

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


def test_the_page_of_commands_is_current():
    page = reference.page()
    assert (ROOT / "docs" / "commands.md").read_text() == page, "run `make reference`"
    flags = set(re.findall(r"^  (--[a-z-]+)", daemon_parser().format_help(), re.MULTILINE)) - {"--version"}
    assert len(flags) > 30
    assert flags - set(re.findall(r"`(--[a-z-]+)", page)) == set()


def flags_on_the_page_of_commands():
    """By command: the flags in its table, and those for which it links to another command's table."""
    page = (ROOT / "docs" / "commands.md").read_text()
    sections = re.findall(r"^##+ `(.*)`\n((?:(?!#).*\n)*)", page, re.MULTILINE)
    described = {
        command.replace(" ", "-"): set(re.findall(r"^\| `(?:-\w, )?(--[a-z-]+)", text, re.MULTILINE))
        for command, text in sections
    }
    takes = {}
    for command, text in sections:
        takes[command] = set(described[command.replace(" ", "-")])
        for anchor, names in re.findall(r"^- As for \[.*\]\(#(.*)\): (.*)", text, re.MULTILINE):
            takes[command] |= set(re.findall(r"--[a-z-]+", names)) & described[anchor]
    return takes


def test_the_page_of_commands_leads_to_each_flag_of_each_command():
    parsers = reference.parsers()

    def in_help(command):
        top = max((name for name in parsers if f"{command} ".startswith(f"{name} ")), key=len)
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed), pytest.raises(SystemExit):
            parsers[top].parse([*command.removeprefix(top).split(), "--help"])
        return set(re.findall(r"^  (?:-\w(?: \S+)?, )?(--[a-z-]+)", printed.getvalue(), re.MULTILINE))

    takes = flags_on_the_page_of_commands()
    assert len(takes) > 25
    assert takes == {command: in_help(command) - {"--help", "--version"} for command in takes}


def test_the_manuals_commands_have_only_flags_that_those_commands_take():
    takes = flags_on_the_page_of_commands()
    for command in ("yurthub install", "yurthub doctor"):
        takes[command] |= takes["yurthub"]
    longest_first = "|".join(sorted(takes, key=len, reverse=True))
    used = [
        (page.name, command, flag)
        for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))
        for command, rest in re.findall(
            rf"(?:^|`|[$#] |bin/)({longest_first}) ([^`\n#|]*)", page.read_text().replace("\\\n", " "), re.MULTILINE
        )
        for flag in re.findall(r"--[a-z-]+", rest)
    ]
    assert len(used) > 30
    assert [(page, command, flag) for page, command, flag in used if flag not in takes[command]] == []


@pytest.mark.parametrize(("page", "checks"), [("troubleshoot.md", CHECKS), ("outages.md", OFFLINE_CHECKS)])
def test_the_manual_has_each_of_doctors_checks(page, checks):
    table = (ROOT / "docs" / page).read_text().partition("| Check |")[2].partition("\n\n")[0]
    assert re.findall(r"^\| `([a-z-]+)`", table, re.MULTILINE) == list(checks)


@pytest.mark.parametrize(
    ("built_for", "getconf", "said"),
    [
        ("pdp11", "echo glibc 2.36", "is built for pdp11"),
        (platform.machine(), "echo glibc 2.17", "finds glibc 2.17"),
        (platform.machine(), "exit 1", "finds none"),
        (platform.machine(), "echo glibc 2.28.9000", "-m yurthub --version"),
    ],
)
async def test_the_bundles_commands_name_a_machine_that_they_cannot_run_on(tmp_path, built_for, getconf, said):
    bundle.add_commands_and_units(tmp_path, bundle.launcher_for(built_for))
    (tmp_path / "python" / "bin").mkdir(parents=True)
    for name, script in {"getconf": getconf, "python/bin/python3": 'echo "$*" >&2'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    assert said in (await run(tmp_path / "bin" / "yurthub", "--version", env={"PATH": f"{tmp_path}:/usr/bin:/bin"})).err


NOT_RUN = {
    ("performance", "Running the benchmarks"): "it takes hours",
    ("security", "The offline cache"): "it needs a TPM",
}


def test_a_test_runs_each_block_of_commands_in_the_manual():
    source = "".join(each.read_text() for each in (ROOT / "tests").rglob("*.py"))
    run_by_tests = set(re.findall(r'\bcommands\(\s*"([\w-]+)",\s*"([^"]+)"', source))
    pages = [each.relative_to(ROOT) for each in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))]
    assert {(page.stem, heading) for page in pages for heading in blocks(page)} - run_by_tests == set(NOT_RUN)


def test_the_charts_and_the_manual_name_this_release():
    pages = [*(ROOT / "docs").glob("*.md"), *(ROOT / "charts").glob("*/Chart.yaml")]
    named = re.findall(r'(?:yurthub[-:]|[vV]ersion: "?)(\d+\.\d+\.\d+)', "".join(each.read_text() for each in pages))
    assert len(named) > 5
    assert set(named) == {VERSION}


def test_the_reference_names_exactly_the_metrics_that_there_are():
    source = "".join(
        each.read_text() for top in ("yurthub", "coordinator", "kubewire") for each in (ROOT / top).rglob("*.py")
    )
    name = r"((?:yurthub|pool_coordinator)_[a-z_]+?)(?:_total)?"
    assert set(re.findall(f'"{name}"', source)) == set(re.findall(rf"`{name}[`{{]", REFERENCE.read_text()))


def test_nfd_agents_reference_names_every_feature_function_and_metric():
    metrics = set(re.findall(r'"(nfd_agent_[a-z_]+)"', (ROOT / "nfd_agent/controller/management.py").read_text()))
    assert len(metrics) > 5
    named = {word.removesuffix("_total") for word in re.findall(r"`([\w.-]+)", NFD_REFERENCE.read_text())}
    functions = {name for name in (*FUNCTIONS, *LEFT_OUT) if not name.startswith("must")}
    assert {*metrics, *functions, *machine.FLAGS, *machine.ATTRIBUTES, *machine.INSTANCES} - named == set()


async def test_the_rule_in_nfd_agents_manual_gives_what_the_manual_shows(tmp_path):
    manual = (ROOT / "docs" / "nfd-agent.md").read_text()
    (tmp_path / "ha.yaml").write_text(manual.split("```yaml\n")[1].partition("```")[0])
    root = make_machine(tmp_path / "machine", modules=["dummy"])
    output = (await nfd_agent("discover", "--dry-run", "--rules", tmp_path / "ha.yaml", "--host-root", root)).checked()
    assert "--rules ha.yaml\n" + "".join(f"   {line}\n" for line in output.splitlines()) + "   ```" in manual


def test_each_link_in_the_manual_leads_somewhere_and_the_readme_names_each_page():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)}

    pages, broken = sorted((ROOT / "docs").glob("*.md")), []
    for page in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *pages):
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []
    assert [page.name for page in pages if f"(docs/{page.name})" not in (ROOT / "README.md").read_text()] == []


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_each_path_that_a_developers_page_names_exists(page):
    top = "kubewire|poolapi|coordinator|yurthub|nfd_agent|lab|bench|tests|docs"
    paths = re.findall(rf"`((?:{top})/[\w/.]*)`", (ROOT / page).read_text())
    assert len(paths) > 20
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_manual_lists_the_settings_that_the_cloud_may_set():
    table = (ROOT / "docs" / "fleet.md").read_text().partition("| For | Keys |")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"`([a-z-]+)`", table)) == sorted(ALLOWED)
