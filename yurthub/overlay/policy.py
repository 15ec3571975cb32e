"""For which nodes the site's word goes before the cloud's. Pure: the caller gives the time.

When the link returns, the cloud's endpoints are at their worst: it has marked the site's pods unready, and kubelet
has yet to correct that. Nor does a mirror that agrees with the site prove anything, since it may be about to replay
those marks. So the site's word is held for a time, and after that for as long as the two differ.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable

LONGEST_HOLD = 120.0
_SHORTEST_HOLD = 2.0
_NEVER = float("-inf")


class OverlayPolicy:
    def __init__(self) -> None:
        self._online_at = self._hold_until = _NEVER
        self._hold = 0.0
        """How long the outage that is not over yet will be held; 0 if there is none."""
        self._doubted_at: dict[str, float] = {}

    @property
    def followed(self) -> Collection[str]:
        return self._doubted_at.keys()

    def note_link(self, now: float, *, offline: bool, online: bool, caught_up: bool) -> None:
        """At the start a link is neither. `caught_up` says that the cloud's events reach the mirrors."""
        if offline:
            # A short outage misleads the cloud little, and leaves little to replay.
            self._hold = max(min(2 * (now - self._online_at), LONGEST_HOLD), _SHORTEST_HOLD)
        if self._hold and (offline or not caught_up):
            self._hold_until = now + self._hold
        elif now >= self._hold_until:
            self._hold, self._online_at = 0.0, now if online else self._online_at

    def review(self, now: float, nodes: Iterable[str], cut_off: Container[str], agrees: Callable[[str], bool]) -> None:
        """`cut_off` are the nodes which say themselves that the cloud may be wrong about them."""
        earlier, self._doubted_at = self._doubted_at, {}
        for node in nodes:
            if self._hold or node in cut_off:
                self._doubted_at[node] = now
            # The two may differ for good, as over endpoints that someone wrote by hand. Then the cloud is right.
            elif node in earlier and now - earlier[node] < LONGEST_HOLD and not agrees(node):
                self._doubted_at[node] = earlier[node]
