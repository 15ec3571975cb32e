"""These tests run the real release on clusters that kubeadm has set up. A file's tests share one, and run in order."""

import os
import subprocess
from pathlib import Path

import pytest

import lab.kubeadm
from lab.kubeadm.base_image import BASE, buildah_environment, ensure_base_image
from tests.support.manual import ROOT, commands
from tests.support.needs import need, need_program


def pytest_collection_modifyitems(items):
    for each in items:
        if each.path.parent == Path(__file__).parent:
            each.add_marker(pytest.mark.timeout(1800))


@pytest.fixture(scope="session")
async def release():
    """The folder that `make release` has filled."""
    lacking = lab.kubeadm.missing()
    need(not lacking, "; ".join(lacking))
    if built := os.environ.get("YURTHUB_TEST_RELEASE"):
        return Path(built).absolute()
    await ensure_base_image()
    build = commands("get-started", "Once for the cluster")[0]
    subprocess.run(["sh", "-ec", build], cwd=ROOT, env=os.environ | buildah_environment() | {"BASE": BASE}, check=True)  # noqa: ASYNC221
    return ROOT / "dist"


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    """The folder of the Go programs `routes`, `devices` and `elector`."""
    folder = tmp_path_factory.mktemp("programs")
    build = [need_program("go"), "build", "-buildvcs=false", "-o", f"{folder}/", "./routes", "./devices", "./elector"]
    subprocess.run(build, cwd=ROOT / "tests" / "clientgo", env=os.environ | {"CGO_ENABLED": "0"}, check=True)
    return folder
