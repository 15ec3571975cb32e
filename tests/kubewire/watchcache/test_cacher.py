"""The parts of a watch that a test against the apiserver cannot bring about at will."""

import json

import pytest

from kubewire import limits
from lab.api import PROTOBUF
from lab.processes import eventually
from lab.watchers import Watcher, frames
from tests.support.mirrors import SHAPE, entry

WATCH = "/api/v1/endpoints?watch=1"


def summary(watcher):
    bodies = [(each["type"], each["object"]) for each in watcher.events]
    return [(kind, body.get("code") or int(body["metadata"]["resourceVersion"])) for kind, body in bodies]


async def test_a_watch_ahead_of_the_mirror_gets_nothing_at_or_below_its_version(cacher, api):
    bookmarks = f"{WATCH}&allowWatchBookmarks=true&resourceVersion="
    async with Watcher(api, f"{bookmarks}20") as ahead, Watcher(api, f"{bookmarks}10") as level:
        cacher.mirror.apply("MODIFIED", entry("a", 15))
        cacher.mirror.advance(20)
        await level.wait_for(2)
        cacher.mirror.apply("MODIFIED", entry("a", 21))
        await level.wait_for(3)
        await ahead.wait_for(1)
    assert summary(level) == [("MODIFIED", 15), ("BOOKMARK", 20), ("MODIFIED", 21)]
    assert summary(ahead) == [("MODIFIED", 21)]


async def test_a_watch_that_was_idle_gets_a_bookmark_when_the_version_moves_without_it(cacher, api):
    async with Watcher(api, f"{WATCH}&allowWatchBookmarks=true&resourceVersion=10&labelSelector=nothing") as watcher:
        cacher.mirror.advance(11)
        await watcher.wait_for(1)
        cacher.mirror.apply("ADDED", entry("b", 12))
        await watcher.wait_for(2)
    assert summary(watcher) == [("BOOKMARK", 11), ("BOOKMARK", 12)]


async def test_a_bookmark_comes_before_the_timeout_and_only_if_asked_for(cacher, api):
    cacher.bookmark_interval = 3600
    cacher.mirror.apply("ADDED", entry("b", 11))
    target = f"{WATCH}&resourceVersion=10&timeoutSeconds=1&labelSelector=nothing"
    async with Watcher(api, f"{target}&allowWatchBookmarks=1") as asked, Watcher(api, target) as unasked:
        await asked.wait_until_ended()
        await unasked.wait_until_ended()
    assert (summary(asked), summary(unasked)) == ([("BOOKMARK", 11)], [])


@pytest.mark.parametrize(("epoch", "version"), [("one", 30), ("two", 3), ("two", 10)])
async def test_a_replaced_state_expires_its_watchers(cacher, api, epoch, version):
    async with Watcher(api, f"{WATCH}&resourceVersion=10") as watcher:
        cacher.mirror.replace(SHAPE, epoch, version, [])
        await watcher.wait_until_ended()
    assert summary(watcher) == [("ERROR", 410)]


async def test_a_watch_from_before_the_history_gets_one_error_event(api):
    async with Watcher(api, f"{WATCH}&resourceVersion=9") as watcher:
        await watcher.wait_until_ended()
    assert summary(watcher) == [("ERROR", 410)]
    assert watcher.events[0]["object"]["reason"] == "Expired"


async def test_a_slow_watcher_is_closed_cleanly_skips_nothing_and_delays_nobody(cacher, api):
    count, size = 4 * limits.HISTORY // limits.MIB, limits.MIB
    slow = await api.open("GET", f"{WATCH}&resourceVersion=10")
    async with Watcher(api, f"{WATCH}&resourceVersion=10", keep=False) as quick:
        for done in range(1, count + 1):
            cacher.mirror.apply("MODIFIED", entry("a", 10 + done, padding=size))
            await quick.wait_for(done)
    versions = [int(json.loads(frame)["object"]["metadata"]["resourceVersion"]) async for frame in frames(slow)]
    assert 0 < len(versions) < count
    assert versions == list(range(11, 11 + len(versions)))
    await eventually(lambda: cacher.watchers == 0, "both watches to be forgotten")


async def test_what_a_mirror_cannot_give_is_an_error_and_never_an_empty_list(api):
    for target, accept, status in (
        ("?resourceVersion=11", "*/*", 504),
        ("?resourceVersion=9&resourceVersionMatch=Exact", "*/*", 410),
        ("?fieldSelector=spec.other=1", "*/*", 400),
        ("", PROTOBUF, 406),
    ):
        assert (await api.get(f"/api/v1/endpoints{target}", {"Accept": accept})).status == status
