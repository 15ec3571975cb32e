"""Fetches the bundle's Python: conda-forge's, which works from any folder, cut down to what a daemon uses.

`python -m release.interpreter PLATFORM FOLDER` is a process of its own, because py-rattler's threads outlive their
work. With no FOLDER, it locks that platform's newest packages in requirements/.
"""

from __future__ import annotations

import asyncio
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

VERSION = "3.11"
PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
OLDEST_GLIBC = (2, 28)
_UNUSED_PACKAGES = re.compile(r"ld_impl.*|libgomp|_openmp_mutex|ncurses|readline|tk|xorg-.*")
_STANDARD_LIBRARY = f"lib/python{VERSION}"
_WANTED = re.compile(rf"bin/python(3|{VERSION})|lib/[^/]+\.so[.0-9]*|lib/ossl-modules/.*|{_STANDARD_LIBRARY}/.*")
_UNUSED = re.compile(
    rf"lib/libpython.*|.*/__pycache__/.*|{_STANDARD_LIBRARY}/"
    r"(config-.*|ensurepip|idlelib|lib2to3|pydoc_data|test|tkinter|turtledemo|lib-dynload/(_curses|_tk|readline)).*"
)


def site_packages(python: Path) -> Path:
    return python / _STANDARD_LIBRARY / "site-packages"


def _lock_file(platform: str) -> Path:
    return Path(__file__).parent.parent / "requirements" / f"python-{platform}.lock"


async def _solve(platform: str, wanted: list[str]) -> list[Any]:
    import rattler
    from rattler.package import BuildString

    glibc = rattler.Version("{}.{}".format(*OLDEST_GLIBC))
    machine = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), version, BuildString("0"))
        for name, version in (("__glibc", glibc), ("__unix", rattler.Version("0")), ("__linux", rattler.Version("4")))
    ]
    # Some builds of SQLite link to ICU, which is 40 MB.
    about: dict[str, Any] = {"platforms": [platform, "noarch"], "constraints": ["icu <0"]}
    return await rattler.solve(["conda-forge"], wanted, virtual_packages=machine, **about)


def _line(record: Any) -> str:
    return f"{record.name.normalized} {record.version} {record.build} {record.sha256.hex()}"


async def _lock(platform: str) -> None:
    lines = sorted(map(_line, await _solve(platform, [f"python {VERSION}.* *_cpython"])))
    heading = "# `make lock UPGRADE=all` writes this file: each conda-forge package's name, version, build and SHA-256."
    _lock_file(platform).write_text("\n".join([heading, *lines, ""]))


async def _install(platform: str, prefix: Path) -> None:
    import rattler

    locked = _lock_file(platform).read_text().splitlines()[1:]
    records = await _solve(platform, ["{} =={} {}".format(*each.split()) for each in locked])
    if differing := set(map(_line, records)).symmetric_difference(locked):
        raise SystemExit(f"conda-forge's {min(differing).split()[0]} is not the one in {_lock_file(platform)}")
    await rattler.install(records, prefix, platform=rattler.Platform(platform), show_progress=sys.stderr.isatty())


def _take_what_is_used(prefix: Path, target: Path) -> None:
    for record in sorted((prefix / "conda-meta").glob("*.json")):
        package = json.loads(record.read_text())
        if _UNUSED_PACKAGES.fullmatch(package["name"]):
            continue
        # From the package itself: the installed copies have this machine's paths written into them.
        source = Path(package["extracted_package_dir"])
        names = [name for name in package["files"] if _WANTED.fullmatch(name) and not _UNUSED.fullmatch(name)]
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, target / name, follow_symlinks=False)
        if names and (licences := source / "info" / "licenses").exists():
            shutil.copytree(licences, target / "licenses" / record.stem)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        asyncio.run(_lock(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            asyncio.run(_install(sys.argv[1], Path(scratch)))
            _take_what_is_used(Path(scratch), Path(sys.argv[2]))
    os._exit(0)
