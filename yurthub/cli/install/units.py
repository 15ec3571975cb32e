"""Wraps `systemctl` and `journalctl`."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
import subprocess
from pathlib import Path

from kubewire.errors import MachineError, blaming

_SECONDS = 200.0  # more than systemd gives a unit to stop and start


def booted() -> bool:
    """Whether the machine runs systemd, as sd_booted(3) tests it."""
    return Path("/run/systemd/system").is_dir() and bool(shutil.which("systemctl"))


def _run(*command: str) -> str:
    with blaming(" ".join(command), OSError, subprocess.TimeoutExpired, raises=MachineError):
        # In a session of its own, so that Ctrl-C interrupts only its caller, who knows how to clean up.
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_SECONDS, start_new_session=True
        )
    if done.returncode:
        raise MachineError(f"{' '.join(command)}: {done.stderr.strip().partition(chr(10))[0]}")
    return done.stdout


def systemctl(*arguments: str) -> str:
    """Raises MachineError."""
    return _run("systemctl", "--no-pager", "--no-ask-password", *arguments)


def show(unit: str, name: str) -> str:
    """Returns one property of a unit. Empty on a machine without systemd."""
    return systemctl("show", "--property", name, unit).strip().partition("=")[2] if booted() else ""


def is_active(unit: str) -> bool:
    return show(unit, "ActiveState") in ("active", "activating", "reloading")


def exists(unit: str) -> bool:
    return show(unit, "LoadState") not in ("", "not-found")


def main_pid(unit: str) -> int:
    """Returns the pid of the unit's main process, or 0 if it has none."""
    return int(show(unit, "MainPID") or 0)


def stop(*names: str) -> None:
    """Stops the units in one command, because a socket that is still active would start its service again."""
    if present := [name for name in names if exists(name)]:
        systemctl("stop", *present)
        with contextlib.suppress(MachineError):  # it refuses a unit that it has already forgotten
            systemctl("reset-failed", *present)


def running(*patterns: str) -> list[str]:
    listed = systemctl("list-units", "--plain", "--no-legend", "--state=active,activating", *patterns)
    return [line.split()[0] for line in listed.splitlines()]


def started_at_boot() -> set[str]:
    return set(systemctl("list-dependencies", "--all", "--plain", "multi-user.target").split())


def last_words(unit: str) -> str:
    """Returns the last lines that the unit's latest process logged. Empty if there is no journal."""
    try:
        lines = _run("journalctl", "--quiet", "--boot", "--output=json", "--lines=3", f"_SYSTEMD_UNIT={unit}")
    except MachineError:
        return ""
    entries = [json.loads(line) for line in lines.split("\n") if line]
    latest = [each.get("MESSAGE") for each in entries if each.get("_PID") == entries[-1].get("_PID")]
    return " | ".join(message[:300] for message in latest if isinstance(message, str))


def start_command(texts: list[str]) -> str:
    """Returns the ExecStart in force after a unit's file and its drop-ins, as it was written.

    Empty if there is none.
    """
    command = ""
    for text in texts:
        section = ""
        uncommented = re.sub(r"(?m)^[ \t]*[#;].*\n?", "", text.replace("\r\n", "\n"))
        for line in map(str.strip, uncommented.replace("\\\n", " ").split("\n")):
            key, _, value = line.partition("=")
            if line.startswith("["):
                section = line
            elif section == "[Service]" and key.strip() == "ExecStart":
                command = value.strip().removesuffix("\\").strip()
    return command
