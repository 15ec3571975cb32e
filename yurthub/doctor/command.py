"""Running the checks, and printing what they find."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from kubewire import flags
from kubewire.errors import ConfigError
from kubewire.logs import configure_logs
from kubewire.program import printable
from yurthub.config import Settings
from yurthub.doctor import access, link, machine
from yurthub.doctor.findings import CannotTell, Finding, Findings, Verdict, fault
from yurthub.doctor.node import Node
from yurthub.installing import credentials, layout
from yurthub.installing.configuration import SettingsParser, Written, settings_from
from yurthub.installing.kubelet import Kubelet
from yurthub.installing.transaction import explain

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
    "coordinator": machine.coordinator,
    "kubelet": machine.kubelets_way,
}
"""Causes come before their effects, so the first fault is the one to mend. The names are public."""


def _settings(file: Path | None, given: Written) -> Settings:
    """Before `install`, those that it would write. Raises ConfigError."""
    if file:
        given = {"config": str(file)} | given
    elif layout.CONFIG.exists():
        given = {"config": str(layout.CONFIG), "root-dir": str(layout.STATE)} | given  # as the unit does
    elif kubelet := Kubelet.running():
        given = {"root-dir": str(layout.STATE)} | credentials.settings_from(kubelet, given) | given
    texts = {name: text if isinstance(text, str) else ",".join(text) for name, text in given.items()}
    return settings_from([f"--{name}={text}" for name, text in texts.items()])


def examine(node: Node, names: Iterable[str]) -> Iterable[tuple[str, Finding]]:
    """A check that cannot go on does not stop the others."""
    for name in names:
        try:
            yield from ((name, finding) for finding in CHECKS[name](node))
        except CannotTell as reason:
            yield name, Finding(Verdict.SKIPPED, str(reason))
        except (ConfigError, OSError) as error:
            yield name, fault(explain(error), "Correct that, or run this as root.")


def run(arguments: Sequence[str]) -> int:
    parser = SettingsParser(
        prog="yurthub doctor",
        description="Checks the node, and says how to mend each fault. Exits with 1 if it finds one. "
        "For a hub that was not installed from the bundle, give it the flags that the hub has.",
    )
    parser.flag("--checks", flags.several(flags.one_of(*CHECKS)), "NAME[,NAME]", f"only these, of: {', '.join(CHECKS)}")
    parser.flag("-o --output", flags.one_of("text", "json"), "FORMAT", "text or json", default="text")
    parser.add_settings(f"the hub's configuration (default: {layout.CONFIG})")
    parsed = parser.parse(arguments)
    configure_logs("error", "text")
    node = Node(lambda: _settings(parsed.config, parser.given(parsed)))
    found = []
    for name, finding in examine(node, parsed.checks or CHECKS):
        found.append({"check": name, "verdict": finding.verdict.value, "message": finding.message, "fix": finding.fix})
        if parsed.output == "text":
            _print(name, finding)
    faults = sum(each["verdict"] == Verdict.FAULT.value for each in found)
    summary = f"\n{faults or 'No'} fault{'s' * (faults != 1)} found."
    print(json.dumps({"findings": found}, indent=2) if parsed.output == "json" else summary)
    return int(bool(faults))


def _print(name: str, finding: Finding) -> None:
    word = finding.verdict.name if finding.fix else finding.verdict.value
    print(f"{word:8}{name:14}{printable(finding.message)}", flush=True)
    if finding.fix:
        print(f"{'':22}{printable(finding.fix)}", flush=True)
