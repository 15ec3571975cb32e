"""Watches that have caught up are written to without their tasks."""

import asyncio
import json
import random
from contextlib import AsyncExitStack

import pytest

from kubewire.watchcache import cache_watcher
from kubewire.watchcache.views import TransformedView
from lab.processes import eventually
from lab.watchers import Watcher
from tests.support.mirrors import entry

SELECTIONS = [
    "/api/v1/endpoints?watch=1",
    "/api/v1/endpoints?watch=1&labelSelector=tier%3Da",
    "/api/v1/endpoints?watch=1&labelSelector=tier%21%3Da",
    "/api/v1/endpoints?watch=1&fieldSelector=metadata.name%3Do1",
    "/api/v1/namespaces/other/endpoints?watch=1",
]


@pytest.mark.parametrize("seed", range(5))
async def test_live_watches_get_what_a_later_replay_gets(cacher, api, seed):
    rng, mirror = random.Random(seed), cacher.mirror
    async with AsyncExitStack() as stack:
        live = []
        for version in range(11, 120):
            if rng.random() < 0.2:
                target = f"{rng.choice(SELECTIONS)}&resourceVersion={max(10, version + rng.randint(-5, 5))}"
                live.append((target, await stack.enter_async_context(Watcher(api, target))))
            key = f"{rng.choice(['ns', 'other'])}/o{rng.randrange(3)}"
            kind = rng.choice(["MODIFIED", "MODIFIED", "DELETED"]) if mirror.get(key) else "ADDED"
            mirror.apply(kind, entry(key, version, {"tier": rng.choice("ab")}, padding=rng.choice([0, 0, 90_000])))
            for _ in range(rng.randrange(3)):
                await asyncio.sleep(0)
        # Each selection has one of these, so each watch has a last event to wait for.
        mirror.apply("MODIFIED", entry("other/o1", 200, {"tier": "a"}))
        mirror.apply("MODIFIED", entry("other/o1", 201, {"tier": "b"}))

        async def until_last(watcher):
            await eventually(lambda: watcher.events[-1:] and version_of(watcher.events[-1]) == 201, "the last event")

        for target, watcher in live:
            async with Watcher(api, target) as replay:
                await asyncio.gather(until_last(watcher), until_last(replay))
            assert watcher.digests == replay.digests


def version_of(event):
    return int(event["object"]["metadata"]["resourceVersion"])


async def test_an_event_is_encoded_once_for_all_who_ask_the_same(cacher, api, monkeypatch):
    encoded, encode = [], cache_watcher.encode_event
    monkeypatch.setattr(cache_watcher, "encode_event", lambda *given: encoded.append(given) or encode(*given))
    async with AsyncExitStack() as stack:
        target = f"{SELECTIONS[0]}&resourceVersion=10"
        watchers = [await stack.enter_async_context(Watcher(api, target)) for _ in range(20)]
        cacher.mirror.apply("MODIFIED", entry("a", 11))
        await asyncio.gather(*(each.wait_for(1) for each in watchers))
    assert len(encoded) == 1
    assert cacher.bytes_served == 20 * len(b"".join(encode(*encoded[0])))


async def test_an_http_1_0_client_gets_events_with_no_chunk_sizes(cacher, api):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(api.url.rpartition(":")[2]))
    writer.write(f"GET {SELECTIONS[0]}&resourceVersion=10 HTTP/1.0\r\nAccept: application/json\r\n\r\n".encode())
    await reader.readuntil(b"\r\n\r\n")
    for version in (11, 12):
        cacher.mirror.apply("MODIFIED", entry("a", version))
        assert version_of(json.loads(await reader.readline())) == version
    writer.close()


async def test_a_watch_that_fails_does_not_hold_up_the_others(cacher, api, monkeypatch):
    show = TransformedView.event

    def failing(view, event_type, shown, previous):
        if shown.name == "bad":
            raise ConnectionError
        return show(view, event_type, shown, previous)

    monkeypatch.setattr(TransformedView, "event", failing)
    everything, one = (f"{SELECTIONS[each]}&resourceVersion=10" for each in (0, 3))
    async with Watcher(api, everything) as unlucky, Watcher(api, one) as other:
        cacher.mirror.apply("ADDED", entry("bad", 11))
        cacher.mirror.apply("ADDED", entry("o1", 12))
        await unlucky.wait_until_ended()
        await other.wait_for(1)
    assert (unlucky.events, list(map(version_of, other.events))) == ([], [12])
