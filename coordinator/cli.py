"""The `pool-coordinator` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import msgspec
import uvloop

from coordinator.certs import init_pool
from coordinator.egress import command as egress_command
from coordinator.gateway import command as gateway_command
from coordinator.server.daemon import CoordinatorSettings, run_coordinator
from coordinator.server.store.etcd_gateway import EtcdSettings
from kubewire.api.resources import parse_ip
from kubewire.client.apiclient import ApiClient
from kubewire.client.kubeconfig import in_pod, load_kubeconfig, load_service_account
from kubewire.errors import PEER_ERRORS, ConfigError
from kubewire.pki.pem import KeyPair, Pem
from kubewire.pki.tls import client_context
from kubewire.runtime import flags, footprint, logs
from kubewire.runtime.program import print_table, release, run_command, run_daemon
from poolapi.client import PoolClient
from poolapi.identity import COORDINATOR, PoolCredential, PoolIdentity
from poolapi.protocol import PoolStatus

DEFAULT_PORT = 10270


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command("pool-coordinator", _dispatch, arguments)


def _dispatch(arguments: Sequence[str]) -> int:
    parsed = build_parser().parse(arguments)
    return int(parsed.run(parsed))


def build_parser() -> flags.Parser:
    parser = flags.Parser(
        prog="pool-coordinator", description="Where a site's hubs share what they read from the cloud."
    )
    parser.add_argument("--version", action="version", version=f"pool-coordinator {release()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    certs = commands.add_parser("certs", help="make a pool's certificates").add_subparsers(
        required=True, metavar="init"
    )
    init = certs.add_parser("init", help="make or renew a pool's certificates, keeping those that are still good")
    init.flag("--out", flags.path, "DIR", "where ca/, coordinator/ and nodes/NAME/ are written", required=True)
    init.flag("--pool", flags.dns_name, "NAME", "the pool's name", required=True)
    repeated = {"action": "extend", "nargs": "+", "default": []}
    init.flag(
        "--host", flags.several(flags.host), "HOST", "a name or address at which hubs reach the coordinator", **repeated
    )
    init.flag("--node", flags.several(flags.dns_name), "NAME", "a node of the pool", **repeated)
    init.flag("--validity", flags.positive_duration, "DURATION", "the life of each certificate", default="43800h")
    init.set_defaults(run=_init)

    serve = commands.add_parser("serve", help="run the coordinator")
    serve.flag("--pool", flags.dns_name, "NAME", "the pool's name", required=True)
    serve.flag("--bind-address", flags.host, "ADDRESS", "where to listen", default="0.0.0.0")
    serve.flag("--port", flags.port, "PORT", "the TLS port", default=str(DEFAULT_PORT))
    serve.flag("--pki-dir", flags.path, "DIR", "the coordinator's ca.crt, tls.crt and tls.key", required=True)
    serve.flag("--data-dir", flags.path, "DIR", "where the embedded store is kept")
    serve.flag("--members-file", flags.path, "FILE", "the only nodes to admit, one a line (default: all of the pool)")
    serve.flag(
        "--etcd-servers",
        flags.several(flags.http_or_https_url),
        "URL[,URL]",
        "keep the store in etcd instead; with https, etcd's own certificate must also have the usage clientAuth",
    )
    serve.flag("--etcd-cafile", flags.path, "FILE", "etcd's CA (default: the machine's own)")
    serve.flag("--etcd-certfile", flags.path, "FILE", "a client certificate for etcd")
    serve.flag("--etcd-keyfile", flags.path, "FILE", "its key")
    serve.flag(
        "--etcd-roster", flags.path, "FILE", "set by the manager: the pods that each run an etcd for the site's Leases"
    )
    serve.flag("--etcd-port", flags.integer(1, 65533), "PORT", "the first of that etcd's three ports", default="10275")
    serve.set_defaults(run=_serve)

    manager = commands.add_parser(
        "manager", help="in the cloud: sign certificates, run each pool's coordinator, and prevent evictions"
    )
    manager.flag("--kubeconfig", flags.path, "FILE", "the cluster (default: the pod's own account)")
    manager.flag("--bind-address", flags.host, "ADDRESS", "where health and metrics are served", default="127.0.0.1")
    manager.flag("--port", flags.integer(0, 65535), "PORT", "their port; 0 for none", default="0")
    manager.set_defaults(run=_manage)

    gateway = commands.add_parser(
        "gateway", help="in the cloud: send each change to hubs as a delta, and hold their tunnels"
    )
    gateway_command.add_flags(gateway)
    gateway.set_defaults(run=_gateway)

    egress = commands.add_parser("egress", help="beside each apiserver: connect it to kubelets behind NAT")
    egress_proxy = egress_command.add_commands(egress)

    for daemon in (serve, manager, gateway, egress_proxy):
        daemon.flag("--log-level", flags.one_of(*logs.LEVELS), "LEVEL", ", ".join(logs.LEVELS), default="info")
        daemon.flag("--log-format", flags.one_of(*logs.FORMATS), "FORMAT", " or ".join(logs.FORMATS), default="text")

    status = commands.add_parser("status", help="show the leader, the members and how fresh each resource is")
    status.flag("--server", flags.https_url, "URL", "the coordinator", required=True)
    status.flag("--pki-dir", flags.path, "DIR", "the folder of any certificate of the pool", required=True)
    status.flag("-o --output", flags.one_of("text", "json"), "FORMAT", "text or json", default="text")
    status.set_defaults(run=_status)
    return parser


def _init(parsed: argparse.Namespace) -> int:
    hosts = [host for group in parsed.host for host in group]
    nodes = [node for group in parsed.node for node in group]
    for line in init_pool(parsed.out, parsed.pool, hosts, nodes, timedelta(seconds=parsed.validity)):
        print(line)
    return 0


def _serve(parsed: argparse.Namespace) -> int:
    logs.configure_logs(parsed.log_level, parsed.log_format)
    credential = PoolCredential.load(parsed.pki_dir, PoolIdentity(parsed.pool, COORDINATOR))
    own_address = parse_ip(parsed.bind_address)
    if parsed.etcd_roster and (parsed.etcd_servers or not own_address or own_address.is_unspecified):
        raise ConfigError("--etcd-roster needs this node's own address in --bind-address, and no --etcd-servers")
    settings = CoordinatorSettings(
        credential,
        parsed.bind_address,
        parsed.port,
        _store(parsed),
        members_file=parsed.members_file,
        roster_file=parsed.etcd_roster,
        etcd_port=parsed.etcd_port,
    )
    footprint.expect_many_tls_connections()
    return run_daemon(lambda _: run_coordinator(settings))


def _manage(parsed: argparse.Namespace) -> int:
    logs.configure_logs(parsed.log_level, parsed.log_format)
    from coordinator.manager.daemon import run_manager  # a coordinator at the edge never needs it

    client = _cluster_client(parsed, "manager")
    return run_daemon(lambda essentials: run_manager(client, parsed.bind_address, parsed.port, essentials))


def _gateway(parsed: argparse.Namespace) -> int:
    logs.configure_logs(parsed.log_level, parsed.log_format)
    return gateway_command.run(parsed, _cluster_client(parsed, "gateway"))


def _cluster_client(parsed: argparse.Namespace, program: str) -> ApiClient:
    if not parsed.kubeconfig and not in_pod(os.environ):
        raise ConfigError("--kubeconfig is required outside a pod")
    return ApiClient.from_files(
        lambda: load_kubeconfig(parsed.kubeconfig) if parsed.kubeconfig else load_service_account(os.environ),
        f"yurthub-{program}/{release()}",
    )


def _store(parsed: argparse.Namespace) -> Path | EtcdSettings:
    files = (parsed.etcd_cafile, parsed.etcd_certfile, parsed.etcd_keyfile)
    if any(files) and not (parsed.etcd_servers and all(url.startswith("https:") for url in parsed.etcd_servers)):
        raise ConfigError("etcd's certificate flags need --etcd-servers that begin with https://")
    if not parsed.etcd_servers:
        if not parsed.data_dir:
            raise ConfigError("--data-dir or --etcd-servers is required")
        return Path(parsed.data_dir)
    authority, certificate, key = (Pem.read(file) if file else None for file in files)
    if bool(certificate) != bool(key):
        raise ConfigError("--etcd-certfile and --etcd-keyfile must be given together")
    own = KeyPair(certificate, key) if certificate and key else None
    if own:
        own.check()
    return EtcdSettings(parsed.etcd_servers, client_context(authority, own))


def _status(parsed: argparse.Namespace) -> int:
    credential = PoolCredential.load(parsed.pki_dir)

    async def ask() -> PoolStatus:
        client = PoolClient(parsed.server, credential)
        try:
            return await client.status()
        finally:
            await client.close()

    try:
        status = uvloop.run(ask())
    except PEER_ERRORS as error:
        print(f"pool-coordinator: {error}", file=sys.stderr)
        return 1
    if parsed.output == "json":
        print(msgspec.json.format(msgspec.json.encode(status)).decode())
        return 0
    print(f"Pool:   {status.pool}\nLeader: {status.leader or 'none'}\n")
    members = [
        (each.node, each.role, "reachable" if each.cloud_healthy else "unreachable", ", ".join(each.wants) or "-")
        for each in status.members
    ]
    print_table([("MEMBER", "ROLE", "CLOUD", "READS"), *members])
    print()
    resources = [
        (
            name,
            each.state.value,
            each.objects,
            each.resource_version,
            f"{each.seconds_since_change:.0f}s ago",
            each.watchers,
        )
        for name, each in status.resources.items()
    ]
    print_table([("RESOURCE", "FEED", "OBJECTS", "VERSION", "CHANGED", "WATCHERS"), *resources])
    return 0
