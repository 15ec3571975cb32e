"""Reads and writes the ownership record: the annotation that lists what nfd-agent has set on an object.

The record is written in the same patch as the changes that it lists. It is a stored format. Version 1 is a JSON
object with `"version": 1` and sections, each of which maps keys to the values that were set.
"""

from __future__ import annotations

import json
from collections.abc import Mapping

NAMESPACE = "nfd-agent.yurthub"
ANNOTATION = f"{NAMESPACE}/owned"
_VERSION = 1

Record = dict[str, dict[str, str]]


def read_record(annotations: Mapping[str, str]) -> Record:
    """Returns the record's sections.

    Raises ValueError if it cannot be read. The caller must then write nothing, or the entries it lists would be
    orphaned.
    """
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
    """Returns the annotation's value. If nothing is ours it returns None, which removes it in a merge patch."""
    sections = {name: dict(sorted(section.items())) for name, section in sorted(record.items()) if section}
    encoded = json.dumps({"version": _VERSION, **sections}, separators=(",", ":"), ensure_ascii=False)
    return encoded if sections else None
