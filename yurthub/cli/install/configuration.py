"""Builds the configuration file that `install` writes: the existing one, plus the flags that it was given."""

from __future__ import annotations

import argparse
import contextlib
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from kubewire.errors import ConfigError
from kubewire.runtime import flags
from kubewire.runtime.documents import read_mapping
from yurthub import config
from yurthub.cli.install import layout

Written = dict[str, Any]
"""Settings by their names in the file, each as text or as a list of texts."""


class SettingsParser(flags.Parser):
    """A parser that checks the daemon's flags as the daemon does, but keeps their values as text."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._names: list[str] = []
        self._about_config = ""

    def add_settings(self, about_config: str) -> None:
        """Adds the daemon's flags, of which the help shows only --config. Call it after adding the command's own."""
        self._about_config = about_config
        config.add_flags(self)

    def flag(self, name: str, parse: Callable[[str], Any], metavar: str, text: str, **settings: Any) -> None:
        if not self._about_config:
            return super().flag(name, parse, metavar, text, **settings)
        if name == "--config":
            return super().flag(name, parse, metavar, self._about_config)

        def kept(value: str) -> Any:
            if isinstance(parsed := parse(value), Path):
                return str(parsed.absolute())
            return list(flags.several(str)(value)) if settings["action"] == "extend" else value

        self._names.append(name.removeprefix("--"))
        switch = {"nargs": "?", "const": "true"} if parse is flags.boolean else {}
        return super().flag(name, kept, metavar, argparse.SUPPRESS, dest=self._names[-1], **settings, **switch)

    def given(self, parsed: argparse.Namespace) -> Written:
        return {name: getattr(parsed, name) for name in self._names if hasattr(parsed, name)}


def paths_made_absolute(source: Path) -> Written:
    """Returns the file's path settings made absolute, so that it means the same in another folder.

    Raises ConfigError.
    """
    values = config.read_config(source.absolute())
    return {name.replace("_", "-"): str(value) for name, value in values.items() if isinstance(value, Path)}


@contextlib.contextmanager
def _on_disk(text: str) -> Iterator[Path]:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        yield Path(file.name)


def written_in(text: str) -> Written:
    with _on_disk(text) as path:
        return read_mapping(path)


def dump(settings: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True, width=1000) if settings else ""


def edited(text: str, changes: Written, without: Collection[str] = ()) -> str:
    """Returns the YAML text with the changes applied, and `without` those settings.

    The other lines stay as the operator wrote them, with their comments, unless the file's style rules that out.
    """
    earlier = written_in(text)
    changes = {name: value for name, value in changes.items() if earlier.get(name) != value}
    wanted = {name: value for name, value in (earlier | changes).items() if name not in without}
    if wanted == earlier:
        return text
    with contextlib.suppress(yaml.YAMLError, ConfigError):
        kept, document = text, yaml.compose(text)
        for key, value in reversed(document.value if document else []):
            if key.value in changes or key.value in without:
                last = value.value[-1] if isinstance(value, yaml.SequenceNode) and not value.flow_style else value
                rest = kept[last.end_mark.index :].partition("\n")[2]
                kept = kept[: key.start_mark.index] + rest
        result = kept + ("\n" if kept and not kept.endswith("\n") else "") + dump(changes)
        if written_in(result) == wanted:
            return result
    return dump(wanted)


def settings_from(arguments: Sequence[str]) -> config.Settings:
    parser = flags.Parser()
    config.add_flags(parser)
    return config.load_settings(parser, arguments)


def settings_in(text: str) -> config.Settings:
    """Returns the settings that the installed hub would get from that configuration text. Raises ConfigError."""
    with _on_disk(text) as path:
        anchored = {
            name: str(layout.CONFIG.parent / written_in(text)[name].strip()) for name in paths_made_absolute(path)
        }
    with _on_disk(edited(text, anchored)) as path:
        try:
            return settings_from(["--config", str(path), "--root-dir", str(layout.STATE)])
        except ConfigError as error:
            raise ConfigError(str(error).replace(str(path), str(layout.CONFIG))) from None
