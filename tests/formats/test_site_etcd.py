"""What a coordinator finds of its etcd member and of the site's Leases, and the roster on its pod."""

import json
import shutil
from pathlib import Path

from coordinator.server.leases.local_etcd import LocalEtcd
from coordinator.server.leases.table import LeaseTable
from coordinator.server.store import Put
from kubewire.runtime.tasks import TaskOwner
from poolapi.etcd_roster import Roster
from poolapi.site_leases import LeaseRecord, LeaseWrite
from tests.robustness.model_etcd import store_in_memory

HERE = Path(__file__).parent


def test_format_1_of_the_roster():
    roster = Roster.parse((HERE / "etcd-roster-1.json").read_bytes())
    assert (roster.own, roster.voters) == ("b", 1)
    assert [(each.pod, each.host, each.leaving) for each in roster.entries] == [
        ("a", "192.0.2.1", True),
        ("b", "2001:db8::2", False),
    ]


async def test_format_1_of_a_member_is_taken_up(tmp_path):
    etcd = LocalEtcd(shutil.copytree(HERE / "etcd-member-1", tmp_path / "etcd"), "127.0.0.1", 10275)
    await etcd.open()
    await etcd.close()
    assert (etcd.sealed, [each.peer_url for each in etcd.admission.members]) == (True, [etcd.peer_url])


async def test_format_1_of_the_leases_keys_keeps_its_versions_and_its_age():
    store, keys = store_in_memory(), json.loads((HERE / "lease-store-1.json").read_text())
    await store.transact([], [Put(key, value.encode()) for key, value in keys.items()])
    table, tasks = LeaseTable(store), TaskOwner()
    tasks.spawn(table.follow())
    found = await table.read("", 0, 0)
    assert found.records == (LeaseRecord("shop/orders", 179876160012345602, "text"),)
    assert await table.write(LeaseWrite(found.store, "shop/orders", found.version, "more", min_age=3600))
    await tasks.close()
