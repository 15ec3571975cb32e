"""`yurthub install`, which also upgrades, rolls back and changes settings."""

from __future__ import annotations

import argparse
import contextlib
import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from kubewire.client.kubeconfig import load_kubeconfig
from kubewire.errors import PEER_ERRORS, ConfigError
from kubewire.runtime import flags
from kubewire.runtime.documents import read_text
from yurthub.cli import hub_status
from yurthub.cli.install import (
    configuration,
    containerd,
    credentials,
    files,
    finishing,
    layout,
    plan,
    preview,
    record,
    suitability,
    units,
)
from yurthub.cli.install.bundle import Bundle
from yurthub.cli.install.calls import Server
from yurthub.cli.install.files import File, Files
from yurthub.cli.install.kubelet import Kubelet
from yurthub.cli.install.record import Record, Snapshot
from yurthub.cli.install.transaction import NotBackError, alone, remove_unused_releases, say, transaction, write
from yurthub.cli.install.waiting import lease_renewed_at, restart, wait_for_kubelet, wait_until
from yurthub.config import Settings
from yurthub.credentials.kubelet import ensure_kubelet_credential
from yurthub.identity.defaults import completed, with_name
from yurthub.identity.stored_settings import StoredSettings


def add_common_flags(parser: flags.Parser) -> None:
    parser.flag("--dry-run", flags.boolean, "BOOL", "only say what would change", default="false")
    waited = "how long each wait for the hub or kubelet may take, before all is undone"
    parser.flag("--timeout", flags.positive_duration, "DURATION", waited, default="2m")


def run(arguments: Sequence[str]) -> int:
    parser = configuration.SettingsParser(
        prog="yurthub install",
        description="Installs or upgrades to this bundle, and sends kubelet through the hub. If either does not come "
        f"back, it undoes all and exits with 1. It also takes the daemon's flags, and keeps them in {layout.CONFIG}.",
    )
    add_common_flags(parser)
    about = "restart kube-proxy, the CNI's daemon and the DNS on this node, if they bypass the hub"
    parser.flag("--restart-pods", flags.boolean, "BOOL", about, default="true")
    parser.flag("--rollback", flags.boolean, "BOOL", "return to the release before this one", default="false")
    parser.add_settings(f"a configuration to install in place of {layout.CONFIG}")
    parsed = parser.parse(arguments)
    suitability.check_machine()
    if parsed.rollback:
        return _hand_to_previous_release(arguments, parsed)
    bundle = suitability.own_bundle()
    with contextlib.nullcontext() if parsed.dry_run else alone():
        change = _prepare(bundle, parser.given(parsed), parsed)
        for name in sorted(set(StoredSettings(with_name(change.settings)).names).intersection(parser.given(parsed))):
            say(f"Note: the pool's {name} overrides this node's. To keep yours, add --ignore-pool-settings {name}.")
        if parsed.dry_run:
            change.preview()
            finishing.preview(change.settings, restarts=parsed.restart_pods)
            return 0
        if change.make(parsed.timeout):
            if parsed.restart_pods:
                finishing.restart_add_ons(change.settings, parsed.timeout)
            finishing.wait_for_pods(change.settings, parsed.timeout)
        finishing.say_verdict(change.settings)
    return 0


def _hand_to_previous_release(arguments: Sequence[str], parsed: argparse.Namespace) -> int:
    """Execs the previous release's `install`: only it knows its units, and whether it accepts the configuration."""
    installed = record.load(layout.RECORD, Record)
    if not installed or not installed.previous:
        raise ConfigError("there is no earlier release on this node; run `install` from that release's bundle")
    program = layout.RELEASES / installed.previous / "bin" / "yurthub"
    command = [str(program), "install", *arguments, "--rollback=false"]
    if parsed.dry_run or not containerd.would_be_left_behind_by(program):
        os.execv(program, command)
    if not (code := subprocess.call(command)):
        with alone():
            containerd.take_out(parsed.timeout)
    return code


def _configuration(given: configuration.Written, source: Path | None, kubelet: Kubelet) -> tuple[str, Settings]:
    base = source or (layout.CONFIG if layout.CONFIG.exists() else None)
    text = read_text(base) if base else ""
    if base:
        anchored = configuration.paths_made_absolute(base)  # also checks the file, under its own name
        given = (anchored if source else {}) | given
    written = configuration.written_in(text) | given
    if Path(written.get("root-dir") or layout.STATE) != layout.STATE:
        raise ConfigError(f"--root-dir: the unit keeps it at {layout.STATE}; mount another disk there if you need to")
    defaults = credentials.settings_from(kubelet, written)
    if source or not base:
        defaults["node-users"] = []  # kubelet gets a credential, so no local user has to be trusted
    missing = {name: value for name, value in defaults.items() if written.get(name) is None}
    text = configuration.edited(text, missing | given)
    return text, configuration.settings_in(text)


def _prepare(bundle: Bundle, given: configuration.Written, parsed: argparse.Namespace) -> _Change:
    kubelet = suitability.running_kubelet()
    text, settings = _configuration(given, parsed.config, kubelet)
    suitability.check_settings(settings)
    target = layout.RELEASES / bundle.name
    copies = bool(bundle.damage(target))
    suitability.check_room(bundle.size() if copies else 0)
    wanted = plan.programs(bundle) | plan.proxy_settings(kubelet, settings)
    if not layout.CONFIG.exists() or read_text(layout.CONFIG) != text:
        wanted[layout.CONFIG] = File(text.encode(), 0o600)
    wanted |= plan.hub_units(bundle, completed(settings)) | plan.reconcile_units(bundle, kubelet)
    wanted |= plan.for_kubelet(settings)
    changes = files.differing(wanted)
    moves_kubelet = kubelet.kubeconfig != layout.KUBELET_KUBECONFIG or layout.KUBELET_KUBECONFIG in changes
    runtime = containerd.to_install(settings)
    return _Change(
        bundle, settings, changes | runtime.files, copies, moves_kubelet, kubelet.credential_files(), runtime
    )


def _hub_as_kubelet() -> Server:
    return Server.of(load_kubeconfig(layout.KUBELET_KUBECONFIG), {})


def _ask_the_cloud() -> None:
    """Makes a request through the hub as kubelet would. Raises ConfigError or one of PEER_ERRORS.

    It is a write, so that no cache can answer it.
    """
    _hub_as_kubelet().call("/apis/authentication.k8s.io/v1/selfsubjectreviews", {"kind": "SelfSubjectReview"})


def _cloud_lacking(settings: Settings) -> str:
    status = hub_status.status(settings.bind_address, settings.serve_port)
    if not status.get("cloud", {}).get("healthy"):
        return "; ".join(status["problems"]) or "it does not say why"
    _ask_the_cloud()
    lease_renewed_at(_hub_as_kubelet(), settings.node_name)
    return ""


def _cloud_is_reached() -> bool:
    try:
        _ask_the_cloud()
    except (ConfigError, *PEER_ERRORS):
        return False
    return True


def _with_running_config(before: Snapshot) -> Snapshot:
    """Returns the snapshot with the running hub's configuration, if the file has been edited since the hub started.

    A rollback then returns to a configuration that works. The edit is kept in `layout.REJECTED_CONFIG`.
    """
    running, edited = files.read(layout.RUNNING_CONFIG), files.read(layout.CONFIG)
    if not running or not edited or edited.link or running.content == edited.content:
        return before
    say(f"{layout.CONFIG} was edited. If that does not work, the edit is moved to {layout.REJECTED_CONFIG}.")
    files.put(layout.REJECTED_CONFIG, edited)
    return replace(before, held=before.held | {str(layout.CONFIG): replace(edited, content=running.content)})


def _restart_other_services() -> None:
    """Restarts the other services that run from the release. Raises NotBackError.

    One that was already failing does not hold up the upgrade, which may be what fixes it.
    """
    for unit in units.running(*layout.OTHER_SERVICES):
        say(f"Restarting {unit}.")
        if units.show(unit, "ActiveState") == "active":
            restart(unit)
        else:
            units.systemctl("try-restart", "--no-block", unit)


@dataclass(frozen=True)
class _Change:
    """Everything that one `install` will change, which can be previewed or carried out."""

    bundle: Bundle
    settings: Settings
    files: Files
    copies: bool
    moves_kubelet: bool
    kubelet_files: list[str]
    runtime: containerd.Change

    def preview(self) -> None:
        if self.copies:
            say(f"Would copy {self.bundle.folder} to {layout.RELEASES / self.bundle.name}")
        preview.show(self.files)
        self.runtime.preview()
        say(f"Would start the hub anew{', and then restart kubelet' if self.moves_kubelet else ''}.")

    def make(self, seconds: float) -> bool:
        """Carries out the change in a transaction, and returns whether the cloud was reached. Raises UndoneError."""
        installed = record.load(layout.RECORD, Record)
        before = Snapshot.take([*self.files, layout.RECORD], self.settings.dummy_if_name)
        # A site that is offline must be able to upgrade too. There, only the hub can be checked.
        needs_cloud = self.moves_kubelet or _cloud_is_reached()
        with transaction(replace(_with_running_config(before), restarted_units=self.runtime.units)):
            self._start_hub()
            self.runtime.take_effect(seconds)
            if needs_cloud:
                say("Waiting for the hub to reach the cloud.")
                wait_until("the hub did not reach the cloud", lambda: _cloud_lacking(self.settings), seconds)
                finishing.wait_for_pods_port(self.settings, seconds)
                self._move_kubelet(seconds)
            if layout.CURRENT in self.files:
                _restart_other_services()
            files.put(layout.RECORD, record.as_file(self._record(installed, before)))
        files.put(layout.REJECTED_CONFIG, None)
        remove_unused_releases()
        units.systemctl("start", "--no-block", layout.RECONCILE_PATH, layout.RECONCILE_SERVICE, layout.UPGRADE_PATH)
        checked = "kubelet works through it" if needs_cloud else "kubelet was not checked, for want of the cloud"
        say(f"yurthub {self.bundle.name} is installed, and {checked}.")
        for problem in hub_status.status(self.settings.bind_address, self.settings.serve_port)["problems"]:
            say(f"Note: {problem}")
        return needs_cloud

    def _record(self, installed: Record | None, before: Snapshot) -> Record:
        before = replace(before, held=before.held | {str(layout.AWAITING_JOIN): None})  # no uninstall brings it back
        # containerd's files are the operator's, so `uninstall` takes out its edits and restores no old copy.
        before = replace(
            before, held={name: it for name, it in before.held.items() if Path(name) not in self.runtime.files}
        )
        made = Record(release=self.bundle.name, original=before, kubelet_files=self.kubelet_files)
        if not installed:
            return made
        previous = installed.previous if installed.release == self.bundle.name else installed.release
        return replace(made, previous=previous, original=installed.original.with_the_rest_of(before))

    def _start_hub(self) -> None:
        if self.copies:
            say(f"Copying release {self.bundle.name} to {layout.RELEASES}.")
            self.bundle.copy_to(layout.RELEASES / self.bundle.name)
        if layout.UNITS / layout.SOCKET in self.files:
            units.stop(layout.SOCKET, layout.SERVICE)
        ensure_kubelet_credential(layout.STATE)
        held_back = layout.KUBELET_DROP_IN if self.moves_kubelet else None
        write({path: file for path, file in self.files.items() if path != held_back})
        say("Starting the hub.")
        restart(layout.SERVICE)

    def _move_kubelet(self, seconds: float) -> None:
        if self.moves_kubelet:
            say("Restarting kubelet, to go through the hub. Pods keep running.")
            write(self.files)
            restart(layout.KUBELET)
        say("Waiting for kubelet to renew the node's Lease.")
        wait_for_kubelet(_hub_as_kubelet(), self.settings.node_name, seconds)
        kubelet = Kubelet.running()
        if not kubelet or kubelet.kubeconfig != layout.KUBELET_KUBECONFIG:
            raise NotBackError(f"what starts kubelet does not pass on the flags of {layout.KUBELET_DROP_IN}")
