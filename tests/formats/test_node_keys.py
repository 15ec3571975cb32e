"""The manager's record of each node's current key."""

import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from coordinator.manager.node_keys import NodeKeys, config_map_of, decode
from coordinator.manager.policy import NodeKey
from poolapi.contract import ClusterSettings

SAMPLE = (Path(__file__).parent / "node-key-1.json").read_text()


def test_format_1_and_where_it_is_kept():
    assert decode(SAMPLE) == NodeKey("sha256:" + "7886" * 16, 1798210000, 1829746000)
    assert config_map_of("till-1") == "yurthub-node-keys-2"


@pytest.mark.parametrize("text", ["", "{", "[]", SAMPLE.replace('"format":1', '"format":2')])
def test_one_that_cannot_be_read_is_not_taken_for_none(text):
    assert decode(text) == NodeKey.unreadable()


class ConfigMaps(dict):
    async def put(self, wanted):
        self[wanted["metadata"]["name"]] = wanted


async def test_a_record_goes_only_once_its_node_has_gone_and_its_certificate_recovers_nothing():
    present, recent, old, last = [name for n in range(200) if config_map_of(name := f"n{n}") == config_map_of("n0")][:4]
    settings, nodes = ClusterSettings("own", recovery_window="1h"), SimpleNamespace(items={present: None})
    keys = NodeKeys(SimpleNamespace(config_maps=ConfigMaps(), settings=settings, nodes=nodes))
    for node, ended_ago in ((present, 7200), (recent, 60), (old, 7200), (last, 0)):
        await keys.put(node, NodeKey(node, 0, int(time.time()) - ended_ago))
    assert [node for node in (present, recent, old, last) if keys.get(node)] == [present, recent, last]
