import os
from pathlib import Path

from lab.site import product_logs


def test_logs_are_found_while_kubelet_removes_a_pods_folder(tmp_path, monkeypatch):
    wanted = {tmp_path / each for each in ("coordinator-1.log", "a/hub.log", "pod-127.0.0.2/coordinator.log")}
    for path in (*wanted, tmp_path / "a-machine" / "kubelet.log"):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    pod = tmp_path / "a-machine" / "var-lib" / "kubelet" / "pods" / "uid"
    pod.mkdir(parents=True)
    scandir = os.scandir

    def scandir_too_late(path):
        if Path(path) == pod:
            pod.rmdir()
        return scandir(path)

    with monkeypatch.context() as patched:
        patched.setattr(os, "scandir", scandir_too_late)
        assert set(product_logs(tmp_path)) == wanted
