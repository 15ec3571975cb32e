"""Running the checks, and printing what they find."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence

from kubewire import flags
from kubewire.errors import ConfigError
from kubewire.program import printable
from yurthub.doctor import access, link, machine
from yurthub.doctor.findings import CannotTell, Finding, Findings, Verdict, fault
from yurthub.doctor.node import Node
from yurthub.installing import layout
from yurthub.installing.configuration import SettingsParser, settings_from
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
    arguments = [f"--{name}={text if isinstance(text, str) else ','.join(text)}" for name, text in parser.given(parsed).items()]
    if parsed.config:
        arguments = [f"--config={parsed.config}", *arguments]
    elif layout.CONFIG.exists():
        arguments = [f"--config={layout.CONFIG}", f"--root-dir={layout.STATE}", *arguments]  # as the unit does
    found = []
    for name, finding in examine(Node(lambda: settings_from(arguments)), parsed.checks or CHECKS):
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
