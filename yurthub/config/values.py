"""Parsers of the values that only the hub's settings have. Each raises ValueError."""

from __future__ import annotations

import ipaddress
import pwd
import re
from collections.abc import Callable
from typing import Any

from kubewire import limits
from kubewire.api.resources import ENDPOINT_SLICES, ENDPOINTS, EVENTS, NODES, SERVICES, Resource
from kubewire.runtime import flags
from poolapi.pool_settings import ALLOWED


def user(text: str) -> int:
    if text.isascii() and text.isdigit():
        return int(text)
    try:
        return pwd.getpwnam(text).pw_uid
    except (KeyError, ValueError):
        raise ValueError(f"this machine has no user {text!r}") from None


DEFAULT_POOL_SCOPE = (SERVICES, ENDPOINTS, ENDPOINT_SLICES, NODES)


def pool_scope_resource(text: str) -> Resource:
    resource = Resource.parse(text)
    if resource.qualified_name == "secrets":
        raise ValueError("Secrets cannot be pool-scope, because every member of the pool could read them")
    if resource.qualified_name in EVENTS:
        raise ValueError("Events cannot be pool-scope: many expire under one version, so a watch cannot be resumed")
    return resource


def pool_setting(text: str) -> str:
    if text != "*" and text not in ALLOWED:
        raise ValueError(f"{text[:60]!r} is not a setting that a Pool can have{flags.suggestion(text, ALLOWED)}")
    return text


def cache_size(text: str) -> int:
    if (size := flags.size(text)) < limits.MIB:
        raise ValueError(f"{text!r} is less than 1Mi")
    return size


def journal_size(text: str) -> int:
    return flags.size(text) and cache_size(text)


def join_token(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]{6}\.[a-z0-9]{16}", text):
        raise ValueError("a join token is 6 lower-case letters or digits, a dot, and 16 more")
    return text


def optional(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wraps a parser so that an empty value means None. OpenYurt's manifests pass some flags empty."""
    return lambda text: parse(text) if text else None


def pin(text: str) -> str:
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", text.lower()):
        raise ValueError("a CA's hash is sha256: and 64 hexadecimal digits")
    return text.lower()


def group(text: str) -> str:
    if not re.fullmatch(r"[!-~]{1,64}", text):
        raise ValueError(f"{text[:80]!r} is not a group's name of at most 64 ASCII characters with no space")
    if not re.fullmatch(r"(?!openyurt:tenant:).*|openyurt:tenant:[a-z0-9]([-a-z0-9]*[a-z0-9])?", text):
        raise ValueError(f"{text!r} does not end in a namespace's name")
    return text


def lifetime(text: str) -> float:
    if not 600 <= (seconds := flags.positive_duration(text)) < 2**31:
        raise ValueError("Kubernetes takes a lifetime from 10m to 68 years")
    return seconds


def own_address(text: str) -> str:
    address = ipaddress.ip_address(text)
    if address.is_unspecified or address.is_multicast or "%" in text:
        raise ValueError(f"{text!r} is not an address that an interface can have")
    return str(address)


def interface(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][-A-Za-z0-9_.]{0,14}", text):
        raise ValueError(f"{text!r} is not an interface's name of at most 15 letters, digits, '-', '_' and '.'")
    return text


def gateway_url(text: str) -> str:
    if "," in text or (url := flags.https_url(text)).count("/") > 2:
        raise ValueError("it takes one URL with no path, such as https://host:10272; put replicas behind one address")
    return url


def registry(text: str) -> str:
    url = flags.http_or_https_url(text if "://" in text else f"https://{text}")
    if url.count("/") > 2:
        raise ValueError(f"{text[:80]!r} has a path; name only the registry, such as ghcr.io or http://host:5000")
    return url


FILTER_NAMES = (
    "servicetopology",
    "masterservice",
    "discardcloudservice",
    "inclusterconfig",
    "nodeportisolation",
    "forwardkubesvctraffic",
    "serviceenvupdater",
    "sitedns",
    "readmission",
)
"""Defined here and not in `yurthub.filters`, so that parsing flags does not import the filters."""
