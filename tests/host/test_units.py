"""The shipped units, under a real systemd."""

import asyncio
import functools
import json
import re
from pathlib import Path

import pytest

from lab.host import start_host
from lab.processes import eventually
from tests.support.hosts import CONFIG, install_units_by_hand, status
from tests.support.local_callers import ask_with_no_token
from yurthub.cli.doctor.command import OFFLINE_CHECKS

SERVICES = sorted(each.name for each in (Path(__file__).parents[2] / "systemd").glob("*.service"))
VERSION = ("busybox", "wget", "-qO-", "http://127.0.0.1:10261/version")

# Runs a command as the unit $1 in the slice $2, and prints its output.
IN_UNIT = """#!/bin/sh -e
unit=$1 slice=$2
shift 2
printf '[Service]\\nType=oneshot\\nSlice=%s\\nExecStart=/bin/sh /run/command\\n' "$slice" > "/run/systemd/system/$unit"
{ printf "'%s' " "$@"; echo '> /run/output'; } > /run/command
systemctl daemon-reload
systemctl start "$unit"
cat /run/output
"""


@pytest.fixture(scope="module")
async def host(site):
    running = await start_host(site, "units")
    await install_units_by_hand(running)
    yield running
    print((await running.run("journalctl", "--lines=60")).out)
    await running.power_off()


async def test_the_hub_becomes_ready_with_no_cloud_and_before_kubelet(host):
    asks = "busybox wget -qO- http://127.0.0.1:10267/v1/readyz"
    kubelet = f"[Service]\nType=oneshot\nRemainAfterExit=true\nExecStart=/bin/{asks}\n"
    await host.machine.write("/etc/systemd/system/kubelet.service", kubelet)
    await host.link.cut()
    await host.machine.systemctl("start", "yurthub", "kubelet")
    hub_ready = int(await host.machine.show("yurthub", "ActiveEnterTimestampMonotonic"))
    assert 0 < hub_ready <= int(await host.machine.show("kubelet", "ExecMainStartTimestampMonotonic"))
    assert (await status(host))["health"] != "not serving"
    await host.link.restore()

    async def answers():
        return "gitVersion" in (await host.run(*VERSION)).out

    await eventually(answers, "the cloud to answer through the hub")


async def test_the_confined_hub_takes_root_for_the_node_unless_its_cgroup_is_a_containers(host):
    def in_unit(*properties):
        return functools.partial(host.run, "/opt/config/in-unit", *properties)

    host.machine.write_config("in-unit", IN_UNIT.encode(), 0o755)
    await host.machine.systemctl("start", "yurthub")
    for run, expected in (
        (host.run, 409),
        (in_unit("backup.service", "system.slice"), 409),
        (in_unit("cri-containerd-1.service", "kubepods-besteffort.slice"), 403),
        (in_unit("containerd.service", "system.slice"), 403),
    ):
        assert (await ask_with_no_token(run, 10267, "/v1/token", "POST"))[0] == expected


async def test_the_hub_can_have_doctor_run_outside_its_sandbox_and_other_users_cannot(host):
    asks = "import socket; s = socket.socket(1); s.connect('/run/yurthub-doctor.sock'); print(s.makefile().read())"
    await host.machine.systemctl("start", "yurthub")
    python = ("env", "LD_LIBRARY_PATH=/opt/python/lib", "PYTHONHOME=/opt/python", "/opt/python/bin/python3")
    found = json.loads((await host.run(*python, "-c", asks)).checked())["findings"]
    assert {each["check"] for each in found} == set(OFFLINE_CHECKS)
    assert (await host.run("stat", "-c", "%a %u", "/run/yurthub-doctor.sock")).checked() == "600 0\n"
    await host.machine.systemctl("stop", "yurthub.socket", "yurthub")
    await host.unit_is("yurthub-doctor.socket", "inactive")
    assert (await host.run("systemctl", "list-units", "--failed", "--no-legend", "yurthub*")).checked() == ""


async def test_the_journal_has_each_lines_priority_and_no_second_time(host):
    await host.machine.systemctl("start", "yurthub")
    logged = (await host.run("journalctl", "--output=json", "--identifier=yurthub")).checked().splitlines()
    entry = next(each for each in map(json.loads, logged) if "the hub is serving" in each["MESSAGE"])
    assert (entry["PRIORITY"], entry["MESSAGE"][:6]) == ("6", "level=")


async def test_clients_wait_in_the_socket_while_the_hub_restarts(host):
    await host.machine.systemctl("start", "yurthub")
    first = await host.machine.show("yurthub", "MainPID")
    await host.machine.systemctl("kill", "--signal=KILL", "yurthub")
    assert await host.machine.show("yurthub", "SubState") != "running"
    assert (await host.run("busybox", "wget", "-qO-", "http://127.0.0.1:10267/v1/healthz")).checked() == "OK"
    assert await host.machine.show("yurthub", "MainPID") not in (first, "0")


@pytest.mark.parametrize("period", ["4s", pytest.param("", marks=pytest.mark.long, id="as shipped")])
async def test_a_hub_that_hangs_is_restarted(host, period):
    drop_in = f"[Service]\nWatchdogSec={period}\nTimeoutAbortSec=1\n" if period else ""
    await host.machine.write("/etc/systemd/system/yurthub.service.d/watchdog.conf", drop_in)
    await host.machine.systemctl("daemon-reload")
    await host.machine.systemctl("restart", "yurthub")
    first, started = [await host.machine.show("yurthub", each) for each in ("MainPID", "WatchdogTimestampMonotonic")]

    async def fed():
        return await host.machine.show("yurthub", "WatchdogTimestampMonotonic") != started

    async def replaced():
        return await host.machine.show("yurthub", "MainPID") not in (first, "0")

    await eventually(fed, "the watchdog to be fed")
    assert await host.machine.show("yurthub", "MainPID") == first
    (await host.run("busybox", "kill", "-STOP", first)).checked()
    await eventually(replaced, "another hub to start")
    await host.unit_is("yurthub", "active")
    journal = await host.journal("yurthub")
    assert "Watchdog timeout" in journal
    assert "most recent call first" in journal
    assert (await status(host))["node"] == host.name


async def test_a_bad_configuration_fails_the_start_with_its_cause_in_the_journal(host):
    good = host.machine.path(CONFIG).read_text()
    await host.machine.write(CONFIG, good + "log-levl: info\n")
    try:
        assert (await host.run("systemctl", "restart", "yurthub")).code != 0

        async def logged():
            return "did you mean log-level" in await host.journal("yurthub", "--priority=err")

        await eventually(logged, "the cause to be logged as an error")
    finally:
        await host.machine.write(CONFIG, good)
        await host.machine.systemctl("stop", "yurthub")


@pytest.mark.long
async def test_the_caches_key_can_be_a_credential_of_the_unit(host):
    drop_in, own_key = "/etc/systemd/system/yurthub.service.d/key.conf", host.machine.path("/var/lib/yurthub/cache.key")
    await host.machine.systemctl("start", "yurthub")
    await eventually(own_key.exists, "the hub to make a key")
    await host.machine.write("/etc/yurthub/cache.key", "0123456789abcdef" * 4, "600")
    await host.machine.write(drop_in, "[Service]\nLoadCredential=yurthub-cache-key:/etc/yurthub/cache.key\n")
    await host.machine.systemctl("daemon-reload")
    await host.machine.systemctl("restart", "yurthub")
    await eventually(lambda: not own_key.exists(), "its own key to go")


async def test_each_daemons_exposure_is_at_most_three(host):
    exposures = {}
    # The first two write units, so no sandbox would hold them. The third must see the machine as it is.
    for name in set(SERVICES) - {"yurthub-reconcile.service", "yurthub-upgrade.service", "yurthub-doctor@.service"}:
        rated = (
            await host.run("systemd-analyze", "security", "--offline=true", f"/etc/systemd/system/{name}")
        ).checked()
        exposures[name] = float(re.search(r"Overall exposure level for \S+ ([0-9.]+)", rated)[1])
    print(exposures)
    assert len(exposures) >= 5
    assert max(exposures.values()) <= 3.0


async def test_the_coordinator_and_nfd_agent_work_within_their_hardening(site, host):
    await site.cluster.admin.write("POST", "/api/v1/nodes", {"metadata": {"name": host.name}})
    made = ("certs", "init", "--out", "/etc/yurthub/pki", "--pool", "shop", "--node", host.name)
    (await host.run("/opt/yurthub/bin/pool-coordinator", *made)).checked()
    await host.machine.write("/etc/yurthub/coordinator.env", "OPTIONS=--pool shop --bind-address 127.0.0.1\n")
    await host.machine.write("/etc/nfd-agent/discover.env", "OPTIONS=--builtin-labels --cluster-rules=false\n")
    await asyncio.gather(
        *(host.machine.systemctl("start", each) for each in ("pool-coordinator", "nfd-agent-discover"))
    )
    asked = ("status", "--server", "https://127.0.0.1:10270", "--pki-dir", f"/etc/yurthub/pki/nodes/{host.name}")
    assert "Pool:   shop" in (await host.run("/opt/yurthub/bin/pool-coordinator", *asked)).checked()

    async def labelled():
        labels = (await site.cluster.admin.read(f"/api/v1/nodes/{host.name}"))["metadata"].get("labels", {})
        return "feature.node.kubernetes.io/kernel-version.major" in labels

    await eventually(labelled, "nfd-agent to label the node")
