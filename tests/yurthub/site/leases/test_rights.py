"""When the cloud is asked about a caller, and how long a request waits for it. On virtual time."""

import asyncio
from types import SimpleNamespace

from kubewire.errors import ApiError
from kubewire.runtime.tasks import now
from tests.support.virtual_time import run_on_virtual_time
from yurthub.authz.authorizer import credential_of
from yurthub.request.caller import Caller
from yurthub.site.leases.rights import LeaseRights, Question

POD = Caller(False, [(b"authorization", b"Bearer one")])
OTHER = Caller(False, [(b"authorization", b"Bearer two")])
ROUND_TRIP = 0.25


class World:
    """Stands for the authorizer, and for the cloud behind it."""

    def __init__(self):
        self.on_forgotten, self.link = [], SimpleNamespace(down=False)
        self.denied, self.silent_for, self.revoked = set(), set(), False
        self.asked, self.stored = [], {}
        self.rights = LeaseRights(self, self.link)

    async def ask_now(self, caller, attributes):
        self.asked.append((attributes["verb"], attributes["name"]))
        if caller.credential in self.silent_for:
            await asyncio.sleep(15)
            return None
        await asyncio.sleep(ROUND_TRIP)
        if self.revoked:
            self.stored.clear()
            for callback in self.on_forgotten:
                callback(credential_of(caller))
            raise ApiError(401, "Unauthorized", "Unauthorized")
        allowed = self.stored[caller.credential, *attributes.values()] = attributes["verb"] not in self.denied
        return allowed

    async def remembers(self, caller, attributes):
        return self.stored.get((caller.credential, *attributes.values()))

    def user_name(self, caller):
        return "pod"

    async def use(self, verb, name="a", caller=POD, whole=False):
        """Returns the status code, and how long the request waited."""
        began = now()
        try:
            await self.rights.require(caller, Question(verb, "shop", name))
        except ApiError as error:
            return error.code, now() - began
        self.rights.learn(caller, "shop", name, whole_namespace=whole)
        return 200, now() - began

    async def keep_using(self, verb, seconds):
        answers = []
        for _ in range(seconds // 2):
            await asyncio.sleep(2)
            answers.append(await self.use(verb))
        return answers


def in_a_world(test):
    async def run():
        world = World()
        await test(world)
        await world.rights.close()

    return lambda: run_on_virtual_time(run())


@in_a_world
async def test_renewals_never_wait_and_cost_one_review_a_minute(world):
    assert await world.use("get") == (200, ROUND_TRIP)
    assert set(await world.keep_using("update", 3000)) == {(200, 0)}
    assert 48 <= world.asked.count(("update", "a")) <= 51
    once = [(verb, "a") for verb in ("create", "delete", "get", "list", "patch", "watch")] + [("create", "")]
    assert [world.asked.count(each) for each in once] == [1] * 7
    await world.keep_using("update", 1000)
    assert [world.asked.count(each) for each in once] == [2] * 7


@in_a_world
async def test_no_renewal_waits_on_a_link_that_has_died_in_silence(world):
    await world.use("update")
    await world.keep_using("update", 10)
    world.silent_for.add(POD.credential)
    assert set(await world.keep_using("update", 600)) == {(200, 0)}
    assert await world.use("delete") == (200, 0)
    assert await world.use("get", "never-asked") == (503, 15)


@in_a_world
async def test_an_old_decision_is_used_after_two_seconds_and_the_next_at_once(world):
    await world.use("get")
    await asyncio.sleep(1000)
    world.silent_for.add(POD.credential)
    assert [await world.use(verb) for verb in ("get", "update")] == [(200, 2), (200, 0)]


@in_a_world
async def test_a_revocation_holds_within_the_minute_and_a_grant_within_ten_seconds(world):
    await world.use("update")
    world.denied.add("update")
    assert [code for code, _ in await world.keep_using("update", 70)] == [200] * 30 + [403] * 5
    world.denied.clear()
    assert (await world.keep_using("update", 10))[-1][0] == 200


@in_a_world
async def test_another_callers_failing_reviews_do_not_put_off_a_revocation(world):
    await world.use("update")
    world.silent_for.add(OTHER.credential)
    world.denied.add("update")

    async def fail_for_ever():
        await asyncio.gather(*(fail_after(each) for each in range(100)))

    async def fail_after(seconds):
        await asyncio.sleep(seconds)
        await world.use("get", f"x{seconds}", OTHER)

    _, answers = await asyncio.gather(fail_for_ever(), world.keep_using("update", 70))
    assert answers[-1][0] == 403


@in_a_world
async def test_a_token_that_the_cloud_has_rejected_is_not_used_offline(world):
    await world.use("update")
    await asyncio.sleep(1)
    world.revoked = True
    assert (await world.keep_using("update", 70))[-1][0] == 401
    world.link.down = True
    assert await world.use("update") == (503, 0)


@in_a_world
async def test_a_right_to_the_whole_namespace_covers_a_new_name_offline(world):
    world.denied.add("delete")
    await world.use("get", whole=True)
    await asyncio.sleep(1000)
    world.link.down = True
    assert [await world.use(verb, "new") for verb in ("update", "delete")] == [(200, 0), (503, 0)]
    assert await world.use("delete") == (403, 0)


@in_a_world
async def test_learning_that_failed_is_taken_up_again(world):
    await world.rights.require(POD, Question("get", "shop", "a"))
    world.silent_for.add(POD.credential)
    await world.keep_using("get", 20)
    world.silent_for.clear()
    await world.keep_using("get", 40)
    world.link.down = True
    assert await world.use("update") == (200, 0)


@in_a_world
async def test_a_revoked_role_takes_with_it_the_verbs_that_were_not_in_use(world):
    await world.use("get", whole=True)
    await asyncio.sleep(1)
    world.denied = {"get", "list", "watch", "create", "update", "patch", "delete", "deletecollection"}
    assert (await world.keep_using("get", 130))[-1][0] == 403
    world.link.down = True
    await asyncio.sleep(200)
    assert {(await world.use(verb, name))[0] for verb in world.denied - {"deletecollection"} for name in ("a", "")} == {
        403
    }
