"""The options of a get, list or watch, checked as the apiserver checks them."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from kubewire import limits
from kubewire.api import selectors
from kubewire.api.durations import parse_duration
from kubewire.api.paging import Continuation
from kubewire.api.request_info import RequestInfo
from kubewire.errors import ApiError, bad_request

_VERSION = re.compile(r"[0-9]{1,18}")
_UNDERSTOOD = frozenset(
    [
        "allowWatchBookmarks",
        "continue",
        "fieldSelector",
        "includeObject",
        "labelSelector",
        "limit",
        "resourceVersion",
        "resourceVersionMatch",
        "sendInitialEvents",
        "timeout",
        "timeoutSeconds",
        "watch",
    ]
)
_LONGEST_WATCH = 365 * 86400


@dataclass(frozen=True, slots=True)
class ReadOptions:
    """The parsed query parameters of a get, list or watch, like `metav1.ListOptions` and `GetOptions`."""

    version: int | None = None
    """The resourceVersion. None asks for the latest state, and 0 for any."""
    exact: bool = False
    labels: tuple[selectors.LabelRequirement, ...] = ()
    fields: tuple[selectors.FieldRequirement, ...] = ()
    limit: int = 0
    continuation: Continuation | None = None
    timeout: int = 0
    bookmarks: bool = False
    initial_events: bool = False
    unknown: tuple[tuple[str, str], ...] = ()
    """The parameters that the hub does not act on. A newer apiserver might."""
    ambiguous: bool = False
    """Whether known parameters are combined in a way that only the apiserver can answer."""

    @property
    def understood(self) -> bool:
        return not (self.unknown or self.ambiguous)

    def ignoring_unknown(self) -> ReadOptions:
        """Returns the options without their unknown parameters, which an apiserver that lacks them would ignore.

        An unknown parameter whose name ends in `Selector` is never ignored.
        """
        return replace(self, unknown=tuple(each for each in self.unknown if each[0].endswith("Selector")))


def check_selector_sizes(request: RequestInfo) -> None:
    for parameter in ("labelSelector", "fieldSelector"):
        if len(request.query.get(parameter, "")) > limits.SELECTOR:
            raise bad_request(f"{parameter} is longer than the limit of {limits.SELECTOR} characters")


def parse_options(request: RequestInfo) -> ReadOptions:
    """Parses a read's query. For an invalid one, raises the ApiError that the apiserver would answer with."""
    check_selector_sizes(request)
    query = request.query
    unknown = tuple(sorted(each for each in query.items() if each[0] not in _UNDERSTOOD))
    try:
        if query.get("timeout"):
            parse_duration(query["timeout"])
        if request.verb == "get":
            return ReadOptions(_version(query), unknown=unknown, ambiguous=bool(request.flag("export")))
        labels = selectors.parse_labels(query.get("labelSelector", ""))
        fields = selectors.parse_fields(query.get("fieldSelector", ""))
        limit, timeout = _integer(query, "limit"), _integer(query, "timeoutSeconds")
    except ValueError as error:
        raise bad_request(str(error)) from None
    _refuse_contradictions(request)
    version = _version(query)
    if request.verb == "list":
        continuation = _continuation(query.get("continue", ""), version)
        if continuation:
            version = continuation.version if continuation.version > 0 else None
        match = query.get("resourceVersionMatch")
        # For one named object, the apiserver may not take a version with a limit to mean an exact one.
        ambiguous = bool(version and not match and limit > 0 and selectors.required_value(fields, "metadata.name"))
        exact = bool(version) and (match == "Exact" or bool(continuation) or (not match and limit > 0))
        # The apiserver serves resourceVersion=0 from its watch cache, and then ignores the limit.
        limit = 0 if query.get("resourceVersion") == "0" and not continuation else max(limit, 0)
        return ReadOptions(version, exact, labels, fields, limit, continuation, unknown=unknown, ambiguous=ambiguous)

    if request.name:
        if fields and selectors.required_value(fields, "metadata.name") != request.name:
            raise bad_request("fieldSelector metadata.name doesn't match requested name")
        fields = fields or (selectors.FieldRequirement("metadata.name", request.name),)
    initial_events = request.flag("sendInitialEvents")
    return ReadOptions(
        version,
        labels=labels,
        fields=fields,
        timeout=timeout,
        bookmarks=bool(request.flag("allowWatchBookmarks")),
        initial_events=not version if initial_events is None else initial_events,
        unknown=unknown,
        ambiguous=not 0 <= timeout <= _LONGEST_WATCH or bool(query.get("continue")),
    )


def _integer(query: dict[str, str], parameter: str) -> int:
    number = selectors.parse_int64(query.get(parameter, "0"))
    if number is None:
        raise ValueError(f"{parameter} must be an integer, not {query[parameter][:80]!r}")
    return number


def _version(query: dict[str, str]) -> int | None:
    text = query.get("resourceVersion", "")
    if not text:
        return None
    if not _VERSION.fullmatch(text) or (text != "0" and int(text) == 0):
        raise bad_request(f"invalid resource version: {text[:80]!r}")
    return int(text)


def _continuation(token: str, version: int | None) -> Continuation | None:
    if not token:
        return None
    try:
        continuation = Continuation.decode(token)
    except (ValueError, RecursionError) as error:
        raise bad_request(f"invalid continue token: {error}") from None
    if version:
        raise bad_request("specifying resource version is not allowed when using continue")
    return continuation


def _refuse_contradictions(request: RequestInfo) -> None:
    query = request.query
    match, version = query.get("resourceVersionMatch", ""), query.get("resourceVersion", "")
    streams = "sendInitialEvents" in query
    field, problem = "resourceVersionMatch", ""
    if match and query.get("continue"):
        problem = "it cannot be given with continue"
    elif request.verb == "watch":
        if (match or streams) and not (match == "NotOlderThan" and streams):
            problem = "on a watch, NotOlderThan and sendInitialEvents must be given together"
    elif streams:
        field, problem = "sendInitialEvents", "it is only for a watch"
    elif match not in ("", "Exact", "NotOlderThan"):
        problem = "it must be Exact or NotOlderThan"
    elif match and (not version or (match == "Exact" and version == "0")):
        problem = "it needs a resourceVersion, and for Exact one other than 0"
    if problem:
        cause = {"reason": "FieldValueForbidden", "message": f"Forbidden: {problem}", "field": field}
        message = f'ListOptions.meta.k8s.io "" is invalid: {field}: {cause["message"]}'
        details = {"group": "meta.k8s.io", "kind": "ListOptions", "causes": [cause]}
        raise ApiError(422, "Invalid", message, details)
