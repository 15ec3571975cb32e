"""The hub's copy of the store, when replies are late, overlap, or come from another life of the store."""

import asyncio
import random

import pytest

from kubewire.errors import ApiError, conflict, unavailable
from poolapi.site_leases import LeaseRecord, LeaseUpdate
from tests.support.virtual_time import run_on_virtual_time
from yurthub.site.leases.lease import to_stored
from yurthub.site.leases.replica import LeaseReplica
from yurthub.site.leases.writes import Outcome


def counter(count):
    return {"metadata": {"name": "a", "namespace": "shop"}, "spec": {"leaseTransitions": count}}


def count_in(lease):
    return lease["spec"]["leaseTransitions"] if lease else 0


class SlowStore:
    """Has one Lease, and a short history. Each request and reply is delayed at random."""

    problem = ""

    def __init__(self, rng):
        self._rng, self.lives, self.reads, self.fails = rng, 0, 0, False
        self.begin_again(0)

    def begin_again(self, count):
        self.lives += 1
        self.log = [LeaseRecord("shop/a", self._rng.randrange(1, 10**6), to_stored(counter(count)))]

    def put(self, body):
        self.log = [*self.log[-3:], LeaseRecord("shop/a", self.log[-1].version + self._rng.randint(1, 3), body)]
        return self.log[-1].version

    async def _delay(self):
        await asyncio.sleep(self._rng.expovariate(10))

    async def read(self, store, after, wait):
        self.reads += 1
        await self._delay()
        if self.fails:
            raise unavailable("no quorum")
        whole = store != str(self.lives) or after < self.log[0].version
        records = self.log[-1:] if whole else [each for each in self.log if each.version > after]
        update = LeaseUpdate(str(self.lives), self.log[-1].version, tuple(records), whole)
        await self._delay()
        return update

    async def write(self, write):
        await self._delay()
        if (write.store, write.expected) != (str(self.lives), self.log[-1].version):
            raise conflict("changed")
        return self.put(write.body)


@pytest.mark.parametrize("seed", range(10))
def test_a_confirmed_read_has_every_earlier_write_and_the_mirror_never_goes_back(seed):
    async def run():
        rng = random.Random(seed)
        store, written, seen = SlowStore(rng), [0], [0]
        replica = LeaseReplica(store)

        async def write():
            for count in range(1, 100):
                await asyncio.sleep(rng.expovariate(10))
                store.begin_again(count) if rng.random() < 0.1 else store.put(to_stored(counter(count)))
                written.append(count)

        async def read():
            while written[-1] < 99:
                at_least = written[-1]
                try:
                    await replica.confirm()
                except ApiError:
                    continue
                seen.append(count_in(replica.get("shop/a")))
                assert seen[-1] >= max(at_least, seen[-2])

        await asyncio.gather(write(), *(read() for _ in range(6)))
        assert (len(seen) > 100, replica.mirror.epochs_begun > 2) == (True, True)

    run_on_virtual_time(run())


def test_a_swap_that_loses_is_decided_again():
    def add_one(old):
        return Outcome(200, new := counter(count_in(old) + 1), to_stored(new))

    async def run():
        store = SlowStore(random.Random(0))
        outcomes = await asyncio.gather(*(LeaseReplica(store).swap("shop/a", add_one) for _ in range(8)))
        outcomes.sort(key=lambda each: int(each.reply["metadata"]["resourceVersion"]))
        assert [count_in(each.reply) for each in outcomes] == [*range(1, 9)]

    run_on_virtual_time(run())


def test_the_store_is_polled_only_for_a_watch_and_its_failure_ends_that():
    async def run():
        store, ended = SlowStore(random.Random(0)), asyncio.Event()
        replica = LeaseReplica(store)
        async with replica.following(ended.set):
            store.put(to_stored(counter(1)))
            await replica.cacher.changed.until(lambda: count_in(replica.get("shop/a")) == 1)
        reads = store.reads
        await asyncio.sleep(60)
        assert (store.reads, ended.is_set()) == (reads, False)
        async with replica.following(ended.set):
            store.fails = True
            await ended.wait()

    run_on_virtual_time(run())


def test_a_lease_that_cannot_be_read_is_a_problem_and_never_a_missing_lease():
    async def run():
        store = SlowStore(random.Random(0))
        await (replica := LeaseReplica(store)).confirm()
        store.put('{"apiVersion":"coordination.k8s.io/v2"}')
        with pytest.raises(ApiError, match="cannot read") as refusal:
            await replica.confirm()
        assert (refusal.value.code, replica.problem) == (503, refusal.value.message)

    run_on_virtual_time(run())
