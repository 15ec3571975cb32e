"""`yurthub reconcile`: keeps an installed hub in step with what kubeadm and package upgrades do to the node.

systemd runs it before each start of kubelet, at boot, and when kubelet's kubeconfig or the hub's certificate changes.

- kubelet's drop-in holds a copy of its ExecStart, which is made again if the original has changed.
- kubelet renews nothing behind a hub, so its own kubeconfig is given the hub's certificate before its own ends.
- After `kubeadm reset`, the hub's keys and cache are removed, and kubelet goes straight to the cloud to join.
  Once it has joined, `install` runs again.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from kubewire.client.kubeconfig import load_kubeconfig
from kubewire.errors import ConfigError
from kubewire.runtime import flags
from kubewire.runtime.documents import read_text
from yurthub.cli.install import configuration, credentials, files, kubelet, layout, record, suitability, units
from yurthub.cli.install.calls import Server
from yurthub.cli.install.files import File
from yurthub.cli.install.transaction import NotBackError, say, write
from yurthub.cli.install.waiting import wait_for_kubelet, wait_until
from yurthub.config.settings import CONTAINERD_FILE

_OF_ONE_JOIN = ("node-name", "join-token", "join-token-file", "discovery-token-ca-cert-hash")
_CACHE_FILES = ("cache.db*", "access.db*", "events.db*", "origin.json", "set-aside")
_JOIN_SECONDS = 600.0


def run(arguments: Sequence[str]) -> int:
    about = "Follows `kubeadm reset`, `kubeadm join` and changes to kubelet's unit. systemd runs it when they happen."
    parser = flags.Parser(prog="yurthub reconcile", description=about)
    parser.flag("--kubelet-starts", flags.boolean, "BOOL", "do only what kubelet must wait for", default="false")
    parsed = parser.parse(arguments)
    suitability.check_machine()
    with _in_turn():
        # A change that is under way sets these files itself.
        if layout.UNDO.exists() or not (installed := record.load(layout.RECORD, record.Record)):
            return 0
        own = [Path(each) for each in installed.kubelet_files]
        # kubeadm stops kubelet first. Under a running one, somebody is replacing those files by hand.
        was_reset = len(own) > 1 and not any(map(os.path.lexists, own)) and not units.main_pid(layout.KUBELET)
        if was_reset and (layout.KUBELET_DROP_IN.exists() or not layout.AWAITING_JOIN.exists()):
            _end_this_life()
        elif parsed.kubelet_starts and layout.KUBELET_DROP_IN.exists():
            _renew_drop_in()
        elif own and own[0].exists() and not layout.AWAITING_JOIN.exists():
            _renew_certificate(own[0])
    if layout.AWAITING_JOIN.exists() and own and own[0].exists() and not parsed.kubelet_starts:
        return _install_again(own[0])
    return 0


@contextlib.contextmanager
def _in_turn() -> Iterator[None]:
    with layout.RECONCILE_LOCK.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _renew_drop_in() -> None:
    """systemd takes ExecStart from the unit as it is after the reload, so this start already uses the new line."""
    if changes := files.differing({layout.KUBELET_DROP_IN: File(kubelet.drop_in().encode())}):
        say("kubelet's ExecStart has changed. Taking that up.")
        write(changes)


def _renew_certificate(kubeconfig: Path) -> None:
    for path, file in credentials.until_next_renewal(load_kubeconfig(kubeconfig, may_have_expired=True)).items():
        files.put(path, file)
        if file and file.link:
            say(f"{kubeconfig} now uses a copy of the hub's certificate, since its own would have ended.")


def _end_this_life() -> None:
    """Removes the drop-in last, so that a run which is cut short is repeated."""
    say("kubelet's kubeconfig and certificate are gone, as after `kubeadm reset`. Removing the hub's keys and cache.")
    files.put(layout.AWAITING_JOIN, File())
    units.stop(layout.SOCKET, layout.SERVICE)
    doomed = [each for each in layout.STATE.glob("*") if each.name != CONTAINERD_FILE]  # `uninstall` needs that
    with contextlib.suppress(ConfigError):  # `install` will name it
        text = read_text(layout.CONFIG)
        cache = configuration.settings_in(text).disk_cache_path
        doomed += [path for pattern in _CACHE_FILES for path in cache.glob(pattern)]
        # For a token, `install` took the apiserver's address from kubelet.
        by_token = any(name.startswith("join-token") for name in configuration.written_in(text))
        kept = configuration.edited(text, {}, without=[*_OF_ONE_JOIN, *["server-addr"] * by_token])
        files.put(layout.CONFIG, File(kept.encode(), 0o600))
    for path in doomed:
        _remove(path)
    os.sync()
    write({layout.KUBELET_DROP_IN: None})


def _remove(path: Path) -> None:
    """Removes a file or a tree. A folder that another disk is mounted on is only emptied."""
    if path.is_symlink() or not path.is_dir():
        return path.unlink(missing_ok=True)
    for each in list(path.iterdir()):
        _remove(each)
    return files.remove_if_empty([path])


def _install_again(kubeconfig: Path) -> int:
    """Waits until kubelet has run for a while, so that `kubeadm join` has finished before kubelet is restarted."""
    say("The node is joining again. The hub returns once kubelet works.")

    def lacking() -> str:
        if not (running := kubelet.Kubelet.running()):
            return "it is not running"
        server = Server.of(load_kubeconfig(kubeconfig), running.environment)
        wait_for_kubelet(server, credentials.node_name(running), _JOIN_SECONDS)
        return ""

    try:
        wait_until("kubelet did not join", lacking, _JOIN_SECONDS)
    except NotBackError as error:
        raise ConfigError(str(error)) from None
    program = layout.CURRENT / "bin" / "yurthub"
    os.execv(program, [str(program), "install"])
