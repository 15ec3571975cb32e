"""Fetches the status of a running hub."""

from __future__ import annotations

import http.client
import json
from typing import Any

from kubewire.errors import describe
from kubewire.runtime import flags

Status = dict[str, Any]
EXIT_CODES = {"healthy": 0, "degraded": 1, "not serving": 2}
_SECONDS = 5


def status(bound_address: str, port: int) -> Status:
    """Returns the hub's /v1/status.

    If no hub answers, the result has only `problems` and the `health` "not serving".
    """
    address = flags.reachable(bound_address)
    connection = http.client.HTTPConnection(address, port, timeout=_SECONDS)
    try:
        connection.request("GET", "/v1/status")
        found = json.loads(connection.getresponse().read())
        if isinstance(found, dict) and found.get("health") in list(EXIT_CODES):
            return found
        problem = "what answers there is not a hub"
    except (ValueError, http.client.HTTPException):
        problem = "what answers there is not a hub"
    except OSError as error:
        problem = describe(error)
    finally:
        connection.close()
    return {"health": "not serving", "problems": [f"{flags.authority(address, port)}: {problem}"]}
