"""The egress proxy as a systemd service: its programs, its files and its units."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pwd
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from coordinator.egress.hosts_file import MACHINES_FILE
from coordinator.egress.install import layout
from kubewire.errors import ConfigError, blaming
from kubewire.runtime.files import replace_file

_UNITS = (layout.SOCKET_UNIT.name, layout.SERVICE_UNIT.name)
SELECTOR = f"""apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
  - name: cluster
    connection:
      proxyProtocol: HTTPConnect
      transport:
        uds:
          udsName: {layout.SOCKET}
"""
_SOCKET_UNIT = f"""[Unit]
Description=The egress proxy's socket, in which the apiserver waits while the proxy restarts

[Socket]
ListenStream={layout.SOCKET}
# Whoever can open it can reach every kubelet's port.
SocketMode=0600
Backlog=1024
TriggerLimitIntervalSec=0

[Install]
WantedBy=sockets.target
"""
_SERVICE_UNIT = f"""[Unit]
Description=yurthub's egress proxy, through which the apiserver reaches kubelets, webhooks and aggregated APIs
Requires={layout.SOCKET_UNIT.name}
After={layout.SOCKET_UNIT.name}
StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={{programs}}/bin/pool-coordinator egress serve --socket {layout.SOCKET} \\
  --kubeconfig {layout.KUBECONFIG} --hosts-file {layout.HOSTS} --serve-address {{serve_address}}
User={layout.NAME}
Restart=always
RestartSec=200ms
WatchdogSec=20
TimeoutStopSec=10
TimeoutAbortSec=5
SyslogIdentifier={layout.NAME}
OOMScoreAdjust=-997
LimitCORE=0
ReadWritePaths={layout.HOSTS.parent}
CapabilityBoundingSet=
NoNewPrivileges=true
LockPersonality=true
PrivateDevices=true
PrivateTmp=true
ProtectHome=true
ProtectProc=invisible
ProtectSystem=strict
RestrictAddressFamilies=AF_INET AF_INET6 AF_NETLINK AF_UNIX
RestrictNamespaces=true
SystemCallArchitectures=native
SystemCallErrorNumber=EPERM
SystemCallFilter=@system-service

[Install]
WantedBy=multi-user.target
"""


def _call(*command: str, check: bool = True) -> None:
    with blaming(command[0], OSError):
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if check and done.returncode:
        raise ConfigError(f"`{' '.join(command)}` failed: {' '.join(done.stderr.split())}")


def own_bundle() -> Path:
    """Returns the folder of the bundle that is running. Raises ConfigError."""
    if not (folder := os.environ.get("YURTHUB_BUNDLE")):
        raise ConfigError("run this from an unpacked bundle, as its bin/pool-coordinator")
    return Path(folder)


def _copy_programs(bundle: Path) -> Path:
    """Each build has a folder of its own, so the one that runs is still there if the new one does not work."""
    target = layout.PROGRAMS / hashlib.sha256((bundle / "manifest.json").read_bytes()).hexdigest()[:12]
    if not target.exists():
        partial = target.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(bundle, partial, symlinks=True)
        for each in (partial, *partial.rglob("*")):
            if not each.is_symlink():
                each.chmod(0o755 if each.stat().st_mode & 0o100 else 0o644)
        os.sync()
        partial.rename(target)
    return target


def _own_user() -> pwd.struct_passwd:
    with contextlib.suppress(KeyError):
        return pwd.getpwnam(layout.NAME)
    _call("groupadd", "--system", "--force", layout.NAME)
    _call("useradd", "--system", "--gid", layout.NAME, "--home-dir", "/", "--shell", "/bin/false", layout.NAME)
    return pwd.getpwnam(layout.NAME)


def _write(files: Mapping[Path, bytes]) -> None:
    for path, content in files.items():
        if path == layout.KEY:
            replace_file(path, content, 0o640)
            os.chown(path, 0, _own_user().pw_gid)
        elif not path.exists() or path.read_bytes() != content:
            replace_file(path, content, 0o644)


def _restart() -> None:
    _call("systemctl", "daemon-reload")
    _call("systemctl", "enable", *_UNITS)
    _call("systemctl", "restart", layout.SERVICE_UNIT.name)


@contextlib.contextmanager
def started(bundle: Path, serve_address: str, credential: Mapping[Path, bytes]) -> Iterator[None]:
    """Installs and starts the proxy. If the block fails, what ran before is put back. Raises ConfigError or OSError."""
    was_installed, user, programs = layout.SERVICE_UNIT.exists(), _own_user(), _copy_programs(bundle)
    unit = _SERVICE_UNIT.format(programs=programs, serve_address=serve_address)
    texts = {layout.SELECTOR: SELECTOR, layout.SOCKET_UNIT: _SOCKET_UNIT, layout.SERVICE_UNIT: unit}
    files = {**credential, **{path: text.encode() for path, text in texts.items()}}
    before = {path: path.read_bytes() for path in files if path.exists()}
    try:
        if not layout.HOSTS.exists():
            replace_file(layout.HOSTS, MACHINES_FILE.read_bytes(), 0o644)
        os.chown(layout.HOSTS, user.pw_uid, user.pw_gid)
        _write(files)
        _restart()
        yield
    except BaseException:
        if was_installed:
            _write(before)
            _restart()
        elif not _apiserver_needs_it():
            remove()
            _write(before)  # a certificate that the operator gave
        raise
    for each in layout.PROGRAMS.iterdir():
        if each != programs:
            shutil.rmtree(each)


def _apiserver_needs_it() -> bool:
    return layout.MANIFEST.exists() and str(layout.SELECTOR) in layout.MANIFEST.read_text(errors="replace")


def remove() -> None:
    """Raises ConfigError or OSError."""
    _call("systemctl", "disable", "--now", *_UNITS, check=False)
    for unit in (layout.SERVICE_UNIT, layout.SOCKET_UNIT):
        unit.unlink(missing_ok=True)
    _call("systemctl", "daemon-reload")
    for command in ("userdel", "groupdel"):
        _call(command, layout.NAME, check=False)
    for folder in (layout.SETTINGS, layout.HOSTS.parent, layout.SOCKET.parent, layout.PROGRAMS):
        shutil.rmtree(folder, ignore_errors=True)
