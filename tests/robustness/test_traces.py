"""docs/architecture.md traces an event and a request as lists of files. A whole hub really passes through them."""

import asyncio
import re
import sys
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

import pytest

from lab.watchers import Watcher, list_version, watch_from
from tests.robustness.whole_hubs import LEASES, PATHS, World
from tests.support.virtual_time import run_on_virtual_time

ROOT = Path(__file__).parents[2]
KUBE_PROXY, KUBELET = {"User-Agent": "kube-proxy/v1.34"}, {"User-Agent": "kubelet/v1.34"}


@contextmanager
def files_that_run():
    """The hub's source files, in the order in which control enters them or returns to them."""
    visited = []

    def note(frame, event, _argument):
        running = frame if event == "call" else frame.f_back if event == "return" else None
        name = running.f_code.co_filename.removeprefix(f"{ROOT}/") if running else ""
        if name.startswith(("kubewire/", "yurthub/")) and visited[-1:] != [name]:
            visited.append(name)

    sys.setprofile(note)
    try:
        yield visited
    finally:
        sys.setprofile(None)


async def one_event(world, hub):
    version = await list_version(hub.api, PATHS["services"])
    async with Watcher(hub.api, watch_from(PATHS["services"], version), headers=KUBE_PROXY) as watcher:
        await asyncio.sleep(5.1)
        with files_that_run() as visited:
            world.apiserver.write("services", "default", "traced")
            await asyncio.sleep(0.01)
        assert [event["object"]["metadata"]["name"] for event in watcher.events] == ["traced"]
    return visited


async def one_request(_world, hub):
    await hub.api.get(f"{LEASES}/a", KUBELET)  # the connection is open, as kubelet's is
    await asyncio.sleep(5.1)
    with files_that_run() as visited:
        (await hub.api.get(f"{LEASES}/a", KUBELET)).checked()
        await asyncio.sleep(0.01)
    return visited


async def traced(folder, action):
    async with AsyncExitStack() as stack:
        world = World(0, folder, stack, pooled=False)
        await world.start_hubs()
        return await action(world, world.hubs[0])


@pytest.mark.parametrize(("heading", "action"), [("One event", one_event), ("One request", one_request)])
def test_the_listed_files_run_in_that_order(tmp_path, heading, action):
    section = (ROOT / "docs" / "architecture.md").read_text().partition(f"### {heading}\n")[2].partition("\n#")[0]
    listed = re.findall(r"^\d+\. `(\S+\.py)`", section, re.MULTILINE)
    visited = run_on_virtual_time(traced(tmp_path, action))
    print(len(set(visited)), "files:", *dict.fromkeys(visited))
    remaining = iter(visited)
    assert len(listed) > 5
    assert [name for name in listed if name not in remaining] == []
