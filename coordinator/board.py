"""The members' statements. They are in memory only: hubs make them again, and flash is spared."""

from __future__ import annotations

import secrets
from dataclasses import dataclass

from coordinator.replica import Replica
from coordinator.statements import POLL_SECONDS, News, Statement
from kubewire.tasks import Signal, now

_LAPSE_SECONDS = 3 * POLL_SECONDS


@dataclass(slots=True)
class _Posted:
    statement: Statement
    serial: int
    heard_at: float


class Board:
    def __init__(self, replica: Replica) -> None:
        self._replica, self._id = replica, secrets.token_hex(8)
        self._posted: dict[str, _Posted] = {}
        self._serial, self._closed = 0, False
        self._changed = Signal()

    def close(self) -> None:
        self._closed = True
        self._changed.notify()

    def post(self, node: str, statement: Statement) -> None:
        self._serial += 1
        self._posted[node] = _Posted(statement, self._serial, now())
        self._changed.notify()

    async def news(self, node: str, after: str, wait: float) -> News:
        """As soon as there is a statement later than that tag, or when the time has passed."""
        if node in self._posted:
            self._posted[node].heard_at = now()
        board, _, serial = after.partition("-")
        known = board == self._id and serial.isascii() and serial.isdigit() and len(serial) < 19
        seen = int(serial) if known else -1
        await self._changed.until(lambda: self._closed or self._serial > seen, min(wait, POLL_SECONDS))
        # Its hub has died, has moved to another coordinator, or is now of a release that makes none.
        self._posted = {name: each for name, each in self._posted.items() if now() - each.heard_at < _LAPSE_SECONDS}
        later = {name: each.statement for name, each in self._posted.items() if each.serial > seen}
        return News(f"{self._id}-{self._serial}", tuple(self._replica.members), tuple(self._posted), later)
