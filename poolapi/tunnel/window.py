"""Sizes the flow-control window of a tunnel's connection. Pure: the caller gives the time."""

from __future__ import annotations

import math

from kubewire import limits

SMALLEST, LARGEST = 16 * limits.KIB, 4 * limits.MIB
_GAIN = 1.5
_QUEUE_SECONDS = 0.05
_TRUSTED_SECONDS = 10.0


class LinkWindow:
    """Lets the sender fill the link, but not the queue in front of it, in which Lease renewals would wait.

    The window is the recent rate times one and a half round trips, plus 50 ms. While the window limits the rate, it
    therefore grows. Once the link does, half a round trip and 50 ms of data wait in the queue.
    """

    def __init__(self) -> None:
        self.size = SMALLEST
        self._round_trip = 0.1
        self._measured_at = self._since = self._last_at = -math.inf
        self._received = 0

    def note_round_trip(self, seconds: float, at: float) -> None:
        """A longer round trip counts only at the smallest window, since otherwise this tunnel's queue may be the cause.

        If the path really has become longer, the window shrinks until it is the smallest.
        """
        if seconds <= self._round_trip or (self.size == SMALLEST and at > self._measured_at + _TRUSTED_SECONDS):
            self._round_trip, self._measured_at = seconds, at

    def note_received(self, size: int, at: float) -> None:
        paused, self._last_at = at - self._last_at > max(1, 4 * self._round_trip), at
        if paused:
            self.size, self._since, self._received = SMALLEST, at, 0
            return
        self._received += size
        if (elapsed := at - self._since) >= max(0.2, 2 * self._round_trip):
            wanted = self._received / elapsed * (_GAIN * self._round_trip + _QUEUE_SECONDS)
            self.size, self._since, self._received = max(SMALLEST, min(LARGEST, int(wanted))), at, 0
