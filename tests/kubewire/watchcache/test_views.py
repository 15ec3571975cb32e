import asyncio
import itertools
import json
import random

from kubewire.api.negotiation import Encoding
from kubewire.mirror import Mirror
from kubewire.runtime.tasks import first_of
from kubewire.watchcache.cache_watcher import CacheWatcher
from kubewire.watchcache.cacher import Cacher
from kubewire.watchcache.views import SharedTransform, TransformedView
from tests.support.mirrors import SHAPE, entry, filled, query

COLOURS = ["red", "green", "blue"]


def hiding(*colours):
    """What the lens has marked is hidden along with green."""
    return lambda _, each: None if ("green" if each.raw.endswith(b" ") else each.labels["colour"]) in colours else each


def marking(*colours):
    return lambda _, each: each.with_raw(each.raw + b" ") if each.labels["colour"] in colours else each


def test_a_watcher_that_lags_is_told_of_what_only_an_earlier_rule_showed_it():
    mirror = filled(10, [red := entry("a", 9, {"colour": "red"})])
    view = TransformedView(SharedTransform(mirror, lambda: None))
    list(view.changing_rule(hiding("blue"), bool))
    mirror.apply("MODIFIED", blue := entry("a", 11, {"colour": "blue"}))
    list(view.changing_rule(hiding("blue", "red"), bool))
    assert view.event("MODIFIED", blue, red) == ("DELETED", blue)

    mirror.apply("MODIFIED", later := entry("a", 12, {"colour": "red"}))
    assert view.event("MODIFIED", later, blue) is None


async def test_no_event_overtakes_the_corrections_however_many_pieces_they_take():
    cacher = Cacher()
    cacher.mirror.replace(SHAPE, "one", 10, [entry(f"o{each}", 9, {"colour": "red"}) for each in range(200)])
    watch = CacheWatcher(cacher, SHAPE, query("watch=1&resourceVersion=10"), Encoding.JSON, lambda: cacher.view)
    list(cacher.view.changing_rule(hiding("red"), bool))
    cacher.mirror.apply("ADDED", entry("new", 11, {"colour": "blue"}))
    batches, types = watch.batches(), []
    while "ADDED" not in types:
        types += [json.loads(line)["type"] for line in (await anext(batches)).splitlines()]
    await batches.aclose()
    assert types == ["DELETED"] * 200 + ["ADDED"]


def test_rules_change_in_one_step_and_every_difference_is_noted_whatever_happens_between_the_pieces():
    for seed in range(150):
        _interleave(random.Random(seed))


def _interleave(rng):
    mirror, versions = Mirror(history_limit=rng.choice([0, 10**6])), itertools.count(1)
    mirror.replace(SHAPE, "one", 0, [])
    view = TransformedView(transform := SharedTransform(mirror, lambda: None))
    rules, work = {transform: marking(), view: hiding()}, {}

    def changing_rule(part):
        colours = rng.sample(COLOURS, rng.randrange(3))
        rule = (marking if part is transform else hiding)(*colours)
        yield from part.changing_rule(rule if colours else None, bool)
        rules[part] = rule

    def truth():
        entries = mirror.snapshot().entries()
        return {each: (it := rules[view](SHAPE, rules[transform](SHAPE, each))) and it.raw for each in entries}

    for _ in range(100):
        before, serial, dice, part = truth(), view.serial, rng.random(), rng.choice([transform, view])
        if dice < 0.2:
            changed = entry(rng.choice("abcd"), next(versions), {"colour": rng.choice(COLOURS)})
            mirror.apply("DELETED" if dice < 0.03 else "MODIFIED", changed)
        elif dice < 0.23:
            mirror.replace(SHAPE, "one", mirror.version, [each.with_raw(each.raw) for each in before])
        elif part not in work:
            work[part] = changing_rule(part) if dice < 0.8 else part.catching_up()
        elif next(work[part], "ended"):
            del work[part]
        after = truth()
        differing = {each.key for each in after if before.get(each, after[each]) != after[each]}
        assert differing <= view.changed_since(serial)
        if rng.random() < 0.3:
            assert [each.raw for each in view.show_all(list(after))] == list(filter(None, after.values()))


def test_what_a_rule_leaves_alone_takes_no_memory_and_what_has_gone_is_let_go():
    mirror = filled(10, [entry(colour, 9, {"colour": colour}) for colour in COLOURS])
    transform = SharedTransform(mirror, lambda: None)
    list(transform.changing_rule(marking("red"), bool))
    assert [each.name for each in transform.altered()] == ["red"]
    mirror.apply("DELETED", entry("red", 11, {"colour": "red"}))
    assert transform.altered() == []


async def test_a_watcher_ahead_of_a_mirror_that_is_not_live_gets_the_lenss_changes_and_is_put_right_later():
    cacher = Cacher()
    cacher.mirror.replace(SHAPE, "one", 10, [entry(colour, 9, {"colour": colour}) for colour in COLOURS])

    async def events_until_quiet():
        asked = query("watch=1&resourceVersion=15")
        batches = CacheWatcher(cacher, SHAPE, asked, Encoding.JSON, lambda: cacher.view).batches()
        lines = []

        async def until_it_waits():
            while not cacher.fanout._waiting:
                await asyncio.sleep(0)

        async def read():
            async for batch in batches:
                lines.extend(map(json.loads, batch.splitlines()))

        await first_of(read(), until_it_waits())
        about = [(each["type"], each["object"]["metadata"]) for each in lines]
        return [(event_type, each["name"], each["resourceVersion"]) for event_type, each in about]

    list(cacher.transform.changing_rule(marking("red"), bool))
    cacher.view.repeat(["ns/blue"])  # the client's copy may be newer, and nothing says that it is wrong
    assert await events_until_quiet() == [("MODIFIED", "red", "15")]

    # The client had seen this deletion, and is between two watches when the mirror gets it.
    cacher.mirror.apply("DELETED", entry("red", 12, {"colour": "red"}))
    cacher.is_live = lambda: True
    assert ("DELETED", "red", "15") in await events_until_quiet()
