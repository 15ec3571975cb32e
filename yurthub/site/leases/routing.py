"""Decides which requests are for the site's Leases. It does no I/O."""

from __future__ import annotations

import posixpath
from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import quote, unquote

from kubewire.api.request_info import RequestInfo, parse_request
from kubewire.api.resources import Resource
from kubewire.api.selectors import parse_fields, required_value
from poolapi.site_leases import NODE_LEASES, lives_in_site

LEASES = Resource("coordination.k8s.io", "v1", "leases")
_VERSION_DIGITS = 18


class Target(NamedTuple):
    """The Lease that a request is about. With no name, it is about any of the namespace's."""

    namespace: str
    name: str

    def is_in(self, patterns: Collection[str]) -> bool:
        return lives_in_site(patterns, self.namespace, self.name)


def target_of(info: RequestInfo) -> Target | None:
    """Returns what a request for Leases is about, however its path is spelt. A create's name is in its body.

    Returns None if no pattern could make the request the site's.
    """
    if not info.plain:  # a server or a balancer on the way may clean the path
        path = posixpath.normpath("/" + unquote(info.path).lstrip("/"))
        cleaned = parse_request(info.method, quote(path, errors="replace"))
        if (target := _target(cleaned, info.query)) and (target.name or not _target(info, info.query)):
            return target
    return _target(info, info.query)


def _target(info: RequestInfo, query: dict[str, str]) -> Target | None:
    if not info.resource or (info.resource.group, info.resource.name) != (LEASES.group, LEASES.name):
        return None
    namespace, name = info.namespace, info.name
    if not name and info.verb != "create":
        try:
            fields = parse_fields(query.get("fieldSelector", ""))
        except ValueError:
            fields = ()
        name = required_value(fields, "metadata.name") or ""
        namespace = namespace or required_value(fields, "metadata.namespace") or ""
    return Target(namespace, name) if namespace not in ("", NODE_LEASES) else None


def needs_name(patterns: Collection[str], namespace: str) -> bool:
    """Whether only some of the namespace's Leases are the site's, so that a create is routed by its body."""
    return not lives_in_site(patterns, namespace, "") and any(each.startswith(f"{namespace}/") for each in patterns)


def is_site_version(text: str) -> bool:
    """Whether a resourceVersion is from a site's store. Those have 18 digits, which no etcd's revision reaches."""
    return len(text) == _VERSION_DIGITS and text.isdigit() and not text.startswith("0")
