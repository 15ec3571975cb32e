"""Keeps the settings that the node has taken from its pool, so that a start without the cloud has them too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from kubewire.runtime import flags
from poolapi.fleet import SettingsStatus
from poolapi.pool_settings import ALLOWED, NO_SETTINGS
from yurthub.config import SETTING_NAMES, Settings, overridden
from yurthub.credentials.files import StateFile
from yurthub.identity.setting_limits import check_limits


class SettingsRecord(msgspec.Struct, frozen=True):
    """The content of `pool-settings.json`. Settings that are on trial are never in it, so any restart undoes them."""

    format: int = 1
    node: str = ""
    revision: str = NO_SETTINGS
    settings: dict[str, Any] = {}
    """With `revision`, the last settings that passed their trial."""
    status: SettingsStatus | None = None
    """What has become of the last revision that was taken up, which may be a later one."""
    trials: int = 0
    """How many trials of that later revision have begun."""


def is_ignored(name: str, own: Settings) -> bool:
    return not {name, "*"}.isdisjoint(own.ignore_pool_settings)


def _as_in_a_file(value: object) -> object:
    """The file's reader gives every scalar as text, and JSON does not."""
    if isinstance(value, list):
        return [_as_in_a_file(each) for each in value]
    return str(value).lower() if isinstance(value, bool | int | float) else value


def with_pool_settings(own: Settings, wanted: Mapping[str, Any]) -> Settings:
    """Returns the node's own settings with the pool's over them. Raises ValueError."""
    wanted = {name: value for name, value in wanted.items() if not is_ignored(name, own)}
    for name, value in wanted.items():
        if name not in SETTING_NAMES:
            raise ValueError(f"unknown setting {name[:60]!r}{flags.suggestion(name, ALLOWED)}")
        if name not in ALLOWED:
            raise ValueError(f"{name} cannot be set from the cloud")
        if value is None:
            raise ValueError(f"{name} has no value; leave it out for the node's own")
    settings = overridden(own, {name: _as_in_a_file(value) for name, value in wanted.items()}) if wanted else own
    check_limits(settings, wanted)
    return settings


class StoredSettings:
    """Reads and writes `pool-settings.json`. Another node's file, or one of another format, counts for nothing."""

    def __init__(self, own: Settings) -> None:
        """`own` are the settings from the node's flags and file."""
        self.own = self.in_force = own
        self._file = StateFile(own.root_dir / "pool-settings.json", 0o644)
        self.record = self._file.record_of(own.node_name, SettingsRecord) or SettingsRecord(node=own.node_name)
        self.unusable = ""
        """Why the stored settings are not in force. The node's own file or its release may have changed since."""
        try:
            self.in_force = with_pool_settings(own, self.record.settings)
        except ValueError as error:
            self.unusable = str(error)

    @property
    def names(self) -> list[str]:
        """The settings that are in force because the pool has them."""
        return [] if self.unusable else [name for name in self.record.settings if not is_ignored(name, self.own)]

    def save(self, record: SettingsRecord) -> str:
        """Returns why the record could not be written, or "". It stands in memory either way."""
        self.record = record
        self._file.keep(msgspec.json.encode(record))
        return self._file.problem
