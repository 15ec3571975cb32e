import asyncio

from tests.support.virtual_time import run_on_virtual_time
from yurthub.identity.defaults import Learnt
from yurthub.identity.lease_homes import REMEMBER_SECONDS, LeaseHomes


async def test_a_new_hub_knows_nothing_and_has_no_earlier_holder_to_wait_for():
    homes = LeaseHomes(Learnt(), in_pool=False)
    assert not homes.known
    homes.learn(("shop/a",))
    assert (homes.known, homes.all) == (True, [("shop/a",)])


async def test_a_hub_that_ran_without_the_patterns_has_used_the_cloud():
    assert LeaseHomes(Learnt(node="a"), in_pool=False).known
    homes = LeaseHomes(Learnt(node="a"), in_pool=True)
    assert not homes.known
    homes.learn(("shop/a",))
    assert homes.all == [("shop/a",), ()]


def test_each_former_value_is_forgotten_in_its_own_time():
    async def run():
        homes = LeaseHomes(Learnt(node="a", site_leases=("shop/a",), former_site_leases=((),)), in_pool=True)
        await asyncio.sleep(REMEMBER_SECONDS - 1)
        homes.learn(("shop/*",))
        await asyncio.sleep(1)
        homes.forget_old()
        return homes.all

    assert run_on_virtual_time(run()) == [("shop/*",), ("shop/a",)]
