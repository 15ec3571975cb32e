from yurthub.config.values import FILTER_NAMES
from yurthub.filters.registry import FILTERS


def test_the_flags_know_every_filter():
    assert sorted(each.name for each in FILTERS) == sorted(FILTER_NAMES)
