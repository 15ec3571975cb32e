"""What a registry last said about one repository, and what follows from that while it cannot be reached.

Hubs merge their records, and for each question the newest answer wins. So the order of merging does not matter.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec.structs import replace

from yurthub.images.names import BLOBS, DIGEST, MANIFESTS, Credential, OciError, Pull

FORMAT = 1
ANONYMOUS = "anonymous"
MOST_ANSWERS, MOST_CALLERS = 4096, 64
_ROUNDS = 600_000


class Answer(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """The registry's yes or no at some time. A yes for a manifest or a blob also describes it."""

    at: float
    yes: bool
    digest: Annotated[str, msgspec.Meta(pattern=rf"^({DIGEST})?\Z")] = ""
    size: Annotated[int, msgspec.Meta(ge=0, lt=2**62)] = 0
    media_type: Annotated[str, msgspec.Meta(pattern=r"^[ -~]{0,255}\Z")] = ""


class Repository(msgspec.Struct, frozen=True):
    """The stored record of one repository, which hubs also send to each other."""

    format: int
    name: str
    callers: dict[str, Answer] = {}
    """Whether each caller may pull, by `caller_key`."""
    contents: dict[str, Answer] = {}
    """By `manifests/TAG`, `manifests/DIGEST` or `blobs/DIGEST`."""


def caller_key(credential: Credential, pool: str, repository: str) -> str:
    """Returns a slow hash of the credential. Its salt is derived, so that all hubs of a pool arrive at the same key."""
    salt = hashlib.sha256(b"\0".join([b"yurthub", pool.encode(), repository.encode(), credential.user])).digest()
    return hashlib.pbkdf2_hmac("sha256", credential.password, salt, _ROUNDS).hex()


def _order(answer: Answer) -> tuple[object, ...]:
    return answer.at, not answer.yes, answer.digest, answer.size, answer.media_type


def _newest(one: Mapping[str, Answer], other: Mapping[str, Answer], most: int) -> dict[str, Answer]:
    """Yeses and noes are bounded apart, so that a flood of wrong passwords pushes out no right one."""
    both = {**one, **other} | {key: max(one[key], other[key], key=_order) for key in one.keys() & other.keys()}
    ordered = sorted(both.items(), key=lambda each: (-each[1].at, each[0]))
    return dict(each for yes in (True, False) for each in [it for it in ordered if it[1].yes is yes][:most])


def merged(one: Repository, other: Repository) -> Repository:
    callers = _newest(one.callers, other.callers, MOST_CALLERS)
    return replace(one, callers=callers, contents=_newest(one.contents, other.contents, MOST_ANSWERS))


def _noting(record: Repository, callers: dict[str, Answer], contents: dict[str, Answer]) -> Repository:
    """Adds new answers. They replace what the record has, even if the clock has gone back since."""

    def later(new: dict[str, Answer], old: dict[str, Answer]) -> dict[str, Answer]:
        return {key: replace(it, at=max(it.at, old[key].at + 0.001)) if key in old else it for key, it in new.items()}

    return merged(
        record, replace(record, callers=later(callers, record.callers), contents=later(contents, record.contents))
    )


def after_yes(record: Repository, caller: str, pull: Pull, answer: Answer) -> Repository:
    contents = dict.fromkeys([pull.path, f"{pull.kind}/{answer.digest}"], answer)
    return _noting(record, {caller: Answer(answer.at, True)}, contents)


def after_denial(record: Repository, caller: str, at: float) -> Repository:
    return _noting(record, {caller: Answer(at, False)}, {})


def after_not_found(record: Repository, caller: str, pull: Pull, at: float) -> Repository:
    """Some registries deny with a 404. So if the thing was there, the caller's right is in doubt as well.

    For the same reason, a caller who had no right cannot make the site forget anything.
    """
    known = record.contents.get(pull.path)
    if not (known and known.yes and may_pull(record, caller)):
        return record
    return _noting(record, {caller: Answer(at, False)}, {pull.path: Answer(at, False)})


def newest_manifests(record: Repository) -> list[str]:
    found = (it for path, it in record.contents.items() if it.yes and path == f"{MANIFESTS}/{it.digest}")
    return [each.digest for each in sorted(found, key=_order, reverse=True)]


def may_pull(record: Repository, caller: str) -> bool:
    """A credential that the registry has never judged is as good as none."""
    decision = record.callers.get(caller) or record.callers.get(ANONYMOUS)
    return bool(decision and decision.yes)


def recall(record: Repository, caller: str, pull: Pull) -> Answer | None:
    """Returns what the registry last said, or None if it was never asked. Raises OciError."""
    if not may_pull(record, caller):
        raise OciError(403, "DENIED", f"{pull.registry} cannot be reached, and has not allowed this pull before")
    answer = record.contents.get(pull.path)
    if answer and not (answer.yes and answer.digest):
        raise not_found(pull)
    return answer


def not_found(pull: Pull) -> OciError:
    code = "BLOB_UNKNOWN" if pull.kind == BLOBS else "MANIFEST_UNKNOWN"
    return OciError(404, code, f"{pull.repository} has no {pull.reference}")
