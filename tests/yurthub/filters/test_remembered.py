"""What filtering remembers of clients and Services is bounded, and the dead make room for the living."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from kubewire.api.resources import ENDPOINTS
from yurthub.filters import manager


@pytest.fixture
def filters(monkeypatch):
    monkeypatch.setattr(manager, "_MOST_REMEMBERED", 3)
    for name in ("ListHistory", "FilteredViews"):
        monkeypatch.setattr(manager, name, MagicMock())
    return manager.FilterManager(MagicMock(), MagicMock(), MagicMock(), MagicMock(), MagicMock(configuration={}))


def test_a_late_service_is_noticed_after_many_that_never_came(filters):
    chain = SimpleNamespace(resource=ENDPOINTS, inputs=SimpleNamespace(topologies={}), services={})
    for name in ("busy", "gone-1", "gone-2", "busy", "late"):
        filters._altered("kube-proxy", chain, SimpleNamespace(namespace="shop", name=name))
    assert list(filters._presumed) == ["shop/gone-2", "shop/busy", "shop/late"]
    filters._tracker.services = {"shop/late"}
    filters.refresh()
    assert (filters._presumptions_ended, list(filters._presumed)) == (1, ["shop/gone-2", "shop/busy"])


def test_a_client_is_recalled_after_many_that_never_came_back(filters):
    filters._admit, filters._client, filters._signature = lambda _: True, lambda _: "proxy", lambda _: "new"
    for token in (b"1", b"2", b"3", b"4"):
        caller = SimpleNamespace(credential=token)
        assert not filters.follow(SimpleNamespace(answered_by="cloud", filtered_as="old", caller=caller))
    assert [token for _, token in filters._must_relist] == [b"2", b"3", b"4"]
