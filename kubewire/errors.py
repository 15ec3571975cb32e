"""Errors, sorted by whose fault they are."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class ConfigError(Exception):
    """The operator's input is wrong. The message is one line that names the file or flag."""


class MachineError(ConfigError):
    """The input may be right, but the machine cannot do it now: a full disk, an address not yet assigned."""


class LinkError(Exception):
    """The peer could not be reached, or went away before it had answered in full."""

    def __init__(self, message: str, *, sent: bool = True, untrusted: bool = False) -> None:
        super().__init__(message)
        self.sent = sent
        """False only when the peer certainly did not act on the request."""
        self.untrusted = untrusted
        """Whether the peer answered, but with a certificate that failed verification."""


class WireError(Exception):
    """The peer sent bytes that make no sense."""


class UnknownFieldError(WireError):
    """A protobuf object has a field that our schema lacks, so JSON made from it would lose data."""


class ApiError(Exception):
    """A failure with a Kubernetes Status: one that a server sent us, or one that we will send."""

    def __init__(self, code: int, reason: str, message: str, details: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.reason = reason
        self.message = message
        self.details = details

    @property
    def retry_after(self) -> int:
        seconds = (self.details or {}).get("retryAfterSeconds")
        return seconds if isinstance(seconds, int) else 0

    def status(self) -> dict[str, Any]:
        """The Status object, without its kind and apiVersion."""
        status: dict[str, Any] = {"metadata": {}, "status": "Failure", "message": self.message}
        if self.reason:
            status["reason"] = self.reason
        if self.details is not None:
            status["details"] = self.details
        return status | {"code": self.code}


PEER_ERRORS = (LinkError, WireError, ApiError)
"""Every exception that a call to another program can raise."""


def bad_request(message: str) -> ApiError:
    return ApiError(400, "BadRequest", message)


def forbidden(message: str) -> ApiError:
    return ApiError(403, "Forbidden", message)


def no_such_path() -> ApiError:
    return ApiError(404, "NotFound", "the server could not find the requested resource", {})


def not_found(group: str, plural: str, name: str) -> ApiError:
    details = {part: value for part, value in {"name": name, "group": group, "kind": plural}.items() if value}
    return ApiError(404, "NotFound", f'{plural}{"." if group else ""}{group} "{name}" not found', details)


def conflict(message: str) -> ApiError:
    return ApiError(409, "Conflict", message)


def expired(message: str) -> ApiError:
    return ApiError(410, "Expired", message)


def earlier_epoch() -> ApiError:
    return expired("the cluster was restored or rebuilt, and its versions began again")


def too_large(limit: int) -> ApiError:
    return ApiError(413, "RequestEntityTooLarge", f"Request entity too large: limit is {limit}")


def too_many_requests(message: str) -> ApiError:
    return ApiError(429, "TooManyRequests", message, {"retryAfterSeconds": 1})


def unavailable(message: str) -> ApiError:
    return ApiError(503, "ServiceUnavailable", message)


def version_ahead(asked: int, current: int) -> ApiError:
    """Returns the 504 for a resourceVersion that the server has not reached.

    client-go recognises it by its cause, and then lists without a resourceVersion.
    """
    cause = {"reason": "ResourceVersionTooLarge", "message": "Too large resource version"}
    message = f"Timeout: Too large resource version: {asked}, current: {current}"
    return ApiError(504, "Timeout", message, {"causes": [cause], "retryAfterSeconds": 1})


def describe(error: BaseException) -> str:
    """Describes an error in one line, for a log or a status. Some exceptions, timeouts among them, have no text."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    if not text:
        text = "timed out" if isinstance(error, TimeoutError) else type(error).__name__
    return " ".join(text.split())


@contextmanager
def suppress_codes(kind: type[Exception], *codes: object) -> Iterator[None]:
    """Like `contextlib.suppress`, but only for errors of that kind whose `code` is one of `codes`."""
    try:
        yield
    except kind as error:
        if getattr(error, "code", None) not in codes:
            raise


@contextmanager
def blaming(culprit: object, *kinds: type[Exception], raises: type[Exception] = ConfigError) -> Iterator[None]:
    """Turns an error of those kinds into one whose message is "culprit: cause". The culprit is often a file or flag."""
    try:
        yield
    except kinds as error:
        raise raises(f"{culprit}: {describe(error)}") from None
