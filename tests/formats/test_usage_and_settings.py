"""The counts and the pool's settings, as an earlier release left them on a node."""

import shutil
from pathlib import Path

import msgspec

from poolapi.fleet import LinkBytes
from yurthub.cli.install.configuration import settings_from
from yurthub.fleet.pool_settings import SettingsChange
from yurthub.fleet.usage import UsageRecord

HERE = Path(__file__).parent


def test_usage_of_format_1():
    sample = (HERE / "usage-1.json").read_bytes().strip()
    record = msgspec.json.decode(sample, type=UsageRecord)
    assert msgspec.json.encode(record) == sample
    assert record.link_bytes == LinkBytes("2027-01-30", 17_300_000, 519_000_000, 0, 88_000_000)
    record.end_outage(1801274400.5)
    assert [each.seconds for each in record.outages] == [3600, 5400]


def test_a_pools_settings_of_format_1(tmp_path):
    shutil.copy(HERE / "pool-settings-1.json", tmp_path / "pool-settings.json")
    change = SettingsChange(settings_from(["--root-dir", str(tmp_path), "--node-name", "till-1"]))
    settings = change.settings
    assert (settings.cache_max_size, settings.enable_relay, len(settings.pool_scope_resources)) == (2**30, True, 2)
    assert (change.status.revision, change.status.state) == ("90d2e4c1aa", "Undone")
    assert msgspec.json.encode(change.stored.record) == (HERE / "pool-settings-1.json").read_bytes().strip()
