"""A hub's side of a change of settings, on virtual time. The cloud, the link and the daemon's restarts are models."""

import asyncio
import itertools
import json
import random
from types import SimpleNamespace

import pytest

from kubewire.client.dial import Endpoint
from kubewire.errors import LinkError
from kubewire.runtime.tasks import Signal, TaskOwner, now
from poolapi.pool_settings import ALLOWED, KEY, NO_SETTINGS, SettingsRollout
from tests.support.virtual_time import run_on_virtual_time
from yurthub.cli.install.configuration import settings_from
from yurthub.config import SETTING_NAMES
from yurthub.config.loading import _FIELDS
from yurthub.fleet.pool_settings import FALLBACK_SECONDS, MOST_TRIALS, PoolSettings, SettingsChange
from yurthub.fleet.trial import REACH_SECONDS, RENEW_SECONDS
from yurthub.identity.defaults import completed
from yurthub.identity.stored_settings import with_pool_settings

NOWHERE, OWN = "https://127.0.0.1:1", "https://own.example:6443"
GOOD, CUTS_OFF, STOPS_KUBELET = {"cache-max-size": "1Gi"}, {"server-addr": NOWHERE}, {"lb-mode": "priority"}
"""No allowed value is known to stop kubelet, so the model pretends that this one does."""


def own_settings(folder, *flags):
    return settings_from(["--root-dir", str(folder), "--node-name", "till", *flags])


class Node:
    def __init__(self, folder, *flags):
        self.own, self._tasks = own_settings(folder, *flags), TaskOwner()
        self.link = SimpleNamespace(healthy=False, relayed=False, problem="no answer", changed=Signal())
        self.identity = SimpleNamespace(pool_record=None, is_in_no_pool=False, changed=Signal())
        self.credential = SimpleNamespace(verify=True)
        self.dead, self.node_session = {NOWHERE}, SimpleNamespace()
        self.config_map, self.line_is_up, self.watch_lags = {"metadata": {"name": "p", "namespace": "n"}}, True, False
        self.reported, self.starts, self.renewals = None, [], 0
        self.boot()

    def boot(self):
        self._tasks.cancel()
        self.change = SettingsChange(self.own)
        self._start()

    def _start(self, why=""):
        self._tasks.cancel()
        self.running, self.link.healthy, self.identity.pool_record = self.change.settings, False, None
        self.starts.append((now(), self.running, self.reported))
        self.component = PoolSettings(self.change, self, self.link, self.identity, self._report, self._start)
        for loop in (self._live, *self.component.loops().values()):
            self._tasks.spawn(loop()).add_done_callback(self._ended)

    def _ended(self, task):
        self.died = not task.cancelled() or self.died

    died = False

    async def _live(self):
        while True:
            await asyncio.sleep(1)
            working = [each for each in self.running.server_addr or [OWN] if each not in self.dead]
            has_own_link = self.line_is_up and bool(working)
            self.node_session.endpoint = Endpoint.parse([*working, OWN][0])
            self.link.relayed = self.running.enable_relay and not has_own_link
            self.link.healthy = has_own_link or self.link.relayed
            if self.link.healthy:
                self.renewals += (self.running.lb_mode != "priority" or bool(self.change.fallback)) and round(
                    now()
                ) % 10 == 0
                self.reported = self.change.status
                self.identity.pool_record = self.identity.pool_record if self.watch_lags else self.config_map
            self.link.changed.notify()
            self.identity.changed.notify()

    async def _report(self):
        await self.call("PATCH", "hub")
        self.reported = self.change.status

    async def call(self, method, path, query=None):
        await asyncio.sleep(0.1)
        if not self.link.healthy:
            raise LinkError("no answer")
        return {"items": [self.config_map]} if query else {"spec": {"renewTime": self.renewals}}

    def publish(self, settings, turn="till", retry=""):
        wanted = SettingsRollout.wanting(settings, retry)
        self.config_map = self.config_map | {
            "data": {KEY: str(SettingsRollout(wanted.revision, wanted.settings, turn))}
        }
        return wanted.revision

    async def outcome(self, settings, seconds=180, **how):
        revision = self.publish(settings, **how)
        await asyncio.sleep(seconds)
        assert self.reported.revision == revision
        return self.reported.state, self.reported.message

    async def close(self):
        await self._tasks.close()
        assert not self.died


def scenario(*flags):
    def decorate(play):
        def test(tmp_path):
            async def run():
                node = Node(tmp_path, *flags)
                await play(node)
                await node.close()

            run_on_virtual_time(run())

        return test

    return decorate


@scenario("--cache-max-size", "2Mi", "--log-level", "error")
async def test_a_setting_overrides_the_nodes_own_outlives_a_reboot_with_no_cloud_and_can_be_taken_back(node):
    assert await node.outcome(GOOD) == ("Applied", "")
    node.line_is_up = False
    node.boot()
    for settings in (node.running, completed(node.own)):
        assert (settings.cache_max_size, settings.log_level) == (2**30, "error")
    assert node.component.status()["poolSettings"]["inForce"] == GOOD
    node.line_is_up = True
    assert await node.outcome({}) == ("Applied", "")
    assert (node.running, node.reported.revision) == (node.own, NO_SETTINGS)


@scenario()
async def test_nothing_changes_on_another_nodes_turn_nor_when_the_key_goes(node):
    node.publish(GOOD, turn="other")
    await asyncio.sleep(300)
    assert (node.reported, len(node.starts)) == (None, 1)
    await node.outcome(GOOD)
    node.config_map = node.config_map | {"data": {}}
    await asyncio.sleep(300)
    assert node.running.cache_max_size == 2**30


@scenario()
async def test_settings_that_cut_the_hub_off_are_undone_before_the_node_is_missed_and_tried_once(node):
    await node.outcome(GOOD)
    state, why = await node.outcome(GOOD | CUTS_OFF, seconds=3600)
    assert (state, why) == ("Undone", "the hub did not reach the cloud within 25s: no answer")
    (began, tried, _), (ended, back, _) = node.starts[2:]
    assert (tried.server_addr, back.server_addr, back.cache_max_size) == ((NOWHERE,), None, 2**30)
    assert ended - began < 30
    node.boot()
    assert (await node.outcome(GOOD | CUTS_OFF))[0] == "Undone"
    assert len(node.starts) == 5
    assert (await node.outcome(GOOD | CUTS_OFF, retry="2"))[0] == "Undone"
    assert len(node.starts) == 7
    assert await node.outcome(GOOD) == ("Applied", "")
    assert len(node.starts) == 7


@scenario("--enable-relay")
async def test_a_neighbours_link_passes_a_trial_of_anything_but_the_way_to_the_cloud(node):
    assert (await node.outcome(CUTS_OFF))[0] == "Undone"
    node.line_is_up = False
    assert await node.outcome(GOOD) == ("Applied", "")


@scenario("--server-addr", OWN)
async def test_a_node_whose_pools_address_is_retired_returns_by_its_own_and_can_be_corrected(node):
    old, new = "https://old.example:6443", "https://new.example:6443"
    assert await node.outcome({"server-addr": old}) == ("Applied", "")
    node.dead.add(old)
    node.boot()
    await asyncio.sleep(FALLBACK_SECONDS + 10)
    assert (node.link.healthy, node.running.server_addr) == (True, (old, OWN))
    assert f"so the hub uses the node's own, {OWN}" in "".join(node.component.problems())
    assert await node.outcome({"server-addr": new}) == ("Applied", "")
    assert (node.running.server_addr, any(node.component.problems())) == ((new,), False)


@scenario()
async def test_an_outage_restarts_no_hub_that_uses_its_own_address(node):
    await node.outcome(GOOD)
    node.line_is_up = False
    await asyncio.sleep(3600)
    assert len(node.starts) == 2


@scenario()
async def test_lower_limits_of_the_cache_apply_only_once_the_trial_has_passed(node):
    def limits(it):
        return it.cache_max_size, it.cache_max_idle, it.event_journal_size, len(it.cache_exclude_resources)

    lower = {"cache-max-size": "16Mi", "cache-max-idle": "24h", "event-journal-size": 0}
    lower["cache-exclude-resources"] = ["/v1/secrets"]
    assert (await node.outcome(lower | CUTS_OFF))[0] == "Undone"
    assert await node.outcome(lower) == ("Applied", "")
    assert [limits(it) for _, it, _ in node.starts] == [*[limits(node.own)] * 4, (2**24, 86400, 0, 1)]


@scenario()
async def test_settings_under_which_kubelet_stops_renewing_are_undone(node):
    assert await node.outcome(STOPS_KUBELET) == ("Undone", "kubelet did not keep renewing its Lease within 60s")
    assert node.running == node.own


@scenario()
async def test_an_outage_during_a_trial_is_not_blamed_on_the_settings(node):
    node.publish(GOOD)
    await node.link.changed.until(lambda: node.change.trial)
    node.line_is_up = False
    await asyncio.sleep(3600)
    assert (node.running, node.change.status.state) == (node.own, "Applying")
    node.line_is_up = True
    assert await node.outcome(GOOD) == ("Applied", "")


@scenario()
async def test_settings_that_crash_the_hub_are_given_up(node):
    node.publish(GOOD)
    crashes = 0
    while await node.link.changed.until(lambda: node.change.trial, 600):
        crashes += 1
        node.boot()
        assert node.running == node.own
    assert (crashes, node.reported.state) == (MOST_TRIALS, "Undone")


@scenario()
async def test_a_turn_that_the_manager_has_taken_back_is_not_used(node):
    node.line_is_up = False
    node.publish(GOOD)
    node.identity.pool_record, node.watch_lags, node.line_is_up = node.config_map, True, True
    node.publish(GOOD, turn="other")
    await asyncio.sleep(60)
    node.watch_lags = False
    await asyncio.sleep(60)
    assert (len(node.starts), node.reported.state, node.reported.revision) == (1, "Applied", NO_SETTINGS)


@scenario()
async def test_a_node_that_leaves_its_pool_returns_to_its_own_settings(node):
    await node.outcome(GOOD)
    node.config_map, node.identity.is_in_no_pool = None, True
    await asyncio.sleep(180)
    assert (node.running, node.reported.state) == (node.own, "Applied")


@scenario("--ignore-pool-settings", "cache-max-size")
async def test_a_node_can_keep_its_own(node):
    assert await node.outcome(GOOD | {"log-level": "debug"}) == ("Applied", "the node keeps its own cache-max-size")
    assert (node.running.cache_max_size, node.running.log_level) == (node.own.cache_max_size, "debug")


@scenario()
async def test_nothing_is_tried_that_could_not_be_saved(node):
    (node.own.root_dir / "pool-settings.json").mkdir()
    state, why = await node.outcome(GOOD)
    assert (state, "pool-settings.json cannot be saved" in why, len(node.starts)) == ("Refused", True, 1)


@scenario()
async def test_a_node_that_would_trust_any_server_is_not_sent_to_another(node):
    node.credential.verify = False
    state, why = await node.outcome({"server-addr": "https://other.example"})
    assert (state, "does not pin the cluster's CA" in why) == ("Refused", True)


@scenario()
async def test_stored_settings_that_the_nodes_file_now_contradicts_do_not_keep_the_hub_from_starting(node):
    await node.outcome({"leader-elect-renew-deadline": "12s"})
    node.own = own_settings(node.own.root_dir, "--leader-elect-lease-duration", "11s")
    node.boot()
    assert (node.running, node.change.status.state) == (node.own, "Refused")
    assert "the pool's settings are not in force: --leader-elect-lease" in list(node.component.problems())[1]


@pytest.mark.parametrize(
    "content", ["", "{", "[]", '{"format": 2, "node": "till", "settings": {"log-level": "debug"}}']
)
def test_a_damaged_or_newer_file_and_another_nodes_count_for_nothing(tmp_path, content):
    for text in (content, json.dumps({"node": "other", "settings": {"log-level": "debug"}})):
        (tmp_path / "pool-settings.json").write_text(text)
        assert SettingsChange(own_settings(tmp_path)).settings.log_level == "info"


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"cache-max-size": "lots"}, "cache-max-size: 'lots' is not"),
        ({"cache-max-siez": "1Gi"}, "unknown setting 'cache-max-siez' (did you mean cache-max-size?)"),
        ({"cacheMaxSize": "1Gi"}, "did you mean cache-max-size"),
        ({"--log-level": "debug"}, "did you mean log-level"),
        ({"kubeconfig": "/tmp/mine"}, "kubeconfig cannot be set from the cloud"),
        ({"node-users": ["1000"]}, "node-users cannot be set from the cloud"),
        ({"ignore-pool-settings": []}, "cannot be set from the cloud"),
        ({"log-level": None}, "log-level has no value"),
        ({"log-level": {"a": 1}}, "log-level must be one value"),
        ({"pool-scope-resources": ["/v1/secrets"]}, "Secrets cannot be pool-scope"),
        ({"heartbeat-healthy-threshold": 1000}, "must be at most 10 when it is set from the cloud"),
        ({"heartbeat-timeout-seconds": 3600}, "would take 14410s to notice an outage, and the limit is 120s"),
        ({"heartbeat-interval-seconds": 113}, "would take 121s"),
        ({"heartbeat-failed-retry": 100}, "would take 212s"),
        ({"max-open-watches": 1}, "must be at least 1000"),
        ({"coordinator-grace-period": "24h"}, "must be at most 5m"),
        ({"leader-elect-lease-duration": "24h"}, "must be at most 5m"),
        ({"leader-elect-retry-period": "1ms"}, "must be at least 500ms"),
        ({"mirror-idle-timeout": "1ms"}, "must be at least 1m"),
        ({"cache-max-size": "1Mi"}, "must be at least 16Mi"),
        ({"cache-max-idle": "1s"}, "must be at least 24h"),
        ({"cache-exclude-resources": ["/v1/pods"]}, "kubelet cannot start offline without pods"),
        ({"leader-elect-renew-deadline": "1h"}, "must be longer than --leader-elect-renew-deadline"),
    ],
)
def test_an_invalid_setting_is_refused_with_its_reason_and_the_valid_ones_beside_it_too(tmp_path, settings, why):
    async def run():
        node = Node(tmp_path)
        state, message = await node.outcome({"lb-mode": "rr"} | settings)
        await node.close()
        assert (state, len(node.starts), node.change.settings) == ("Refused", 1, node.own)
        assert why in message

    run_on_virtual_time(run())


def test_values_may_be_typed_as_yaml_types_them(tmp_path):
    own = own_settings(tmp_path, "--access-server-through-hub=false")
    wanted = {"enable-relay": True, "max-open-watches": 2000, "cache-max-size": 2**30, "disabled-resource-filters": []}
    found = with_pool_settings(own, wanted | {"server-addr": "https://a, https://b"})
    assert (found.enable_relay, found.max_open_watches, found.cache_max_size) == (True, 2000, 2**30)
    assert (found.server_addr, found.disabled_resource_filters) == (
        ("https://a", "https://b"),
        own.disabled_resource_filters,
    )


def test_no_setting_from_the_cloud_names_a_credential_a_path_a_port_or_a_user():
    assert ALLOWED < SETTING_NAMES
    kinds = {_FIELDS[name].metadata["metavar"].partition("[")[0] for name in ALLOWED}
    assert kinds.isdisjoint({"FILE", "DIR", "TOKEN", "HASH", "USER", "GROUP", "PORT", "ADDRESS", "HOST:PORT"})


def test_the_value_of_a_key_that_is_not_allowed_never_leaves_the_manager():
    assert "abcdef" not in str(SettingsRollout.wanting({"join-token": "abcdef.0123456789abcdef"}))


@pytest.mark.parametrize("seed", range(25))
def test_no_order_of_changes_outages_and_crashes_strands_the_node(tmp_path, seed):
    def is_harmful(settings):
        return settings.server_addr or settings.lb_mode == "priority"

    async def run():
        node, chance = Node(tmp_path), random.Random(seed)
        for _ in range(40):
            match chance.randrange(4):
                case 0:
                    node.boot()
                case 1:
                    node.line_is_up = chance.random() < 0.7
                case _:
                    wanted = chance.choice([{}, GOOD, {"lb-mode": "rr"}, CUTS_OFF, STOPS_KUBELET, {"x": 1}])
                    node.publish(wanted, chance.choice(["till", "till", "other", ""]))
            await asyncio.sleep(chance.choice([0.05, 1, 10, 40, 120]))
            assert not is_harmful(SettingsChange(node.own).settings)
        node.line_is_up = True
        assert (await node.outcome(GOOD, seconds=600, retry="last"))[0] == "Applied"
        await node.close()
        return node.starts

    starts = run_on_virtual_time(run())
    for (began, settings, reported), (ended, *_) in itertools.pairwise(starts):
        if is_harmful(settings):
            assert (reported.state, ended - began <= REACH_SECONDS + RENEW_SECONDS) == ("Applying", True)
