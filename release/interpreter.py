"""Fetches the bundle's Python: conda-forge's, which works from any folder, cut down to what a daemon uses.

`python -m release.interpreter PLATFORM FOLDER` is a process of its own, because py-rattler's threads outlive their
work.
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

VERSION = "{}.{}".format(*sys.version_info)
"""The bundle's Python version. It is that of the Python which builds, since that compiles the bundle's modules."""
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


async def _install(platform: str, prefix: Path) -> None:
    import rattler
    from rattler.package import BuildString

    glibc = rattler.Version("{}.{}".format(*OLDEST_GLIBC))
    machine = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), version, BuildString("0"))
        for name, version in (("__glibc", glibc), ("__unix", rattler.Version("0")), ("__linux", rattler.Version("4")))
    ]
    build = "*_cpython" if sys.version_info < (3, 13) else "*_cp{}{}".format(*sys.version_info)  # not free-threaded
    wanted = [f"python {VERSION}.* {build}"]
    records = await rattler.solve(["conda-forge"], wanted, platforms=[platform, "noarch"], virtual_packages=machine)  # type: ignore[list-item]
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
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(_install(sys.argv[1], Path(scratch)))
        _take_what_is_used(Path(scratch), Path(sys.argv[2]))
    os._exit(0)
