"""`make lock`: writes requirements/, which pins each Python package to a version and its files' hashes.

Versions that are locked already are kept where pyproject.toml allows them. Arguments are passed to uv, such as
`--upgrade` or `--upgrade-package aiohttp`.
"""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path

from release import interpreter

SOURCE = Path(__file__).parent.parent
FOLDER = SOURCE / "requirements"
_HEADING = "# `make lock` writes this file from pyproject.toml.\n"
_INCLUDES = {
    "build": (),
    "runtime": (),
    "installer": (),
    "lab": ("build", "runtime"),
    "bench": ("lab",),
    "dev": ("bench", "installer"),
    "fuzz": ("dev",),
}
_EDITABLE_BUILD = "editables"  # hatchling asks for it only while it builds
_TEST_TOOLS = ("hypothesis", "py-rattler", "pytest", "pytest-asyncio", "pytest-timeout")


def _entries(text: str) -> list[str]:
    """Splits a requirements file into each package's lines: its name, version and marker, then its hashes."""
    return re.findall(r"^\w.*\n(?: +--hash.*\n)*", text, re.MULTILINE)


def _pins(entries: Iterable[str]) -> list[str]:
    return [each.partition("\n")[0].removesuffix(" \\") for each in entries]


def _resolve(wanted: Iterable[str], flags: Sequence[str] = (), preferred: Iterable[str] = ()) -> list[str]:
    """Resolves for every machine and every supported Python. The result does not name the package index."""
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.txt")
        result.write_text("\n".join(_pins(preferred)))
        command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--quiet", "--output-file", str(result)]
        command += ["--universal", "--python-version=3.11", "--generate-hashes", "--no-header", "--no-annotate"]
        subprocess.run([*command, *flags], input="\n".join(wanted), text=True, check=True)
        return _entries(result.read_text())


def _name(entry: str) -> str:
    return entry.partition("==")[0]


def _write(name: str, includes: Iterable[str], entries: Iterable[str]) -> None:
    (FOLDER / f"{name}.txt").write_text("".join([_HEADING, *(f"-r {each}.txt\n" for each in includes), *entries]))


def lock(flags: Sequence[str]) -> None:
    project = tomllib.loads((SOURCE / "pyproject.toml").read_text())
    wanted = {"build": [*project["build-system"]["requires"], _EDITABLE_BUILD], "installer": ["uv"]}
    wanted["runtime"] = project["project"]["dependencies"]
    for extra, listed in project["project"]["optional-dependencies"].items():
        wanted[extra] = [each for each in listed if not each.startswith("yurthub[")]
    earlier = [entry for path in FOLDER.glob("*.txt") if path.stem in _INCLUDES for entry in _entries(path.read_text())]
    everything = _resolve([each for listed in wanted.values() for each in listed], flags, earlier)

    # A file leaves out the packages of those that it includes.
    FOLDER.mkdir(exist_ok=True)
    installs: dict[str, set[str]] = {}
    for name, includes in _INCLUDES.items():
        included = {package for each in includes for package in installs[each]}
        own = set(map(_name, _resolve(wanted[name], preferred=everything))) - included
        installs[name] = included | own
        _write(name, includes, (each for each in everything if _name(each) in own))

    tools = _pins(each for each in everything if _name(each) in (*_TEST_TOOLS, *installs["build"]))
    indirect = [each for each in everything if _name(each) not in _direct(wanted["runtime"])]
    _write("lowest", (), _resolve([*wanted["runtime"], *tools], ["--resolution=lowest-direct"], indirect))
    for platform in interpreter.PLATFORMS.values() if "--upgrade" in flags else ():
        subprocess.run([sys.executable, "-m", "release.interpreter", platform], cwd=SOURCE, check=True)


def _direct(requirements: Iterable[str]) -> set[str]:
    return {re.split(r"[^\w-]", each)[0].lower() for each in requirements}


if __name__ == "__main__":
    try:
        lock(sys.argv[1:])
    except subprocess.CalledProcessError:
        raise SystemExit("the versions were not locked: a step failed, as it says above") from None
