import asyncio

import pytest

from kubewire.errors import ApiError, LinkError
from kubewire.runtime.tasks import now
from poolapi.site_leases import LeaseUpdate, LeaseWrite
from tests.support.virtual_time import run_on_virtual_time
from yurthub.site.leases.client import LeaseStoreClient


class Server:
    def __init__(self, name, silent=False, fails_until=0):
        self.name, self.silent, self.fails_until, self.reads, self.writes = name, silent, fails_until, 0, 0

    async def read_leases(self, store, after, wait):
        self.reads += 1
        await asyncio.sleep(1000 if self.silent else 0.001)
        if now() < self.fails_until:
            raise LinkError(f"{self.name} has no quorum")
        return LeaseUpdate(self.name, 1, ())

    async def write_lease(self, write):
        self.writes += 1
        await asyncio.sleep(1000)


async def timed(work):
    began = now()
    try:
        return (await work).store, round(now() - began, 1)
    except ApiError as error:
        return f"{error.code} {error}", round(now() - began, 1)


def test_a_dead_coordinator_costs_a_moment_once():
    dead, alive = Server("dead", silent=True), Server("alive")
    client = LeaseStoreClient(lambda: [dead, alive], str)

    async def twice():
        return [await timed(client.read("", 0)) for _ in range(2)]

    assert (run_on_virtual_time(twice()), dead.reads) == ([("alive", 0.3), ("alive", 0)], 1)


def test_an_election_of_etcd_is_waited_out_and_a_lasting_failure_is_not():
    server = Server("a", fails_until=2)
    client = LeaseStoreClient(lambda: [server], str)

    async def story():
        found, server.fails_until = [await timed(client.read("", 0))], 1000
        return found + [await timed(client.read("", 0)) for _ in range(2)]

    refused = "503 the site's Leases cannot be served: a has no quorum"
    assert run_on_virtual_time(story()) == [("a", 2.1), (refused, 3), (refused, 0)]


def test_with_no_coordinator_the_cause_is_named_at_once():
    client = LeaseStoreClient(list, lambda: "its pod has not started")
    assert run_on_virtual_time(timed(client.read("", 0))) == (
        "503 the site's Leases cannot be served: its pod has not started",
        0,
    )


def test_a_write_that_is_not_answered_is_not_repeated_nor_reported_as_done():
    servers = [Server("a"), Server("b")]
    client = LeaseStoreClient(lambda: servers, str)

    async def story():
        await client.read("", 0)
        await client.write(LeaseWrite("a", "a/b", 0, "x"))

    with pytest.raises(ApiError, match="may or may not have been made"):
        run_on_virtual_time(story())
    assert [each.writes for each in servers] == [1, 0]
