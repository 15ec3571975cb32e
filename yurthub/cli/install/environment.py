"""Reads and writes the hub's proxy settings, in the format of systemd's EnvironmentFile."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from pathlib import Path

from kubewire.errors import ConfigError
from kubewire.runtime.documents import read_text

_PROXY_VARIABLES = ("HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy")


def proxy_settings(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: environment[name] for name in _PROXY_VARIABLES if environment.get(name)}


def render(variables: Mapping[str, str]) -> str:
    return "".join(f"{name}={shlex.quote(value)}\n" for name, value in variables.items())


def read(path: Path) -> dict[str, str]:
    """Returns the file's variables, which are none if there is no such file. Raises ConfigError."""
    variables = {}
    text = read_text(path) if path.exists() else ""
    for number, line in enumerate(text.replace("\\\n", "").splitlines(), 1):
        name, equals, value = (each.strip() for each in line.partition("="))
        if equals and not name.startswith(("#", ";")):
            try:
                variables[name] = "".join(shlex.split(value)) if value.startswith(("'", '"')) else value
            except ValueError:
                raise ConfigError(f"{path}: line {number}: a quotation is not closed") from None
    return variables
