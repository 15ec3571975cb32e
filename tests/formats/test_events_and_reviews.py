from kubewire.api.negotiation import Encoding
from kubewire.api.resources import Resource
from kubewire.limits import MIB
from tests.formats.test_released_formats import restore
from tests.support.reviews import ACCESS_REVIEWS, TOKEN_REVIEWS, question
from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.store import CacheStore
from yurthub.diskcache.writes import review_store
from yurthub.site.events import tables
from yurthub.site.events.event import Event
from yurthub.site.events.journal import Journal
from yurthub.site.events.tally import Tally


async def test_a_journal_of_events_of_format_1(tmp_path):
    restore("events-1.sql", tmp_path / "events.db")
    journal = Journal(tmp_path / "events.db", MIB, Tally())
    await journal.open()
    rows = [await journal.read(each) for each in list(journal.shares)]
    events = [Event.parse(row.api_group, row.body, Encoding.JSON) for row in rows]
    assert [(row.author, row.source, row.pod, row.kept_at) for row in rows] == [
        ("node", "Pod/shop/web", "", 7),
        ("system:serviceaccount:shop:app", "uid-1", "web", 7),
    ]
    assert [(each.namespace, each.name, each.progress[0]) for each in events] == [("shop", "a", 3), ("shop", "b", 2)]
    assert rows[0].key == tables.key_of("node", Resource("", "v1", "events"), "shop", "a")
    await journal.close()


async def test_the_answers_to_reviews_of_format_1(tmp_path):
    restore("cache-1-reviews.sql", tmp_path / "cache.db")
    (tmp_path / "cache.db.reviews").touch()
    (key := tmp_path / "key").write_text("the key of the sample, which protects nothing\n")
    store = CacheStore(tmp_path, Keyring(key, tmp_path))
    await store.open()
    answers, scrapes = review_store.ReviewStore(store, None), {"verb": "get", "path": "/metrics"}
    asked = (
        question(TOKEN_REVIEWS, {"token": "sample", "audiences": ["a"]}),
        question(ACCESS_REVIEWS, {"user": "scraper", "groups": ["a", "b"], "nonResourceAttributes": scrapes}),
    )
    assert [await answers.status(review_store.key_of("node", "", each)) for each in asked] == [
        {"authenticated": True, "user": {"username": "scraper"}},
        {"allowed": False, "reason": "no"},
    ]
    await store.close()
