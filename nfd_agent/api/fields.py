"""Reads the fields of an object that a person wrote. Each ValueError names the field and what is wrong with it."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from kubewire.runtime.flags import suggestion


def quoted(value: str) -> str:
    """Quotes a value for an error message, shortened and on one line."""
    return repr(value if len(value) <= 100 else value[:100] + "...")


@contextmanager
def prefix_errors(place: str | Path, raised_as: type[Exception] = ValueError) -> Iterator[None]:
    """Puts `place` before the message of a ValueError from the block, and raises it again as `raised_as`."""
    try:
        yield
    except ValueError as error:
        raise raised_as(f"{place}: {error}") from None


def mapping(value: Any, name: str, known: Collection[str] | None = None) -> dict[str, Any]:
    """Returns a mapping. Keys outside `known` are refused, since a misspelt matcher would match everything."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a mapping of names to values")
    for key in value:
        if known is not None and key not in known:
            raise ValueError(f"{name} has an unknown field {quoted(key)}{suggestion(key[:100], known)}")
    return value


def sequence(value: Any, name: str) -> list[Any]:
    if value is None:
        return []
    if not isinstance(value, list):
        raise ValueError(f"{name} must be a list, such as [a, b]")
    return value


def text(value: Any, name: str) -> str:
    """Returns a scalar as text.

    A file gives every scalar as it was written. A cluster may give numbers, of which only integers convert exactly.
    """
    if value is None:
        return ""
    if isinstance(value, bool | int):
        return str(value).lower()
    if not isinstance(value, str):
        raise ValueError(f"{name} must be text; put it in quotes")
    if not value.isascii() and any("\ud800" <= each <= "\udfff" for each in value):
        raise ValueError(f"{name} holds an escape that is not a character")
    return value


def texts(value: Any, name: str) -> list[str]:
    return [text(each, f"each item of {name}") for each in sequence(value, name)]


def text_mapping(value: Any, name: str) -> dict[str, str]:
    found = mapping(value, name).items()
    return {text(key, f"a key of {name}"): text(each, f"{quoted(key)} in {name}") for key, each in found}


def moment(value: Any) -> float | None:
    """Returns a timestamp in seconds since 1970, or None if there is none. A node may have written any year."""
    try:
        return datetime.fromisoformat(value).timestamp()
    except (TypeError, ValueError):
        return None
