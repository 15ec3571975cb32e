"""preStop hooks that need no container runtime. tests/cluster/test_inside.py runs a command in a real container."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from lab.processes import free_port
from yurthub.cli.node import restart
from yurthub.cli.node.runtime import Container

RUNTIME = SimpleNamespace(address=lambda _pod: "127.0.0.1", execute=lambda *_: 3)


def run(hook, ports=()):
    restart.run_pre_stop(RUNTIME, None, Container("id", "web", 0, True, False, 30, json.dumps(hook), json.dumps(ports)))


async def test_http_get_goes_to_the_pods_port_by_number_or_name():
    seen = []

    async def drain(request):
        seen.append((request.path_qs, request.headers.get("X-Reason")))
        return web.Response()

    async with RawTestServer(drain) as server:
        ports = [{"name": "other", "containerPort": free_port()}, {"name": "admin", "containerPort": server.port}]
        named = {"port": "admin", "path": "drain?now=1", "httpHeaders": [{"name": "X-Reason", "value": "stop"}]}
        for hook in (named, {"port": server.port}):
            await asyncio.to_thread(run, {"httpGet": hook}, ports)
    assert seen == [("/drain?now=1", "stop"), ("/", None)]


def test_sleep_ends_with_the_grace_period(monkeypatch):
    monkeypatch.setattr(restart, "time", SimpleNamespace(sleep=(slept := []).append))
    for seconds in (5, 500):
        run({"sleep": {"seconds": seconds}})
    assert slept == [5, 30]


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        ({"exec": {"command": ["false"]}}, "exited with 3"),
        ({"httpGet": {"port": "none"}}, "no port named none"),
        ({"tcpSocket": {"port": 80}}, "neither exec, httpGet nor sleep"),
        ([], "Expected `object`"),
    ],
)
def test_a_hook_that_fails_is_named_with_the_cause(hook, cause):
    with pytest.raises(restart.HookError, match=cause):
        run(hook)


def test_a_closed_port_is_a_failure_of_the_hook():
    with pytest.raises(restart.HookError, match="refused"):
        run({"httpGet": {"port": free_port(), "scheme": "HTTPS"}})
