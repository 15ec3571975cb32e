"""The commands under `pool-coordinator egress`. A coordinator at the edge loads no more of the proxy than this."""

from __future__ import annotations

import argparse

from kubewire.runtime import flags, logs
from kubewire.runtime.program import run_daemon

SERVE_PORT = "10278"


def add_commands(egress: flags.Parser) -> flags.Parser:
    """Returns the parser of the daemon."""
    commands = egress.add_subparsers(required=True, metavar="COMMAND")
    serve: flags.Parser = commands.add_parser("serve", help="run the egress proxy")
    serve.flag("--socket", flags.path, "FILE", "the udsName of the apiserver's egress selector", required=True)
    serve.flag("--kubeconfig", flags.path, "FILE", "the cluster, and a certificate for yurthub:egress", required=True)
    serve.flag("--hosts-file", flags.path, "FILE", "a file to keep for the apiserver's /etc/hosts, with every Node")
    serve.set_defaults(run=_serve)

    install = commands.add_parser(
        "install", help="on a control-plane node of kubeadm: start the proxy, and restart the apiserver behind it"
    )
    text = "only write what the apiserver needs to start, as before `kubeadm join --control-plane`"
    install.flag("--files-only", flags.boolean, "BOOL", text, default="false")
    install.set_defaults(run=_install)
    for each in (serve, install):
        each.flag("--serve-address", flags.host, "ADDRESS", "where health and metrics are served", default="127.0.0.1")
    serve.flag("--serve-port", flags.integer(0, 65535), "PORT", "their port; 0 for none", default=SERVE_PORT)

    uninstall = commands.add_parser("uninstall", help="restart the apiserver without the proxy, and remove that")
    uninstall.set_defaults(run=_uninstall)
    for each in (install, uninstall):
        each.flag("--timeout", flags.positive_duration, "DURATION", "how long the apiserver may take", default="4m")
    return serve


def _serve(parsed: argparse.Namespace) -> int:
    logs.configure_logs(parsed.log_level, parsed.log_format)
    from coordinator.egress.daemon import EgressSettings, run_egress

    settings = EgressSettings(
        parsed.socket, parsed.kubeconfig, parsed.hosts_file, parsed.serve_address, parsed.serve_port
    )
    return run_daemon(lambda essentials: run_egress(settings, essentials))


def _install(parsed: argparse.Namespace) -> int:
    from coordinator.egress.install import steps

    return steps.run(steps.install(parsed.serve_address, parsed.timeout, files_only=parsed.files_only))


def _uninstall(parsed: argparse.Namespace) -> int:
    from coordinator.egress.install import steps

    return steps.run(steps.uninstall(parsed.timeout))
