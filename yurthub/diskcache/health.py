"""Recognises the apiserver's health checks, which are cached as documents for callers that have a token.

An add-on that checks the apiserver before it starts, or in its liveness probe, wants to know whether it can work. It
can, from the cache. The node and anonymous callers get no cached answer: they are operators, scripts and load balancers
that ask whether the cloud itself is there.
"""

from __future__ import annotations

import re
from dataclasses import replace
from urllib.parse import parse_qs, quote

from kubewire.api.request_info import RequestInfo

ACCEPT = "*/*"
"""Stands for every Accept header, since the apiserver ignores it and answers in plain text."""
PARAMETERS = ("verbose=", "exclude=")
_PATH = re.compile(r"/(healthz|livez|readyz)(/[\w-][\w.-]*)*")


def is_health_path(path: str) -> bool:
    return bool(_PATH.fullmatch(path))


def with_canonical_query(info: RequestInfo, target: str) -> RequestInfo:
    """Keeps only the parameters that change the reply. `verbose` counts with any value, and `exclude` may repeat."""
    query = {"verbose": ""} if "verbose" in info.query else {}
    if "exclude" in info.query:
        excluded = parse_qs(target.partition("?")[2], keep_blank_values=True).get("exclude", ())
        query["exclude"] = ",".join(sorted({quote(each, safe="") for each in excluded}))
    return replace(info, query=query)
