"""`yurthub upgrade`: installs the bundle that a pod has handed over, and keeps the outcome for the hub to report.

    Installing -> the new bundle's `install` -> this command's own check -> Installed -> probation
        |                  '- fails ----------------'- fails ----------------------------'- the hub keeps ending
        '-> Refused, if the bundle is damaged       back to the earlier release -> Interrupted, or RolledBack

A first failure may be the link's, however briefly it was down, so it is only Interrupted and the manager asks again.

It runs from the release that worked before, under a unit of its own. So it relies on nothing in the new bundle, nor on
the pod, kubelet or the hub. The request is removed last, and after a power cut systemd therefore runs it again.
"""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from kubewire.client.kubeconfig import load_kubeconfig
from kubewire.errors import ConfigError, MachineError, describe
from kubewire.runtime import flags
from poolapi import releases
from poolapi.fleet import UpgradeStatus
from poolapi.releases import Claim, Outcome
from yurthub.cli.install import files, layout, record, suitability, units
from yurthub.cli.install.bundle import Bundle
from yurthub.cli.install.calls import Server
from yurthub.cli.install.files import File
from yurthub.cli.install.transaction import NotBackError, alone, say
from yurthub.cli.install.waiting import wait_for_kubelet, wait_until
from yurthub.fleet.report import clipped

MOST_TRIES = 3
_EARLIER = releases.FOLDER / "earlier"
"""A link to the release that worked, for as long as an attempt lasts. The unit runs this command from there."""
_INSTALLER_SECONDS = 720.0
_CHECK_SECONDS = 60.0
_PROBATION_SECONDS, _LOOK_SECONDS, _MOST_RESTARTS = 900.0, 5.0, 3


def run(arguments: Sequence[str]) -> int:
    about = "Installs the release that the cloud has sent, or rolls it back. systemd runs it when one has arrived."
    flags.Parser(prog="yurthub upgrade", description=about).parse(arguments)
    suitability.check_machine()
    attempt = None
    try:
        claim = record.load(releases.REQUEST, Claim)
    except ConfigError as error:
        say(f"The request is discarded: {error}")
    else:
        if not claim:
            say("Nothing to do: the cloud has sent no release. To upgrade by hand, run `install` from its bundle.")
            return 0
        (attempt := _Attempt(claim)).finish()
    shutil.rmtree(releases.BUNDLE, ignore_errors=True)
    earlier = _EARLIER.resolve() if _EARLIER.is_symlink() else None
    files.put(_EARLIER, None)
    files.put(releases.REQUEST, None)
    if attempt and earlier:
        attempt.watch_over(earlier)
    return 0


def _installed() -> str:
    """Returns the name of the bundle that is installed, or "" in the middle of a change. Raises ConfigError."""
    installed = record.load(layout.RECORD, record.Record)
    whole = installed and not layout.UNDO.exists() and layout.CURRENT.resolve().name == installed.release
    return installed.release if installed and whole else ""


def _install(bundle: Path) -> str:
    """Runs that bundle's installer. Returns why it failed, or ""."""
    command = [str(bundle / "bin" / "yurthub"), "install", "--restart-pods=false"]
    try:
        done = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace", timeout=_INSTALLER_SECONDS)
    except OSError as error:
        return f"its installer cannot be run: {describe(error)}"
    except subprocess.TimeoutExpired:
        return f"its installer did not end within {_INSTALLER_SECONDS:g}s"
    last_words = done.stderr.strip().rpartition("\n")[2].removeprefix("yurthub: ")
    return (last_words or f"its installer ended with status {done.returncode}") if done.returncode else ""


def _go_back(earlier: Path) -> None:
    """Raises ConfigError."""
    with alone():  # it undoes what an installer has left unfinished
        is_back = _installed() == earlier.name
    if not is_back and (why := _install(earlier)):
        raise MachineError(f"the earlier release is not back yet: {why}")
    units.systemctl("start", layout.SOCKET, layout.SERVICE)


def _restarts() -> int:
    """Counts only those that systemd made because the hub had ended."""
    return int(units.show(layout.SERVICE, "NRestarts") or 0)


def _last_words() -> str:
    return units.last_words(layout.SERVICE) or "its log is empty"


class _Attempt:
    """Takes one request from wherever it stands to its outcome."""

    def __init__(self, claim: Claim) -> None:
        self._claim, self._status = claim, UpgradeStatus(claim.image, claim.attempt, "", claim.retry)
        self._outcome = releases.read_outcome() or Outcome(replace(self._status, attempt=""))

    def finish(self) -> None:
        """Raises ConfigError or OSError, and systemd then runs the command again."""
        last = self._outcome.last
        if last.attempt != self._claim.attempt:
            self._begin()
        elif last.state == releases.INSTALLING:
            has_ended = _installed() == self._outcome.bundle
            self._judge("" if has_ended else "the machine or the upgrade's unit was restarted", was_cut=True)

    def watch_over(self, earlier: Path) -> None:
        """Goes back if the new hub keeps ending. The link plays no part in that. Raises ConfigError."""
        before, ends = _restarts(), time.monotonic() + _PROBATION_SECONDS
        while _installed() == self._outcome.bundle and time.monotonic() < ends and not releases.REQUEST.exists():
            before = min(before, restarts := _restarts())  # a start by hand resets the count
            if restarts - before >= _MOST_RESTARTS:
                why = f"the hub ended {_MOST_RESTARTS} times after its check: {_last_words()}"
                _go_back(earlier)
                return self._note(releases.ROLLED_BACK, why)
            time.sleep(_LOOK_SECONDS)
        return None

    def _note(self, state: str, message: str = "") -> None:
        outcome = replace(self._outcome, last=replace(self._status, state=state, message=clipped(message)))
        if state == releases.INSTALLED:
            kept = {name: image for name, image in outcome.images.items() if (layout.RELEASES / name).exists()}
            outcome = replace(outcome, tries=0, images=kept | {outcome.bundle: self._claim.image})
        files.put(releases.OUTCOME, File(msgspec.json.encode(outcome)))
        self._outcome = outcome
        say(f"{state}: {message or self._claim.image}")

    def _begin(self) -> None:
        last = self._outcome.last
        goes_on = (last.image, last.retry) == (self._claim.image, self._claim.retry)
        self._outcome = replace(self._outcome, tries=self._outcome.tries if goes_on else 0)
        with alone():
            earlier = _installed()
        try:
            bundle = Bundle.read(releases.BUNDLE)
            if damage := bundle.damage(bundle.folder):
                raise ConfigError(damage)
            if not earlier:
                raise ConfigError(
                    f"{layout.CURRENT} is not the release in {layout.RECORD}; run `yurthub install` there"
                )
        except ConfigError as error:
            return self._note(releases.REFUSED, str(error))
        self._outcome = replace(self._outcome, bundle=bundle.name)
        if bundle.name == earlier:
            return self._note(releases.INSTALLED)
        # With no cloud, `install` would keep a release of which it knows only that it starts.
        if why := self._why_no_cloud():
            return self._note(releases.INTERRUPTED, f"it was not begun, since {why}")
        files.put(_EARLIER, File(link=str(layout.RELEASES / earlier)))
        self._outcome = replace(self._outcome, tries=self._outcome.tries + 1)
        self._note(releases.INSTALLING)
        return self._judge(_install(bundle.folder), was_cut=False)

    def _judge(self, failure: str, *, was_cut: bool) -> None:
        if not (failure := failure or self._why_not_working()):
            return self._note(releases.INSTALLED)
        _go_back(_EARLIER.resolve())
        # If the earlier release has no cloud either, the link was at fault.
        if (tries := self._outcome.tries) < MOST_TRIES and (tries == 1 or was_cut or self._why_no_cloud()):
            return self._note(releases.INTERRUPTED, failure)
        return self._note(releases.ROLLED_BACK, f"in the last of {tries} tries, {failure}")

    def _why_no_cloud(self) -> str:
        def lacking() -> str:
            """It is a write, so that no cache can answer it."""
            _hub().call("/apis/authentication.k8s.io/v1/selfsubjectreviews", {"kind": "SelfSubjectReview"})
            return ""

        try:
            wait_until("the hub did not reach the cloud", lacking, _CHECK_SECONDS)
        except NotBackError as error:
            return str(error)
        return ""

    def _why_not_working(self) -> str:
        """The new installer has said that all is well, but it is part of what is being tried."""
        with contextlib.suppress(ConfigError):
            if _installed() == self._outcome.bundle:
                return self._why_no_cloud() or self._why_not_steady()
        return "its installer ended without having installed it"

    def _why_not_steady(self) -> str:
        process = units.main_pid(layout.SERVICE)
        try:
            wait_for_kubelet(_hub(), self._claim.node, _CHECK_SECONDS)
        except NotBackError as error:
            return str(error)
        if units.main_pid(layout.SERVICE) != process:
            return f"the hub ended soon after its start: {_last_words()}"
        return ""


def _hub() -> Server:
    return Server.of(load_kubeconfig(layout.KUBELET_KUBECONFIG), {})
