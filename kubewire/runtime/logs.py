"""Structured logs on standard error, one line each."""

from __future__ import annotations

import asyncio
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from kubewire.runtime.systemd import logs_to_journal

_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3}
LEVELS = tuple(_PRIORITIES)
FORMATS = ("text", "json")
_REMINDER_SECONDS, _MOST_CAUSES = 3600.0, 3

log = structlog.get_logger()
"""The logger that modules share. It follows the last call of `configure_logs`."""


class FailureLog:
    """Logs a failure that is met at every retry: when it begins, for its first few causes, and then hourly.

    Comparing with the last cause is not enough, because retries on a dead link fail in turn for different ones.
    """

    def __init__(self, event: str) -> None:
        self._event, self._since, self._logged_at = event, 0.0, 0.0
        self._causes: set[str] = set()

    def note(self, cause: str, *, goes_on: object, **fields: object) -> None:
        """`goes_on` is true if nothing has worked since the last call."""
        moment = asyncio.get_running_loop().time()
        if not (goes_on and self._causes):
            self._since, self._causes = moment, set()
        elif moment - self._logged_at >= _REMINDER_SECONDS:
            fields["hours"] = round((moment - self._since) / 3600)
        elif cause in self._causes or len(self._causes) >= _MOST_CAUSES:
            return
        self._logged_at = moment
        self._causes |= {cause} if len(self._causes) < _MOST_CAUSES else set()
        log.warning(self._event, **fields, error=cause)


class _Output:
    """Writes structlog's finished lines to standard error.

    It ignores errors: a log that cannot be written must not fail the work that it describes.
    """

    def __init__(self) -> None:
        self.held: list[str] | None = None

    def write(self, line: str) -> None:
        if self.held is not None:
            self.held.append(line)
            return
        with suppress(OSError):
            sys.stderr.write(line + "\n")
            sys.stderr.flush()

    debug = info = warning = error = write


_OUTPUT = _Output()


@contextmanager
def held_logs() -> Iterator[None]:
    """Holds log lines back during start-up, and drops them if it fails, so that bad input prints only the cause."""
    lines: list[str] = []
    _OUTPUT.held = lines
    try:
        yield
    finally:
        _OUTPUT.held = None
    for line in lines:
        _OUTPUT.write(line)


class _LibraryLogs(logging.Handler):
    """Passes libraries' `logging` records on to structlog."""

    def emit(self, record: logging.LogRecord) -> None:
        # The first line only: the rest can hold the reprs of buffers.
        first_line = record.getMessage().partition("\n")[0]
        log.warning(first_line, library=record.name, exc_info=record.exc_info)


def journal_prefix(level: str) -> str:
    """Returns the prefix that sets a line's priority in the journal, which removes it. Empty if logs go elsewhere."""
    return f"<{_PRIORITIES[level]}>" if logs_to_journal() else ""


def _for_journal(renderer: Processor) -> Processor:
    def render(logger: WrappedLogger, method: str, event: EventDict) -> str:
        return f"<{_PRIORITIES[event['level']]}>{renderer(logger, method, event)!s}"

    return render


def configure_logs(level: str, log_format: str) -> None:
    journal = logs_to_journal()
    renderer: Processor = structlog.processors.JSONRenderer()
    if log_format == "text":
        # Values are written as Python literals, so a client's text cannot begin a line of its own.
        renderer = structlog.processors.KeyValueRenderer(key_order=["time", "level", "event"], drop_missing=True)
    # The journal has its own time for each line.
    stamps = [] if journal else [structlog.processors.TimeStamper(fmt="iso", key="time")]
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            *stamps,
            structlog.processors.format_exc_info,
            _for_journal(renderer) if journal else renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _OUTPUT,
    )
    # Libraries stay at WARNING whatever our level is: hpack's debug lines hold every header.
    logging.basicConfig(level=logging.WARNING, handlers=[_LibraryLogs()], force=True)
