"""What one node asks of the gateway leaves room for the others."""

import asyncio
import contextlib
import math
from collections import Counter
from types import SimpleNamespace

import pytest

from coordinator.gateway.connection import Connection
from coordinator.gateway.reviews import MOST_WAITING, AccessReviews, Peer
from coordinator.gateway.upstream import MOST_MIRRORS, Upstreams
from kubewire.api.resources import ENDPOINTS, Resource
from kubewire.errors import ApiError
from kubewire.runtime.tasks import TaskOwner
from lab.processes import eventually
from poolapi.deltastream import protocol


class SlowApiserver:
    def __init__(self):
        self.answers = asyncio.Event()

    def within(self, _):
        return contextlib.nullcontext()

    async def call(self, *_):
        await self.answers.wait()
        return {"status": {"allowed": True}}

    async def open(self, *_, **__):
        await asyncio.Future()


def versions(count):
    return [Resource("", f"v{number + 2}", "services") for number in range(count)]


async def test_reviews_that_a_user_has_left_waiting_count_against_that_user_alone():
    apiserver, tasks = SlowApiserver(), TaskOwner()
    reviews, greedy, other = AccessReviews(apiserver, 60), Peer("a", (), math.inf), Peer("b", (), math.inf)
    left = [tasks.spawn(reviews.require(greedy, each)) for each in versions(MOST_WAITING)]
    await asyncio.sleep(0)
    for each in left:
        each.cancel()
    refused, admitted = (tasks.spawn(reviews.require(each, ENDPOINTS)) for each in (greedy, other))
    await asyncio.sleep(0)
    apiserver.answers.set()
    await admitted
    with pytest.raises(ApiError, match="reviews waiting"):
        await refused
    await reviews.require(greedy, ENDPOINTS)
    await reviews.close()


async def test_mirrors_that_never_listed_give_way_unless_they_are_read():
    upstreams = Upstreams(SlowApiserver(), 1000, 3600)
    with contextlib.ExitStack() as readers:
        for each in versions(MOST_MIRRORS):
            readers.enter_context(upstreams.reading(each, json_only=True))
        await asyncio.sleep(0)
        with pytest.raises(ApiError, match="at most"), upstreams.reading(ENDPOINTS, json_only=False):
            pass
    with upstreams.reading(ENDPOINTS, json_only=False):
        await asyncio.sleep(0)
        assert len(upstreams.running) == MOST_MIRRORS
    await upstreams.close()
    assert not upstreams.running


async def test_a_users_unfinished_frames_are_bounded_over_all_its_connections():
    held, tasks = Counter(), TaskOwner()
    writer = SimpleNamespace(is_closing=lambda: True)
    frame = protocol.PREFACE + protocol.LARGEST_FROM_HUB.to_bytes(4) + bytes(7 * 2**20)

    def connect(user):
        (reader := asyncio.StreamReader()).feed_data(frame)
        return tasks.spawn(Connection(reader, writer, Peer(user, (), math.inf), None, None, held).run())

    kept = [connect(user) for user in "aaab"]
    await eventually(lambda: held.total() == 4 * (7 * 2**20 + 4), "the frames to be read")
    await connect("a")
    assert not any(each.done() for each in kept)
    await tasks.close()
    assert not held


async def test_a_limit_that_is_passed_together_with_the_hello_closes_the_connection():
    reader, writer, tasks = asyncio.StreamReader(), SimpleNamespace(is_closing=lambda: True), TaskOwner()
    running = tasks.spawn(Connection(reader, writer, Peer("a", (), math.inf), None, None, Counter()).run())
    for _ in range(5):
        await asyncio.sleep(0)
    messages = (
        protocol.Hello(3600),
        protocol.Subscribe(1, "/v1/services", "a" * protocol.LARGEST_SUBSCRIBE, False, None),
    )
    reader.feed_data(protocol.PREFACE + b"".join(map(protocol.encode, messages)))
    for _ in range(50):
        await asyncio.sleep(0)
    assert running.done()
