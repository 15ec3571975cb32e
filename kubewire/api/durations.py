"""Durations as Go writes them: `500ms`, `40s`, `1m30s`."""

import re

_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = re.compile(rf"([0-9]{{1,18}}(?:\.[0-9]{{0,18}})?|\.[0-9]{{1,18}})({'|'.join(_SECONDS)})")
_LONGEST = 2**63 / 1e9


def parse_duration(text: str) -> float:
    """Returns the duration in seconds. Raises ValueError for invalid text and for negative durations."""
    if text == "0":
        return 0.0
    seconds, position = 0.0, 0
    while part := _PART.match(text, position):
        seconds += float(part[1]) * _SECONDS[part[2]]
        position = part.end()
    if not text or position < len(text) or seconds >= _LONGEST:
        raise ValueError(f"{text!r} is not a duration such as 500ms, 40s or 1m30s")
    return seconds
