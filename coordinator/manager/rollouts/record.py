"""What a rollout remembers between two plans. It is a stored format. Its times are by the manager's clock."""

from __future__ import annotations

import msgspec

from kubewire.errors import WireError

NO_WAVE = -1
_FORMAT = 1


class Turn(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """One node's change, from before it begins until the node has been ready for long enough. Its site waits for it."""

    since: int = 0
    """From when its deadline runs. 0 while it is offline."""
    given: bool = False
    """Whether this rollout began it. If not, the node was found changing or not ready."""
    first: bool = False
    """Whether it is the first to try the version, and so soaks alone."""
    was_ailing: bool = False
    """Whether the node was unwell before, so that a failure there says nothing of the version."""
    ready_at: int = 0
    restarts: int = 0
    relapses: int = 0
    """How often it has restarted, or ceased to be ready, after it was ready."""


class Soak(msgspec.Struct, frozen=True):
    """Since when a wave has run the version, and the sum of its nodes' restarts at that time."""

    wave: int
    since: int
    restarts: int


class Record(msgspec.Struct, omit_defaults=True, kw_only=True):
    """The state of the rollout of one revision."""

    format: int
    revision: str
    previous: str = ""
    """The revision before it. A return to that one is a rollback."""
    retry: str = ""
    canary: str = ""
    """The site that was chosen because none has the label."""
    tried: bool = False
    """Whether one node has got through its soak."""
    passed: int = NO_WAVE
    """The last wave that has."""
    soak: Soak | None = None
    turns: dict[str, Turn] = {}
    stop: str = ""
    failed: list[str] = []
    mend: list[str] = []
    """The nodes that an earlier revision has broken. They wait for no wave or window."""
    ailing: list[str] = []
    """The nodes that were unwell before they had this revision, and still were after. Nothing waits for them."""
    dark_before: int = 0
    """How many sites had the revision and were offline, when the rollout began or was retried."""

    @classmethod
    def new(cls, revision: str) -> Record:
        return cls(format=_FORMAT, revision=revision)

    @classmethod
    def parse(cls, text: str) -> Record:
        """Raises WireError."""
        try:
            if (found := msgspec.json.decode(text, type=_Versioned).format) != _FORMAT:
                raise WireError(f"it has format {found}, from a later release of the manager")
            return msgspec.json.decode(text, type=cls)
        except (msgspec.DecodeError, RecursionError) as error:
            raise WireError(str(error)) from None

    def __str__(self) -> str:
        return msgspec.json.encode(self, order="deterministic").decode()


class _Versioned(msgspec.Struct):
    """Only the format number, which is checked before the rest is decoded."""

    format: int
