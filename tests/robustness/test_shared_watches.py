"""What a whole hub asks of the apiserver for its clients' watches over a long time, on virtual time."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from unittest.mock import patch

import pytest

from kubewire.runtime.tasks import TaskOwner, now
from lab.watchers import Watcher
from tests.robustness.history import Client, Listed
from tests.robustness.model_apiserver import RefusalError
from tests.robustness.promises import violations
from tests.robustness.recorders import inform
from tests.robustness.whole_hubs import PATHS, POD, World
from tests.support.virtual_time import run_on_virtual_time
from yurthub.selections import initial_state, registry
from yurthub.selections.registry import SharedWatches

MAPS = PATHS["configmaps"]


class Scene:
    def __init__(self, world, tasks):
        self.apiserver, self.hub, self.history, self._tasks = (
            world.apiserver,
            world.hubs[0],
            world.histories["configmaps"],
            tasks,
        )
        self.watches, self.open, self.lists = [], 0, 0
        """The queries of the watches of `MAPS` that last, how many of those are open, and the number of its lists."""
        real = self.apiserver._answer

        async def noting(stream, path, query):
            lasts = path == MAPS and int(query.get("timeoutSeconds", 0)) > 60
            self.watches += [query] * lasts
            self.lists += path == MAPS and "watch" not in query
            self.open += lasts
            try:
                return await real(stream, path, query)
            finally:
                self.open -= lasts

        self.apiserver._answer = noting

    def informer(self, **settings):
        self.history.clients.append(client := Client("an informer"))
        return client, self._tasks.spawn(inform(self.hub.api, MAPS, client, **settings))

    async def others_change(self, seconds):
        """The watch cache then no longer reaches back to anything older."""
        for _ in range(seconds // 10):
            self.apiserver.floor = self.apiserver.version
            self.apiserver.write("configmaps", "elsewhere", "a")
            self.history.truth.pop()
            await asyncio.sleep(10)


@asynccontextmanager
async def scene_in(folder):
    async with AsyncExitStack() as stack:
        await (world := World(1, folder, stack, pooled=False)).start_hubs()
        stack.push_async_callback((tasks := TaskOwner()).close)
        await asyncio.sleep(5)
        yield (scene := Scene(world, tasks))
        assert violations(scene.history) == []


def test_renewals_share_one_watch_without_bookmarks_which_ends_after_its_last_client(tmp_path):
    async def run():
        async with scene_in(tmp_path) as scene:
            informers = [scene.informer(timeout=100), scene.informer(timeout=130, headers=POD)]
            for _ in range(2):
                await scene.others_change(300)
                scene.apiserver.write("configmaps", "default", "a")
            await asyncio.sleep(10)
            assert [len(client.runs()) for client, _ in informers] == [1, 1], "no client has had to list again"
            assert [len(client.reads) for client, _ in informers] == [1 + 7, 1 + 5], "each watch ends on time"
            assert ["allowWatchBookmarks" in each for each in scene.watches[:1]] == [False]
            assert (len(scene.watches) <= 2, scene.open) == (True, 1)
            for _, task in informers:
                task.cancel()
            await asyncio.sleep(20)
            assert scene.open == 0

    run_on_virtual_time(run())


def test_a_watch_that_has_no_client_ends_at_its_next_event(tmp_path):
    async def run():
        async with scene_in(tmp_path) as scene:
            client, task = scene.informer()
            client.keeps_up = False
            await asyncio.sleep(1)
            task.cancel()
            await asyncio.sleep(1)
            lingering = scene.open
            scene.apiserver.write("configmaps", "default", "a")
            await asyncio.sleep(1)
            assert (lingering, scene.open) == (1, 0)

    run_on_virtual_time(run())


def test_a_link_that_keeps_breaking_gets_its_bookmarks_back(tmp_path):
    async def run():
        async with scene_in(tmp_path) as scene:
            client, _ = scene.informer(timeout=300)
            for _ in range(5):
                await scene.others_change(30)
                await asyncio.sleep(70)
                await scene.hub.link.reset()
                await asyncio.sleep(20)
            assert sum(isinstance(each, Listed) for each in client.reads) == 3

    run_on_virtual_time(run())


def test_a_client_that_gives_up_before_its_list_has_crossed_a_slow_link_gets_it_in_the_end(tmp_path):
    async def run():
        async with scene_in(tmp_path) as scene:
            scene.apiserver.write("configmaps", "default", "a", size=100_000)
            scene.hub.link.throttle(160_000)
            for _ in range(20):
                async with Watcher(scene.hub.api, f"{MAPS}?watch=1&resourceVersion=0") as watcher:
                    await asyncio.sleep(1)
            assert (len(watcher.events), scene.lists) == (2, 1)

    run_on_virtual_time(run())


def test_a_list_that_the_apiserver_cuts_off_gives_way_to_the_watchs_own_events(tmp_path):
    async def cut_off(_query):
        await asyncio.sleep(60)
        raise RefusalError(504, "Timeout")

    async def run():
        async with scene_in(tmp_path) as scene:
            scene.apiserver._version_to_read = cut_off
            for _ in range(2):
                async with Watcher(scene.hub.api, f"{MAPS}?watch=1&timeoutSeconds=99") as watcher:
                    await watcher.wait_for(1, timeout=90)
            assert scene.lists == 1

    run_on_virtual_time(run())


@pytest.mark.parametrize("query", ["", "&resourceVersion=0"])
def test_a_state_that_does_not_fit_is_passed_on_and_not_tried_again(tmp_path, query):
    async def run():
        async with scene_in(tmp_path) as scene:
            scene.apiserver.write("configmaps", "default", "a", size=100_000)
            for _ in range(3):
                async with Watcher(scene.hub.api, f"{MAPS}?watch=1&timeoutSeconds=99{query}") as watcher:
                    await watcher.wait_for(2)
            assert scene.lists == 1
            assert [each["timeoutSeconds"] for each in scene.watches] == ["99"] * 3

    with patch.object(initial_state, "MOST_BYTES", 50_000):
        run_on_virtual_time(run())


@pytest.mark.parametrize(("size", "lists"), [(500_000, 1), (100_000, 3)])
def test_breaks_that_are_far_apart_cost_few_lists_of_a_large_selection(tmp_path, size, lists):
    async def run():
        async with scene_in(tmp_path) as scene:
            scene.apiserver.write("configmaps", "default", "a", size=size)
            client, _ = scene.informer(timeout=400)
            for _ in range(4):
                await scene.others_change(30)
                await asyncio.sleep(3700)
                await scene.hub.link.reset()
                await asyncio.sleep(20)
            assert sum(isinstance(each, Listed) for each in client.reads) == lists

    run_on_virtual_time(run())


def test_the_initial_events_of_one_small_object_take_one_round_trip(tmp_path):
    async def run():
        async with scene_in(tmp_path) as scene:
            scene.apiserver.write("configmaps", "default", "a")
            await scene.hub.api.get(MAPS)
            scene.hub.link.round_trip, began = 0.4, now()
            async with Watcher(scene.hub.api, f"{MAPS}?watch=1&fieldSelector=metadata.name%3Da") as watcher:
                await watcher.wait_for(1)
            assert now() - began < 0.8

    run_on_virtual_time(run())


def test_histories_keep_no_large_event_that_was_read_and_are_bounded_together(tmp_path):
    def held():
        return sum(each.history.size for each in watches)

    def grew(self, size, real=SharedWatches._grew):
        real(self, size)
        watches.update(each for each in self._all() if each.selection.labels)

    async def run():
        async with scene_in(tmp_path) as scene, AsyncExitStack() as stack:
            target = f"{MAPS}?watch=1&resourceVersion={scene.apiserver.version}&labelSelector=!k"
            readers = [await stack.enter_async_context(Watcher(scene.hub.api, f"{target}{n}")) for n in range(10)]
            scene.apiserver.write("configmaps", "default", "a", size=100_000)
            await asyncio.gather(*(each.wait_for(1) for each in readers))
            assert (len(watches), held()) == (10, 0)
            scene.apiserver.write("configmaps", "default", "a", size=50_000)
            await asyncio.gather(*(each.wait_for(2) for each in readers))
            await asyncio.sleep(2)
            before = held()
            scene.apiserver.write("configmaps", "default", "b")
            await asyncio.gather(*(each.wait_for(3) for each in readers))
            assert held() <= 300_000 < before

    watches = set()
    with patch.object(SharedWatches, "_grew", grew), patch.object(registry, "MOST_HISTORY", 300_000):
        run_on_virtual_time(run())
