"""One function for each of the product's promises. Each yields the ways in which a history breaks it."""

import math
from bisect import bisect_right

from tests.robustness.history import Listed

NOTICE_SECONDS = 45
"""How long a hub may take to notice that the cloud has stopped working, or works again."""
AT_ONCE_SECONDS = 1
NEWS_SECONDS = 60
"""How long the news that a node is back may take to reach the manager, or the reports against it to go stale."""


def _lists(history):
    return ((client, read) for client in history.clients for read in client.reads if isinstance(read, Listed))


def _untruths(branch, run):
    listed, *watches = run
    if listed.items != branch.state_at(listed.version):
        yield f"listed a state at {listed.version} that the apiserver never had"
    if not listed.items and branch.state_at(listed.version):
        yield "was told that there is nothing"
    true = set(branch.truth) if watches else ()
    for event in (event for watched in watches for event in watched.events):
        if event.type != "BOOKMARK" and event not in true:
            yield f"got an event at {event.version} that the apiserver never sent"


def _disorder(branch, run):
    versions = [change.version for change in branch.truth] if run[1:] else []
    for watched in run[1:]:
        position = watched.start
        for event in watched.events:
            bookmark = event.type == "BOOKMARK"
            if event.version < position or (event.version == position and not bookmark):
                yield f"got {event.version} after {position}: a duplicate, or out of order"
                continue
            passed = versions[bisect_right(versions, position) : bisect_right(versions, event.version - (not bookmark))]
            if passed:
                yield f"has a gap: it missed {passed[0]} before {event.version}"
            position = event.version
        if watched.error not in (None, 410):
            yield f"had a watch end with {watched.error}"


def _branches(history):
    """Each history that the cluster has had, the present one first, with the time at which it ended."""
    return [(math.inf, history), *reversed(history.lost)]


def _in_the_best_branch(history, faults_of):
    """A list and the watches after it must all be of one branch."""
    for client in history.clients:
        for run in client.runs():
            faults = (list(faults_of(branch, run)) for _, branch in _branches(history))
            yield from (f"{client.name} {fault}" for fault in min(faults, key=len))


def a_client_cannot_tell_the_hub_from_the_apiserver(history):
    return _in_the_best_branch(history, _untruths)


def a_watch_is_ordered_and_whole_or_ends_with_410(history):
    return _in_the_best_branch(history, _disorder)


def a_read_with_no_resource_version_shows_every_finished_write(history):
    def missed(branch, listed):
        finished = max((each.version for each in branch.truth if each.finished < listed.began), default=0)
        return listed.items != branch.state_at(max(listed.version, finished))

    for client, listed in _lists(history):
        # More than one only if a restore came during the read.
        branches = [branch for ended, branch in _branches(history) if ended >= listed.began]
        branches = branches[sum(at > listed.ended for at, _ in history.lost) :]
        if listed.consistent and not listed.warned and all(missed(each, listed) for each in branches):
            yield f"{client.name} missed a finished write in a list at {listed.version}, begun at {listed.began:.1f}s"


def _overlaps(spans, start, end):
    return any(began <= end and start <= ended for began, ended in spans)


def only_an_outage_brings_a_warning(history):
    """A slow link is none."""
    for client, listed in _lists(history):
        troubles = [*client.conditions.outages, *client.conditions.restarts]
        if listed.warned and not _overlaps(troubles, listed.began - NOTICE_SECONDS, listed.ended):
            yield f"{client.name} was warned at {listed.ended:.1f}s, while the cloud worked"


def in_an_outage_earlier_reads_are_answered(history):
    """Within `NOTICE_SECONDS` of its start, and at once after that. A restore drops what was read before it."""
    for client in history.clients:
        lists = [read for read in client.reads if isinstance(read, Listed) and read.consistent]
        for start, end in client.conditions.outages:
            restored = max((at for at, _ in history.lost if at < end), default=-math.inf)
            since = _noticed(client.conditions, restored)
            if not any(since <= each.began and each.ended < start and not each.warned for each in lists):
                continue
            for read in [*lists, *client.unanswered]:
                due = max(read.began + AT_ONCE_SECONDS, start + NOTICE_SECONDS)
                late = read.ended > due or (not isinstance(read, Listed) and read.began > start + NOTICE_SECONDS)
                restarted = _overlaps(client.conditions.restarts, read.began - NOTICE_SECONDS, read.ended)
                if late and start < read.began and due < end and not restarted:
                    yield f"{client.name} had no answer by {due:.1f}s, in an outage that began at {start:.1f}s"


def _noticed(conditions, restored):
    """The end of the first `NOTICE_SECONDS` after a restore in which the hub ran and the cloud worked."""
    start = restored
    for began, ended in sorted([*conditions.outages, *conditions.restarts]):
        if began <= start + NOTICE_SECONDS:
            start = max(start, ended)
    return start + NOTICE_SECONDS


def nothing_of_an_old_history_is_served(history):
    for client, listed in _lists(history) if history.lost else ():
        ends = [ended for ended, branch in _branches(history) if listed.items == branch.state_at(listed.version)]
        if ends and listed.began > _noticed(client.conditions, ends[0]):
            yield f"{client.name} listed at {listed.began:.1f}s what the restore at {ends[0]:.1f}s had undone"


def an_offline_answer_is_never_older_than_an_earlier_one(history):
    for client in history.clients:
        newest = None
        for listed in (read for read in client.reads if isinstance(read, Listed) and read.consistent):
            setbacks = [*client.conditions.crashes, *((at, _noticed(client.conditions, at)) for at, _ in history.lost)]
            if not newest or listed.version >= newest.version or _overlaps(setbacks, newest.began, listed.ended):
                newest = listed
            elif listed.items != newest.items:
                yield f"{client.name} went back from {newest.version} to {listed.version}"


def no_write_is_falsely_done(history):
    made = {(change.key, change.version) for _, branch in _branches(history) for change in branch.truth}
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
        if client.allowed and client.keeps_up and client.cache() != history.state_at(float("inf")):
            yield f"{client.name} did not reach the apiserver's last state"


def only_the_leader_writes(history):
    for write in history.store_writes:
        if write.writer != write.holder:
            yield f"a second writer: lease {write.writer} wrote to store {write.store} while {write.holder} led"


def why_live(site, node, at):
    """Why the node is *live* at that time, or "" if it is not.

    It is live if for all of the last `NEWS_SECONDS` it ran, or only waited for the end of its site's power cut and for
    the boot after that, and in all of that time one of these was so:

    - it reached the cloud;
    - fewer than half of the pool's nodes were at any moment parted from it on the LAN;
    - one node that reached the cloud was joined to it on the LAN.

    A running node of which none is so has lost both the cloud and its site. Nobody can tell that from death.
    """

    def ever(spans):
        return _overlaps(spans, at - NEWS_SECONDS, at)

    if ever(site.down[node]):
        return ""
    if not ever(site.offline[node]):
        return "it reached the cloud"
    joined = [each for each in site.nodes if each != node and not ever(site.apart[frozenset((each, node))])]
    if 2 * (len(site.nodes) - 1 - len(joined)) < len(site.nodes):
        return "most of the pool could reach it"
    return next((f"{each} could reach it, and the cloud" for each in joined if not ever(site.offline[each])), "")


def no_live_node_is_released(history):
    """A released pod has its own tolerations, so only a running manager can take its eviction back."""
    for site in history.sites:
        for each in site.releases:
            excused = each.by_kubernetes and _overlaps(site.unmanaged, each.at - NEWS_SECONDS, each.at)
            if not excused and (why := why_live(site, each.node, each.at)):
                what = "evicted" if each.by_kubernetes else "released"
                yield f"a pod of {each.node} was {what} at {each.at:.0f}s, though {why}"


def never_two_holders(history):
    latest = None
    for term in sorted(history.terms, key=lambda each: each.began):
        if latest and term.began < latest.ended:
            yield f"{term.holder} began to lead at {term.began:.1f}s, while {latest.holder} still did"
        latest = max(latest or term, term, key=lambda each: each.ended)


PROMISES = (
    a_client_cannot_tell_the_hub_from_the_apiserver,
    a_watch_is_ordered_and_whole_or_ends_with_410,
    a_read_with_no_resource_version_shows_every_finished_write,
    only_an_outage_brings_a_warning,
    in_an_outage_earlier_reads_are_answered,
    an_offline_answer_is_never_older_than_an_earlier_one,
    nothing_of_an_old_history_is_served,
    no_write_is_falsely_done,
    nobody_reads_what_the_apiserver_had_not_allowed,
    every_node_still_works,
    only_the_leader_writes,
    no_live_node_is_released,
    never_two_holders,
)


def violations(history):
    return [f"{promise.__name__}: {broken}" for promise in PROMISES for broken in promise(history)]
