"""Command lines and configurations that an earlier release took are still taken.

flags-0.1.0.json was listed from that release's parsers. It has each flag of each command, with every value of a fixed
set and each way to write the others. `with` is the rest of the command line, and null is a flag with no value.
"""

import json
from pathlib import Path

import pytest

from kubewire.errors import ConfigError
from release import reference
from yurthub.cli.main import daemon_parser
from yurthub.config import load_settings, read_config

RELEASED = json.loads((Path(__file__).parent / "flags-0.1.0.json").read_text())


@pytest.fixture(scope="module")
def parsers():
    return reference.parsers()


def uses(command):
    return [(flag, value) for flag, values in RELEASED[command]["flags"].items() for value in values]


@pytest.mark.parametrize("command", RELEASED)
def test_each_flag_and_value_is_accepted(parsers, command):
    program = max((name for name in parsers if command.startswith(name)), key=len)
    refused = []
    for flag, value in uses(command):
        words = command.removeprefix(program).split() + RELEASED[command]["with"]
        words.append(flag if value is None else f"{flag}={value}")
        try:
            if command == "yurthub" and flag != "--config":
                load_settings(daemon_parser(), words)
            else:
                parsers[program].parse(words)
        except ConfigError as error:
            refused.append(f"{words[-1]}: {error}")
    assert refused == []


def test_each_setting_is_accepted_in_a_configuration_file(tmp_path):
    settings = RELEASED["yurthub"]["flags"].keys() & RELEASED["yurthub install"]["flags"].keys() - {"--config"}
    assert len(settings) > 50
    for flag, value in uses("yurthub"):
        if flag in settings and value is not None:
            (path := tmp_path / "config.yaml").write_text(f"{flag.removeprefix('--')}: {json.dumps(value)}")
            assert len(read_config(path)) == 1
