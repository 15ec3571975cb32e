"""What an earlier release stored still opens whole."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from aiohttp.test_utils import make_mocked_request

from coordinator.manager.tolerations import PodTerms
from coordinator.server.replica import Replica
from coordinator.server.store.embedded import EmbeddedStore
from kubewire.api.request_info import parse_request
from kubewire.api.resources import ENDPOINT_SLICES
from kubewire.errors import ApiError
from kubewire.mirror import Mirror
from kubewire.pki.pem import Pem
from kubewire.runtime.clock import Clock
from poolapi.identity import PoolIdentity
from poolapi.protocol import FeedState
from tests.support.mirrors import query
from yurthub.authz.authorizer import DelegatingAuthorizer, attributes_of
from yurthub.authz.decisions import DecisionStore
from yurthub.certificates.pool import IssuedPoolCertificate
from yurthub.cli.main import daemon_parser
from yurthub.config import load_settings
from yurthub.credentials.node import NodeCredential
from yurthub.diskcache import tables
from yurthub.diskcache.cache import DiskCache
from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.origin import CacheOrigin
from yurthub.diskcache.writes.handlers import WriteHandlers
from yurthub.diskcache.writes.token_requests import TokenRequests
from yurthub.filters.inputs import InputTracker
from yurthub.filters.list_history import ListHistory
from yurthub.pool.coordinators import Coordinators
from yurthub.request.caller import NODE, Caller
from yurthub.request.context import RequestContext
from yurthub.upstream.timekeeping import Timekeeper

SAMPLES = Path(__file__).parent


def restore(sample, path):
    with closing(sqlite3.connect(path)) as file:
        file.executescript((SAMPLES / sample).read_text())


async def test_a_store_of_format_1(tmp_path):
    restore("store-1.sql", tmp_path / "store.db")
    store = await EmbeddedStore.open(tmp_path)
    await (replica := Replica(store, "pool")).load()
    view, mirror = replica.view(), replica.copies["/v1/endpoints"].cacher.mirror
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
    access = DelegatingAuthorizer(None, None, decisions := DecisionStore(tmp_path))
    await access.start()
    pod = Caller(False, [(b"authorization", b"Bearer sample")])
    asked = [(NODE, "labelSelector=a"), (pod, "watch=1"), (pod, "labelSelector=a")]
    assert [await access.remembers(caller, attributes_of(query(text))) for caller, text in asked] == [True, False, None]
    await decisions.close()


async def test_an_offline_cache_of_format_1(tmp_path):
    restore("cache-1.sql", tmp_path / "cache.db")
    (key := tmp_path / "key").write_text("the key of the sample, which protects nothing\n")
    with closing(sqlite3.connect(tmp_path / "cache.db")) as sql:
        assert list(tables.faults(sql, Keyring(key, tmp_path))) == []
    flags = f"--kubeconfig=none --node-name=pool1-a --root-dir={tmp_path}"
    flags += f" --disk-cache-path={tmp_path} --cache-key-file={key}"
    cache = DiskCache(
        settings := load_settings(daemon_parser(), flags.split()), SimpleNamespace(time_last_heard=0), None
    )
    await cache.start()
    writes = WriteHandlers(cache, [TokenRequests(cache, None, None)])

    async def answer(target, method="GET", body=None):
        request = make_mocked_request(method, target, {"Accept": "application/vnd.kubernetes.protobuf, */*"})
        context = RequestContext(request, parse_request(method, target), [], NODE)
        context.body = body
        return b"".join([chunk async for chunk in (await (writes.replay if body else cache.answer)(context)).chunks])

    assert b"till" in await answer("/api/v1/pods?fieldSelector=spec.nodeName%3Dpool1-a")
    assert b"c2FtcGxl" in await answer("/api/v1/namespaces/default/secrets/safe")
    assert b"sample" in await answer("/api/v1/namespaces/default/serviceaccounts/app/token", "POST", b'{"spec":{}}')
    with pytest.raises(ApiError, match="not found"):
        await answer("/apis/storage.k8s.io/v1/csinodes/pool1-a")
    assert (
        cache.tokens.owner(Caller(False, [(b"authorization", b"Bearer sample")])) == "system:serviceaccount:default:app"
    )
    await cache.mirrors.resume(ENDPOINT_SLICES, mirror := Mirror())
    assert mirror.snapshot().keys == ["default/web"]
    tracker = InputTracker(settings, None, Mock(), cache.store, Mock(), Mock())
    assert tracker.inputs.topologies == {"default/kubernetes": "node"}
    assert ListHistory(cache.store).altered_in_earlier_run("kube-proxy", ENDPOINT_SLICES) == ["default"]
    await cache.close()


def test_a_certificate_of_format_1():
    assert PoolIdentity.of(Pem.read(SAMPLES / "node-1.crt").certificates()[0]) == PoolIdentity("pool", "node", "a")


def test_a_hubs_certificates_of_format_1(tmp_path):
    """The keys in the sample were made for it, by a cluster that no longer exists."""
    shutil.copytree(SAMPLES / "hub-1", tmp_path, dirs_exist_ok=True)
    flags = f"--root-dir {tmp_path} --node-name pool1-a --server-addr cloud --enable-coordinator --nodepool-name pool1"
    settings = load_settings(daemon_parser(), flags.split())
    node, origin = NodeCredential(settings, has_run=True), CacheOrigin(tmp_path / "cache", tmp_path, "pool1-a")
    credential = node.load()
    assert (credential.key_pair, round((node.held.expires - node.held.issued) / 60)) == (node.own.pair, 10)
    assert (origin.differs(credential.authority), bool(origin.differs(Pem.read(SAMPLES / "node-1.crt")))) == ("", True)
    coordinators = Coordinators(2)
    pool = IssuedPoolCertificate(coordinators, Mock(), settings, None, Mock())
    assert PoolIdentity.of(pool.held.leaf) == PoolIdentity("pool1", "node", "pool1-a")
    assert coordinators.server.startswith("https://127.0.0.3:")


def test_a_noted_time_of_format_1(tmp_path):
    (tmp_path / "time.json").write_bytes((SAMPLES / "time-1.json").read_bytes())
    Timekeeper(tmp_path, clock := Clock(lambda: 0, lambda: 0))
    assert clock.now() == 1798210000


def test_a_pods_own_tolerations_of_format_1():
    annotations = {"yurthub.io/own-tolerations": (SAMPLES / "own-tolerations-1.json").read_text()}
    assert PodTerms.of({"metadata": {"annotations": annotations}, "spec": {}}).own == (300, 60)
