"""Provides the cases for the limits that every HTTP port has."""

from __future__ import annotations

from functools import partial

from bench.limits.senders import CLOSED, Port, endless, head, worst_of
from bench.limits.trial import Case, Refusal
from kubewire import limits
from lab.rollout import SLICES_PATH

OLDEST = "oldest closed"
_REFUSED = "431 or a reset"


def http_cases(port: Port) -> dict[str, Case]:
    async def endless_headers() -> Refusal:
        # A server that closes on unread input resets the connection, and its answer can be lost.
        refusal = await port.send(endless(b"GET / HTTP/1.1\r\n", b"X: " + b"a" * 30_000 + b"\r\n"))
        return refusal._replace(answer=_REFUSED) if refusal.answer in ("431", CLOSED) else refusal

    selector = "a," * (limits.SELECTOR // 2) + "a"
    requests = {
        "A URL over 64 KiB": ("431", head("GET", "/api?" + "a" * limits.REQUEST_LINE)),
        "A header over 32 KiB": ("431", head("GET", "/api", {"X": "a" * (limits.HEADER_FIELD + 1)})),
        "101 headers": ("431", head("GET", "/api", {f"X{each}": "a" for each in range(limits.HEADER_COUNT)})),
        "Headers over 128 KiB in all": ("431", head("GET", "/api", {f"X{each}": "a" * 30_000 for each in range(5)})),
        "A label selector too long": ("400", head("GET", f"{SLICES_PATH}?labelSelector={selector}")),
        "A field selector too long": ("400", head("GET", f"{SLICES_PATH}?fieldSelector={selector}")),
    }
    unfinished = head("GET", "/api", {f"X{each}": "a" * 30_000 for each in range(4)})[:-2]
    return {
        **{name: (code, partial(port.send, [request])) for name, (code, request) in requests.items()},
        "10 heads that never end": (_REFUSED, partial(worst_of, 10, endless_headers)),
        "1,000 heads that stop at 120 KB": (OLDEST, partial(port.hold_open, 1000, unfinished)),
    }
