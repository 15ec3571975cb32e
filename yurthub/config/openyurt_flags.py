"""Handles the flags of YurtHub 1.2 and 1.7 that have no setting here: each is accepted with a warning, or refused."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from kubewire.runtime import flags
from kubewire.runtime.logs import log

_DEBUG_FROM = 4
_NO_LOCAL_MODE = "there is no local mode; put a load balancer in front of the tenant's apiservers"


class Unneeded(NamedTuple):
    """An OpenYurt flag that is accepted but has no effect, with the reason to log."""

    why: str
    switch: bool = False
    silent_at: bool | None = None
    """The value that asks for what the hub does anyway, and so causes no warning."""


_FROM_LABELS = "a pool's nodes are found by their labels, and only while a Service needs them"
_OWN_STORE = "the coordinator has its own store, which hubs reach only through --coordinator-server-addr"
_OWN_LEASE = "each pool has one lease, in the coordinator's store"
_STDERR = "the log goes to standard error, line by line; the journal or kubelet keeps it"
_LINES = "--log-format chooses the form of a line"
_LEVELS = "--log-level chooses what is logged"

UNNEEDED = {
    "gc-frequency": Unneeded("the cache follows deletions, and --cache-max-size and --cache-max-idle bound it"),
    "max-requests-in-flight": Unneeded("the apiserver limits each caller's requests, and --max-open-watches the rest"),
    "min-request-timeout": Unneeded("an offline watch lasts until its own timeout, or until the link returns"),
    "kubelet-health-grace-period": Unneeded("the hub never renews the node's Lease in place of a silent kubelet"),
    "profiling": Unneeded("there is no /debug/pprof; SIGUSR1 logs each thread's stack", True, False),
    "enable-iptables": Unneeded("the hub's ports work with connection tracking, so it adds no rules", True, False),
    "enable-node-pool": Unneeded(_FROM_LABELS, True, True),
    "enable-pool-service-topology": Unneeded(_FROM_LABELS, True, True),
    "multiplexer-port": Unneeded("hubs share reads through a coordinator; see --enable-coordinator"),
    "node-ip": Unneeded("no other hub dials this one, so no certificate names the node's address"),
    "coordinator-storage-addr": Unneeded(_OWN_STORE),
    "coordinator-storage-prefix": Unneeded(_OWN_STORE),
    "leader-elect-resource-lock": Unneeded(_OWN_LEASE),
    "leader-elect-resource-name": Unneeded(_OWN_LEASE),
    "leader-elect-resource-namespace": Unneeded(_OWN_LEASE),
    "logtostderr": Unneeded(_STDERR, True, True),
    "alsologtostderr": Unneeded(_STDERR, True, True),
    "log-dir": Unneeded(_STDERR),
    "log-file": Unneeded(_STDERR),
    "log-file-max-size": Unneeded(_STDERR),
    "log-flush-frequency": Unneeded(_STDERR),
    "one-output": Unneeded(_STDERR, True, True),
    "add-dir-header": Unneeded(_LINES, True, False),
    "skip-headers": Unneeded(_LINES, True, False),
    "skip-log-headers": Unneeded(_LINES, True, True),
    "stderrthreshold": Unneeded(_LEVELS),
    "vmodule": Unneeded(_LEVELS),
    "log-backtrace-at": Unneeded(_LEVELS),
}
REFUSED = {"host-control-plane-address": _NO_LOCAL_MODE}
_KLOGS = (_STDERR, _LINES, _LEVELS)


def working_mode(text: str) -> str:
    if text.lower() == "local":
        raise ValueError(_NO_LOCAL_MODE)
    return flags.one_of("edge", "cloud")(text)


def _refusal(why: str) -> Callable[[str], None]:
    def parse(text: str) -> None:
        if text:
            raise ValueError(why)

    return parse


def add_to(parser: flags.Parser) -> None:
    parser.epilog = "The other flags of OpenYurt's YurtHub are in docs/migrating.md."
    about = f"klog's verbosity: from {_DEBUG_FROM} it is --log-level debug"
    parser.flag("--v -v", flags.integer(0, 2**31), "N", about, default=argparse.SUPPRESS)
    for name, flag in UNNEEDED.items():
        # klog's own spelling has underscores, and Kubernetes' programs take both.
        spellings = dict.fromkeys([name, name.replace("-", "_") if flag.why in _KLOGS else name])
        parse = flags.boolean if flag.switch else str
        parser.hidden_flag(" ".join(f"--{each}" for each in spellings), parse, dest=name)
    for name, why in REFUSED.items():
        parser.hidden_flag(f"--{name}", _refusal(why), dest=name)


def settings_of(parsed: argparse.Namespace) -> dict[str, Any]:
    """Translates the OpenYurt flags that were given into settings, keyed by field name."""
    given = vars(parsed)
    unneeded = tuple(name for name, flag in UNNEEDED.items() if given.get(name, flag.silent_at) != flag.silent_at)
    return {"unneeded_flags": unneeded} | ({"log_level": "debug"} if given.get("v", 0) >= _DEBUG_FROM else {})


def warn_of(unneeded: Iterable[str]) -> None:
    for name in unneeded:
        log.warning("a flag has no effect", flag=f"--{name}", why=UNNEEDED[name].why)


def why_no_setting(name: str) -> str:
    """Explains why an OpenYurt flag is refused in the configuration file. Returns "" for any other name.

    YurtHub never had a configuration file, so there are no old names to stay compatible with.
    """
    return UNNEEDED[name].why if name in UNNEEDED else _LEVELS if name == "v" else REFUSED.get(name, "")
