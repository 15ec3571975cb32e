"""Holds a client with the `servicetopology` filter to the promises.

It may skip a change to other pools' endpoints, and may be sent an object again. Its history is therefore compared with
the apiserver's by what the filter shows: objects without their versions, and with only the pool's endpoints.
"""

from itertools import groupby

import msgspec

from tests.robustness.history import Listed

_EACH_WRITE = ("resourceVersion", "generation", "managedFields", "annotations")


def shown(item, nodes=None):
    """An EndpointSlice as a client sees it on one of the nodes. None stands for no topology."""
    metadata = {name: value for name, value in item["metadata"].items() if name not in _EACH_WRITE}
    endpoints = [each for each in item["endpoints"] or () if nodes is None or each.get("nodeName") in nodes]
    return msgspec.json.encode([metadata, endpoints, item["ports"]], order="sorted")


def _distinct(values):
    return [value for value, _ in groupby(values)]


def faults(history, client):
    """Yields the ways in which the client's reads break the promises. The history's bodies must be those of `shown`."""
    for listed, *watches in client.runs():
        if listed.items != history.state_at(listed.version):
            yield f"{client.name} listed a state at {listed.version} that the apiserver never had"
        finished = max((each.version for each in history.truth if each.finished < listed.began), default=0)
        if listed.consistent and not listed.warned and listed.items != history.state_at(max(finished, listed.version)):
            yield f"{client.name} missed a finished write in a list at {listed.version}"
        events = [event for watched in watches for event in watched.events]
        versions = [listed.version, *(each.version for each in events)]
        if versions != sorted(versions):
            yield f"{client.name} got events out of order after {listed.version}"
        passed = [each for each in history.truth if listed.version < each.version <= versions[-1]]
        for key in {each.key for each in (*events, *passed) if each.type != "BOOKMARK"}:
            if _bodies(listed, events, key) != _bodies(listed, passed, key):
                yield f"{client.name} did not see each state of {key} in turn, after {listed.version}"
        if errors := {each.error for each in watches} - {None, 410}:
            yield f"{client.name} had a watch end with {errors}"


def _bodies(listed: Listed, changes, key):
    later = (None if each.type == "DELETED" else each.body for each in changes if each.key == key)
    return _distinct([listed.items.get(key), *later])
