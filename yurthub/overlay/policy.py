"""Decides which nodes are overlaid, so that their hubs' reports override the cloud. Pure: the caller gives the time.

When the link returns, the cloud's endpoints are at their worst: it has marked the site's pods unready, and kubelet has
yet to correct that. Nor does a mirror that agrees with the site prove anything, since it may be about to replay those
changes. So the overlay is held for a time, and after that for as long as the two differ, up to `LONGEST_HOLD`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable

LONGEST_HOLD = 120.0
_SHORTEST_HOLD = 2.0
_NEVER = float("-inf")


class OverlayPolicy:
    """The state machine that picks the overlaid nodes (`followed`), from the link's state and the nodes' reports."""

    def __init__(self) -> None:
        self._online_at = self._hold_until = _NEVER
        self._hold = 0.0
        """How long the overlay will be held after the current outage; 0 if there is none."""
        self._doubted_at: dict[str, float] = {}

    @property
    def followed(self) -> Collection[str]:
        return self._doubted_at.keys()

    def note_link(self, now: float, *, offline: bool, online: bool, caught_up: bool) -> None:
        """Takes the link's state, which at start-up is neither `offline` nor `online`.

        `caught_up` says that the cloud's events are reaching the mirrors.
        """
        if offline:
            # A short outage misleads the cloud little, and leaves little to replay.
            self._hold = max(min(2 * (now - self._online_at), LONGEST_HOLD), _SHORTEST_HOLD)
        if self._hold and (offline or not caught_up):
            self._hold_until = now + self._hold
        elif now >= self._hold_until:
            self._hold, self._online_at = 0.0, now if online else self._online_at

    def review(self, now: float, nodes: Iterable[str], cut_off: Container[str], agrees: Callable[[str], bool]) -> None:
        """Recomputes `followed`. `cut_off` are the nodes that report that the cloud may be wrong about their pods."""
        earlier, self._doubted_at = self._doubted_at, {}
        for node in nodes:
            if self._hold or node in cut_off:
                self._doubted_at[node] = now
            # The two may differ for good, as over endpoints that someone wrote by hand. Then the cloud is right.
            elif node in earlier and now - earlier[node] < LONGEST_HOLD and not agrees(node):
                self._doubted_at[node] = earlier[node]
