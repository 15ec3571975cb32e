"""The annotation that records what nfd-agent has set on an object. It is a stored format.

Version 1 is a JSON object: `"version": 1`, and sections that each map keys to the values that were set.
"""

from __future__ import annotations

import json
from collections.abc import Mapping

NAMESPACE = "nfd-agent.yurthub"
ANNOTATION = f"{NAMESPACE}/owned"
_VERSION = 1

Record = dict[str, dict[str, str]]


def read_record(annotations: Mapping[str, str]) -> Record:
    """Raises ValueError if it cannot be read. Nothing may be written then, or what it lists would be orphaned."""
    if ANNOTATION not in annotations:
        return {}
    try:
        record = json.loads(annotations[ANNOTATION])
    except (ValueError, RecursionError):
        record = None
    version = record.pop("version", None) if isinstance(record, dict) else None
    if isinstance(version, int) and version > _VERSION:
        raise ValueError(f"the annotation {ANNOTATION} has version {version}, from a later release of nfd-agent")
    if version != _VERSION or not all(map(_is_section, record.values())):
        raise ValueError(f"the annotation {ANNOTATION} is damaged; remove it, and what it lists, to start afresh")
    return dict(record)


def _is_section(section: object) -> bool:
    return isinstance(section, dict) and all(isinstance(value, str) for value in section.values())


def write_record(record: Mapping[str, Mapping[str, str]]) -> str | None:
    """None, which removes the annotation in a merge patch, if nothing is ours."""
    sections = {name: dict(sorted(section.items())) for name, section in sorted(record.items()) if section}
    encoded = json.dumps({"version": _VERSION, **sections}, separators=(",", ":"), ensure_ascii=False)
    return encoded if sections else None
