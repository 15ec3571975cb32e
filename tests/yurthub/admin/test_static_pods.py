import pytest

from kubewire.errors import ApiError
from tests.support.openyurt import manifest
from yurthub.admin.ota import replace_manifest

OLD, NEW = manifest("shop", "till", "1"), manifest("shop", "till", "2")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "manifests").mkdir()
    for path, text in (("manifests/till", OLD), ("manifests/etcd", manifest("shop", "etcd", "1")), ("outside", OLD)):
        (tmp_path / f"{path}.yaml").write_text(text)
    return tmp_path


def files(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def replace(folder, data):
    replace_manifest(folder / "manifests", folder / "ota", "shop", "till", {"data": data})


def test_the_earlier_manifest_is_kept_however_often_the_upgrade_is_asked_for(folder):
    (folder / "manifests" / "till.yaml").chmod(0o600)
    before = files(folder)
    for _ in range(2):
        replace(folder, {"till": NEW})
        assert files(folder) == before | {"manifests/till.yaml": NEW, "ota/till.bak": OLD}
    assert (folder / "manifests" / "till.yaml").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "must have one key"),
        ({"till": NEW, "etcd": NEW}, "must have one key"),
        ({"../outside": NEW}, "must have one key"),
        ({"etcd": NEW}, "is not the manifest of pod shop/till"),
        ({"absent": NEW}, "No such file"),
        ({"till": manifest("kube-system", "till", "2")}, "does not hold a manifest of that pod"),
        ({"till": ""}, "does not hold a manifest"),
        ({"till": "[" * 5000}, "cannot be replaced: .*nest"),
    ],
)
def test_a_wrong_config_map_changes_no_file(folder, data, cause):
    before = files(folder)
    with pytest.raises(ApiError, match=cause):
        replace(folder, data)
    assert files(folder) == before
