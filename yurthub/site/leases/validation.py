"""Checks a Lease by the apiserver's rules, and words each fault as the apiserver does."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from kubewire.api.resources import is_dns_subdomain
from kubewire.errors import ApiError
from yurthub.site.leases.documents import quoted
from yurthub.site.leases.lease import KIND, Lease
from yurthub.site.leases.routing import LEASES

MANAGER_BYTES = 128
_MOST_CAUSES = 100
_SUBDOMAIN = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
_NAME = "([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]"
_ENDS = "must start and end with an alphanumeric character"
_NAME_RULE = (
    f"must consist of alphanumeric characters, '-', '_' or '.', and {_ENDS} "
    f"(e.g. 'MyName',  or 'my.name',  or '123-abc', regex used for validation is '{_NAME}')"
)
_NOT_NEGATIVE = "must be greater than or equal to 0"


class Fault(NamedTuple):
    """One cause of a 422, like `field.Error`."""

    field: str
    message: str
    reason: str = "FieldValueInvalid"


def bad_value(field: str, value: Any, why: str) -> Fault:
    shown = quoted(value) if isinstance(value, str) else msgspec.json.encode(value).decode()
    return Fault(field, f"Invalid value: {shown}: {why}")


def not_allowed(field: str, why: str) -> Fault:
    return Fault(field, f"Forbidden: {why}", "FieldValueForbidden")


def required(field: str, why: str) -> Fault:
    return Fault(field, f"Required value: {why}", "FieldValueRequired")


def unsupported(field: str, value: Any, supported: Iterable[str]) -> Fault:
    message = f"{msgspec.json.encode(value).decode()}: supported values: {', '.join(map(quoted, supported))}"
    return Fault(field, f"Unsupported value: {message}", "FieldValueNotSupported")


def invalid(faults: Iterable[Fault], name: str, kind: str = KIND, group: str = LEASES.group) -> ApiError:
    listed = list(faults)[:_MOST_CAUSES]
    lines = list(dict.fromkeys(f"{each.field}: {each.message}" for each in listed))
    summary = lines[0] if len(lines) == 1 else f"[{', '.join(lines)}]"
    causes = [{"reason": each.reason, "message": each.message, "field": each.field} for each in listed]
    details = {key: value for key, value in {"name": name, "group": group, "kind": kind}.items() if value}
    message = f"{kind}{group and '.'}{group} {quoted(name)} is invalid: {summary}"
    return ApiError(422, "Invalid", message, details | {"causes": causes})


def check_new(lease: Lease) -> None:
    """Raises a 422 unless the Lease can be created."""
    metadata = lease["metadata"]
    if faults := [*_names(metadata), *_metadata(metadata), *_spec(lease["spec"])]:
        raise invalid(faults, metadata.get("name", ""))


def check_update(lease: Lease, old: Lease) -> None:
    """Raises a 422 unless the Lease can replace `old`."""
    metadata = lease["metadata"]
    changes = list(_changes(metadata, old["metadata"]))
    # The apiserver checks the change once for any kind, and again for Leases.
    if faults := [*_metadata(metadata), *changes, *changes, *_spec(lease["spec"])]:
        raise invalid(faults, metadata["name"])


def manager_faults(field: str, manager: str) -> Iterator[Fault]:
    if len(manager.encode()) > MANAGER_BYTES:
        yield Fault(field, f"Too long: may not be more than {MANAGER_BYTES} bytes", "FieldValueTooLong")
    for place, each in enumerate(manager[:MANAGER_BYTES]):
        if not each.isprintable():
            yield bad_value(field, manager, f"invalid character U+{ord(each):04X} (at position {place})")


def _spec(spec: dict[str, Any]) -> Iterator[Fault]:
    if spec.get("leaseDurationSeconds", 1) <= 0:
        yield bad_value("spec.leaseDurationSeconds", spec["leaseDurationSeconds"], "must be greater than 0")
    if spec.get("leaseTransitions", 0) < 0:
        yield bad_value("spec.leaseTransitions", spec["leaseTransitions"], _NOT_NEGATIVE)


def _names(metadata: dict[str, Any]) -> Iterator[Fault]:
    if prefix := metadata.get("generateName"):
        whole = prefix[:-2] + "a" if len(prefix) > 1 and prefix.endswith("-") else prefix
        yield from (bad_value("metadata.generateName", prefix, why) for why in _subdomain(whole))
    if name := metadata.get("name"):
        yield from (bad_value("metadata.name", name, why) for why in _subdomain(name))
    else:
        yield required("metadata.name", "name or generateName is required")


def _metadata(metadata: dict[str, Any]) -> Iterator[Fault]:
    if metadata.get("generation", 0) < 0:
        yield bad_value("metadata.generation", metadata["generation"], _NOT_NEGATIVE)
    yield from _labels_and_owners(metadata)
    finalizers = metadata.get("finalizers", [])
    for each in finalizers:
        yield from (bad_value("metadata.finalizers", each, why) for why in _qualified_name(each))
    if {"orphan", "foregroundDeletion"} <= set(finalizers):
        yield bad_value("metadata.finalizers", finalizers, "finalizer orphan and foregroundDeletion cannot be both set")
    for place, entry in enumerate(metadata.get("managedFields", ())):
        yield from manager_faults(f"metadata.managedFields[{place}].manager", entry.get("manager", ""))


def _changes(metadata: dict[str, Any], old: dict[str, Any]) -> Iterator[Fault]:
    added = sorted(set(metadata.get("finalizers", ())) - set(old.get("finalizers", ())))
    if added and "deletionTimestamp" in old:
        why = "no new finalizers can be added if the object is being deleted, found new finalizers"
        yield not_allowed("metadata.finalizers", f"{why} []string{{{', '.join(map(quoted, added))}}}")
    for name in ("uid", "deletionTimestamp", "deletionGracePeriodSeconds"):
        if metadata.get(name) != old.get(name):
            yield bad_value(f"metadata.{name}", metadata.get(name), "field is immutable")
    yield from _labels_and_owners(metadata)


def _labels_and_owners(metadata: dict[str, Any]) -> Iterator[Fault]:
    for key, value in metadata.get("labels", {}).items():
        yield from (bad_value("metadata.labels", key, why) for why in _qualified_name(key))
        yield from (bad_value("metadata.labels", value, why) for why in _label_value(value))
    for key in metadata.get("annotations", ()):
        yield from (bad_value("metadata.annotations", key, why) for why in _qualified_name(key.lower()))
    field = "metadata.ownerReferences"
    owners = [{"apiVersion": ""} | each for each in metadata.get("ownerReferences", ())]  # in the order of Go's JSON
    controllers = []
    for owner in owners:
        if owner["apiVersion"].count("/") > 1 or not owner["apiVersion"].rpartition("/")[2]:
            yield bad_value(f"{field}.apiVersion", owner["apiVersion"], "version must not be empty")
        for name in ("kind", "name", "uid"):
            if not owner[name]:
                yield bad_value(f"{field}.{name}", "", "must not be empty")
        if (owner["apiVersion"], owner["kind"]) == ("v1", "Event"):
            yield bad_value(field, owner, "/v1, Kind=Event is disallowed from being an owner")
        if owner.get("controller"):
            controllers.append(f"{owner['kind']}/{owner['name']}")
    if len(controllers) > 1:
        found = f'Found "true" in references for {controllers[0]} and {controllers[1]}'
        yield bad_value(field, owners, f"Only one reference can have Controller set to true. {found}")


def _subdomain(text: str) -> Iterator[str]:
    if len(text.encode()) > 253:
        yield "must be no more than 253 characters"
    elif not is_dns_subdomain(text):
        yield (
            "a lowercase RFC 1123 subdomain must consist of lower case alphanumeric characters, '-' or '.', and "
            f"{_ENDS} (e.g. 'example.com', regex used for validation is '{_SUBDOMAIN}')"
        )


def _qualified_name(text: str) -> Iterator[str]:
    prefix, slash, name = text.rpartition("/")
    if "/" in prefix:
        yield f"a qualified name {_NAME_RULE} with an optional DNS subdomain prefix and '/' (e.g. 'example.com/MyName')"
        return
    if slash:
        yield from (f"prefix part {why}" for why in (_subdomain(prefix) if prefix else ["must be non-empty"]))
    if not 0 < len(name.encode()) <= 63:
        yield f"name part must be {'no more than 63 characters' if name else 'non-empty'}"
    if not re.fullmatch(_NAME, name):
        yield f"name part {_NAME_RULE}"


def _label_value(text: str) -> Iterator[str]:
    if len(text.encode()) > 63:
        yield "must be no more than 63 characters"
    if text and not re.fullmatch(_NAME, text):
        yield (
            "a valid label must be an empty string or consist of alphanumeric characters, '-', '_' or '.', and "
            f"{_ENDS} (e.g. 'MyValue',  or 'my_value',  or '12345', regex used for validation is '({_NAME})?')"
        )
