"""For how long a leader runs a mirror that only its followers read, once the pool's view no longer asks for it."""

import asyncio
from types import SimpleNamespace

import pytest

from kubewire.runtime.tasks import Signal, TaskOwner, now
from kubewire.watchcache.cacher import Cacher
from poolapi.protocol import NEWEST, Fence, PoolView, copy_name
from poolapi.topology import NARROWABLE, Narrowing
from tests.support.virtual_time import run_on_virtual_time
from yurthub.mirrors.registry import MirrorRegistry

RESOURCE = min(NARROWABLE, key=str)


class Controller:
    """A mirror that no source has filled yet."""

    proven = from_disk = live = declined = False
    gateway_problem, bytes_served = "", 0

    def __init__(self, resource, narrowing):
        self.resource, self.narrowing, self.changed, self.cacher = resource, narrowing, Signal(), Cacher()
        self.name, self.run = copy_name(resource, narrowing.id if narrowing else ""), asyncio.Event().wait
        self.reflector, self.cloud_source = SimpleNamespace(following=None), object()
        self.close = self.flush = self.narrow = lambda *_: None


class Scope(set):
    def __init__(self):
        super().__init__([RESOURCE])
        self.resources, self.optional, self.on_change = self, (), []


def seconds_run_after(change, *, narrowed):
    async def scenario():
        name = copy_name(RESOURCE, Narrowing().id if narrowed else "")
        view = PoolView("", "store", None, (name,), {}, {}, leader_heard=True, protocol=NEWEST)
        membership = SimpleNamespace(view=view, fence=Fence("store", 1), changed=Signal(), report_changed=Signal())
        membership.coordinators = SimpleNamespace(view=None)
        registry = MirrorRegistry(
            SimpleNamespace(mirror_idle_timeout=1800),
            Scope(),
            membership,
            SimpleNamespace(on_restore=[]),
            meters=None,
            link=SimpleNamespace(changed=Signal()),
            saved=None,
            gateway=SimpleNamespace(changed=Signal(), narrows=True),
            make_controller=Controller,
        )
        registry.narrow(Narrowing())
        (tasks := TaskOwner()).spawn(registry.manage())
        await asyncio.sleep(1)
        assert [each.name for each in registry.controllers(RESOURCE)] == [name]
        membership.view = membership.fence = None
        began = now()
        change(registry)
        while registry.controllers(RESOURCE) and now() < began + 60:
            membership.changed.notify()
            await asyncio.sleep(0.1)
        await tasks.close()
        await registry.close()
        return now() - began

    return run_on_virtual_time(scenario())


@pytest.mark.parametrize("narrowed", [False, True])
def test_it_outlasts_a_short_loss_of_the_coordinator(narrowed):
    assert 10 < seconds_run_after(lambda _: None, narrowed=narrowed) < 16


def test_a_narrowed_one_stops_at_once_if_it_lacks_endpoints_that_readers_are_now_shown():
    assert seconds_run_after(lambda registry: registry.narrow(None), narrowed=True) == 0
