"""Decides when the next Event may cross the link, so that it holds up nothing urgent. Pure: no I/O and no clock."""

from __future__ import annotations

import math

SETTLE_SECONDS = 1.0
STATUS_SECONDS = 10.0
"""kubelet sends the statuses that it still owes this often."""
LONGEST_CATCH_UP = 60.0
QUIET_SECONDS = 2.0
LONGEST_YIELD = 10.0
SHORTEST_PAUSE, LONGEST_PAUSE = 0.05, 30.0
LONGEST_BACKOFF = 600.0
_JITTER = 0.1
_LONGEST_PERIOD = 600.0


class Pace:
    """Follows the link, kubelet and the deliveries so far. Times are monotonic seconds."""

    def __init__(self) -> None:
        self._returned = math.inf
        self._renewed = self._urgent = self._free_at = -math.inf
        self._period = math.inf
        self._quickest, self._latest = math.inf, 0.0
        self._after_failure = 0.0

    def link_returned(self, moment: float) -> None:
        self._returned, self._quickest, self._after_failure = moment, math.inf, 0.0
        self._renewed = self._free_at = -math.inf

    def lease_renewed(self, moment: float) -> None:
        self._period, self._renewed = moment - self._renewed, moment

    def node_wrote(self, moment: float) -> None:
        """Notes a write of the node's other than a Lease or an Event: a status, or a TokenRequest."""
        self._urgent = moment

    def sent(self, moment: float, took: float) -> None:
        """Notes a request that has just ended.

        The pause leaves the link idle for two thirds of the time. Whatever a request takes beyond the quickest was
        spent in a queue, behind other traffic, and lengthens the pause much more.
        """
        self._quickest, self._latest = min(self._quickest, took), took
        pause = 2 * took + 4 * (took - self._quickest)
        self._free_at = moment + min(max(pause, SHORTEST_PAUSE), LONGEST_PAUSE)

    def failed(self, moment: float, retry_after: float) -> None:
        """Notes that the cloud is busy or failing, which another source's Event would only add to."""
        self._after_failure = min(max(2 * self._after_failure, retry_after, 1), LONGEST_BACKOFF)
        self._free_at = max(self._free_at, moment + self._after_failure)

    def succeeded(self) -> None:
        self._after_failure = 0.0

    def wait(self, moment: float, *, has_kubelet: bool, longest_wait: float) -> str:
        """Returns why no Event may be sent now, or "" if one may.

        `longest_wait` is how long the oldest unanswered request of anybody else has waited. No reason lasts for ever.
        """
        back_for = moment - self._returned
        if back_for < SETTLE_SECONDS:
            return "the link has only just returned"
        if has_kubelet and back_for < LONGEST_CATCH_UP and (back_for < STATUS_SECONDS or math.isinf(self._renewed)):
            return "kubelet is catching up"
        if moment < self._free_at:
            return "they are being delivered"
        if moment - self._urgent < QUIET_SECONDS or longest_wait:
            waited = moment - max(self._free_at, self._returned + SETTLE_SECONDS)
            if waited < (LONGEST_YIELD if self._free_at > self._returned else LONGEST_CATCH_UP):
                return "the link is busy"
        return "kubelet's Lease is due" if self._is_lease_due(moment) else ""

    def _is_lease_due(self, moment: float) -> bool:
        """Whether a request that is sent now could still be on the link when kubelet next renews its Lease."""
        if self._period > _LONGEST_PERIOD:
            return False
        lead = min(2 * self._latest + _JITTER * self._period, self._period / 2)
        return -lead < moment - (self._renewed + self._period) < _JITTER * self._period
