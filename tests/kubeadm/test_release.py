"""What `make release` builds."""

import json
import os
import re
import subprocess
import tarfile

import pytest

from kubewire.version import VERSION
from lab.cluster import start_cluster
from lab.kubeadm.base_image import BASE, buildah_environment
from lab.processes import run
from lab.site import start_site
from tests.support.needs import need_program

MACHINES = {"amd64": 62, "arm64": 183}
"""As an ELF header numbers them."""


def machines_in(archive):
    heads = [archive.extractfile(each).read(20) for each in archive if each.isfile()]
    return [int.from_bytes(head[18:], "little") for head in heads if head.startswith(b"\x7fELF")]


def test_each_file_has_its_checksum(release):
    checked = subprocess.run(
        ["sha256sum", "--check", "SHA256SUMS"], cwd=release, capture_output=True, text=True, check=True
    )
    kinds = (
        "-image.tar",
        "-upgrade-image.tar",
        "-py3-none-any.whl",
        ".tgz",
        "-linux-amd64.tar.gz",
        "-linux-arm64.tar.gz",
    )
    assert set(re.findall(r"(.*): OK", checked.stdout)) == {
        f"nfd-agent-{VERSION}.tgz",
        *(f"yurthub-{VERSION}{each}" for each in kinds),
    }


@pytest.mark.parametrize("architecture", MACHINES)
def test_a_bundle_has_only_its_own_architecture_and_no_icu(release, architecture):
    with tarfile.open(release / f"yurthub-{VERSION}-linux-{architecture}.tar.gz") as archive:
        machines = machines_in(archive)
        assert [each for each in archive.getnames() if "libicu" in each] == []
    assert len(machines) > 50
    assert set(machines) == {MACHINES[architecture]}


@pytest.mark.parametrize("image", ["image", "upgrade-image"])
def test_an_image_has_the_packages_of_each_architecture(release, image):
    with tarfile.open(release / f"yurthub-{VERSION}-{image}.tar") as archive:

        def blob(described):
            return archive.extractfile(f"blobs/sha256/{described['digest'].removeprefix('sha256:')}")

        found = {}
        for each in json.load(blob(json.load(archive.extractfile("index.json"))["manifests"][0]))["manifests"]:
            for layer in json.load(blob(each))["layers"]:
                with tarfile.open(fileobj=blob(layer)) as files:
                    found.setdefault(each["platform"]["architecture"], set()).update(machines_in(files))
    assert found == {name: {number} for name, number in MACHINES.items()}


async def test_the_arm64_bundle_serves_a_list_under_qemu(release, tmp_path):
    with tarfile.open(release / f"yurthub-{VERSION}-linux-arm64.tar.gz") as archive:
        archive.extractall(tmp_path, filter="tar")
    python = tmp_path / f"yurthub-{VERSION}-linux-arm64" / "python"

    async def buildah(*arguments):
        return (await run("buildah", *arguments, env=buildah_environment())).checked().strip()

    container = await buildah("from", "--pull-never", "--arch=arm64", f"{BASE}-arm64")  # for its C library
    try:
        qemu = (need_program("qemu-aarch64-static"), "-L", await buildah("mount", container))
        command = (*qemu, python / "bin" / "python3", "-I", "-B", "-m", "yurthub")
        env = {"OPENSSL_CONF": os.devnull, "OPENSSL_MODULES": str(python / "lib" / "ossl-modules")}
        assert (await run(*command, "--version", env=env)).checked() == f"yurthub {VERSION}\n"
        async with start_cluster(tmp_path) as cluster, start_site(cluster, "arm") as site:
            hub = await site.add_hub("a", program=command, env=env)
            listed = await hub.api.read("/api/v1/services?resourceVersion=0")
            assert listed["items"] == (await cluster.admin.read("/api/v1/services"))["items"]
            await hub.cache_saved()
            assert (await hub.status())["problems"] == []
            assert await hub.management.metric("yurthub_requests_total", answered_by="mirror") == 1
            assert await hub.management.metric("yurthub_build_info", release=VERSION) == 1
    finally:
        await buildah("rm", container)
