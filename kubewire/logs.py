"""Structured logs on standard error, one line each."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import structlog
from structlog.typing import Processor

LEVELS = ("debug", "info", "warning", "error")
FORMATS = ("text", "json")


class _Output:
    """structlog's last step. A log that cannot be written must not fail the work that it describes."""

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
    """Keeps lines back during start-up, so that one that fails on bad input prints only the cause."""
    lines: list[str] = []
    _OUTPUT.held = lines
    try:
        yield
    finally:
        _OUTPUT.held = None
    for line in lines:
        _OUTPUT.write(line)


class _LibraryLogs(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The first line only: the rest can hold the reprs of buffers.
        first_line = record.getMessage().partition("\n")[0]
        structlog.get_logger().warning(first_line, library=record.name, exc_info=record.exc_info)


def configure_logs(level: str, log_format: str) -> None:
    renderer: Processor = structlog.processors.JSONRenderer()
    if log_format == "text":
        # Values are written as Python literals, so a client's text cannot begin a line of its own.
        renderer = structlog.processors.KeyValueRenderer(key_order=["time", "level", "event"])
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", key="time"),
            structlog.processors.format_exc_info,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _OUTPUT,
        cache_logger_on_first_use=True,
    )
    # Libraries stay at WARNING whatever our level is: hpack's debug lines hold every header.
    logging.basicConfig(level=logging.WARNING, handlers=[_LibraryLogs()], force=True)
