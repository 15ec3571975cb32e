"""The commands work when they are installed outside the checkout, and the demo works from it."""

import asyncio
import json
import os
import re
import sys
import zipfile
from pathlib import Path

import pytest

from lab.api import PROTOBUF
from lab.comparison import direct, measure, through
from lab.machines import make_machine
from lab.processes import run
from lab.rollout import Rollout
from tests.cluster.conftest import checked_site
from tests.support.needs import long_cases, need, need_program
from tests.support.rules import op, rule, rule_object, term

CHECKOUT = Path(__file__).parent.parent.parent


async def with_network(*command, cwd):
    """pip may need the machine's proxy, which the lab keeps from what it runs."""
    child = await asyncio.create_subprocess_exec(*map(str, command), cwd=cwd)
    assert await child.wait() == 0


@pytest.mark.timeout(600)
@pytest.mark.parametrize("origin", ["wheel", *long_cases("git")])
async def test_the_installed_commands_run_the_job(cluster, namespace, tmp_path, origin):
    if origin == "wheel":
        await with_network(sys.executable, "-m", "build", "--outdir", tmp_path, CHECKOUT, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
        packages = {name.split("/")[0] for name in zipfile.ZipFile(requirement).namelist() if ".dist-info" not in name}
        assert packages == {"kubewire", "poolapi", "coordinator", "yurthub", "nfd_agent"}
    else:
        need(need_program("git") and (CHECKOUT / ".git").exists(), "a git checkout")
        requirement = f"git+file://{CHECKOUT}"
    await with_network(sys.executable, "-m", "venv", tmp_path / "venv", cwd=tmp_path)
    programs = tmp_path / "venv" / "bin"
    await with_network(programs / "pip", "install", "--quiet", requirement, cwd=tmp_path)
    where = (await run(programs / "python", "-c", "import yurthub; print(yurthub.__file__)", cwd=tmp_path)).checked()
    assert where.startswith(str(tmp_path))

    by_pattern = rule(term("kernel.config", X86=op("InRegexp", "^y$")), labels={"example.com/x86": "true"})
    (tmp_path / "rules.json").write_text(json.dumps(rule_object("installed", by_pattern)))
    sources = ("--rules", "rules.json", "--host-root", make_machine(tmp_path / "machine"))
    found = await run(programs / "nfd-agent", "discover", "--dry-run", "-o", "json", *sources, cwd=tmp_path)
    assert json.loads(found.checked())["labels"] == {"example.com/x86": "true"}

    async with checked_site(cluster, programs=programs) as site:
        rollout = Rollout(cluster.admin, namespace, small=20)
        await rollout.create()
        hubs = await site.start_pool("abc")
        one_watcher, pool = await direct(site, "direct", 1, [PROTOBUF]), through(hubs, "pool")
        await measure(cluster.admin, rollout, [one_watcher, pool], updates=100)
        assert pool.exact == 6
        assert pool.update_bytes <= 1.1 * one_watcher.update_bytes
        assert [(await hub.command("health")).code for hub in hubs] == [0, 0, 0]


@pytest.mark.long
async def test_the_demo_prints_its_table_and_leaves_no_process_behind(tmp_path):
    output = (
        await run(sys.executable, "-m", "lab.demo", env={"TMPDIR": str(tmp_path)}, cwd=CHECKOUT, timeout=280)
    ).checked()
    ratios = dict(re.findall(r"^(Three hubs.*?)  .* ([0-9.]+) x +6 of 6$", output, re.MULTILINE))
    assert float(ratios["Three hubs in a pool"]) <= 1.1 < 2.9 < float(ratios["Three hubs, no pool"])
    assert "updates: 500 of 1000" in output
    assert not processes_that_mention(tmp_path)
    assert not os.listdir(tmp_path)


def processes_that_mention(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if str(folder).encode() in (process / "cmdline").read_bytes():
                found.append(process.name)
        except OSError:
            continue
    return found
