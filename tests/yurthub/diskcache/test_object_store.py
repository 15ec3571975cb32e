"""Whatever the order in which replies arrive, the cache does not go back to an older version."""

import json

import pytest

from kubewire.api.negotiation import Encoding
from kubewire.api.options import parse_options
from kubewire.api.request_info import parse_request
from kubewire.codec.forms import Form, Layout
from yurthub.diskcache.cache_request import CacheRequest
from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.keys import NODE, Key, Kind
from yurthub.diskcache.object_store import ObjectStore
from yurthub.diskcache.store import CacheStore, StoredObject

JSON, LAYOUT = Form(Encoding.JSON), Layout("v1", "Pod", "PodList")
PODS = Key(Kind.LIST, NODE, "/v1/pods", "", "", ("field spec.nodeName=a",), "json")
NAME = "ns/pod"


def item(version, uid="one"):
    return StoredObject(version, uid, json.dumps({"metadata": {"resourceVersion": str(version)}}).encode())


class Node:
    def __init__(self, folder):
        self.store = CacheStore(folder, Keyring(None, folder))
        self.object_store = ObjectStore(self.store, "a")

    def sends(self, method="GET", query=""):
        api = parse_request(method, f"/api/v1/namespaces/ns/pods/pod?{query}")
        get = parse_request("GET", f"/api/v1/namespaces/ns/pods/pod?{query}")
        return CacheRequest(NODE, get, parse_options(get), "", self.object_store.requests.begin(api))

    def gets(self, read, version, uid="one"):
        self.object_store.take_object(read, JSON, LAYOUT, item(version, uid))

    def writes(self, version, uid="one"):
        self.object_store.take_object(self.sends("PATCH"), JSON, LAYOUT, item(version, uid), written=True)

    def lists(self, version, pod=None):
        self.object_store.take_list(PODS, LAYOUT, version, {NAME: pod} if pod else {})

    def sees(self, version, pod):
        self.object_store.take_event(self.store.collections[PODS], version, {NAME: pod})

    @property
    def version(self):
        """Of what a get is answered with: 404 for an absence, and None if the cache cannot say."""
        found = self.object_store.find(self.sends())
        return found and (found.collection.held[NAME].version if NAME in found.collection.held else 404)


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def test_a_slow_get_does_not_undo_a_write(node):
    slow = node.sends()
    node.writes(20)
    node.gets(slow, 10)
    assert node.version == 20


def test_a_slow_404_does_not_undo_a_create_but_a_later_one_does(node):
    slow = node.sends()
    node.writes(20)
    node.object_store.take_404(slow)
    assert node.version == 20
    node.object_store.take_404(node.sends())
    assert node.version == 404


def test_a_slow_404_does_not_undo_an_event(node):
    node.lists(10)
    slow = node.sends()
    node.sees(20, item(20))
    node.object_store.take_404(slow)
    assert node.version == 20


def test_a_404_from_the_apiservers_cache_does_not_undo_a_write_that_no_read_has_shown(node):
    node.writes(20)
    node.object_store.take_404(node.sends(query="resourceVersion=0"))
    assert node.version == 20
    node.gets(node.sends(), 20)
    node.object_store.take_404(node.sends(query="resourceVersion=0"))
    assert node.version == 404
    node.gets(node.sends(), 20)
    assert node.version == 20


def test_a_slow_get_does_not_bring_back_what_an_event_removed(node):
    node.lists(10, item(10))
    slow = node.sends()
    node.sees(20, None)
    node.gets(slow, 10)
    assert node.version is None


def test_no_get_list_or_event_brings_back_a_deleted_object_but_its_successor_counts(node):
    node.lists(10, item(10))
    node.object_store.take_deletion(node.sends("DELETE"), "one", 0)
    node.gets(node.sends(), 11)
    node.sees(12, item(12))
    node.lists(13, item(12))
    assert node.version == 404
    node.sees(30, item(30, "two"))
    assert node.version == 30


def test_a_slow_reply_to_a_delete_does_not_remove_the_successor(node):
    node.lists(10, item(10))
    slow = node.sends("DELETE")
    node.sees(30, item(30, "two"))
    node.object_store.take_deletion(slow, "one", 0)
    assert node.version == 30


def test_an_older_list_does_not_replace_a_newer_one_or_count_its_pods_as_gone(node):
    node.lists(20, item(20))
    node.lists(10)
    assert (node.version, node.object_store.gone_pods) == (20, {})
