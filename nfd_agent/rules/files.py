"""Loads NodeFeatureRules from disk."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from kubewire.errors import ConfigError, describe
from nfd_agent.api.fields import prefix_errors
from nfd_agent.api.manifests import name_of, read_objects
from nfd_agent.rules.model import RuleObject

_SUFFIXES = (".yaml", ".yml", ".json")


class RuleFiles:
    """Holds the rules from some files and folders. A file that turns bad may be half written, so it keeps its rules."""

    def __init__(self, paths: Sequence[Path]) -> None:
        """Raises ConfigError for a file that is bad from the start, since nothing says which labels it gave."""
        self._paths = paths
        self._files: dict[Path, list[Path]] = {}
        self._objects: dict[Path, list[RuleObject]] = {}
        if failures := self._reload():
            raise ConfigError(failures[0])

    @property
    def objects(self) -> list[RuleObject]:
        return [each for found in self._objects.values() for each in found]

    @property
    def paths(self) -> list[Path]:
        return list(self._objects)

    def reload(self) -> list[str]:
        """Reads the files again, and returns the problems."""
        return [f"{each}; its earlier rules stay in use" for each in self._reload()]

    def _reload(self) -> list[str]:
        failures = []
        objects: dict[Path, list[RuleObject]] = {}
        for path in self._paths:
            try:
                self._files[path] = _files_in(path)
            except OSError as error:
                failures.append(f"{path}: {describe(error)}")
                objects |= {file: self._objects[file] for file in self._files.get(path, ())}
                continue
            for file in self._files[path]:
                try:
                    objects[file] = _read(file)
                except ConfigError as error:
                    failures.append(str(error))
                    objects[file] = self._objects.get(file, [])
        self._objects = objects
        return failures


def _files_in(path: Path) -> list[Path]:
    """Returns a folder's rule files, or the path itself if it is a file. Raises OSError if it does not exist."""
    try:
        entries = sorted(path.iterdir())
    except NotADirectoryError:
        return [path]
    return [each for each in entries if each.suffix.lower() in _SUFFIXES and not each.name.startswith(".")]


def _read(file: Path) -> list[RuleObject]:
    with prefix_errors(file, ConfigError):
        objects = read_objects(file, "NodeFeatureRule")
        return [RuleObject(name_of(each), each.get("spec"), str(file)) for each in objects]
