"""Follows certificate and credential files that are replaced while a program runs."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

from kubewire.errors import ConfigError
from kubewire.runtime.logs import log

T = TypeVar("T")


class Reloader(Generic[T]):
    """Polls some files, and passes each changed value to `use`. Broken files leave the last good value in use."""

    def __init__(self, what: str, value: T, read: Callable[[], T], use: Callable[[T], None]) -> None:
        """`value` is the one already in use. `read` and `use` refuse a new one by raising ConfigError."""
        self._what, self.value, self._read, self._use = what, value, read, use
        self.problem = ""

    async def run(self, period: float = 1.0) -> None:
        while True:
            await asyncio.sleep(period)
            self.reload()

    def reload(self) -> None:
        try:
            if (found := self._read()) != self.value:
                self._use(found)
                self.value = found
                log.info(f"took up a changed {self._what}")
            self.problem = ""
        except ConfigError as error:
            if str(error) != self.problem:
                log.warning(f"keeping the earlier {self._what}", error=str(error))
            self.problem = str(error)
