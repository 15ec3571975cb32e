"""Makes the roster of a pool's etcd from its coordinators' pods. No I/O."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from coordinator.manager.manifests import Placement
from poolapi.etcd_roster import Roster, RosterEntry


def rosters_to_give(placed: Sequence[Placement], replicas: int, time: int) -> list[tuple[Placement, str]]:
    """Returns each pod that lacks the present roster, with the annotation that it should get.

    A new serial is at least `time`, so that it is also above those of pods that are gone.
    """
    pods = [each for each in sorted(placed) if each.url and each.roster is not None]
    # An even number of voters survives no more losses than one fewer does.
    voters = max(1, replicas - (replicas + 1) % 2)
    given = filter(None, (Roster.parse(each.roster or "") for each in pods))
    last = max(given, key=lambda each: each.serial, default=Roster(0, voters, ()))
    places = {each.pod: place for place, each in enumerate(last.entries)}
    in_order = sorted(pods, key=lambda each: places.get(each.uid, len(places)))
    entries = tuple(RosterEntry(each.uid, each.url, each.leaving) for each in in_order)
    serial = last.serial if (entries, voters) == (last.entries, last.voters) else max(last.serial + 1, time)
    texts = [(each, msgspec.json.encode(Roster(serial, voters, entries, each.uid)).decode()) for each in pods]
    return [(pod, text) for pod, text in texts if text != pod.roster]
