"""Schedules of faults in the cloud and on the link, against whole hubs on virtual time."""

import asyncio
import contextlib
import os

import pytest

from kubewire.errors import ApiError
from kubewire.reflector import cluster_history
from kubewire.reflector.consistency import FreshnessProver, Proof
from tests.robustness.whole_hubs import run_schedule
from tests.support.virtual_time import run_on_virtual_time
from yurthub.diskcache.purging import Purger
from yurthub.proxy.stale_watches import StaleWatches
from yurthub.selections.initial_state import State
from yurthub.upstream import health_check, link

FIRST, _, END = os.environ.get("YURTHUB_TEST_HUB_SEEDS", "0-4").partition("-")
ONCE_FAILED, ONCE_FAILED_SHARING = (13, 35, 367, 888, 943), (268,)
SEEDS_OF_ONE_HUB = [seed for seed in range(8) if seed % 8 != 4]


def broken_promises(seed, folder, faults=None, **settings):
    (folder := folder / str(seed)).mkdir()
    found, world = run_on_virtual_time(run_schedule(seed, folder, faults, **settings))
    print(*world.story, sep="\n")
    assert all(client.reads for history in world.histories.values() for client in history.clients)
    return found


@pytest.mark.parametrize("seed", sorted({*range(int(FIRST), int(END)), *ONCE_FAILED}))
def test_no_schedule_breaks_a_promise(seed, tmp_path):
    assert broken_promises(seed, tmp_path) == []


@pytest.mark.parametrize("seed", sorted({*range(int(FIRST), int(END), 2), *ONCE_FAILED_SHARING}))
def test_no_schedule_breaks_a_promise_to_clients_that_share_a_watch(seed, tmp_path):
    assert broken_promises(seed, tmp_path, sharers=True) == []


@pytest.mark.long
def test_a_shared_state_that_misses_events_is_found(monkeypatch, tmp_path):
    real = State.apply
    monkeypatch.setattr(State, "apply", lambda self, kind, found: kind == "ADDED" and real(self, kind, found))
    found = (each for seed in SEEDS_OF_ONE_HUB for each in broken_promises(seed, tmp_path, ["slow link"], sharers=True))
    assert any("restless watcher" in each for each in found)


async def nothing(*_arguments):
    pass


async def shared(*_arguments):
    return cluster_history.Finding.SHARED


async def replayed(*_arguments):
    return True, 0


async def the_mirror_will_do(self, _span):
    return Proof(self._mirror, 0)


async def silence_is_proof(self, real=FreshnessProver._watch):
    try:
        async with asyncio.timeout(0.25):
            return await real(self)
    except TimeoutError:
        return self._mirror.version, self._wanted


async def any_answer_is_health(cloud, session):
    with contextlib.suppress(ApiError):
        await cloud.probe("/livez/ping", session)


async def a_timer_judges_the_link(self):
    try:
        async with asyncio.timeout(0.05):
            await self._cloud.probe("/livez/ping")
    except TimeoutError:
        raise health_check.BrokenCloudError("too slow") from None


NO_ANSWER, MISSED = "had no answer", "missed a finished write"
PLANTED = {
    "no proof": (["lagging cache"], MISSED, [(FreshnessProver, "prove", the_mirror_will_do)]),
    "silence counts as a proof": (["lagging cache"], MISSED, [(FreshnessProver, "_watch", silence_is_proof)]),
    "a dead etcd passes": (["etcd dead"], NO_ANSWER, [(link, "require_working", any_answer_is_health)]),
    "a frozen etcd passes": (["etcd frozen"], NO_ANSWER, [(link, "require_working", any_answer_is_health)]),
    "a balancer passes": (["failing balancer"], NO_ANSWER, [(link, "require_working", any_answer_is_health)]),
    "a frozen apiserver passes": (["apiserver frozen"], NO_ANSWER, [(link.Link, "_heartbeat", nothing)]),
    "a slow link is an outage": (
        ["slow link"],
        "was warned",
        [(link.Link, "_heartbeat", a_timer_judges_the_link), (link.Link, "_pause", lambda *_, **__: asyncio.sleep(1))],
    ),
    "a mirror resumes across a restore": (
        ["restore"],
        "of services",
        [(cluster_history, "examine", shared), (cluster_history, "replay", replayed)],
    ),
    "the cache outlives a restore": (["restore"], "had undone", [(Purger, "purge", nothing)]),
    "a watch resumes across a restore": (
        ["restore"],
        "informer of configmaps",
        [(StaleWatches, "_admits", lambda *_: True)],
    ),
}


QUICK_TO_FIND = ("silence counts as a proof", "a frozen etcd passes", "a watch resumes across a restore")


@pytest.mark.parametrize(
    "bug", [each if each in QUICK_TO_FIND else pytest.param(each, marks=pytest.mark.long) for each in PLANTED]
)
def test_a_planted_bug_is_found(bug, monkeypatch, tmp_path):
    faults, named, patches = PLANTED[bug]
    for patch in patches:
        monkeypatch.setattr(*patch)
    assert any(named in each for seed in SEEDS_OF_ONE_HUB for each in broken_promises(seed, tmp_path, faults * 2))
