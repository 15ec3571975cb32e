"""What a method and a URL mean to the Kubernetes API."""

from __future__ import annotations

import re
from dataclasses import dataclass
from urllib.parse import unquote, unquote_plus

from kubewire.api.resources import Resource

_VERBS = {"GET": "get", "HEAD": "get", "POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}
_PLAIN_PATH = re.compile(r"(?:/(?!\.\.?(?:/|$))[^/%;?#{}\x00-\x1f\x7f\ufffd]++)++/*+")
_ODD_QUERY = re.compile(r"%00|[^!-~]")
_DISCARDED_PARAMETER = re.compile(r";|%(?![0-9A-Fa-f]{2})")  # Go's parser leaves these out


@dataclass(frozen=True, slots=True)
class RequestInfo:
    """A request's verb, resource, namespace, name and query, like the apiserver's `RequestInfo`."""

    method: str
    path: str
    query: dict[str, str]
    """The first value of each parameter, which is the one that the apiserver reads."""
    verb: str
    plain: bool
    """False if the URL is spelt so oddly that the apiserver might read it differently."""
    resource: Resource | None = None
    namespace: str = ""
    name: str = ""
    subresource: str = ""
    legacy_watch: bool = False
    """Whether the path has the deprecated `/watch/` prefix."""

    @property
    def reads(self) -> bool:
        return self.verb in ("get", "list", "watch")

    def flag(self, parameter: str) -> bool | None:
        return _flag(self.query, parameter)


def _flag(query: dict[str, str], parameter: str) -> bool | None:
    value = query.get(parameter)
    return None if value is None else value.lower() not in ("0", "false")


def parse_request(method: str, target: str) -> RequestInfo:
    """Parses a method and URL.

    It never fails: a request that is not understood has no `resource`, or is not `plain`.
    """
    path, _, raw_query = target.partition("?")
    query: dict[str, str] = {}
    decoded = unquote(path)
    plain = path.isascii() and bool(_PLAIN_PATH.fullmatch(decoded)) and not _ODD_QUERY.search(raw_query)
    for pair in raw_query.split("&"):
        if not pair or _DISCARDED_PARAMETER.search(pair):
            continue
        name, _, value = pair.partition("=")
        value = unquote_plus(value)
        plain = plain and "\ufffd" not in value
        query.setdefault(unquote_plus(name), value)

    verb = _VERBS.get(method, "")
    match decoded.strip("/").split("/"):
        case ["api", version, *rest] if rest:
            group = ""
        case ["apis", group, version, *rest] if rest and group:
            pass
        case _:
            return RequestInfo(method, path, query, verb, plain)

    legacy_watch = rest[0] == "watch" and len(rest) > 1
    if legacy_watch:
        rest = rest[1:]
    namespace = ""
    if rest[0] == "namespaces" and len(rest) > 1:
        namespace = rest[1]
        if len(rest) > 2 and rest[2] not in ("status", "finalize"):
            rest = rest[2:]
    plural, name, subresource = [*rest, "", ""][:3]
    if verb == "get" and (legacy_watch or (not name and _flag(query, "watch"))):
        verb = "watch"
    elif not name:
        verb = {"get": "list", "delete": "deletecollection"}.get(verb, verb)
    resource = Resource(group, version, plural)
    return RequestInfo(method, path, query, verb, plain, resource, namespace, name, subresource, legacy_watch)
