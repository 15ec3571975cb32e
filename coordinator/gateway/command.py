"""The flags of `pool-coordinator gateway`."""

from __future__ import annotations

import argparse

from kubewire.client.apiclient import ApiClient
from kubewire.errors import ConfigError
from kubewire.runtime import flags
from kubewire.runtime.program import run_daemon

DEFAULT_PORT = 10272


def add_flags(parser: flags.Parser) -> None:
    duration = flags.positive_duration
    parser.flag("--kubeconfig", flags.path, "FILE", "the cluster (default: the pod's own account)")
    parser.flag("--bind-address", flags.host, "ADDRESS", "where to listen for hubs", default="0.0.0.0")
    parser.flag("--port", flags.port, "PORT", "the TLS port", default=str(DEFAULT_PORT))
    parser.flag("--tls-cert-file", flags.path, "FILE", "for the name in hubs' --gateway-addr; turns deltas on")
    parser.flag("--tls-private-key-file", flags.path, "FILE", "its key")
    parser.flag("--client-ca-file", flags.path, "FILE", "the CA of the nodes' certificates", required=True)
    parser.flag("--serve-address", flags.host, "ADDRESS", "where health and metrics are served", default="127.0.0.1")
    parser.flag("--serve-port", flags.integer(0, 65535), "PORT", "their port; 0 for none", default="0")
    parser.flag("--history-size", flags.size, "SIZE", "the events kept for each resource", default="16Mi")
    parser.flag("--mirror-idle-timeout", duration, "DURATION", "how long a mirror outlasts its readers", default="1h")
    parser.flag("--review-interval", duration, "DURATION", "how often a hub's access is checked again", default="5m")
    parser.flag("--tunnel-pki-dir", flags.path, "DIR", "tls.crt and tls.key for yurthub-tunnel; turns the tunnel on")
    parser.flag("--tunnel-port", flags.port, "PORT", "the TLS port for hubs' tunnels", default="10279")
    parser.flag("--tunnel-egress-port", flags.port, "PORT", "the TLS port for egress proxies", default="10280")


def run(parsed: argparse.Namespace, client: ApiClient) -> int:
    from coordinator.gateway.daemon import GatewaySettings, run_gateway  # a coordinator at the edge never needs it
    from coordinator.gateway.listener import TlsFiles
    from coordinator.gateway.tunnels.server import TunnelSettings

    certificate, key, clients = parsed.tls_cert_file, parsed.tls_private_key_file, parsed.client_ca_file
    if bool(certificate) != bool(key):
        raise ConfigError("--tls-cert-file and --tls-private-key-file must be given together")
    tunnel = None
    if folder := parsed.tunnel_pki_dir:
        files = TlsFiles(folder / "tls.crt", folder / "tls.key", clients)
        tunnel = TunnelSettings(files, parsed.tunnel_port, parsed.tunnel_egress_port)
    elif not certificate:
        raise ConfigError("--tls-cert-file or --tunnel-pki-dir is required")
    settings = GatewaySettings(
        parsed.bind_address,
        parsed.port,
        TlsFiles(certificate, key, clients) if certificate else None,
        parsed.serve_address,
        parsed.serve_port,
        parsed.history_size,
        parsed.mirror_idle_timeout,
        parsed.review_interval,
        tunnel,
    )
    return run_daemon(lambda essentials: run_gateway(client, settings, essentials))
