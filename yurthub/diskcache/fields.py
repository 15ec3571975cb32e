"""Evaluates field selectors, beyond name and namespace, on a stored object."""

from __future__ import annotations

from typing import Any

from kubewire.codec.decoding import decode_item
from kubewire.codec.forms import Form

# For each resource, its message in `kubewire.codec.schema` and the fields that the apiserver compares as they are.
_SELECTABLE = {
    "/v1/pods": (
        "PodSelectable",
        ("spec.nodeName", "spec.restartPolicy", "spec.schedulerName", "spec.serviceAccountName", "status.phase"),
    ),
    "/v1/services": ("Service", ("spec.clusterIP", "spec.type")),
    "/v1/secrets": ("SecretSelectable", ("type",)),
    "/v1/namespaces": ("NamespaceSelectable", ("status.phase",)),
}


def paths(resource: str, form: Form) -> tuple[str, ...]:
    return _SELECTABLE[resource][1] if resource in _SELECTABLE and not form.view else ()


def term_prefixes(resource: str, form: Form) -> tuple[str, ...]:
    """Returns the prefixes that selector terms on those fields have in a `Key`."""
    return tuple(f"field {path}{operator}" for path in paths(resource, form) for operator in ("=", "!="))


def values(resource: str, form: Form, item: bytes) -> dict[str, str]:
    """Returns the object's value for each of the `paths`. Raises WireError."""
    if not (known := paths(resource, form)):
        return {}
    whole, found = decode_item(item, form.encoding, _SELECTABLE[resource][0], dict[str, Any]), {}
    for path in known:
        part, _, leaf = path.rpartition(".")
        found[path] = (whole.get(part) or {} if part else whole).get(leaf) or ""
    return found
