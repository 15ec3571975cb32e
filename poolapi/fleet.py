"""What a hub reports of itself in its Hub object. The chart's CRD has the same fields, with their descriptions.

    each hub -> `HubStatus`, in its own Hub object -> the manager -> Pool objects and metrics

Readers ignore fields that they do not know. Words such as a health or a state are plain text for the same reason: a
newer hub may have more of them.
"""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec

from poolapi.pool_settings import REFUSED, UNDONE

API_VERSION = "yurthub.io/v1alpha1"
HUBS, POOLS = f"/apis/{API_VERSION}/hubs", f"/apis/{API_VERSION}/pools"
APPLY = "application/apply-patch+yaml"
FIELD_MANAGER = "yurthub"

HEALTHY, DEGRADED, OFFLINE = "healthy", "degraded", "offline"
RUNNING, OFFLINE_READY, SETTINGS_APPLIED = "Running", "OfflineReady", "SettingsApplied"
"""The conditions that a hub writes. One that is stopped says so in its last report, with the health OFFLINE."""
ONLINE = "Online"
"""The condition that the manager writes when it marks a hub offline, and when it takes the mark back."""

REFRESH_SECONDS = 2 * 3600
"""The longest time between the reports of a hub that reaches the cloud. It is for the byte counts, not a heartbeat."""
MOST_ENTRIES, LONGEST_TEXT = 10, 400
"""The limits for problems and for failed checks."""

Time = Annotated[datetime, msgspec.Meta(tz=True)]


def as_time(seconds: float) -> datetime:
    return datetime.fromtimestamp(int(seconds), UTC)


class _Part(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """The encoding that all parts of a status share."""


class Condition(_Part, frozen=True):
    """A Kubernetes condition."""

    type: str
    status: str
    reason: str
    last_transition_time: Time
    message: str = ""


class FailedCheck(_Part, frozen=True):
    """One fault that `yurthub doctor --offline-ready` has found."""

    check: str
    message: str


class Outage(_Part, frozen=True):
    """A time for which a running hub did not reach the cloud."""

    ended_at: Time
    seconds: int


class LinkBytes(_Part, frozen=True):
    """The IP bytes of a hub's connections across the link, both ways, and what sharing has kept off it."""

    day: str
    """The day in UTC, as YYYY-MM-DD, that `today` and `this_month` refer to."""
    today: int
    this_month: int
    saved_today: int
    saved_this_month: int


class SettingsStatus(_Part, frozen=True):
    """What has become of the last revision of its pool's settings that a hub has taken up."""

    revision: str
    state: str
    """One of the states in `poolapi.pool_settings`."""
    message: str = ""


class UpgradeStatus(_Part, frozen=True):
    """What has become of the last release that the cloud sent to a node."""

    image: str
    attempt: str
    state: str
    """One of the states in `poolapi.releases`."""
    retry: str = ""
    message: str = ""


class Installation(_Part, frozen=True):
    """The bundle that a hub runs from."""

    bundle: str
    started_at: Time
    """By the node's clock. It shows that the hub has restarted."""
    image: str = ""
    """The image that the bundle came in, if the cloud sent it."""
    upgrade: UpgradeStatus | None = None


class Summary(_Part, frozen=True, omit_defaults=False):
    """Other fields in words, for the columns of `kubectl get`, which cannot format a number.

    Empty ones are sent too. An apply that left `problem` out would not remove a text that the manager had written.
    """

    problem: str = ""
    """The first thing to look into. When the manager marks a hub offline, it says why here."""
    link_today: str = ""
    link_this_month: str = ""
    saved_this_month: str = ""
    last_outage: str = ""


class HubStatus(_Part, frozen=True):
    """A Hub's status, but for the `absentNodes` of `poolapi.absences`."""

    pool: str = ""
    release: str = ""
    role: str = ""
    health: str = ""
    problems: tuple[str, ...] = ()
    offline_ready: bool | None = None
    """None until the checks have run, and while they cannot."""
    failed_checks: tuple[FailedCheck, ...] = ()
    certificates: dict[str, Time] = {}
    """When each certificate in use ends: `node`, `serving`, `pool` and `ca`."""
    last_outage: Outage | None = None
    link_bytes: LinkBytes | None = None
    settings: SettingsStatus | None = None
    """None from a hub that has never had settings from its pool."""
    installation: Installation | None = None
    """None from a hub that cannot be upgraded from the cloud."""
    summary: Summary = msgspec.field(default_factory=Summary)
    reported_at: Time | None = None
    """None if the hub is of a release that reports only on absent nodes."""
    conditions: tuple[Condition, ...] = ()

    @classmethod
    def of(cls, hub: dict[str, Any]) -> HubStatus:
        """Reads a Hub. One that cannot be read counts as degraded, and its problem says why."""
        try:
            return msgspec.convert(hub.get("status") or {}, cls)
        except msgspec.ValidationError as error:
            return cls(health=DEGRADED, problems=(f"its report cannot be read: {error}"[:LONGEST_TEXT],))

    @property
    def first_problem(self) -> str:
        """The first thing to look into, by the hub's own report."""
        if self.problems:
            return self.problems[0]
        if self.settings and self.settings.state in (REFUSED, UNDONE):
            return f"the pool's settings were {self.settings.state.lower()}: {self.settings.message}"
        return next((f"not ready for an outage: {each.message}" for each in self.failed_checks), "")

    def condition(self, kind: str) -> Condition | None:
        return next((each for each in self.conditions if each.type == kind), None)


def hub_object(node: str, node_uid: str, status: object) -> dict[str, Any]:
    """Builds what a hub applies. The Node owns the Hub, so that they are deleted together."""
    owner = {"apiVersion": "v1", "kind": "Node", "name": node, "uid": node_uid}
    metadata = {"name": node, "ownerReferences": [owner]}
    return {"apiVersion": API_VERSION, "kind": "Hub", "metadata": metadata, "status": msgspec.to_builtins(status)}


def in_words(size: int) -> str:
    """Formats a number of bytes in the decimal units in which links are billed."""
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def duration_in_words(seconds: int) -> str:
    """Formats a duration in its two largest units, as kubectl does an age."""
    for larger, smaller, names in ((86400, 3600, "dh"), (3600, 60, "hm"), (60, 1, "ms")):
        if seconds >= larger:
            rest = seconds % larger // smaller
            return f"{seconds // larger}{names[0]}" + (f"{rest}{names[1]}" if rest else "")
    return f"{seconds}s"
