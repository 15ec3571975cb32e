"""`make dist`: builds the bundle, an archive that installs on a machine with no Python and no network."""

from __future__ import annotations

import argparse
import hashlib
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from kubewire.version import VERSION
from release import interpreter
from yurthub.cli.install.bundle import COMMANDS, MACHINES, write_manifest

SOURCE = Path(__file__).parent.parent


def own_architecture() -> str:
    for name, machine in MACHINES.items():
        if machine == platform.machine():
            return name
    raise SystemExit(f"a release is built on {' or '.join(MACHINES)}, and this machine is {platform.machine()}")


def wheel_flags(machine: str) -> list[str]:
    """Returns flags that make pip take only wheels, and only those that run wherever the bundle's Python does."""
    tags = [f"manylinux_2_{minor}" for minor in range(interpreter.OLDEST_GLIBC[1], 16, -1)] + ["manylinux2014"]
    return ["--only-binary=:all:", *(f"--platform={tag}_{machine}" for tag in tags)]


def _pip(*arguments: object) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *map(str, arguments)]
    subprocess.run(command, check=True)


def build_wheel(out: Path) -> Path:
    _pip("wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", out, SOURCE)
    return out / f"yurthub-{VERSION}-py3-none-any.whl"


def _fetch_python(machine: str, folder: Path) -> None:
    fetch = (sys.executable, "-m", "release.interpreter", interpreter.PLATFORMS[machine], str(folder))
    subprocess.run(fetch, cwd=SOURCE, check=True)


def _add_packages(python: Path, machine: str, scratch: Path) -> None:
    """The bundle's own version of Python installs and compiles them, whichever runs this."""
    packages, builder = interpreter.site_packages(python), scratch / "builder" / "bin" / "python3"
    _fetch_python(MACHINES[own_architecture()], builder.parent.parent)
    install = (
        "--python",
        builder,
        "install",
        "--no-compile",
        "--no-deps",
        "--upgrade",
        "--target",
        packages,
        *wheel_flags(machine),
    )
    _pip(*install, "--require-hashes", "--requirement", SOURCE / "requirements" / "runtime.txt")
    _pip(*install, build_wheel(scratch))
    # These name paths of the machine that builds.
    shutil.rmtree(packages / "bin")
    for each in packages.glob("*.dist-info/direct_url.json"):
        each.unlink()
    # The units cannot write where the bundle lies, so each start would compile all of it again.
    flags = ("-q", "-j0", "--invalidation-mode=unchecked-hash", "-s", python)
    subprocess.run(list(map(str, (builder, "-m", "compileall", *flags, python / "lib"))), check=True)


def launcher_for(machine: str) -> str:
    script = Path(__file__).with_name("launcher.sh").read_text()
    return script.replace("@MACHINE@", machine).replace("@GLIBC_MINOR@", str(interpreter.OLDEST_GLIBC[1]))


def add_commands_and_units(folder: Path, launcher: str) -> None:
    (folder / "bin").mkdir(parents=True)
    for command, package in COMMANDS.items():
        (folder / "bin" / command).write_text(launcher.replace("@PACKAGE@", package))
        (folder / "bin" / command).chmod(0o755)
    shutil.copytree(SOURCE / "systemd", folder / "systemd")


def _as_roots(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "root", "root"
    entry.mode = 0o755 if entry.mode & 0o100 else 0o644
    return entry


def build(architecture: str, out: Path) -> Path:
    release = VERSION
    machine, archive = MACHINES[architecture], out / f"yurthub-{release}-linux-{architecture}.tar.gz"
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, archive.name.removesuffix(".tar.gz"))
        _fetch_python(machine, folder / "python")
        _add_packages(folder / "python", machine, Path(scratch))
        add_commands_and_units(folder, launcher_for(machine))
        for name in ("docs", "monitoring"):
            shutil.copytree(SOURCE / name, folder / name)
        shutil.copy(SOURCE / "LICENSE", folder)
        write_manifest(folder, release, machine)
        with tarfile.open(archive, "w:gz", compresslevel=6) as packed:
            packed.add(folder, folder.name, filter=_as_roots)
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    archive.with_name(f"{archive.name}.sha256").write_text(f"{digest}  {archive.name}\n")
    return archive


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=MACHINES, default=own_architecture())
    parser.add_argument("--out", type=Path, default=SOURCE / "dist")
    parsed = parser.parse_args()
    try:
        print(build(parsed.arch, parsed.out))
    except subprocess.CalledProcessError as error:
        raise SystemExit(f"the bundle was not built: {error.cmd[2]} failed, as it says above") from None


if __name__ == "__main__":
    main()
