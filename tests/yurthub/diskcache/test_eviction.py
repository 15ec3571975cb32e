from hypothesis import given
from hypothesis import strategies as st

from yurthub.diskcache.eviction import for_room, unused
from yurthub.diskcache.keys import HUB, NODE, Key, Kind, name_term
from yurthub.diskcache.tables import Collection, ObjectRow

ROWS = st.lists(st.tuples(st.sampled_from([NODE, HUB, "a pod"]), st.integers(1, 60), st.integers(0, 9), st.booleans()))


@given(ROWS, st.integers(60, 400))
def test_room_is_made_and_never_at_the_nodes_cost_while_a_pod_has_an_entry(rows, limit):
    sizes = {
        Collection(Key(Kind.LIST, owner, name=str(place)), used=used): size
        for place, (owner, size, used, _) in enumerate(rows)
    }
    gone = for_room(sizes, {each.key for each, row in zip(sizes, rows, strict=True) if row[3]}, limit, [])
    left = [each for each in sizes if each.key not in gone]
    assert sum(sizes[each] for each in left) <= limit
    assert bool(gone) == (sum(sizes.values()) > limit)
    if any(key.owner != "a pod" for key in gone):
        assert all(each.key.owner != "a pod" for each in left)


def test_what_is_larger_than_the_whole_cache_goes_alone_and_the_tokens_stay():
    huge, small, tokens = (Collection(Key(kind, NODE)) for kind in (Kind.LIST, Kind.OBJECT, Kind.TOKENS))
    assert for_room({huge: 101, small: 50, tokens: 200}, (), 100, []) == [huge.key]


def test_what_kubelet_asks_for_only_when_it_starts_is_kept_while_it_could_need_it():
    def secret(name):
        return Collection(Key(Kind.LIST, NODE, "/v1/secrets", "ns", "", (name_term(name),)))

    def discovery(owner):
        return Collection(Key(Kind.DOCUMENT, owner, name="/version"))

    csi_node = Collection(
        Key(Kind.OBJECT, NODE, "storage.k8s.io/v1/csinodes", "", "a"), held={"a": ObjectRow(1, "", 1, 1)}
    )
    watched, recent = Collection(Key(Kind.LIST, "dns", "/v1/namespaces")), secret("new")
    recent.used = 11
    own_pod = Collection(Key(Kind.OBJECT, "dns", "/v1/pods", "ns", "mounted"))
    kept = [secret("mounted"), csi_node, watched, recent, discovery("dns"), own_pod]
    stale = [secret("forgotten"), discovery("a deleted pod")]
    assert unused(kept + stale, {watched.key}, 10, [b"...mounted..."]) == [each.key for each in stale]

    dead = [Collection(Key(Kind.OBJECT, NODE, "/v1/pods", "ns", f"job-{n}"), used=n + 1) for n in range(20_000)]
    gone = for_room(dict.fromkeys([kept[0], csi_node, *dead], 1), (), 10**6, [b"...mounted..."])
    assert {key.resource for key in gone} == {"/v1/pods"}
