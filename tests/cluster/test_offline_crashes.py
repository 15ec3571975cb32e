"""Hubs are killed at random moments under writes, and what each leaves is checked against the apiserver's history."""

import asyncio
import contextlib
import os
import random
import time
from bisect import bisect_right

import aiohttp
import pytest

from kubewire.runtime.database import open_to_read
from kubewire.runtime.tasks import first_of
from lab.api import JSON, PROTOBUF
from lab.rollout import slices_in
from lab.watchers import Watcher, frames, watch_from
from tests.support.objects import small_slice
from yurthub.diskcache import tables
from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.keys import Kind

KILLS = int(os.environ.get("YURTHUB_TEST_KILLS", "6"))
HUBS = 2 if KILLS < 50 else 4
OLDEST_SECONDS = 5


class History:
    """One resource's events in a namespace that began empty, from the apiserver itself."""

    def __init__(self, watcher):
        self.watcher = watcher

    def _versions(self):
        return [int(each["object"]["metadata"]["resourceVersion"]) for each in self.watcher.events]

    def state_at(self, version):
        state = {}
        for event in self.watcher.events[: bisect_right(self._versions(), version)]:
            about = event["object"]["metadata"]
            state[f"{about['namespace']}/{about['name']}"] = int(about["resourceVersion"])
            if event["type"] == "DELETED":
                del state[f"{about['namespace']}/{about['name']}"]
        return state

    def age(self, version, at):
        """For how long, by then, the state at that version had been out of date."""
        later = self.watcher.times[bisect_right(self._versions(), version) :]
        return max(at - later[0], 0) if later else 0


def held_in(collection, namespace):
    return {name: held.version for name, held in collection.held.items() if name.startswith(f"{namespace}/")}


async def keep_writing(api, paths, rng):
    while True:
        path, name = rng.choice(paths), f"o{rng.randrange(15)}"
        labels = {"n": str(rng.random())}
        body = small_slice(name, labels) if "slices" in path else {"metadata": {"name": name, "labels": labels}}
        if "slices" not in path:
            body["data"] = {"a": "AAAA" * rng.choice([1, 10, 5000])}
        method = rng.choice(["POST", "PATCH", "PATCH", "DELETE"])
        await api.call(method, path if method == "POST" else f"{path}/{name}", None if method == "DELETE" else body)
        await asyncio.sleep(0.01)


async def keep_informed(hub, path, headers, rng, since):
    """Lists and watches, and lists again now and then, so that kills also fall on a list's replacement."""
    while True:
        with contextlib.suppress(aiohttp.ClientError):
            version = (await hub.api.get(f"{path}?limit={rng.choice([4, 500])}", headers | {"Accept": JSON})).json
            (await hub.api.get(path, headers)).checked()
            since.setdefault(path, time.monotonic())
            target = watch_from(path, version["metadata"]["resourceVersion"], f"&timeoutSeconds={rng.randint(1, 8)}")
            async with await hub.api.open("GET", target, headers=headers) as response:
                async for _ in frames(response):
                    pass


@pytest.mark.timeout(1800)
async def test_after_any_kill_each_collection_is_a_recent_state_that_the_apiserver_had(
    cluster, site, namespace, admin_account
):
    paths = {
        "/v1/configmaps": f"/api/v1/namespaces/{namespace}/configmaps",
        "/v1/secrets": f"/api/v1/namespaces/{namespace}/secrets",
        "discovery.k8s.io/v1/endpointslices": slices_in(namespace),
    }
    hubs = await asyncio.gather(*(site.add_hub(f"h{number}") for number in range(HUBS)))
    left, ages = [], []

    async def lives(hub, rng):
        for _ in range(KILLS // HUBS):
            since = {}
            clients = [
                keep_informed(hub, path, admin_account.headers | {"Accept": PROTOBUF}, rng, since)
                for path in paths.values()
            ]
            # The moment of the kill is the input here, and not a wait.
            await first_of(asyncio.sleep(rng.uniform(0, 8)), *clients)
            killed_at = time.monotonic()
            await hub.process.kill()
            with contextlib.closing(open_to_read(hub.folder / "cache" / "cache.db", tables.FORMAT)) as sql:
                assert list(tables.faults(sql, Keyring(None, hub.folder))) == []
                left.append((killed_at, since, tables.read_index(sql).collections))
            await hub.start()
            assert "damaged" not in hub.process.log()

    async with contextlib.AsyncExitStack() as stack:
        histories = {}
        for resource, path in paths.items():
            version = (await cluster.admin.read(path))["metadata"]["resourceVersion"]
            watcher = await stack.enter_async_context(Watcher(cluster.admin, watch_from(path, version)))
            histories[resource] = History(watcher)

        async def all_lives():
            await asyncio.gather(*(lives(hub, random.Random(seed)) for seed, hub in enumerate(hubs)))

        await first_of(all_lives(), keep_writing(cluster.admin, list(paths.values()), random.Random(0)))

    checked = 0
    for killed_at, since, collections in left:
        found = [each for each in collections if each.key.kind in (Kind.LIST, Kind.MIRROR)]
        for collection in found:
            history = histories[collection.key.resource]
            assert held_in(collection, namespace) == history.state_at(collection.version)
            checked += 1
        for resource, path in paths.items():
            # What a hub missed while it was dead is no part of the age.
            followed = killed_at - since.get(path, killed_at)
            versions = [each.version for each in found if each.key.resource == resource and each.key.form != "json"]
            ages.append(min(histories[resource].age(max(versions, default=0), killed_at), followed))
    print(f"{len(left)} kills, {checked} collections, the oldest {max(ages):.1f} s old")
    assert len(left) == KILLS
    assert checked >= 2 * KILLS
    if KILLS >= 50:  # a time limit, so not for the quick run on a busy machine
        assert max(ages) <= OLDEST_SECONDS
