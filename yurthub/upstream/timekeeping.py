"""Carries the cloud's time across a reboot, so that a hub whose clock starts in 1970 knows what has expired."""

from __future__ import annotations

import asyncio
import contextlib
from pathlib import Path
from typing import Annotated

import msgspec

from kubewire.errors import describe
from kubewire.runtime.clock import Clock
from kubewire.runtime.files import replace_file
from kubewire.runtime.logs import log
from yurthub.component import Component, Loops

_LOOK_SECONDS = 1.0
_SAVE_SECONDS = 600.0  # what a power cut may lose, against wear on flash


class _Saved(msgspec.Struct, frozen=True):
    """The content of `time.json`. It is a stored format."""

    reached: Annotated[int, msgspec.Meta(ge=0, lt=2**37)]
    format: int = 1


class Timekeeper(Component):
    """Saves the latest known time to `time.json`, and restores it into the clock at start-up."""

    def __init__(self, root_dir: Path, clock: Clock) -> None:
        self._path, self._clock = root_dir / "time.json", clock
        self._saved, self._was_set = 0, False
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
            if self._clock.is_set != self._was_set or abs(self._clock.reached - self._saved) >= _SAVE_SECONDS:
                await self.save()

    async def save(self) -> None:
        self._saved, self._was_set = int(self._clock.reached), self._clock.is_set
        try:
            if self._saved:
                await asyncio.to_thread(replace_file, self._path, msgspec.json.encode(_Saved(self._saved)))
        except OSError as error:
            log.warning("cannot note the time", file=str(self._path), error=describe(error))
