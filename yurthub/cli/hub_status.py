"""Fetches the status of a running hub."""

from __future__ import annotations

import http.client
import json
from contextlib import closing
from typing import Any

from kubewire.errors import describe
from kubewire.runtime import flags

Status = dict[str, Any]
EXIT_CODES = {"healthy": 0, "degraded": 1, "not serving": 2}
_SECONDS = 5


def fetch(address: str, port: int, path: str, seconds: float) -> bytes:
    """Returns the body of a GET to the hub's management port. Raises OSError or HTTPException."""
    with closing(http.client.HTTPConnection(address, port, timeout=seconds)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read()


def status(bound_address: str, port: int) -> Status:
    """Returns the hub's /v1/status.

    If no hub answers, the result has only `problems` and the `health` "not serving".
    """
    address = flags.reachable(bound_address)
    try:
        found = json.loads(fetch(address, port, "/v1/status", _SECONDS))
        if isinstance(found, dict) and found.get("health") in list(EXIT_CODES):
            return found
        problem = "what answers there is not a hub"
    except (ValueError, http.client.HTTPException):
        problem = "what answers there is not a hub"
    except OSError as error:
        problem = describe(error)
    return {"health": "not serving", "problems": [f"{flags.authority(address, port)}: {problem}"]}
