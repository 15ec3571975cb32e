"""Boots systemd on a lab machine, in a cgroup that is made for the machine and removed with it."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from lab.node import requirements
from lab.node.machine import PATH, ROOT_ID, Machine
from lab.processes import Daemon, eventually

SYSTEMD = Path("/lib/systemd/systemd")
_FROM_THE_REAL_ETC = ("alternatives", "group", "ld.so.cache", "os-release", "passwd", "protocols")
# The distribution's own targets would bring udev, getty and much else that cannot work here.
_TARGETS = {
    "sysinit": "DefaultDependencies=no\nWants=systemd-journald.service\nAfter=systemd-journald.service",
    "sockets": "DefaultDependencies=no",
    "basic": "Requires=sysinit.target\nWants=sockets.target\nAfter=sysinit.target sockets.target",
    "multi-user": "Requires=basic.target\nAfter=basic.target",
}
_JOURNALD = ("systemd-journald.service", "systemd-journald.socket")
# The first two lines stop the boot unless this is a pid namespace's first process, and not the real root.
_BOOT = f"""
test $$ = 1
grep -Eq '^ *0 +{ROOT_ID} ' /proc/self/uid_map
mount --make-rshared /
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount --bind /opt/config/boot_id /proc/sys/kernel/random/boot_id
export container=lab SYSTEMD_UNIT_PATH=/etc/systemd/system:/run/systemd/system:/etc/lab
export SYSTEMD_GENERATOR_PATH=/none
exec {SYSTEMD} --unit=multi-user.target
"""
_CGROUP_PREFIX = "yurthub-lab-"


def _own_cgroup() -> Path | None:
    """Returns this process's cgroup in the unified hierarchy, or None if that is not mounted writable."""
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    roots = [each[1] for each in mounts if each[2] == "cgroup2" and each[3].startswith("rw")]
    own = [line[4:] for line in Path("/proc/self/cgroup").read_text().splitlines() if line.startswith("0::/")]
    return Path(roots[0], own[0]) if roots and own else None


def missing() -> list[str]:
    """Returns what `lab.node.missing` does, and what else this computer lacks to run systemd."""
    lacking = requirements.missing() + ([] if SYSTEMD.exists() else ["the Debian package systemd"])
    return lacking + ([] if _own_cgroup() else ["a writable cgroup2 hierarchy"])


def _remove_cgroup(top: Path) -> bool:
    """Removes a cgroup and those below it. Returns False while it still has processes."""
    for folder, _, _ in os.walk(top, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
    return not top.exists()


def _remove_those_of_killed_labs(parent: Path) -> None:
    for each in parent.glob(f"{_CGROUP_PREFIX}*"):
        if not Path("/proc", each.name.removeprefix(_CGROUP_PREFIX).partition("-")[0]).exists():
            _remove_cgroup(each)


class SystemdMachine(Machine):
    """Runs systemd as the first process of a lab machine, with its own /etc."""

    def __init__(self, folder: Path, hostname: str) -> None:
        super().__init__(folder, hostname)
        self._disk = {path: folder / "disk" / path[1:] for path in ("/etc", "/opt/yurthub", "/usr/local/bin")}
        self._console = folder / "systemd.log"
        self._systemd: Daemon | None = None
        self._systemd_pid = 0
        parent = _own_cgroup()
        assert parent
        self.cgroup = parent / f"{_CGROUP_PREFIX}{os.getpid()}-{hostname}"
        for each in self._disk.values():
            each.mkdir(parents=True)
        self._fill_etc(hostname)
        subprocess.run(["chown", "-hR", f"{ROOT_ID}:{ROOT_ID}", folder / "disk"], check=True)

    def path(self, inside: str) -> Path:
        """Returns the path at which the lab can reach one of the machine's files while it is on."""
        return Path(f"/proc/{self._systemd_pid}/root{inside}")

    async def write(self, inside: str, text: str, mode: str = "644") -> None:
        (await self.run("install", "-D", "-m", mode, "/dev/null", inside)).checked()
        (await self.run("sh", "-c", 'cat > "$0"', inside, stdin=text)).checked()

    async def systemctl(self, *arguments: str) -> str:
        return (await self.run("systemctl", *arguments)).checked().strip()

    async def show(self, unit: str, name: str) -> str:
        return await self.systemctl("show", "--value", "--property", name, unit)

    async def boot(
        self,
        folders: Mapping[str, Path],
        additions_to_usr: Path | None = None,
        before_systemd: Callable[[], Awaitable[str]] | None = None,
    ) -> None:
        """`before_systemd` is called once the namespaces exist, and returns shell code to run in them."""
        await super().boot({**({"/usr": additions_to_usr} if additions_to_usr else {}), **self._disk, **folders})
        script = (await before_systemd() if before_systemd else "") + _BOOT
        _remove_those_of_killed_labs(self.cgroup.parent)
        self.cgroup.mkdir()
        for each in ("", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads"):
            os.chown(self.cgroup / each, ROOT_ID, ROOT_ID)
        enter = ("sh", "-c", 'echo $$ > "$0" && exec "$@"', self.cgroup / "cgroup.procs", *super().inside())
        unshare = ("unshare", "--cgroup", "--pid", "--mount-proc", "--kill-child")
        self._systemd = Daemon(self._console, *enter, *unshare, "sh", "-ec", script, ready=self._answers)
        await self._systemd.start()

    async def halt(self) -> None:
        self._systemd_pid = 0
        await super().halt()
        if self._systemd:
            await self._systemd.kill()
        await eventually(lambda: _remove_cgroup(self.cgroup), "the machine's cgroup to empty")

    def inside(self) -> list[object]:
        if not self._systemd_pid:
            raise RuntimeError("systemd is not running")
        spaces = ("--user", "--mount", "--net", "--pid", "--uts", "--ipc", "--cgroup")
        clean = ("/usr/bin/env", "-i", f"PATH=/usr/local/bin:{PATH}", "setpriv", "--pdeathsig", "KILL")
        # In a cgroup of the machine, as a login session would be.
        session = ("sh", "-c", 'mkdir -p "$0" && echo $$ > "$0/cgroup.procs" && exec "$@"', self.cgroup / "lab.scope")
        return [*session, "nsenter", "--target", self._systemd_pid, *spaces, *clean]

    async def _answers(self) -> bool:
        with contextlib.suppress(OSError):
            for pid in (self.cgroup / "init.scope" / "cgroup.procs").read_text().split():
                if Path(f"/proc/{pid}/status").read_text().partition("\nNSpgid")[0].endswith("\t1"):
                    self._systemd_pid = int(pid)
                    return (await self.run("systemctl", "is-active", "basic.target")).code == 0
        return False

    def _fill_etc(self, hostname: str) -> None:
        etc = self._disk["/etc"]
        for name in _FROM_THE_REAL_ETC:
            if (real := Path("/etc", name)).is_dir():
                shutil.copytree(real, etc / name, symlinks=True)
            elif real.exists():
                shutil.copyfile(real, etc / name)
        (etc / "systemd" / "system").mkdir(parents=True)
        (etc / "lab").mkdir()
        (etc / "machine-id").write_text(os.urandom(16).hex() + "\n")
        (etc / "hosts").write_text(f"127.0.0.1 localhost {hostname}\n")
        (etc / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        (etc / "systemd" / "journald.conf").write_text("[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=no\n")
        for name, text in _TARGETS.items():
            (etc / "lab" / f"{name}.target").write_text(f"[Unit]\n{text}\n")
        for name in _JOURNALD:
            shutil.copyfile(SYSTEMD.parent / "system" / name, etc / "lab" / name)
