"""What the pool keeps in the store. This is part of the stored format: see docs/architecture.md.

A resource is a head and a log. Each version of each object is one record, written once. The records
up to the head's floor are the state at the floor; those after it are the history.
"""

from __future__ import annotations

from kubewire.api.resources import NODES
from kubewire.codec.objects import CachedObject

ROOT = "/"
STORE_ID = "/id"
POOL_NAME = "/pool"
FORMAT = "/format"
FORMAT_NUMBER = b"1"
LEADER = "/leader"
LIFELINE = "/lifeline"
PROBE = "/probe"
MEMBERS = "/members/"
DEMAND = "/demand/"
RESOURCES = "/resources/"
IN_MEMORY = f"{RESOURCES}{NODES}/"
"""The keys that the embedded store keeps off the disk. Nodes change all day, and the leader can write them again."""
_HEAD = "/head"


def resource_prefix(resource: str) -> str:
    return f"{RESOURCES}{resource}/"


def narrowed_prefix(resource: str) -> str:
    """Returns the prefix that all narrowed copies of the resource share."""
    return f"{RESOURCES}{resource.partition(':')[0]}:"


def head_key(resource: str) -> str:
    return RESOURCES + resource + _HEAD


def upload_key(resource: str) -> str:
    """Returns the key whose value names the one generation that a leader may be uploading."""
    return f"{resource_prefix(resource)}upload"


def log_prefix(resource: str, generation: str | None = None) -> str:
    """Returns the prefix of the records of one generation, or of all generations."""
    return f"{resource_prefix(resource)}log/" + (f"{generation}/" if generation else "")


def record_key(resource: str, generation: str, entry: CachedObject) -> str:
    return f"{log_prefix(resource, generation)}{entry.version:020d}/{entry.key}"


def resource_of(key: str) -> str:
    """Returns the name of the copy that a key under RESOURCES belongs to."""
    return "/".join(key.removeprefix(RESOURCES).split("/", 3)[:3])
