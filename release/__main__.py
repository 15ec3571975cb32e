"""`make release`: builds the wheel, both bundles, both images and the charts, with their checksums."""

from __future__ import annotations

import argparse
import asyncio
import hashlib
import subprocess
import sys
from pathlib import Path

from kubewire.version import VERSION
from lab.programs import HELM_PACKAGES, program
from release import bundle, image
from yurthub.cli.install.bundle import MACHINES


def _package_charts(out: Path) -> list[Path]:
    charts = sorted((bundle.SOURCE / "charts").iterdir())
    command = [asyncio.run(program("helm", HELM_PACKAGES)), "package", "--destination", out, *charts]
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return [out / f"{each.name}-{VERSION}.tgz" for each in charts]


def build(out: Path, base: str) -> list[Path]:
    out.mkdir(parents=True, exist_ok=True)
    built = [image.build(out, base), bundle.build_wheel(out), *_package_charts(out)]
    bundles = {architecture: bundle.build(architecture, out) for architecture in MACHINES}
    built += [*bundles.values(), image.build_for_upgrades(out, bundles, base)]
    sums = out / "SHA256SUMS"
    sums.write_text("".join(f"{hashlib.sha256(each.read_bytes()).hexdigest()}  {each.name}\n" for each in built))
    return [*built, sums]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=bundle.SOURCE / "dist")
    parser.add_argument("--base", default="", help="the image to build on, in place of the Containerfile's")
    parsed = parser.parse_args()
    try:
        print(*build(parsed.out.absolute(), parsed.base), sep="\n")
    except subprocess.CalledProcessError as error:
        tool = error.cmd[2] if error.cmd[0] == sys.executable else Path(error.cmd[0]).name
        raise SystemExit(f"the release was not built: {tool} failed, as it says above") from None


if __name__ == "__main__":
    main()
