"""For how long a 401 is repeated, and to whom. On virtual time."""

import asyncio

import pytest

from kubewire.api.request_info import parse_request
from kubewire.client.messages import BufferedResponse, Request, make_headers
from kubewire.runtime.tasks import now
from tests.support.virtual_time import run_on_virtual_time
from yurthub.upstream.refusals import Refusals

APISERVERS = {"audit-id": "1", "content-length": "2"}


class Caller:
    def __init__(self, valid_from, headers=APISERVERS):
        self.refusals, self.sent, self._valid_from, self._headers = Refusals(), [], valid_from, headers
        self.metered = []

    async def _send(self, request):
        self.sent.append(request)
        await asyncio.sleep(0.05)
        return BufferedResponse(200 if now() >= self._valid_from else 401, make_headers(self._headers), b"{}")

    async def get(self, target="/api/v1/pods", token="a"):
        request = Request("GET", target, make_headers({"authorization": token} if token else {}))
        reply = await self.refusals.send(request, info=parse_request("GET", target), as_node=False, send=self._send)
        reply.on_bytes = self.metered.append
        assert await reply.read() == b"{}"
        return reply.status


@pytest.mark.parametrize("valid_from", [0.1, 1, 5, 30, 300])
def test_a_token_works_again_within_as_long_as_it_was_refused_and_within_ten_seconds(valid_from):
    async def run():
        caller = Caller(valid_from)
        while await caller.get() == 401:
            await asyncio.sleep(0.1)
        late = now() - valid_from
        assert [await caller.get(), caller.sent[-1].needs_http1] == [200, False]
        return late, len(caller.sent)

    late, sent = run_on_virtual_time(run())
    assert late < min(valid_from, 10) + 0.3
    assert sent < 12 + valid_from / 10


def test_of_many_retries_at_once_one_is_sent_and_another_token_is_not_held():
    async def run():
        caller = Caller(float("inf"))
        await caller.get()
        await asyncio.sleep(60)
        await asyncio.gather(*(caller.get() for _ in range(50)), caller.get(token="b"))
        return [(each.headers[0][1], each.needs_http1) for each in caller.sent]

    assert run_on_virtual_time(run()) == [(b"a", False), (b"a", True), (b"b", False)]


def test_an_old_401_is_not_repeated_while_the_apiserver_is_asked_again():
    async def run():
        caller = Caller(valid_from=1)
        assert await caller.get() == 401
        await asyncio.sleep(3600)
        return await asyncio.gather(*(caller.get() for _ in range(5)))

    assert run_on_virtual_time(run()) == [200] * 5


def test_a_401_for_an_anonymous_caller_speaks_only_for_its_path():
    """An apiserver can be set to take anonymous requests for some paths alone."""
    allowed = "/api/v1/namespaces/kube-public/configmaps/cluster-info"

    async def run():
        caller = Caller(float("inf"))
        for _ in range(2):
            await asyncio.sleep(60)
            await caller.get(token="")
        for target in ("/api/v1/pods", allowed):
            await caller.get(target, token="")
        return [each.target for each in caller.sent]

    assert run_on_virtual_time(run()) == ["/api/v1/pods", "/api/v1/pods", allowed]


def test_a_repeated_401_does_not_count_as_bytes_of_the_link():
    async def run():
        caller = Caller(float("inf"))
        for _ in range(50):
            await caller.get()
            await asyncio.sleep(0.1)
        return caller

    caller = run_on_virtual_time(run())
    assert len(caller.metered) == len(caller.sent) < 10


@pytest.mark.parametrize(
    ("target", "headers"),
    [
        ("/apis/metrics.k8s.io/v1beta1/pods", APISERVERS | {"x-kubernetes-pf-flowschema-uid": "1"}),
        ("/api/v1/namespaces/a/pods/b/log", APISERVERS),
        ("/api/v1/pods", {"content-length": "2"}),
    ],
    ids=["an aggregated API's", "kubelet's", "a balancer's"],
)
def test_a_401_that_is_not_the_apiservers_own_is_never_repeated(target, headers):
    async def run():
        caller = Caller(float("inf"), headers)
        for _ in range(20):
            await caller.get(target)
        return [each.needs_http1 for each in caller.sent]

    assert run_on_virtual_time(run()) == [False] + [True] * 19
