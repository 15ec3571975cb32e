"""The pods that `uninstall` asks to have restarted."""

from yurthub.cli.install.uninstall import pods_that_use

HUB = "169.254.2.1"


def test_each_pod_is_named_once_and_the_node_is_not_taken_for_one(tmp_path):
    running = [("web", "sh", HUB), ("web", "httpd", HUB), ("till-1", "kube-proxy", HUB), ("old", "sh", "10.96.0.1")]
    for pid, (host, program, apiserver) in enumerate(running, 1):
        (folder := tmp_path / str(pid)).mkdir()
        (folder / "environ").write_text(f"HOSTNAME={host}\0KUBERNETES_SERVICE_HOST={apiserver}\0")
        (folder / "comm").write_text(f"{program}\n")
    (tmp_path / "9").mkdir()  # it has just ended
    assert pods_that_use(HUB, tmp_path, "till-1") == ["those with hostNetwork (kube-proxy)", "web (httpd, sh)"]
