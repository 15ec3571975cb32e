"""What a create, update, patch or delete makes of a Lease, as the apiserver decides it. It does no I/O.

    write = parse_write(info, content_type, body, user_agent, fresh)
    outcome = decide(write, the_stored_lease_or_none, fresh)

Both raise the ApiError to answer with. The caller swaps the outcome into the store, and decides again if it lost.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from kubewire.api.request_info import RequestInfo
from kubewire.codec.objects import key_of
from kubewire.errors import ApiError, bad_request, not_found, too_large
from poolapi.site_leases import LEASE_BYTES
from yurthub.site.leases import managed_fields, patches, validation
from yurthub.site.leases.documents import Document, parse_json, parse_yaml, quoted
from yurthub.site.leases.lease import KIND, TYPE, Lease, holder, media_type, parse_body, to_stored, typed, with_metadata
from yurthub.site.leases.options import WriteOptions, delete_options, write_options
from yurthub.site.leases.routing import LEASES

APPLY = "application/apply-patch+yaml"
DEFAULT_SECONDS = 15
"""What counts as the duration of a Lease that has none."""
_SYSTEM_FIELDS = ("uid", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds", "selfLink")
_SUFFIX_LETTERS, _SUFFIX_LENGTH, _PREFIX_LENGTH = "bcdfghjklmnpqrstvwxz2456789", 5, 58
_MOST_COMPLAINTS = 20
_MODIFIED = "the object has been modified; please apply your changes to the latest version and try again"


class Fresh(NamedTuple):
    """What a write needs from outside. Neither decides whether it succeeds."""

    time: str
    """For timestamps, in RFC 3339."""
    uid: str
    """A random UUID, for a Lease that is created. A generated name is made from it too."""


@dataclass(frozen=True, slots=True)
class Write:
    """A request whose options and body have been parsed."""

    verb: str
    namespace: str
    name: str
    options: WriteOptions
    document: Document
    patch_type: str = ""

    @property
    def key(self) -> str:
        return key_of(self.namespace, self.name)


@dataclass(frozen=True, slots=True)
class Outcome:
    """What to store, and what to answer once it is stored."""

    code: int
    reply: dict[str, Any]
    """A Status with its kind, or else the Lease. If `body` is stored, the Lease is to be given the new version."""
    body: str | None = None
    """As `LeaseWrite.body`. None if nothing is to be written: for a dry run, or a write that changes nothing."""
    min_age: float = 0
    """As `LeaseWrite.min_age`."""
    warnings: tuple[str, ...] = ()


def duration(lease: Lease) -> int:
    return int(lease["spec"].get("leaseDurationSeconds") or DEFAULT_SECONDS)


def parse_write(info: RequestInfo, content_type: str, body: bytes, user_agent: str, fresh: Fresh) -> Write:
    """Checks all that does not depend on the stored Lease. A deletecollection's is a delete with no name yet."""
    namespace, name = info.namespace, info.name
    if info.method == "DELETE":
        return Write("delete", namespace, name, delete_options(info, content_type, body), Document(None, []))
    patch_type = media_type(content_type) if info.verb == "patch" else ""
    if info.verb == "patch" and patch_type not in (*patches.BY_MEDIA_TYPE, APPLY):
        raise ApiError(415, "UnsupportedMediaType", "415: Unsupported Media Type", {})
    options = write_options(info, user_agent, applies=patch_type == APPLY)
    try:
        if patch_type:
            document = (parse_yaml if patch_type == APPLY else parse_json)(body)
            return Write(info.verb, namespace, name, options, document, patch_type)
        document = parse_body(content_type, body)
        lease, complaints = _decoded(document.value, document.complaints, options)
    except ValueError as error:
        what = "error decoding patch" if patch_type else f'{KIND} in version "v1" cannot be handled as a {KIND}'
        raise bad_request(f"{what}: {error}") from None
    metadata = lease["metadata"]
    if info.verb == "create":
        name = metadata.get("name") or _generated_name(metadata.get("generateName", ""), fresh)
        lease = with_metadata(lease, name=name)
    write = Write(info.verb, namespace, name, options, Document(document.value, complaints))
    _placed(lease, write)
    return write


def decide(write: Write, old: Lease | None, fresh: Fresh) -> Outcome:
    """`old` is the Lease of that name in the store, with its resourceVersion."""
    if write.verb == "delete":
        return _delete(write, old, fresh)
    if write.verb == "create":
        new, warnings = _requested(write, None, fresh)
        return _create(write, new, warnings, fresh, old)
    if write.verb == "patch" and not old and write.patch_type != APPLY:
        raise not_found(LEASES.group, LEASES.name, write.name)
    new, warnings = _requested(write, old, fresh)
    uid, stored_uid = new["metadata"].get("uid"), old["metadata"].get("uid") if old else ""
    if uid and write.verb == "update" and uid != stored_uid:
        where = f"Code: 4, Key: /registry/leases/{write.key}, ResourceVersion: 0"
        why = f"Precondition failed: UID in precondition: {uid}, UID in object meta: {stored_uid}"
        raise _conflict(write.name, f"StorageError: invalid object, {where}, AdditionalErrorMsg: {why}")
    if old:
        return _update(write, new, old, warnings)
    if uid:
        why = f"uid mismatch: the provided object specified uid {uid}, and no existing object was found"
        raise _conflict(write.name, why)
    return _create(
        write, new if write.options.dry_run else with_metadata(new, resourceVersion=None), warnings, fresh, None
    )


def _generated_name(prefix: str, fresh: Fresh) -> str:
    number, base = int(fresh.uid[-12:], 16), len(_SUFFIX_LETTERS)
    suffix = "".join(_SUFFIX_LETTERS[number // base**place % base] for place in range(_SUFFIX_LENGTH))
    return prefix and prefix[:_PREFIX_LENGTH] + suffix


def _decoded(value: Any, earlier: list[str], options: WriteOptions) -> tuple[Lease, list[str]]:
    """Returns the Lease, and the warnings that `fieldValidation` asks for. Raises ValueError, or a 413."""
    complaints = list(earlier)
    lease = typed(value, complaints)
    if any(value.get(name) not in (None, "", expected) for name, expected in TYPE.items()):
        raise ValueError(f"it is not a {KIND} of {LEASES.api_version}")
    complaints = list(dict.fromkeys(each[:256] for each in complaints))[:_MOST_COMPLAINTS]
    if complaints and options.field_validation == "Strict":
        raise ValueError(f"strict decoding error: {', '.join(complaints)}")
    _stored(lease)
    return lease, complaints if options.field_validation == "Warn" else []


def _stored(lease: Lease) -> str:
    if len((body := to_stored(lease)).encode()) > LEASE_BYTES:
        raise too_large(LEASE_BYTES)
    return body


def _placed(lease: Lease, write: Write) -> Lease:
    """Gives the Lease the request's namespace. Raises a 400 if it names another namespace or Lease."""
    namespace, name = (lease["metadata"].get(each, "") for each in ("namespace", "name"))
    if namespace not in ("", write.namespace):
        raise bad_request("the namespace of the provided object does not match the namespace sent on the request")
    if write.verb != "create" and name != write.name:
        if not name:
            why = "was undeterminable: name must be provided"
            raise bad_request(f"the name of the object ({write.name} based on URL) {why}")
        raise bad_request(f"the name of the object ({name}) does not match the name on the URL ({write.name})")
    return with_metadata(lease, namespace=write.namespace, name=write.name)


def _requested(write: Write, old: Lease | None, fresh: Fresh) -> tuple[Lease, list[str]]:
    """Returns the Lease that the request asks for, with its managedFields, and any warnings."""
    value, complaints = write.document
    if write.patch_type == APPLY:
        lease, warnings = _applied(write, old, fresh)
    else:
        if old and write.patch_type:
            value = patches.BY_MEDIA_TYPE[write.patch_type](TYPE | old, value)
        try:
            if write.patch_type:  # which may have nested it too deeply
                value = parse_json(msgspec.json.encode(value)).value
            lease, warnings = _decoded(value, complaints, write.options)
        except (ValueError, RecursionError) as error:
            raise validation.invalid([validation.bad_value("patch", "", str(error))], "", "", "") from None
        if write.verb == "create":
            lease = with_metadata(lease, **dict.fromkeys(_SYSTEM_FIELDS))
        lease, warnings = _without_repeated_owners(lease, warnings)
        resets = (
            lease["metadata"].get("managedFields") == [{}] or (value.get("metadata") or {}).get("managedFields") == []
        )
        lease = managed_fields.updated(old, lease, write.options.manager, fresh.time, resets=resets)
    # These two are for coordinated leader election, which needs a controller in the cloud.
    spec = {name: each for name, each in lease["spec"].items() if name not in ("strategy", "preferredHolder")}
    return _placed(lease | {"spec": spec}, write), warnings


def _applied(write: Write, old: Lease | None, fresh: Fresh) -> tuple[Lease, list[str]]:
    given, complaints = write.document
    unknown: list[str] = []
    try:
        typed(given, unknown)
        if unknown or any(given.get(name) != expected for name, expected in TYPE.items()):
            raise ValueError(unknown[0][:256] if unknown else f"it must have the kind and apiVersion of a {KIND}")
        _, warnings = _decoded(given, complaints, write.options)
    except ValueError as error:
        raise bad_request(f"failed to create typed patch object: {error}") from None
    if (given.get("metadata") or {}).get("managedFields") is not None:
        raise bad_request("metadata.managedFields must be nil")
    return managed_fields.applied(old, given, write.options.manager, fresh.time, force=write.options.force), warnings


def _without_repeated_owners(lease: Lease, warnings: list[str]) -> tuple[Lease, list[str]]:
    owners: dict[bytes, Any] = {}
    repeated = []
    for owner in lease["metadata"].get("ownerReferences", ()):
        if owners.setdefault(msgspec.json.encode(owner), owner) is not owner:
            repeated.append(owner["uid"])
    if not repeated:
        return lease, warnings
    warning = (
        ".metadata.ownerReferences contains duplicate entries; API server dedups owner references in 1.20+, and may "
        "reject such requests as early as 1.24; please fix your requests; duplicate UID(s) observed: "
    )
    return with_metadata(lease, ownerReferences=list(owners.values())), [*warnings, warning + ", ".join(repeated)[:256]]


def _create(write: Write, new: Lease, warnings: list[str], fresh: Fresh, old: Lease | None) -> Outcome:
    new = with_metadata(new, uid=fresh.uid, creationTimestamp=fresh.time, selfLink=None)
    validation.check_new(new)
    if new["metadata"].get("resourceVersion", "0") != "0" and not write.options.dry_run:
        raise bad_request("resourceVersion should not be set on objects to be created")
    if old:
        state = "object is being deleted: " if "deletionTimestamp" in old["metadata"] else ""
        message = f"{state}{LEASES.qualified_name} {quoted(write.name)} already exists"
        raise ApiError(409, "AlreadyExists", message, _details(write.name))
    return _outcome(write, 201, new, None, warnings)


def _update(write: Write, new: Lease, old: Lease, warnings: list[str]) -> Outcome:
    metadata, was = new["metadata"], old["metadata"]
    version = metadata.get("resourceVersion", "0")
    if not (version.isascii() and version.isdigit() and len(version) <= 20):
        raise bad_request(f"invalid resource version: {quoted(version[:80])}")
    if not int(version):
        fault = validation.bad_value("metadata.resourceVersion", 0, "must be specified for an update")
        raise validation.invalid([fault], write.name, LEASES.name)
    if int(version) != int(was["resourceVersion"]):
        raise _conflict(write.name, _MODIFIED)
    kept = {name: was.get(name) for name in ("resourceVersion", "generation", "creationTimestamp", "selfLink")}
    kept |= {name: was[name] for name in ("uid", "deletionGracePeriodSeconds") if name in was.keys() - metadata.keys()}
    kept |= {name: was[name] for name in ("deletionTimestamp",) if name in was}
    validation.check_update(new := with_metadata(new, **kept), old)
    if "deletionTimestamp" in was and "finalizers" not in metadata:
        return Outcome(200, new, None if write.options.dry_run else "", warnings=tuple(warnings))
    return _outcome(write, 200, old if managed_fields.same_but_for_times(new, old) else new, old, warnings)


def _outcome(write: Write, code: int, new: Lease, old: Lease | None, warnings: list[str]) -> Outcome:
    body = _stored(new)
    min_age = duration(new) if holder(new) not in ("", holder(old)) else 0
    return Outcome(code, new, None if write.options.dry_run or new == old else body, min_age, tuple(warnings))


def _delete(write: Write, old: Lease | None, fresh: Fresh) -> Outcome:
    """A site has no garbage collector, so a propagation policy adds no finalizer: nothing would ever remove it."""
    if not old:
        raise not_found(LEASES.group, LEASES.name, write.name)
    metadata, options = old["metadata"], write.options
    for what, wanted, found, cause in (
        ("UID", options.uid, metadata.get("uid"), "deleted and then recreated"),
        ("ResourceVersion", options.version, metadata["resourceVersion"], "modified"),
    ):
        if wanted not in (None, found):
            why = f"the {what} in the precondition ({wanted}) does not match the {what} in record ({found})"
            raise _conflict(write.name, f"{why}. The object might have been {cause}", KIND)
    if "finalizers" not in metadata:
        details = _details(write.name) | {"uid": metadata.get("uid", "")}
        status = {"kind": "Status", "metadata": {}, "status": "Success", "details": details}
        return Outcome(200, status, None if options.dry_run else "")
    new = old
    if "deletionTimestamp" not in metadata:
        generation = metadata.get("generation") and min(metadata["generation"] + 1, 2**63 - 1)
        new = with_metadata(old, deletionTimestamp=fresh.time, deletionGracePeriodSeconds=0, generation=generation)
    return _outcome(write, 202 if options.cascades else 200, new, old, [])


def _details(name: str, kind: str = LEASES.name) -> dict[str, Any]:
    return {"name": name, "group": LEASES.group, "kind": kind}


def _conflict(name: str, why: str, kind: str = LEASES.name) -> ApiError:
    message = f"Operation cannot be fulfilled on {kind}.{LEASES.group} {quoted(name)}: {why}"
    return ApiError(409, "Conflict", message, _details(name, kind))
