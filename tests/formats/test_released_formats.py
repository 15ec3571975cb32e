"""What an earlier release stored still opens whole."""

import sqlite3
from contextlib import closing
from pathlib import Path

from coordinator.pki import PoolIdentity
from coordinator.protocol import FeedState
from coordinator.replica import Replica
from coordinator.store.embedded import EmbeddedStore
from kubewire.tls import Pem
from tests.support.mirrors import query
from yurthub.access import Access, attributes_of
from yurthub.decisions import Decisions
from yurthub.identity import NODE, Caller

SAMPLES = Path(__file__).parent


def restore(sample, path):
    with closing(sqlite3.connect(path)) as file:
        file.executescript((SAMPLES / sample).read_text())


async def test_a_store_of_format_1(tmp_path):
    restore("store-1.sql", tmp_path / "store.db")
    store = await EmbeddedStore.open(tmp_path)
    await (replica := Replica(store, "pool")).load()
    view, mirror = replica.view(), replica.copies["/v1/endpoints"].served.mirror
    assert (view.leader.node, view.feed("/v1/endpoints"), await store.keep_alive(view.leader.lease)) == (
        "a",
        FeedState.LIVE,
        True,
    )
    assert (mirror.epoch, mirror.version, mirror.snapshot().keys, mirror.snapshot(10).keys) == (
        "one",
        13,
        ["ns/y"],
        ["ns/x"],
    )
    assert [event.type for event in mirror.events_after(10)] == ["ADDED", "DELETED"]
    await store.close()


async def test_access_decisions_of_format_1(tmp_path):
    restore("access-1.sql", tmp_path / "access.db")
    access = Access(None, None, decisions := Decisions(tmp_path))
    pod = Caller(False, [(b"authorization", b"Bearer sample")])
    asked = [(NODE, "labelSelector=a"), (pod, "watch=1"), (pod, "labelSelector=a")]
    assert [await access.remembers(caller, attributes_of(query(text))) for caller, text in asked] == [True, False, None]
    await decisions.close()


def test_a_certificate_of_format_1():
    assert PoolIdentity.of(Pem.read(SAMPLES / "node-1.crt").certificates()[0]) == PoolIdentity("pool", "node", "a")
