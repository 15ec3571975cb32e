"""The options of a write, checked as the apiserver checks them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kubewire.api.request_info import RequestInfo
from kubewire.api.selectors import parse_int64
from kubewire.errors import bad_request
from yurthub.site.leases import validation
from yurthub.site.leases.lease import parse_body, typed
from yurthub.site.leases.validation import Fault

_VALIDATIONS = ("", "Ignore", "Strict", "Warn")
_POLICIES = ("Foreground", "Background", "Orphan")


@dataclass(frozen=True, slots=True)
class WriteOptions:
    """What `CreateOptions`, `UpdateOptions`, `PatchOptions` and `DeleteOptions` say."""

    dry_run: bool = False
    manager: str = ""
    field_validation: str = "Warn"
    force: bool = False
    uid: str | None = None
    version: str | None = None
    """With `uid`, the preconditions of a delete."""
    cascades: bool = False
    """Whether a delete has the deprecated `orphanDependents: false`, which makes a pending deletion a 202."""


def write_options(info: RequestInfo, user_agent: str, *, applies: bool) -> WriteOptions:
    """Parses the options of a create, update or patch. Raises ApiError."""
    query, force = info.query, info.flag("force") if info.verb == "patch" else None
    manager, level, faults = query.get("fieldManager", ""), query.get("fieldValidation", ""), []
    if applies and not manager:
        faults.append(validation.required("fieldManager", "is required for apply patch"))
    if force is not None and not applies:
        faults.append(validation.not_allowed("force", "may not be specified for non-apply patch"))
    faults += validation.manager_faults("fieldManager", manager)
    faults += _dry_run_faults(_dry_run_in(query))
    if level not in _VALIDATIONS:
        faults.append(validation.unsupported("fieldValidation", level, _VALIDATIONS))
    if faults:
        raise validation.invalid(faults, "", f"{info.verb.title()}Options", "meta.k8s.io")
    program = "".join(filter(str.isprintable, user_agent.partition("/")[0]))
    program = program.encode()[: validation.MANAGER_BYTES].decode(errors="ignore")
    return WriteOptions("dryRun" in query, manager or program or "unknown", level or "Warn", bool(force))


def delete_options(info: RequestInfo, content_type: str, body: bytes) -> WriteOptions:
    """Parses a delete's options, which are in its body if it has one. Raises ApiError."""
    try:
        given = _from_body(content_type, body) if body else _from_query(info)
    except ValueError as error:
        raise bad_request(f"the body or query cannot be handled as DeleteOptions: {error}") from None
    policy, orphans, faults = given.get("propagationPolicy"), given.get("orphanDependents"), []
    if policy is not None and orphans is not None:
        why = "orphanDependents and deletionPropagation cannot be both set"
        faults.append(validation.bad_value("propagationPolicy", policy, why))
    if policy is not None and policy not in _POLICIES:
        faults.append(validation.unsupported("propagationPolicy", policy, (*_POLICIES, "nil")))
    if faults := [*faults, *_dry_run_faults(given.get("dryRun", []))]:
        raise validation.invalid(faults, "", "DeleteOptions", "meta.k8s.io")
    uid, version = (given.get("preconditions", {}).get(each) for each in ("uid", "resourceVersion"))
    return WriteOptions(bool(given.get("dryRun")), uid=uid, version=version, cascades=orphans is False)


def _from_body(content_type: str, body: bytes) -> dict[str, Any]:
    value = parse_body(content_type, body, "DeleteOptions").value
    given = typed(value, [], "DeleteOptions")
    if value.get("kind") not in (None, "", "DeleteOptions"):
        raise ValueError("it is of another kind")
    return given


def _from_query(info: RequestInfo) -> dict[str, Any]:
    query = info.query
    if parse_int64(query.get("gracePeriodSeconds", "0")) is None:
        raise ValueError("gracePeriodSeconds must be an integer")
    return {
        "dryRun": _dry_run_in(query),
        "propagationPolicy": query.get("propagationPolicy"),
        "orphanDependents": info.flag("orphanDependents"),
        "preconditions": query if info.verb == "delete" else {},
    }


def _dry_run_in(query: dict[str, str]) -> list[str]:
    return [query["dryRun"]] if "dryRun" in query else []


def _dry_run_faults(values: list[str]) -> Iterator[Fault]:
    if set(values) - {"All"}:
        yield validation.unsupported("dryRun", values, ["All"])
