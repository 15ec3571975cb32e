import contextlib
from types import SimpleNamespace

from coordinator.egress import hosts_file
from coordinator.egress.hosts_file import NOWHERE, HostsFile, render
from coordinator.egress.routes import NodeRecord
from kubewire.runtime.tasks import Signal, TaskOwner
from lab.processes import eventually


def entries(text):
    return [line for line in text.splitlines() if line and not line.startswith("#")]


def test_the_machines_own_entries_win_unless_the_apiserver_would_refuse_them():
    machines = "127.0.0.1 localhost\n127.0.1.1 CP.lan cp # itself\n\n10.0.0.2 etcd\n::1 cp\n"
    nodes = {"cp": ["10.0.0.1"], "etcd": [NOWHERE], "till": [NOWHERE]}
    expected = ["127.0.0.1 localhost", "127.0.1.1 cp.lan", "10.0.0.2 etcd", "10.0.0.1 cp", f"{NOWHERE} till"]
    assert entries(render(machines, nodes)) == expected


@contextlib.asynccontextmanager
async def running(path, *nodes, lists=1):
    informer = SimpleNamespace(items={each.name: each for each in nodes}, lists=lists)
    kept, tasks = HostsFile(path, SimpleNamespace(nodes=informer, changed=Signal())), TaskOwner()
    tasks.spawn(kept.run())
    try:
        yield kept
    finally:
        await tasks.close()
        await kept.close()


async def test_the_file_is_kept_in_place_and_no_node_hides_a_name_in_dns(tmp_path, monkeypatch):
    machines, path = tmp_path / "machines", tmp_path / "hosts"
    machines.write_text("127.0.0.1 localhost\n")
    monkeypatch.setattr(hosts_file, "MACHINES_FILE", machines)
    monkeypatch.setattr(hosts_file, "_resolve", lambda name: ["10.1.1.1"] if name == "oidc.example" else [])
    nodes = [NodeRecord(name, address="10.6.6.6", has_tunnel=True) for name in ("oidc.example", "till", "localhost")]
    own = ["10.0.0.1 cp", "10.1.1.1 oidc.example", f"{NOWHERE} till"]
    async with running(path, *nodes, NodeRecord("cp", address="10.0.0.1", in_cloud=True)):
        await eventually(lambda: path.exists() and entries(path.read_text())[1:] == own, "all nodes")
    before = path.stat()

    machines.write_text("127.0.0.1 localhost\n10.0.0.2 etcd\n")
    async with running(path, lists=0):
        await eventually(lambda: entries(path.read_text())[1:] == ["10.0.0.2 etcd", *own], "the earlier nodes to stay")
    async with running(path):
        await eventually(lambda: entries(path.read_text())[1:] == ["10.0.0.2 etcd"], "the nodes to go")
    assert (path.stat().st_ino, path.stat().st_size >= before.st_size) == (before.st_ino, True)

    async with running(tmp_path / "missing" / "hosts") as kept:
        assert "No such file" in await eventually(lambda: kept.problem, "the problem")


async def test_a_plain_name_in_dns_keeps_its_address_also_through_a_restart_while_dns_is_down(tmp_path, monkeypatch):
    machines, path = tmp_path / "machines", tmp_path / "hosts"
    machines.write_text("")
    monkeypatch.setattr(hosts_file, "MACHINES_FILE", machines)
    etcd, till = (NodeRecord(name, has_tunnel=True) for name in ("etcd1", "till"))
    monkeypatch.setattr(hosts_file, "_resolve", lambda name: ["10.0.0.5"])
    async with running(path, etcd):
        assert await eventually(lambda: path.exists() and entries(path.read_text()), "an entry") == ["10.0.0.5 etcd1"]
    monkeypatch.setattr(hosts_file, "_resolve", lambda name: None)
    async with running(path, etcd, till):
        await eventually(lambda: "till" in path.read_text(), "the new node")
    assert entries(path.read_text()) == ["10.0.0.5 etcd1", f"{NOWHERE} till"]
