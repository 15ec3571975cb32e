"""The image mirror's records, as an earlier release left them on a node."""

import shutil
from pathlib import Path

from yurthub.images import records
from yurthub.images.catalog import Catalog
from yurthub.images.names import MANIFESTS, Credential, Pull, digest_of
from yurthub.images.setup import ContainerdSetup

HERE = Path(__file__).parent


async def test_a_repository_of_format_1_still_knows_its_caller(tmp_path):
    pull = Pull("ghcr.io", "shop/till", MANIFESTS, "1", Credential(b"shop", b"s3cret"))
    (tmp_path / "repositories").mkdir()
    shutil.copy(HERE / "image-repository-1.json", tmp_path / "repositories" / digest_of(b"ghcr.io/shop/till")[7:])
    record = await Catalog(tmp_path, None).record(pull.repository)
    caller = records.caller_key(pull.credential, "shop", pull.repository)
    assert records.recall(record, caller, pull).digest == digest_of(b"{}")
    assert not records.may_pull(record, records.ANONYMOUS)


def test_containerds_setup_of_format_1(tmp_path):
    shutil.copy(HERE / "containerd-1.json", tmp_path / "containerd.json")
    setup = ContainerdSetup.read(tmp_path)
    assert (setup.config_path, setup.mirror_port) == (("/etc/containerd/certs.d",), 10280)
    setup.tls.server_context()
    assert setup.tls.client_context().cert_store_stats()["x509_ca"] == 1
