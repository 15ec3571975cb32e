"""Honours `Retry-After` for a program's own requests, whichever of its loops makes them."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Hashable, Iterator

from kubewire.errors import ApiError
from kubewire.runtime.tasks import now

LONGEST_WAIT = 60
_JITTER = 0.5
_MOST_HELD = 1000


class RetryAfter:
    """Remembers a server's 429s, and fails the same requests locally until their Retry-After has passed.

    That costs the link nothing. Each wait is lengthened by a random part.
    """

    def __init__(self) -> None:
        self._held: dict[Hashable, tuple[float, ApiError]] = {}

    @contextlib.contextmanager
    def honoured(self, request: Hashable) -> Iterator[None]:
        """Wraps the sending of a request, and raises the remembered 429 if it must still wait.

        Equal values of `request` share a wait.
        """
        if (held := self._held.get(request)) and now() < held[0]:
            raise _with_wait(*held)
        try:
            yield
        except ApiError as error:
            if error.code != 429:
                raise
            until = now() + min(error.retry_after or 1, LONGEST_WAIT) * random.uniform(1, 1 + _JITTER)
            self._held = {each: held for each, held in list(self._held.items())[-_MOST_HELD:] if now() < held[0]}
            self._held[request] = until, _with_wait(until, error)
            raise _with_wait(until, error) from None


def _with_wait(until: float, error: ApiError) -> ApiError:
    details = (error.details or {}) | {"retryAfterSeconds": math.ceil(until - now())}
    return ApiError(error.code, error.reason, error.message, details)
