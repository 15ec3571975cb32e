from dataclasses import replace

import pytest

from kubewire.mirror import Mirror
from poolapi.protocol import FeedState, ResourceHead
from tests.support.mirrors import SHAPE, filled
from yurthub.mirrors.source_choice import SourceChooser, SourceKind
from yurthub.pool.facts import Contact, PoolFacts

CLOUD, COORDINATOR = SourceKind.CLOUD, SourceKind.COORDINATOR
FED = PoolFacts(Contact.MADE, feed=FeedState.LIVE, head=ResourceHead("g", SHAPE, "one", floor=5, version=20))
UNLED = replace(FED, feed=FeedState.UNLED)
STARTING = replace(FED, feed=FeedState.STARTING, head=None)


def origins(mirror, *timeline):
    chooser = SourceChooser(grace=30, election_time=4)
    return [chooser.choose(now, facts, mirror).origin for now, facts in timeline]


@pytest.mark.parametrize(
    "facts",
    [
        PoolFacts(Contact.OFF),
        PoolFacts(Contact.LOST),
        replace(FED, leading=True),
        replace(FED, feed=FeedState.DECLINED),
    ],
)
def test_the_cloud_is_read_at_once_when_the_pool_cannot_feed_this_hub(facts):
    assert origins(filled(), (0, FED), (1, facts)) == [COORDINATOR, CLOUD]


def test_a_follower_waits_out_the_grace_period_and_returns_when_the_pool_is_fed():
    timeline = [(0, FED), (10, UNLED), (39, STARTING), (40, UNLED), (41, STARTING), (42, FED), (43, UNLED)]
    assert origins(filled(), *timeline) == [COORDINATOR] * 3 + [CLOUD] * 2 + [COORDINATOR] * 2


def test_a_follower_waits_longer_than_the_grace_period_for_a_leader_that_is_listing():
    assert origins(filled(), (0, FED), (1, UNLED), (20, STARTING), (300, STARTING), (301, UNLED)) == [
        COORDINATOR
    ] * 4 + [CLOUD]


def test_the_grace_period_starts_again_when_the_hubs_own_link_returns():
    offline = replace(UNLED, cloud_healthy=False)
    assert origins(filled(), (0, FED), (1, offline), (99, offline), (100, UNLED), (129, UNLED), (130, UNLED)) == [
        COORDINATOR
    ] * 5 + [CLOUD]


def test_an_empty_mirror_waits_briefly_for_an_election_and_longer_for_a_first_list():
    assert origins(Mirror(), (0, PoolFacts(Contact.PENDING)), (3, UNLED), (4, UNLED)) == [None, None, CLOUD]
    assert origins(Mirror(), (0, STARTING), (599, STARTING), (600, STARTING)) == [None, None, CLOUD]


def test_a_hub_on_the_cloud_returns_only_if_that_costs_its_clients_no_410():
    lost = PoolFacts(Contact.LOST)
    assert origins(filled(4), (0, lost), (1, FED), (2, replace(FED, cloud_healthy=False))) == [
        CLOUD,
        CLOUD,
        COORDINATOR,
    ]
    assert origins(filled(4), (0, lost), (1, replace(FED, cloud_expired=True))) == [CLOUD, COORDINATOR]
    assert origins(filled(5), (0, lost), (1, FED)) == [CLOUD, COORDINATOR]


def test_a_choice_that_time_alone_will_change_says_when():
    assert SourceChooser(grace=30, election_time=4).choose(7, UNLED, filled()).review_at == 37
