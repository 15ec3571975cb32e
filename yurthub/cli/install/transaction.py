"""Makes a change to the node either completely, or not at all."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kubewire.errors import ConfigError, MachineError, describe
from kubewire.runtime.logs import configure_logs
from kubewire.runtime.program import printable
from yurthub.cli.install import files, layout, record, units
from yurthub.cli.install.kubelet import Kubelet


class NotBackError(Exception):
    """The hub or kubelet did not work again after a restart."""


class UndoneError(Exception):
    """The change failed. The message says why, and how the node was left."""


def say(text: str) -> None:
    """Prints a line, and ignores errors: the terminal may be gone, since ssh to an edge site often drops."""
    with contextlib.suppress(OSError):
        print(printable(text), flush=True)


def explain(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return f"{error.filename}: {describe(error)}" if isinstance(error, OSError) and error.filename else describe(error)


def reported(command: Callable[[Sequence[str]], int], arguments: Sequence[str]) -> int:
    """Runs the command and reports its failure. Exit code 1 is for a change that was undone, and 2 for one refused."""
    os.umask(0o022)
    configure_logs("error", "text")
    try:
        return command(arguments)
    except OSError as error:
        raise MachineError(explain(error)) from None
    except UndoneError as error:
        print(f"yurthub: {printable(str(error))}", file=sys.stderr)
        return 1


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Holds the lock that keeps other runs out, and first undoes any change that a killed run left unfinished."""
    with layout.LOCK.open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError("another `yurthub install` or `uninstall` is running") from None
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        if unfinished := record.load(layout.UNDO, record.Snapshot):
            say("An earlier run did not finish. Undoing it first.")
            _undo(unfinished)
        yield


def write(wanted: files.Files) -> None:
    for path, file in files.differing(wanted).items():
        files.put(path, file)
    units.systemctl("daemon-reload")


def return_to(earlier: record.Snapshot) -> None:
    """Restores the snapshot's files, and starts the hub's units that were active. Raises MachineError or OSError."""
    units.stop(layout.SOCKET, layout.SERVICE, layout.RECONCILE_PATH)
    write(earlier.files)
    if earlier.active_units:
        units.systemctl("start", *earlier.active_units)


def _undo(before: record.Snapshot) -> None:
    changed = files.differing(before.files)
    # A kubelet that was never moved is left alone. One that uses the hub's kubeconfig reads it only at its start.
    kubelet = Kubelet.running()
    uses_hub = kubelet and kubelet.kubeconfig == layout.KUBELET_KUBECONFIG
    moved = layout.KUBELET_DROP_IN in changed or (uses_hub and layout.KUBELET_KUBECONFIG in before.files)
    try:
        return_to(before)
        if before.restarted_units and changed:
            units.systemctl("restart", *before.restarted_units)
    finally:
        if moved:  # last, since a kubelet that starts without its container runtime exits
            units.systemctl("restart", layout.KUBELET)
    if layout.CURRENT in changed and (others := units.running(*layout.OTHER_SERVICES)):
        units.systemctl("try-restart", "--no-block", *others)  # they may run from the release that is about to go
    files.put(layout.UNDO, None)
    clear_up(before, keep_state=False)


def clear_up(earlier: record.Snapshot, *, keep_state: bool) -> None:
    """Removes the folders and interfaces that the snapshot did not have, and the releases that are not needed."""
    if str(layout.STATE) in earlier.absent_folders and not keep_state:
        shutil.rmtree(layout.STATE, ignore_errors=True)
    for name in earlier.absent_interfaces:
        with contextlib.suppress(OSError):  # without `ip`, it goes at the next boot
            subprocess.run(["ip", "link", "delete", "dev", name], capture_output=True)
    remove_unused_releases()
    files.remove_if_empty([layout.RELEASES, *map(Path, earlier.absent_folders)])


def remove_unused_releases() -> None:
    installed = record.load(layout.RECORD, record.Record)
    for folder in layout.RELEASES.glob("*"):
        if not installed or folder.name not in (installed.release, installed.previous):
            shutil.rmtree(folder, ignore_errors=True)


def _on_interruption(handler: signal.Handlers | None) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler or signal.default_int_handler)


@contextlib.contextmanager
def transaction(before: record.Snapshot) -> Iterator[None]:
    """Restores `before` if the block fails or is interrupted, and then raises UndoneError.

    The block may change the snapshot's files, and restart the hub and kubelet.
    """
    _on_interruption(None)
    files.put(layout.UNDO, record.as_file(before))
    try:
        yield
        _on_interruption(signal.SIG_IGN)
    except (Exception, KeyboardInterrupt) as error:
        _on_interruption(signal.SIG_IGN)
        say("That failed. Putting everything back.")
        try:
            _undo(before)
        except (MachineError, OSError) as second:
            left = f"Putting the node back failed too ({explain(second)}); mend that and run the command again"
            raise UndoneError(f"{explain(error)}. {left}") from None
        raise UndoneError(f"{explain(error)}. The node is as it was") from None
    files.put(layout.UNDO, None)
