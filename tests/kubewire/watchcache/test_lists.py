"""A list's reply is made once, and is never that of another state, selector or view."""

import gzip
import json
import random

import pytest

from kubewire.api.negotiation import Encoding
from kubewire.watchcache.lists import ListBody, ListCache
from tests.support.mirrors import SHAPE, entry, query

QUERIES = [
    "",
    "labelSelector=tier%3Da",
    "labelSelector=tier%3Db",
    "fieldSelector=metadata.name%21%3Do1",
    *(f"limit={limit}" for limit in (1, 2, 3, 50)),
    *(f"resourceVersion={version}&resourceVersionMatch=Exact" for version in (10, 11)),
]


@pytest.mark.parametrize("seed", range(5))
async def test_a_kept_list_is_what_a_new_one_would_be(cacher, api, seed):
    rng, mirror = random.Random(seed), cacher.mirror
    mirror.advance(11)
    for _ in range(150):
        if rng.random() < 0.1:
            mirror.apply("MODIFIED", entry(f"o{rng.randrange(5)}", mirror.version + 1, {"tier": rng.choice("ab")}))
        elif rng.random() < 0.05:
            mirror.advance(mirror.version + 1)
        text, path = rng.choice(QUERIES), rng.choice(["/api/v1/endpoints", "/api/v1/namespaces/none/endpoints"])
        page, listed = query(text, path=path).page(mirror), await api.read(f"{path}?{text}")
        assert listed["metadata"] == page.metadata
        assert listed["items"] == [json.loads(each.raw) for each in page.entries]


async def test_a_body_is_kept_until_the_view_shows_something_else(cacher):
    lists, view = ListCache(cacher.mirror), cacher.view
    first = await lists.body(SHAPE, query(), view, Encoding.JSON)
    assert await lists.body(SHAPE, query("resourceVersion=0"), view, Encoding.JSON) is first
    for _ in view.changing_rule(lambda shape, shown: None, bool):
        pass
    hidden = await lists.body(SHAPE, query(), view, Encoding.JSON)
    assert [len(json.loads(b"".join(each.plain()))["items"]) for each in (first, hidden)] == [1, 0]


def test_readers_at_different_places_share_one_compression():
    pieces = [random.Random(number).randbytes(100) * 500 for number in range(20)]
    body, whole = ListBody(pieces), b"".join(pieces)
    early = body.deflated()
    begun = [next(early), next(early)]
    late = list(body.deflated())
    assert all(one is other for one, other in zip([*begun, *early], late, strict=True))
    assert gzip.decompress(b"".join(late)) == gzip.decompress(b"".join(body.stored())) == whole
    assert sum(map(len, late)) < len(whole) / 10
