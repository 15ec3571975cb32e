"""One function for each of the product's promises. Each yields the ways in which a history breaks it."""

from bisect import bisect_right

from tests.robustness.history import Listed, Watched


def _reads(history, kind):
    return ((client, read) for client in history.clients for read in client.reads if isinstance(read, kind))


def a_client_cannot_tell_the_hub_from_the_apiserver(history):
    for client, listed in _reads(history, Listed):
        if listed.items != history.state_at(listed.version):
            yield f"{client.name} listed a state at {listed.version} that the apiserver never had"
    true = set(history.truth)
    for client, watched in _reads(history, Watched):
        for event in watched.events:
            if event.type != "BOOKMARK" and event not in true:
                yield f"{client.name} got an event at {event.version} that the apiserver never sent"


def a_watch_is_ordered_and_whole_or_ends_with_410(history):
    versions = [change.version for change in history.truth]
    for client, watched in _reads(history, Watched):
        position = watched.start
        for event in watched.events:
            bookmark = event.type == "BOOKMARK"
            if event.version < position or (event.version == position and not bookmark):
                yield f"{client.name} got {event.version} after {position}: a duplicate, or out of order"
                continue
            passed = versions[bisect_right(versions, position) : bisect_right(versions, event.version - (not bookmark))]
            if passed:
                yield f"{client.name} has a gap: it missed {passed[0]} before {event.version}"
            position = event.version
        if watched.error not in (None, 410):
            yield f"{client.name} had a watch end with {watched.error}"


def unknown_is_never_empty_and_no_write_is_falsely_done(history):
    for client, listed in _reads(history, Listed):
        if not listed.items and history.state_at(listed.version):
            yield f"{client.name} was told that there is nothing"
    made = {(change.key, change.version) for change in history.truth}
    for key, version in history.acknowledged:
        if (key, version) not in made:
            yield f"a write of {key} at {version} was reported as done, but the apiserver has none"


def nobody_reads_what_the_apiserver_had_not_allowed(history):
    for client in history.clients:
        if not client.allowed and client.reads:
            yield f"{client.name} is forbidden, but read"


def every_node_still_works(history):
    """For a history that ends after the faults have."""
    for client in history.clients:
        if client.allowed and client.cache() != history.state_at(float("inf")):
            yield f"{client.name} did not reach the apiserver's last state"


def only_the_leader_writes(history):
    for write in history.store_writes:
        if write.writer != write.holder:
            yield f"a second writer: lease {write.writer} wrote to store {write.store} while {write.holder} led"


PROMISES = (
    a_client_cannot_tell_the_hub_from_the_apiserver,
    a_watch_is_ordered_and_whole_or_ends_with_410,
    unknown_is_never_empty_and_no_write_is_falsely_done,
    nobody_reads_what_the_apiserver_had_not_allowed,
    every_node_still_works,
    only_the_leader_writes,
)


def violations(history):
    return [f"{promise.__name__}: {broken}" for promise in PROMISES for broken in promise(history)]
