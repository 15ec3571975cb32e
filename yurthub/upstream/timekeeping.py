"""Carries the cloud's time across a reboot, so that a hub whose clock starts in 1970 knows what has expired."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec

from kubewire.errors import describe
from kubewire.runtime.clock import Clock
from kubewire.runtime.files import replace_file
from kubewire.runtime.logs import log
from yurthub.component import Component, Loops

_LOOK_SECONDS = 1.0
# What a power cut may lose, against wear on flash. The time is also saved when an outage begins.
_SAVE_SECONDS, _SAVE_SECONDS_OFFLINE = 3600.0, 600.0


class _Saved(msgspec.Struct, frozen=True):
    """The content of `time.json`. It is a stored format."""

    reached: Annotated[int, msgspec.Meta(ge=0, lt=2**37)]
    format: int = 1


class Timekeeper(Component):
    """Saves the latest known time to `time.json`, and restores it into the clock at start-up."""

    def __init__(self, root_dir: Path, clock: Clock) -> None:
        self._path, self._clock = root_dir / "time.json", clock
        self._saved, self._saved_state = 0, (False, False)
        self.is_offline: Callable[[], bool] = lambda: False
        with contextlib.suppress(OSError, msgspec.DecodeError):
            self._saved = msgspec.json.decode(self._path.read_bytes(), type=_Saved).reached
            clock.has_reached(self._saved)

    def loops(self) -> Loops:
        return {"the timekeeper": self.run}

    async def close(self) -> None:
        await self.save()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            period = _SAVE_SECONDS_OFFLINE if self.is_offline() else _SAVE_SECONDS
            if self._state() != self._saved_state or abs(self._clock.reached - self._saved) >= period:
                await self.save()

    def _state(self) -> tuple[bool, bool]:
        return self._clock.is_set, self.is_offline()

    async def save(self) -> None:
        self._saved, self._saved_state = int(self._clock.reached), self._state()
        try:
            if self._saved:
                await asyncio.to_thread(replace_file, self._path, msgspec.json.encode(_Saved(self._saved)))
        except OSError as error:
            log.warning("cannot note the time", file=str(self._path), error=describe(error))
