"""What the hub's own watches cost a bad link in an hour, on virtual time."""

import asyncio
import contextlib
from collections import Counter
from types import SimpleNamespace

import pytest

from kubewire.client.messages import Response
from kubewire.client.rest import RestClient
from kubewire.errors import LinkError
from kubewire.reflector.informer import Collection
from kubewire.runtime.tasks import Signal, do_nothing
from tests.support.virtual_time import run_on_virtual_time
from yurthub.upstream.informers import NodeInformer


class Reply(Response):
    def __init__(self, seconds, *parts):
        super().__init__(200, [(b"content-type", b"application/json")])
        self._seconds, self._parts = seconds, list(parts)

    def close(self):
        pass

    async def _read(self):
        await asyncio.sleep(self._seconds)
        self._seconds, part = 0, self._parts.pop() if self._parts else b""
        if isinstance(part, Exception):
            raise part
        return part


def informer_on(asked, list_seconds, watch_seconds, *watch_end):
    async def send(request):
        asked[verb := "watch" if "watch=" in request.target else "list"] += 1
        listed = b'{"metadata":{"resourceVersion":"5"},"items":[]}'
        return Reply(watch_seconds, *watch_end) if verb == "watch" else Reply(list_seconds, listed)

    return NodeInformer(RestClient(send, []), Collection("/api/v1/nodes"))


@pytest.mark.parametrize(
    ("server", "lists"),
    [
        pytest.param((90, 0, LinkError("reset")), range(5, 20), id="a slow list is no steady watch"),
        pytest.param((0, 30, LinkError("reset")), range(10, 25), id="watches that are reset back off"),
        pytest.param((0, 120), [1], id="a watch that a proxy ends is resumed"),
        pytest.param((0, 1900), [1], id="a quiet watch is renewed without a list"),
    ],
)
def test_lists_in_an_hour(server, lists):
    async def hour():
        link = SimpleNamespace(beats_after_failure=0, changed=Signal())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(3600):
                await informer_on(asked, *server).run_on(link, lambda: True, do_nothing)

    asked = Counter()
    run_on_virtual_time(hour())
    assert asked["list"] in lists


def test_a_long_back_off_ends_when_the_link_is_ready_again():
    async def lists_after_a_refused_credential():
        link, asked = SimpleNamespace(beats_after_failure=0, changed=Signal(), healthy=True), Counter()
        informer = informer_on(asked, 0, 0, LinkError("reset"))
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(informer.run_on(link, lambda: link.healthy, do_nothing))
            while asked["list"] < 12:
                await asyncio.sleep(1)
            for link.healthy in (False, True):
                link.changed.notify()
                await asyncio.sleep(0.1)
            running.cancel()
        return asked["list"]

    assert run_on_virtual_time(lists_after_a_refused_credential()) == 13
