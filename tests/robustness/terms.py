import math
from dataclasses import dataclass


@dataclass
class Term:
    """A time in which an application acted as the holder of its site's Lease."""

    holder: str
    began: float
    ended: float = math.inf


def never_two_holders(history):
    latest = None
    for term in sorted(history.terms, key=lambda each: each.began):
        if latest and term.began < latest.ended:
            yield f"{term.holder} began to lead at {term.began:.1f}s, while {latest.holder} still did"
        latest = max(latest or term, term, key=lambda each: each.ended)
