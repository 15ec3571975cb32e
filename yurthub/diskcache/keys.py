"""Defines the keys under which collections are stored. A key is part of the stored format."""

from __future__ import annotations

import enum
import hashlib
import re
from collections.abc import Mapping

import msgspec

from kubewire.api.options import ReadOptions
from kubewire.api.resources import Resource
from kubewire.api.selectors import FieldRequirement, LabelRequirement
from kubewire.codec.objects import key_of

NODE = "node"
HUB = "hub"
ANONYMOUS = "system:anonymous"


class Kind(enum.StrEnum):
    """What a collection holds."""

    LIST = "list"
    """A whole list, with the events that followed it."""
    OBJECT = "object"
    """One object, from a get or a write. After a 404 or a delete it is empty, and acts as a tombstone."""
    DOCUMENT = "document"
    """A reply that is kept in one piece, such as discovery."""
    GRANT = "grant"
    """The reply to a TokenRequest, or the status of a review. Earlier releases refuse a file with a further kind."""
    MIRROR = "mirror"
    """The saved copy of a pool-scope mirror."""
    TOKENS = "tokens"
    """The table of `TokenOwners`."""
    STATE = "state"
    """State of the hub's own, such as the filters' inputs."""


class Key(msgspec.Struct, frozen=True, order=True, omit_defaults=True):
    """Identifies a collection: whose it is, and which request it answers."""

    kind: Kind
    owner: str
    resource: str = ""
    """GROUP/VERSION/RESOURCE."""
    namespace: str = ""
    name: str = ""
    selectors: tuple[str, ...] = ()
    form: str = ""

    @property
    def id(self) -> str:
        """A short hash that names the entry in logs and in `yurthub cache`."""
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:10]

    @property
    def object_name(self) -> str:
        """For a key of Kind.OBJECT, the object's key in lists and mirrors."""
        return key_of(self.namespace, self.name)

    @property
    def qualified_name(self) -> str:
        return Resource(*self.resource.split("/")).qualified_name if self.resource else ""

    @property
    def is_nodes_lease(self) -> bool:
        return (self.owner, self.resource, self.namespace) == (NODE, "coordination.k8s.io/v1/leases", "kube-node-lease")

    @property
    def is_review(self) -> bool:
        return self.kind is Kind.GRANT and self.resource.endswith("reviews")

    @property
    def sealed(self) -> bool:
        """Whether the collection's bodies are encrypted on disk."""
        return self.kind in (Kind.GRANT, Kind.TOKENS) or self.resource.endswith("/secrets")


def term(requirement: LabelRequirement | FieldRequirement) -> str:
    """Returns the canonical text of a selector's requirement, so that equivalent spellings give the same key."""
    if isinstance(requirement, FieldRequirement):
        return f"field {requirement.field}{'=' if requirement.equal else '!='}{requirement.value}"
    key, operator = requirement.key, requirement.operator
    if operator in ("in", "notin"):
        return f"label {key} {operator} ({','.join(sorted(requirement.values))})"
    return f"label {key} {operator} {requirement.bound}" if operator in "<>" else f"label {key} {operator}"


def selectors_of(options: ReadOptions) -> tuple[str, ...]:
    return tuple(sorted({*map(term, options.labels), *map(term, options.fields)}))


def rules_out(key: Key, name: str, labels: Mapping[str, str] | None) -> bool:
    """Whether a list's selectors are sure to leave out an object. Only a name and required labels are looked at."""
    for each in key.selectors:
        if each.startswith(name_term("")) and each != name_term(name):
            return True
        required = re.fullmatch(r"label (\S+) in \((.*)\)", each)
        if required and labels is not None and labels.get(required[1]) not in required[2].split(","):
            return True
    return False


def name_term(name: str) -> str:
    return term(FieldRequirement("metadata.name", name))
