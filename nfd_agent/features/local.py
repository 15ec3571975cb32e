"""Reads local feature files: lines of `name` or `name=value` that other programs leave for NFD."""

from __future__ import annotations

import errno
from dataclasses import dataclass, field
from datetime import datetime

from kubewire.errors import ConfigError, describe
from kubewire.runtime.documents import decode_text
from nfd_agent import limits
from nfd_agent.api.fields import quoted
from nfd_agent.features.host import Host

FOLDER = "etc/kubernetes/node-feature-discovery/features.d"


@dataclass(slots=True)
class LocalFeatures:
    """Holds the labels and features from local feature files, and the problems in reading them."""

    labels: dict[str, str] = field(default_factory=dict)
    features: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    complete: bool = True


def read_local(host: Host, today: datetime) -> LocalFeatures:
    """Reads the files in name order; later entries win. Names that begin with a dot mark unfinished files."""
    found = LocalFeatures()
    try:
        names = [name for name in host.names(FOLDER) if not name.startswith(".")]
    except OSError as error:
        return LocalFeatures(problems=[f"{host.root / FOLDER}: {describe(error)}"], complete=False)
    for name in names:
        path = host.root / FOLDER / name
        try:
            own = parse_local(decode_text(host.content(f"{FOLDER}/{name}", limits.LOCAL_FILE) or b"", path), today)
        except ConfigError as error:
            found.problems.append(f"{error}; the file is skipped")
        except OSError as error:
            found.problems.append(f"{path}: {describe(error)}; the file is skipped")
            found.complete &= error.errno == errno.EFBIG
        else:
            found.labels |= own.labels
            found.features |= own.features
            found.problems += [f"{path}: {each}" for each in own.problems[:10]]
    return found


def parse_local(content: str, today: datetime) -> LocalFeatures:
    """Parses one file. An `expiry-time` holds until the next; `no-label` and `no-feature` hold for one entry."""
    found, expired = LocalFeatures(), False
    left_out: set[str] = set()
    for number, line in enumerate(map(str.strip, content.splitlines()), 1):
        name, equals, value = map(str.strip, line.removeprefix("# +").partition("="))
        if line.startswith("# +"):
            if name in ("no-label", "no-feature"):
                left_out.add(name)
            elif name != "expiry-time":
                found.problems.append(f"line {number}: there is no directive {quoted(name)}")
            elif expiry := _time(value):
                expired = expiry < today
            else:
                found.problems.append(f"line {number}: {quoted(value)} is not a time such as 2030-01-31T12:00:00Z")
        elif line and not line.startswith("#"):
            for directive, entries in (("no-label", found.labels), ("no-feature", found.features)):
                if expired:
                    break
                if directive in left_out:
                    entries.pop(name, None)
                else:
                    entries[name] = value if equals else "true"
            left_out.clear()
    return found


def _time(text: str) -> datetime | None:
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        return None
    return parsed if parsed.tzinfo else None
