"""Reads Kubernetes objects from a file, as `kubectl apply -f` would find them."""

from __future__ import annotations

from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from kubewire import limits as wire_limits
from kubewire.errors import ConfigError
from kubewire.runtime.documents import read_documents
from nfd_agent import limits
from nfd_agent.api.fields import mapping, prefix_errors, quoted, sequence, text

_ALIKE = 0.9  # NodeFeature and NodeFeatureRule, which both exist, are 0.85 alike


def read_objects(path: Path, kind: str) -> list[dict[str, Any]]:
    """Returns the file's objects of one kind. Raises ConfigError if it has none, or cannot be read."""
    return objects_among(read_documents(path), path, kind)


def objects_among(documents: list[Any], path: Path, kind: str) -> list[dict[str, Any]]:
    objects = []
    with prefix_errors(path, ConfigError):
        if _expanded_size(documents, {}) > limits.EXPANDED_FILE:
            raise ValueError(f"its aliases make it larger than the limit of {limits.EXPANDED_FILE} bytes")
        for number, document in enumerate(documents, 1):
            with prefix_errors(f"document {number}"):
                objects += _objects_in(document, kind)
    wanted = [each for each in objects if each["kind"] == kind]
    if not wanted:
        others = ", ".join(sorted({quoted(each["kind"]) for each in objects})[:5])
        raise ConfigError(f"{path}: holds no {kind}" + (f", only {others}" if others else ""))
    return wanted


def name_of(found: dict[str, Any]) -> str:
    return text(mapping(found.get("metadata"), "metadata").get("name"), "metadata.name")


def _objects_in(document: Any, wanted: str) -> list[dict[str, Any]]:
    kind = text(mapping(document, "an object").get("kind"), "kind")
    if kind in ("List", f"{wanted}List"):
        return [each for item in sequence(document.get("items"), "items") for each in _objects_in(item, wanted)]
    if not kind:
        raise ValueError(f"it has no kind; expected `kind: {wanted}`")
    # Other kinds are skipped, so a typo in the kind would otherwise drop the object silently.
    if kind != wanted and SequenceMatcher(None, kind[:100].lower(), wanted.lower()).ratio() > _ALIKE:
        raise ValueError(f"its kind is {quoted(kind)}; expected {wanted}")
    return [document]


def _expanded_size(value: Any, sizes: dict[int, int], depth: int = 0) -> int:
    if not isinstance(value, dict | list):
        return 1 + len(str(value or ""))
    if depth > wire_limits.DOCUMENT_DEPTH:
        raise ValueError(f"nested deeper than the limit of {wire_limits.DOCUMENT_DEPTH}")
    if id(value) not in sizes:
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        sizes[id(value)] = 1 + sum(_expanded_size(each, sizes, depth + 1) for each in parts)
    return sizes[id(value)]
