"""Events as recorders write them, and the state of a hub's journal."""

from lab.processes import eventually

STRATEGIC = {"Content-Type": "application/strategic-merge-patch+json"}
WRITE_EVENTS = {"apiGroups": ["", "events.k8s.io"], "resources": ["events"], "verbs": ["create", "patch"]}


def at(minute, fraction=""):
    return f"2020-02-03T04:{minute:02}:00{fraction}Z"


def core_events(namespace):
    return f"/api/v1/namespaces/{namespace}/events"


def new_events(namespace):
    return f"/apis/events.k8s.io/v1/namespaces/{namespace}/events"


def recurred(count):
    return {"count": count, "lastTimestamp": at(count), "message": f"time {count}"}


def core_event(namespace, name, count=1, about="web", **more):
    pod = {"kind": "Pod", "namespace": namespace, "name": about}
    fields = {"involvedObject": pod, "reason": "BackOff", "type": "Warning", "source": {"component": "tester"}}
    return {"metadata": {"name": name}, "firstTimestamp": at(1)} | fields | recurred(count) | more


def series(count):
    return {"series": {"count": count, "lastObservedTime": at(count, ".000321")}}


def new_event(namespace, name):
    fields = {"reportingController": "tester", "reportingInstance": "one", "action": "Test", "reason": "Tested"}
    regarding = {"kind": "Pod", "namespace": namespace, "name": "web"}
    when = {"eventTime": at(1, ".123456"), "type": "Normal", "note": "a note"}
    return {"metadata": {"name": name}, "regarding": regarding} | fields | when


async def journal_of(hub):
    """The hub's `events` status, with only those counts that are not 0."""
    found = (await hub.status())["events"]
    counts = {"waiting": found["waiting"], "delivered": found["delivered"], **found["dropped"]}
    return {name: count for name, count in counts.items() if count}


async def emptied(hub, timeout=60):
    """Waits until the journal has been delivered and its file has gone."""
    await eventually(lambda: not (hub.folder / "cache" / "events.db").exists(), "the journal to be emptied", timeout)
    return await journal_of(hub)
