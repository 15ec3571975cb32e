"""Sizes a download's TCP receive window, so that it fills the link but not the link's queue.

The window is what arrives in one round trip of the empty link, plus QUEUE_SECONDS. While the link has room, a window
arrives sooner than that, and so grows. Once the link is full, all downloads together keep QUEUE_SECONDS in its queue,
however many there are. If other traffic makes the queue longer, the window shrinks.
"""

from __future__ import annotations

QUEUE_SECONDS = 0.25
FIRST = 8 * 1024
UNSCALED = 65535
"""The largest window of a connection that was opened with a small one: TCP agrees on the scale only at the start."""
LARGEST = 32 * 1024 * 1024


def period(round_trip: float) -> float:
    return round_trip + QUEUE_SECONDS


def next_window(window: int, received: int, seconds: float, round_trip: float, segment: int) -> int:
    """`received` bytes came in `seconds`. A window under two segments would wait for delayed acknowledgements."""
    wanted = received / seconds * period(round_trip)
    # A burst after a loss is no sign of a faster link, nor is a pause one of a slower link.
    return int(min(max(min(wanted, 4 * window), (window + wanted) / 2 if wanted < window else 0, 2 * segment), LARGEST))
