from yurthub.offline.forms import Layout
from yurthub.offline.holdings import Holdings
from yurthub.offline.keys import NODE, Key, Kind
from yurthub.offline.sealing import Keyring
from yurthub.offline.store import Item, Store


def test_a_pod_that_an_older_list_left_out_is_gone_only_until_it_is_seen_again(tmp_path):
    holdings = Holdings(store := Store(tmp_path, Keyring(None, tmp_path)), "a")
    key, layout = (
        Key(Kind.LIST, NODE, "/v1/pods", "", "", ("field spec.nodeName=a",), "json"),
        Layout("v1", "Pod", "PodList"),
    )
    holdings.take_list(key, layout, 20, pods := {"ns/pod": Item(20, "uid", b"{}")})
    holdings.take_list(key, layout, 10, {})
    assert "uid" in holdings.gone_pods
    holdings.take_event(store.collections[key], 20, pods)
    assert "uid" not in holdings.gone_pods
