"""Runs doctor's checks, and prints their findings."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from kubewire.errors import ConfigError
from kubewire.runtime import flags
from kubewire.runtime.logs import configure_logs
from kubewire.runtime.program import printable
from yurthub.cli.doctor import access, bundle, link, machine, network, readiness
from yurthub.cli.doctor.findings import CannotTell, Finding, Findings, Severity, fault
from yurthub.cli.doctor.node import Node
from yurthub.cli.install import credentials, layout
from yurthub.cli.install.configuration import SettingsParser, Written, settings_from
from yurthub.cli.install.kubelet import Kubelet
from yurthub.cli.install.transaction import explain
from yurthub.cli.node import runtime
from yurthub.config import Settings, openyurt_flags
from yurthub.identity.defaults import completed

CHECKS: dict[str, Callable[[Node], Findings]] = {
    "config": machine.configuration,
    "disk": machine.disk,
    "ports": machine.own_ports,
    "dns": link.dns,
    "connection": link.connection,
    "proxy": link.proxy,
    "clock": link.clock,
    "ca": link.authority,
    "certificates": access.certificates,
    "rbac": access.rbac,
    "hub": machine.hub,
    "identity": machine.identity,
    "coordinator": machine.coordinator,
    "kubelet": machine.kubelets_way,
}
"""The default checks. Causes come before their effects, so the first fault is the one to fix. The names are public."""
OFFLINE_CHECKS: dict[str, Callable[[Node], Findings]] = {
    "config": machine.configuration,
    "disk": machine.disk,
    "identity": machine.identity,
    "kubelet": machine.kubelets_way,
    "units": readiness.units_at_boot,
    "cache": readiness.cache,
    "images": readiness.images,
    "volumes": readiness.volumes,
    "restarts": readiness.restarts,
    "bypass": network.bypassing,
    "cni": network.cni,
    "cluster-dns": network.cluster_dns,
    "autonomy": readiness.autonomy,
    "boot-time": readiness.boot_time,
}
_ALL = CHECKS | OFFLINE_CHECKS
_BUNDLE = "yurthub-support.tar.gz"


def _settings(file: Path | None, given: Written) -> Settings:
    """Returns the hub's settings or, before `install`, those that it would write. Raises ConfigError."""
    if file:
        given = {"config": str(file)} | given
    elif layout.CONFIG.exists():
        given = {"config": str(layout.CONFIG), "root-dir": str(layout.STATE)} | given  # as the unit does
    elif kubelet := Kubelet.running():
        given = {"root-dir": str(layout.STATE)} | credentials.settings_from(kubelet, given) | given
    texts = {name: text if isinstance(text, str) else ",".join(text) for name, text in given.items()}
    return completed(settings_from([f"--{name}={text}" for name, text in texts.items()]))


def examine(node: Node, names: Iterable[str]) -> Iterable[tuple[str, Finding]]:
    """Runs the named checks, and yields their findings. A check that cannot go on does not stop the others."""
    for name in names:
        try:
            yield from ((name, finding) for finding in _ALL[name](node))
        except CannotTell as reason:
            yield name, Finding(Severity.SKIPPED, str(reason))
        except (ConfigError, OSError) as error:
            yield name, fault(explain(error), "Correct that, or run this as root.")


def run(arguments: Sequence[str]) -> int:
    parser = SettingsParser(
        prog="yurthub doctor",
        description="Checks the node, and says how to mend each fault. Exits with 1 if it finds one. "
        "For a hub that was not installed from the bundle, give it the flags that the hub has.",
    )
    parser.flag("--checks", flags.several(flags.one_of(*_ALL)), "NAME[,NAME]", f"only these, of: {', '.join(_ALL)}")
    about = "instead, name what would not survive a reboot with no cloud"
    parser.flag("--offline-ready", flags.boolean, "BOOL", about, default="false")
    parser.flag(
        "--bundle",
        flags.path,
        "FILE",
        "run all checks, and write a redacted archive for support; FILE may be left out",
        nargs="?",
        const=_BUNDLE,
    )
    runtime.add_flag(parser)
    parser.flag("-o --output", flags.one_of("text", "json"), "FORMAT", "text or json", default="text")
    openyurt_flags.add_to(parser)
    parser.add_settings(f"the hub's configuration (default: {layout.CONFIG})")
    parsed = parser.parse(arguments)
    configure_logs("error", "text")
    node = Node(lambda: _settings(parsed.config, parser.given(parsed)), runtime.Runtime(parsed.runtime_endpoint))
    if parsed.bundle and parsed.bundle.exists():
        raise ConfigError(f"{parsed.bundle}: is there already")
    names = parsed.checks or (OFFLINE_CHECKS if parsed.offline_ready else _ALL if parsed.bundle else CHECKS)
    found = []
    for name, finding in examine(node, names):
        found.append({"check": name, "verdict": finding.verdict.value, "message": finding.message, "fix": finding.fix})
        if parsed.output == "text":
            print(*map(printable, lines(name, finding)), sep="\n", flush=True)
    faults = sum(each["verdict"] == Severity.FAULT.value for each in found)
    summary = f"\n{faults or 'No'} fault{'s' * (faults != 1)} found."
    print(json.dumps({"findings": found}, indent=2) if parsed.output == "json" else summary)
    if parsed.bundle:
        bundle.write(parsed.bundle, node, found)
        print(f"Wrote {printable(str(parsed.bundle))}. Read it before you send it.", file=sys.stderr)
    return int(bool(faults))


def lines(name: str, finding: Finding) -> list[str]:
    word = finding.verdict.name if finding.fix else finding.verdict.value
    return [f"{word:8}{name:14}{finding.message}", *([f"{'':22}{finding.fix}"] if finding.fix else [])]
