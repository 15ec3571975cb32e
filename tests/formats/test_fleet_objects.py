"""A pool's settings, a Hub's report and a Pool, as an earlier release left them in the cluster."""

import json
from pathlib import Path

from coordinator.manager.fleet import marks, overview, turns
from coordinator.manager.fleet.objects import KnownHub, KnownPool, SiteNode
from coordinator.manager.policy import timestamp
from poolapi.fleet import hub_object
from poolapi.pool_settings import KEY, SettingsRollout

NOW = timestamp("2027-01-15T10:00:00Z")


def sample(name):
    return Path(__file__).with_name(name).read_text().strip()


HUB, POOL = (json.loads(sample(name)) for name in ("hub-v1alpha1-report.json", "pool-v1alpha1.json"))
ROLLOUT = sample("settings-1.json")


def test_settings_of_format_1_keep_their_revision():
    """With another revision for the same settings, an upgrade would restart every hub."""
    pool, published = KnownPool.of(POOL), SettingsRollout.of({"data": {KEY: ROLLOUT}})
    assert (published.turn, str(published)) == ("till-2", ROLLOUT)
    wanted = SettingsRollout.wanting(pool.settings, pool.retry)
    assert (wanted.revision, wanted.settings) == (published.revision, published.settings)


def test_a_hub_of_v1alpha1_loses_no_field_and_its_mark_stands():
    hub = KnownHub.of(HUB)
    assert json.loads(json.dumps(hub_object("till-1", "6a1f", hub.status)["status"])) == HUB["status"]
    assert marks.wanted_mark(hub, heard=False, overdue=False) == hub.mark


def test_a_pool_of_v1alpha1_is_not_written_again():
    pool, nodes = KnownPool.of(POOL), [SiteNode("till-1", "shop", False, KnownHub.of(HUB).status)]
    plan = turns.plan(pool.settings, pool.retry, None, nodes)
    assert overview.pool_status(nodes, plan, pool.generation, pool.status, NOW + 60) == POOL["status"]
